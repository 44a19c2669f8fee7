//! Accounts for every shape of key that was watched. It does no I/O.
//!
//! Invariant: a value that was built from other cached values depends on all that they do.

use std::collections::{BTreeMap, BTreeSet};

use super::ledger::KeyRecord;
use super::shape_reads::{InnerKeys, KeyBuild, Sharing, shape_reads};
use super::state_signs::judge;
use super::timeline::Origin;
use super::watcher::Watcher;
use crate::config::would_local_pay;
use crate::key::{KeyGroup, SeenKey, Shape, Template, group_keys, places_of};
use crate::learning::account::{Account, Verdict};
use crate::learning::libraries::Libraries;
use crate::learning::proposal::{MOST_READS, Proposal, Read};

/// Sessions and the like show a shared connection now and then by chance.
const SHARED_TO_BELIEVE: u64 = 3;
const SMALLEST_FAMILY: usize = 3;
const MOST_GROUPS: usize = 1000;

type Keys<'a> = Vec<(&'a str, &'a KeyRecord)>;
type Concluded = (Account, BTreeSet<InnerKeys>);

pub fn conclude(watcher: &Watcher, libraries: &Libraries) -> Vec<Account> {
    let sharing = Sharing {
        postgres: watcher.shared_postgres >= SHARED_TO_BELIEVE,
        redis: watcher.shared_redis >= SHARED_TO_BELIEVE,
        is_multiplexed: watcher.multiplexed_redis >= SHARED_TO_BELIEVE
            && watcher.shared_redis < SHARED_TO_BELIEVE,
    };
    let mut by_db = BTreeMap::<_, Keys<'_>>::new();
    watcher
        .ledger
        .records
        .iter()
        .for_each(|((db, key), record)| by_db.entry(*db).or_default().push((key, record)));
    let mut all = Vec::<Concluded>::new();
    for (db, mut keys) in by_db {
        keys.sort_by_key(|(key, _)| *key);
        let known = libraries.recognize(db, &Vec::from_iter(keys.iter().map(|(key, _)| *key)));
        let taken: BTreeSet<_> = known.iter().flat_map(|it| it.members.clone()).collect();
        all.extend(known.into_iter().map(|it| (it.account, BTreeSet::new())));
        let rest = keys.iter().enumerate().filter(|(at, _)| !taken.contains(at)).map(|(_, it)| *it);
        let (versions, rest): (Keys<'_>, Keys<'_>) =
            rest.partition(|(key, _)| libraries.version_in_key(key).is_some());
        let (versions, idle): (Keys<'_>, Keys<'_>) =
            versions.into_iter().partition(|(_, it)| !it.builds.is_empty());
        all.extend(
            versions
                .into_iter()
                .map(|(key, record)| of_version_key(db, key, record, libraries, sharing)),
        );
        for group in groups(&idle) {
            let verdict = Verdict::Unknown(
                "version keys, and no build was seen to need a route for them".into(),
            );
            all.push((
                Account::new(
                    db,
                    group.shape,
                    group.members.iter().map(|(at, _)| idle[*at].0),
                    verdict,
                ),
                BTreeSet::new(),
            ));
        }
        let (versioned, rest): (Keys<'_>, Keys<'_>) =
            rest.into_iter().partition(|(_, it)| it.hangs_off.is_some());
        all.extend(of_versioned_keys(db, &versioned, libraries));
        // A counter beside a cached value must not be taken for one of its kind.
        let (in_place, rest): (Keys<'_>, Keys<'_>) =
            rest.into_iter().partition(|(_, it)| it.is_changed_in_place);
        for keys in [rest, in_place] {
            for (rank, group) in groups(&keys).into_iter().enumerate() {
                all.push(if rank < MOST_GROUPS {
                    of_group(db, &group, &keys, sharing)
                } else {
                    let why = format!("only the {MOST_GROUPS} largest shapes are looked into");
                    let members = group.members.iter().map(|(at, _)| keys[*at].0);
                    (Account::new(db, group.shape, members, Verdict::Unknown(why)), BTreeSet::new())
                });
            }
        }
    }
    let mut accounts = inherit(all);
    for Account { db, samples, verdict, .. } in &mut accounts {
        let Verdict::Route(proposal) = verdict else { continue };
        let records =
            samples.iter().filter_map(|it| watcher.ledger.records.get(&(*db, it[..].into())));
        let (hits, fills) = records.fold((0, 0), |sum, it| (sum.0 + it.hits, sum.1 + it.fills));
        proposal.suggests_local = would_local_pay(hits, fills);
    }
    accounts
}

