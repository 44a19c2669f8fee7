//! Samples one database of Redis, and accounts for each shape of key in it.
//!
//! Invariant: it reads a bounded number of keys and bytes, a few at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use indicatif::ProgressBar;

use super::by_name::{guess, may_name};
use super::by_value::{
    Match, Sampled, Trial, candidates, disagreeing, hold_secrets, matches, places_with_rows,
};
use super::probes::Path;
use crate::config::would_local_pay;
use crate::key::{KeyGroup, SeenKey, Shape, group_keys};
use crate::learning::account::{Account, Verdict};
use crate::learning::encoding::Encoding;
use crate::learning::libraries::Libraries;
use crate::learning::proposal::{Proposal, Read};
use crate::learning::state_words::doubt_by_name;
use crate::learning::statement::Statement;
use crate::learning::value_text::{HOLDS_SECRET, ValueText};
use crate::postgres::{Connection, Names};
use crate::redis::{Client, Keyspace};
use crate::resp::Request;

const MOST_KEYS: usize = 50_000;
const LONGEST_KEY: usize = 1024;
/// More would hardly fit in the default `memory`.
const MOST_LOCAL_KEYS: usize = 10_000;
const MOST_GROUPS: usize = 300;
/// Of each group: for finding which parts of its keys have rows, and then for judging it.
const SCOUTS: usize = 4;
const JUDGES: usize = 40;
const FEWEST_TO_BELIEVE: usize = 2;
const LAST_BYTE: &[u8] = b"131071";
const MOST_VALUE_BYTES: usize = 128 << 20;
const VALUES_AT_ONCE: usize = 10;
const TRY_LEARN: &str = "`snowshed learn` can see how they are built";

struct Sampler<'a> {
    redis: &'a Client,
    connection: &'a mut Connection,
    progress: &'a ProgressBar,
    paths: Vec<Path>,
    value_bytes: usize,
}

/// snowshed's own keys are left out.
pub async fn sample_database(
    redis: &Client,
    keyspace: &Keyspace,
    connection: &mut Connection,
    names: &Names,
    progress: &ProgressBar,
) -> Result<Vec<Account>> {
    let (db, mut keys, mut unreadable) = (redis.profile().db, BTreeSet::new(), 0);
    let mostly_hits = mostly_hits(redis).await;
    let visit = |page: Vec<bytes::Bytes>| {
        for key in page.iter().filter(|key| !keyspace.is_own(key)) {
            match str::from_utf8(key)
                .ok()
                .filter(|it| it.len() <= LONGEST_KEY && !it.contains(char::is_control))
            {
                Some(key) => _ = keys.insert(key.to_owned()),
                None => unreadable += 1,
            }
        }
        progress.set_message(format!("database {db}: {} keys", keys.len()));
        true
    };
    redis.sample(b"*", MOST_KEYS, visit).await.context("cannot list the keys; check --redis")?;
    let libraries = Libraries::of_database(connection, names).await?;
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    let known = libraries.recognize(db, &keys);
    let taken: BTreeSet<_> = known.iter().flat_map(|it| &it.members).collect();
    let rest: Vec<_> =
        (0..keys.len()).filter(|at| !taken.contains(at)).map(|at| keys[at]).collect();
    let mut accounts: Vec<_> = known.into_iter().map(|it| it.account).collect();

    let paths = Path::all(connection, names).await?;
    let mut sampler = Sampler { redis, connection, progress, paths, value_bytes: 0 };
    let (seen, useful_paths) = sampler.scout(&rest).await?;
    for (rank, group) in group_keys(&seen).iter().enumerate() {
        let keys = || group.members.iter().map(|(at, _)| rest[*at]);
        progress.set_message(format!("database {db}: shape {}", rank + 1));
        let verdict = match keys().find_map(|key| libraries.version_in_key(key)) {
            Some(library) => Verdict::Unknown(format!(
                "one of {library}, whose tables only `snowshed learn` can find"
            )),
            None if rank >= MOST_GROUPS => {
                Verdict::Unknown(format!("only the {MOST_GROUPS} largest shapes are looked into"))
            }
            None => sampler.judge(group, &rest, &useful_paths).await?,
        };
        accounts.push(Account::new(db, group.shape.clone(), keys(), verdict));
    }
    for account in accounts.iter_mut().filter(|it| it.key_count <= MOST_LOCAL_KEYS) {
        if let Verdict::Route(proposal) = &mut account.verdict {
            proposal.suggests_local = mostly_hits;
        }
    }
    if unreadable > 0 {
        let verdict =
            Verdict::Unknown(format!("they are not text, or are over {LONGEST_KEY} bytes long"));
        let account = Account::new(db, Shape(vec![String::new(); 2]), [], verdict);
        accounts.push(Account { key_count: unreadable, ..account });
    }
    Ok(accounts)
}