fn groups(keys: &Keys<'_>) -> Vec<KeyGroup> {
    let seen = |(key, record): &(&'_ str, &KeyRecord)| -> Vec<_> {
        let is_telling = |build: &super::attribution::Build, step: &super::attribution::Step| {
            step.explains > 0 || step.during.is_some_and(|it| build.anchors.contains(&it))
        };
        let steps = record
            .builds
            .iter()
            .flat_map(|build| build.steps.iter().filter(move |it| is_telling(build, it)));
        let texts: BTreeSet<_> = steps.flat_map(|it| &it.key_parts).map(|it| &*it.text).collect();
        texts.into_iter().flat_map(|text| places_of(key, text)).collect()
    };
    let mut seen: Vec<_> =
        keys.iter().map(|it| SeenKey { key: it.0, known_parts: seen(it) }).collect();
    // Keys that differ only in a last word, and come from the same statement, are one family.
    let mut families = BTreeMap::<_, Vec<_>>::new();
    for (at, _) in
        group_keys(&seen).iter().filter(|it| it.members.len() == 1).flat_map(|it| &it.members)
    {
        let (key, record) = keys[*at];
        let mut steps = record.builds.iter().flat_map(|it| &it.steps);
        let best = steps.find(|it| it.explains > 0 && matches!(it.origin, Origin::Read(_)));
        if let Some((best, end)) = best.zip(key.rfind([':', '/'])) {
            families.entry((&key[..=end], &best.origin)).or_default().push(*at);
        }
    }
    for ((prefix, _), members) in families.into_iter().filter(|(_, it)| it.len() >= SMALLEST_FAMILY)
    {
        members
            .into_iter()
            .for_each(|at| seen[at].known_parts.push(prefix.len()..keys[at].0.len()));
    }
    group_keys(&seen)
}

fn of_group(db: u32, group: &KeyGroup, keys: &Keys<'_>, sharing: Sharing) -> Concluded {
    let records: Vec<_> = group.members.iter().map(|(at, _)| keys[*at].1).collect();
    let builds = group
        .members
        .iter()
        .flat_map(|(at, parts)| keys[*at].1.builds.iter().map(move |it| (it, &parts[..])));
    let found = shape_reads(&Vec::<KeyBuild<'_>>::from_iter(builds), sharing);
    let columns = found.reads.iter().rev().flat_map(|read| {
        read.ties.iter().map(|(slot, at)| (*at, read.statement.column_before(*slot)))
    });
    let reads: u64 = records.iter().map(|it| it.reads).sum();
    let evidence = format!("Keys: {}. Reads: {reads}. Builds: {}.", records.len(), found.builds);
    let mut proposal = Proposal::of_group(group, &columns.collect(), evidence);
    proposal.take_reads(&found.reads);
    records.iter().find_map(|it| it.encoding).inspect(|it| proposal.suit(*it));
    if records.iter().any(|it| it.is_hash) {
        proposal.set("type", "hash");
        proposal.null = None;
    }
    let verdict = judge(&group.shape, &records, &found, proposal);
    (
        Account::new(
            db,
            group.shape.clone(),
            group.members.iter().map(|(at, _)| keys[*at].0),
            verdict,
        ),
        found.inner_keys,
    )
}

fn of_version_key(
    db: u32,
    key: &str,
    record: &KeyRecord,
    libraries: &Libraries,
    sharing: Sharing,
) -> Concluded {
    let found = shape_reads(&Vec::from_iter(record.builds.iter().map(|it| (it, &[][..]))), sharing);
    let library = libraries.version_in_key(key).unwrap_or_default();
    let mut proposal = Proposal::of_version_key(
        key,
        format!("One of {library}. Reads: {}. Builds under it: {}.", record.reads, found.builds),
    );
    proposal.take_reads(&found.reads);
    (Account::new(db, Shape(vec![key.into()]), [key], Verdict::Route(proposal)), found.inner_keys)
}

/// They have no shape but the application's prefix.
fn of_versioned_keys(db: u32, keys: &Keys<'_>, libraries: &Libraries) -> Option<Concluded> {
    let version_key = keys.first()?.1.hangs_off.as_deref()?;
    let common =
        |key: &str| key.bytes().zip(version_key.bytes()).take_while(|(a, b)| a == b).count();
    let prefix = &version_key
        [..version_key.floor_char_boundary(keys.iter().map(|(key, _)| common(key)).min()?)];
    let verdict = Verdict::Versioned(libraries.version_in_key(version_key)?.into());
    Some((
        Account::new(
            db,
            Shape(vec![prefix.into(), String::new()]),
            keys.iter().map(|(key, _)| *key),
            verdict,
        ),
        BTreeSet::new(),
    ))
}

/// Gives each route the reads of the routes whose keys its builds read, until none gains any.
fn inherit(all: Vec<Concluded>) -> Vec<Account> {
    let (mut accounts, inner_keys): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    let templates = accounts
        .iter()
        .enumerate()
        .filter_map(|(at, it)| Some((at, Template::parse(&it.proposal()?.key).ok()?)));
    let mut templates: Vec<_> = templates.collect();
    templates.sort_by_key(|(_, it)| std::cmp::Reverse(it.sample("").len()));
    // By outer and inner account, the pairs of their placeholders that always had one text, and two inner keys.
    let mut links = BTreeMap::<_, (BTreeSet<(usize, usize)>, BTreeSet<&str>)>::new();
    let each_key = inner_keys.iter().enumerate().flat_map(|(at, all)| {
        all.iter()
            .flat_map(move |(db, keys, parts)| keys.iter().map(move |key| (at, db, key, parts)))
    });
    for (outer, db, key, parts) in each_key {
        let found = templates.iter().find_map(|(at, it)| {
            Some((*at, it.capture(key.as_bytes()).filter(|_| accounts[*at].db == *db)?))
        });
        let Some((inner, texts)) = found else { continue };
        let pairs =
            (0..texts.len()).flat_map(|theirs| (0..parts.len()).map(move |ours| (theirs, ours)));
        let equal: BTreeSet<_> =
            pairs.filter(|(theirs, ours)| texts[*theirs] == parts[*ours].as_bytes()).collect();
        let (always, keys) =
            links.entry((outer, inner)).or_insert((equal.clone(), BTreeSet::new()));
        always.retain(|it| equal.contains(it));
        keys.extend((keys.len() < 2).then_some(&**key));
    }
    loop {
        let mut has_grown = false;
        for ((outer, inner), (equal, keys)) in &links {
            let Some(theirs) = accounts[*inner].proposal().cloned() else { continue };
            let Verdict::Route(ours) = &mut accounts[*outer].verdict else { continue };
            let placeholder = |theirs: usize| {
                equal.iter().find(|it| it.0 == theirs && keys.len() > 1).map(|it| it.1)
            };
            for read in &theirs.reads {
                let ties = read
                    .ties
                    .iter()
                    .filter_map(|(slot, at)| Some((*slot, placeholder(*at)?)))
                    .collect();
                if ours.reads.len() >= MOST_READS {
                    read.tables()
                        .into_iter()
                        .for_each(|it| has_grown |= ours.unplaced_tables.insert(it));
                } else if !ours
                    .reads
                    .iter()
                    .any(|it| it.statement == read.statement && it.ties == ties)
                {
                    ours.reads.push(Read {
                        statement: read.statement.clone(),
                        ties,
                        evidence: format!("Its builds read {}.", theirs.key),
                    });
                    has_grown = true;
                }
            }
            for table in &theirs.unplaced_tables {
                has_grown |= ours.unplaced_tables.insert(table.clone());
            }
            for table in (Proposal { reads: Vec::new(), ..theirs }).tables() {
                has_grown |= ours.whole_tables.insert(table);
            }
        }
        if !has_grown {
            return accounts;
        }
    }
}