/// Redis counts hits only for itself as a whole, and sampling adds to them.
async fn mostly_hits(redis: &Client) -> bool {
    let stats = redis.raw(None, Request::new(&["INFO", "stats"])).await.unwrap_or_default();
    let stats = String::from_utf8_lossy(&stats);
    let count = |name: &str| stats.lines().find_map(|it| it.strip_prefix(name)?.parse().ok());
    would_local_pay(count("keyspace_hits:").unwrap_or(0), count("keyspace_misses:").unwrap_or(0))
}

fn spread(group: &KeyGroup, most: usize) -> impl Iterator<Item = &(usize, Vec<String>)> {
    group.members.iter().step_by(group.members.len().div_ceil(most))
}

impl Sampler<'_> {
    /// Finds which parts of a few keys of each shape have rows that their values hold, and by which paths.
    async fn scout<'k>(&mut self, keys: &[&'k str]) -> Result<(Vec<SeenKey<'k>>, BTreeSet<usize>)> {
        let mut seen: Vec<_> =
            keys.iter().map(|key| SeenKey { key, known_parts: Vec::new() }).collect();
        let mut scouts = Vec::new();
        for group in group_keys(&seen).iter().take(MOST_GROUPS) {
            let places: Vec<_> = spread(group, SCOUTS).map(|(at, _)| *at).collect();
            let values = self.values(places.iter().map(|at| keys[*at])).await;
            scouts.push(Vec::from_iter(
                places.into_iter().zip(values).filter_map(|(at, it)| Some((at, it?))),
            ));
        }
        let texts = scouts
            .iter()
            .flatten()
            .flat_map(|(_, it)| candidates(&it.key).into_iter().map(|place| &it.key[place]));
        let (texts, mut useful) = (texts.collect(), BTreeSet::new());
        for (number, path) in self.paths.iter().enumerate() {
            self.progress.set_message(format!("column {} of {}", number + 1, self.paths.len()));
            let found = path.rows(&texts, self.connection).await?;
            for alike in scouts.iter().filter(|_| !found.is_empty()) {
                for (position, (at, own)) in alike.iter().enumerate() {
                    let other =
                        Some(&alike[(position + 1) % alike.len()].1).filter(|_| alike.len() > 1);
                    let places = places_with_rows(own, other, &found);
                    useful.extend((!places.is_empty()).then_some(number));
                    seen[*at].known_parts.extend(places);
                }
            }
        }
        Ok((seen, useful))
    }

    /// None for a key that is gone, holds no string, or may not be read.
    async fn values<'k>(&mut self, keys: impl Iterator<Item = &'k str>) -> Vec<Option<Sampled>> {
        let (redis, mut all) = (self.redis, Vec::new());
        for together in Vec::from_iter(keys).chunks(VALUES_AT_ONCE) {
            let (began, has_room) = (Instant::now(), self.value_bytes < MOST_VALUE_BYTES);
            let read = async |key: &&str| {
                let value = match redis
                    .call(&[
                        b"GETRANGE",
                        key.as_bytes(),
                        b"0",
                        if has_room { LAST_BYTE } else { b"1023" },
                    ])
                    .await
                {
                    Err(failure) if failure.has_code("NOPERM") => {
                        redis.call(&[b"GET", key.as_bytes()]).await
                    }
                    value => value,
                };
                value.ok().filter(|it| !it.text().is_empty())
            };
            for (key, value) in together.iter().zip(join_all(together.iter().map(read)).await) {
                let value = value.map(|it| ValueText::new(it.text()));
                self.value_bytes += value.as_ref().map_or(0, ValueText::len);
                all.push(value.map(|value| Sampled { key: (*key).into(), value }));
            }
            tokio::time::sleep(began.elapsed() * 3).await;
        }
        all
    }

    async fn judge(
        &mut self,
        group: &KeyGroup,
        keys: &[&str],
        useful_paths: &BTreeSet<usize>,
    ) -> Result<Verdict> {
        let judges: Vec<_> = spread(group, JUDGES).collect();
        let names: Vec<_> = judges.iter().map(|(at, _)| keys[*at]).collect();
        let few = &names[..names.len().min(VALUES_AT_ONCE)];
        let encoding = match Encoding::commonest(self.redis, few).await {
            Ok(Some(Encoding::NotAString)) => {
                return Ok(Verdict::NotACache(format!(
                    "they hold {}, as queues and sets do",
                    Encoding::NotAString.name()
                )));
            }
            Ok(Some(Encoding::Number)) => {
                return Ok(Verdict::NotACache("they hold numbers, as counters do".into()));
            }
            Ok(Some(encoding)) => encoding,
            Ok(None) => {
                return Ok(Verdict::Unknown("they are empty, or were gone a moment later".into()));
            }
            Err(failure) if failure.has_code("NOPERM") => {
                return Ok(Verdict::Unknown("this user may not read them".into()));
            }
            Err(failure) => return Err(failure.into()),
        };
        let (held_bytes, values) = (self.value_bytes, self.values(names.iter().copied()).await);
        self.value_bytes = held_bytes;
        let (parts, sampled): (Vec<_>, Vec<_>) = judges
            .iter()
            .zip(&values)
            .filter_map(|(it, value)| Some((&it.1, value.as_ref()?)))
            .unzip();
        let trials = self.trials(group, &parts, useful_paths).await?;
        let by_name = guess(group, &trials, &self.paths).map(|it| {
            let found = it.trial.rows.iter().filter(|it| !it.is_empty()).count();
            let evidence = format!(
                "The key is named like the table, and {found} of {} sampled keys have a row.",
                sampled.len()
            );
            let doubt = (encoding == Encoding::Other)
                .then(|| "plain text may be a lock or a flag".into())
                .or(it.doubt);
            (self.propose(group, &[(it.trial, String::new())], evidence), doubt)
        });
        let found = matches(&sampled, trials);
        let (mut proposal, doubt) = match by_name {
            _ if !found.is_empty() => {
                let is_sure = found.iter().any(|it| it.held >= FEWEST_TO_BELIEVE);
                (
                    self.propose_by_value(group, &sampled, &found),
                    (!is_sure).then(|| "so few values may hold their rows' text by chance".into()),
                )
            }
            Some(guessed) => guessed,
            None => {
                let why = if group.placeholders() == 0 {
                    "no part of it names a row"
                } else {
                    "their values hold no text of rows that their keys name"
                };
                return Ok(match doubt_by_name(&group.shape, "") {
                    Some(doubt) => Verdict::NotACache(doubt),
                    None => {
                        Verdict::Unknown(format!("holding {}; {why}. {TRY_LEARN}", encoding.name()))
                    }
                });
            }
        };
        proposal.evidence.insert(
            0,
            format!("{} sampled keys, holding {}.", group.members.len(), encoding.name()),
        );
        proposal.suit(encoding);
        let lasts = (!self.redis.mostly_expire(few).await)
            .then(|| "they have no TTL, so they may be the only copy".into());
        let secret = hold_secrets(&sampled, &found).then(|| HOLDS_SECRET.into());
        Ok(match lasts.or(doubt_by_name(&group.shape, "")).or(secret).or(doubt) {
            Some(doubt) => Verdict::Doubtful(proposal, doubt),
            None => Verdict::Route(proposal),
        })
    }

    async fn trials(
        &mut self,
        group: &KeyGroup,
        parts: &[&Vec<String>],
        useful_paths: &BTreeSet<usize>,
    ) -> Result<Vec<Trial>> {
        let (texts, mut trials) =
            (parts.iter().copied().flatten().map(String::as_str).collect(), Vec::new());
        for (number, path) in self.paths.iter().enumerate().filter(|_| !parts.is_empty()) {
            if !useful_paths.contains(&number) && !may_name(group, path) {
                continue;
            }
            let found: HashMap<_, _> = path.rows(&texts, self.connection).await?;
            for placeholder in (0..group.placeholders()).filter(|_| !found.is_empty()) {
                let rows = parts
                    .iter()
                    .map(|it| found.get(&*it[placeholder]).cloned().unwrap_or_default());
                trials.push(Trial { path: number, placeholder, rows: rows.collect() });
            }
        }
        Ok(trials)
    }

    fn propose_by_value(
        &self,
        group: &KeyGroup,
        sampled: &[&Sampled],
        found: &[Match],
    ) -> Proposal {
        let evidence = |it: &Match| {
            format!(
                "{} of {} sampled values hold text of their rows in {}.",
                it.held,
                sampled.len(),
                self.paths[it.trial.path].gives()
            )
        };
        let stale = format!(
            "{} of {} sampled values already disagree with their rows.",
            disagreeing(sampled, found),
            sampled.len()
        );
        self.propose(
            group,
            &Vec::from_iter(found.iter().map(|it| (&it.trial, evidence(it)))),
            stale,
        )
    }

    fn propose(&self, group: &KeyGroup, trials: &[(&Trial, String)], evidence: String) -> Proposal {
        let columns: BTreeMap<_, _> = trials
            .iter()
            .rev()
            .map(|(it, _)| (it.placeholder, self.paths[it.path].column.clone()))
            .collect();
        let mut proposal = Proposal::of_group(group, &columns, evidence);
        for (at, (trial, evidence)) in trials.iter().enumerate() {
            let path = &self.paths[trial.path];
            if at == 0 && group.placeholders() == 1 && path.names_one_row() {
                proposal.set("table", path.gives());
                proposal.evidence.splice(0..0, Some(evidence.clone()).filter(|it| !it.is_empty()));
            } else if let Some(read) = Statement::of_read(&path.sql(trial.placeholder)) {
                proposal.reads.push(Read { evidence: evidence.clone(), ..Read::as_written(read) });
            }
        }
        proposal
    }
}
