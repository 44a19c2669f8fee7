//! Tries each proposed route against Postgres, and against the keys that must not be its own.
//!
//! Invariant: what it mends only widens a route's dependencies, or narrows its keys.

use std::collections::{BTreeSet, HashMap};

use super::account::{Account, Verdict};
use super::proposal::{Proposal, Read};
use super::statement::Statement;
use crate::analysis::{bare_relations, merge, with_schemas};
use crate::config::{Config, Overrides, RouteConfig};
use crate::key::KeyCodec;
use crate::postgres::{Connection, Database, Derivation, Error};

const MOST_ROUTES: usize = 300;

struct Reviewer<'a> {
    connection: &'a mut Connection,
    database: &'a Database,
}

/// Fails only if Postgres does not answer.
pub async fn review(
    accounts: &mut [Account],
    connection: &mut Connection,
    database: &Database,
) -> Result<(), Error> {
    let (mut reviewer, mut shapes) = (Reviewer { connection, database }, BTreeSet::new());
    let mut reviewed = 0;
    for at in 0..accounts.len() {
        let account = &accounts[at];
        let (mut proposal, doubt) = match &account.verdict {
            Verdict::Route(proposal) => (proposal.clone(), None),
            Verdict::Doubtful(proposal, doubt) => (proposal.clone(), Some(doubt.clone())),
            _ => continue,
        };
        reviewed += 1;
        if reviewed > MOST_ROUTES {
            accounts[at].verdict =
                Verdict::Unknown(format!("at most {MOST_ROUTES} routes are proposed"));
            continue;
        }
        let outcome = match reviewer.mend(&mut proposal, account).await {
            Err(error) if error.is_permanent() => Err(error.without_data().to_string()),
            Err(error) => return Err(error),
            Ok(_) if doubt.is_some() => Ok(()),
            Ok(_) if !shapes.insert((account.db, account.shape.clone())) => {
                Err("an earlier route has the same keys".into())
            }
            Ok((route, codec)) => add_exceptions(&mut proposal, &route, &codec, account, accounts),
        };
        accounts[at].verdict = match (doubt, outcome) {
            (None, Ok(())) => Verdict::Route(proposal),
            (Some(doubt), Err(_)) => Verdict::NotACache(doubt),
            (None, Err(why)) if proposal.tables().is_empty() => Verdict::Unknown(why),
            (Some(why), Ok(())) | (None, Err(why)) => Verdict::Doubtful(proposal, why),
        };
    }
    Ok(())
}

impl Reviewer<'_> {
    async fn mend(
        &mut self,
        proposal: &mut Proposal,
        account: &Account,
    ) -> Result<(RouteConfig, KeyCodec), Error> {
        self.sift_reads(proposal).await?;
        let (mut route, mut derivation) = self.derive(proposal, account.db).await?;
        let mut codec =
            KeyCodec::new(&route.key, &derivation.kinds, &route.rules).map_err(Error::unfit)?;
        // A row names only one spelling of its key, and only a key of its column's type.
        let is_named = |codec: &KeyCodec, key: &String| {
            codec.canonical(key.as_bytes()).is_ok_and(|it| *it == *key.as_bytes())
        };
        let named = account.samples.iter().filter(|it| is_named(&codec, it)).count();
        if named * 10 < account.samples.len() * 9 {
            proposal.reads.iter_mut().for_each(|read| read.ties.clear());
            proposal
                .whole_tables
                .extend(proposal.settings.remove("table").and_then(|it| it.try_into().ok()));
            self.sift_reads(proposal).await?;
            (route, derivation) = self.derive(proposal, account.db).await?;
            codec =
                KeyCodec::new(&route.key, &derivation.kinds, &route.rules).map_err(Error::unfit)?;
        }
        let (mut ignored, tables) = (derivation.unfollowed.clone(), derivation.tables());
        for table in &tables {
            let table = self.connection.relation(table, &self.database.names).await?;
            ignored
                .extend((!table.can_be_followed() || !table.readable).then_some(table.short_name));
        }
        if ignored.len() == derivation.unfollowed.len() + tables.len() {
            return Err(Error::unfit("they are built from no table whose changes can be followed"));
        }
        for table in ignored {
            proposal.evidence.push(format!("A change to {table} deletes nothing. It must be a logged table with a primary key, which the role may read."));
            proposal.whole_tables.remove(&table);
            proposal.add_to("ignore_tables", table);
        }
        Ok((route, codec))
    }

    /// Drops each statement that adds nothing to the others, and puts its tables in the place of one that Postgres refuses.
    async fn sift_reads(&mut self, proposal: &mut Proposal) -> Result<(), Error> {
        let mut usable = Vec::new();
        let mut by_sql: Vec<_> =
            HashMap::<_, _>::from_iter(proposal.reads.drain(..).rev().map(|it| (it.sql(), it)))
                .into_iter()
                .collect();
        by_sql.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
        for (_, read) in by_sql {
            let read = self.place_tables(proposal, read).await?;
            match self.try_read(proposal, &read).await? {
                Some(tried) => usable.push(tried),
                None => proposal.unplaced_tables.extend(read.tables()),
            }
        }
        for name in std::mem::take(&mut proposal.unplaced_tables) {
            for table in self.connection.tables_named(&name).await?.iter() {
                // Only SQL can name a view.
                let all = Statement::of_read(&format!("select * from {}", table.short_name));
                let evidence = "Stands for statements that could not be used as they were.".into();
                let Some(all) = all.map(|it| Read { evidence, ..Read::as_written(it) }) else {
                    continue;
                };
                match self.try_read(proposal, &all).await? {
                    Some(tried) => usable.push(tried),
                    None => _ = proposal.whole_tables.insert(table.short_name.clone()),
                }
            }
        }
        let mut kept = Vec::new();
        for (read, derivation) in usable {
            match derivation.unfollowed.is_empty() {
                true => kept.push((read, derivation.dependencies)),
                false => proposal.reads.push(read),
            }
        }
        for at in (0..kept.len()).rev() {
            let (read, own) = kept.remove(at);
            let others = merge(kept.iter().flat_map(|(_, it)| it.iter().cloned()));
            if merge(others.iter().chain(&own).cloned()) != others {
                kept.insert(at, (read, own));
            }
        }
        proposal.reads.extend(kept.into_iter().map(|(read, _)| read));
        Ok(())
    }

    /// The application may set its own `search_path`, even one for each tenant. So a bare name that ours
    /// lacks gets a schema, and the tables of that name in other schemas count as wholes.
    async fn place_tables(&mut self, proposal: &mut Proposal, read: Read) -> Result<Read, Error> {
        let (sql, mut schemas) = (read.sql(), HashMap::new());
        for name in bare_relations(&sql) {
            if let [first, others @ ..] = &self.connection.tables_named(&name).await?[..] {
                schemas.extend((!first.is_on_path).then(|| (name, first.schema.clone())));
                proposal.whole_tables.extend(others.iter().map(|it| it.short_name.clone()));
            }
        }
        let placed = (!schemas.is_empty())
            .then(|| Statement::of_read(&with_schemas(&sql, &schemas)?))
            .flatten();
        Ok(placed
            .map_or(read.clone(), |it| Read { evidence: read.evidence, ..Read::as_written(it) }))
    }

    /// With its ties, or else without. None if Postgres refuses both.
    async fn try_read(
        &mut self,
        proposal: &Proposal,
        read: &Read,
    ) -> Result<Option<(Read, Derivation)>, Error> {
        for read in [read.clone(), Read { ties: Default::default(), ..read.clone() }] {
            let alone = Proposal {
                key: proposal.key.clone(),
                reads: vec![read.clone()],
                ..Proposal::default()
            };
            match self.derive(&alone, 0).await {
                Ok((_, mut derivation)) => {
                    let is_catalog = |name: &str| {
                        name.starts_with("pg_") || name.starts_with("information_schema.")
                    };
                    derivation.dependencies.retain(|it| !is_catalog(&it.table));
                    derivation.unfollowed.retain(|it| !is_catalog(it));
                    return Ok(Some((read, derivation)));
                }
                Err(error) if error.is_permanent() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    async fn derive(
        &mut self,
        proposal: &Proposal,
        db: u32,
    ) -> Result<(RouteConfig, Derivation), Error> {
        let overrides = Overrides {
            postgres: Some(self.database.settings.url.clone()),
            ..Overrides::default()
        };
        let config = Config::parse(None, &proposal.text(db), overrides)
            .map_err(|faults| Error::unfit(faults.to_string()))?;
        let route =
            config.routes.into_iter().next().ok_or_else(|| Error::unfit("they make no route"))?;
        let derivation = self.connection.derive(&route, self.database, None).await?;
        Ok((route, derivation))
    }
}

/// Lists in `except` the other shapes that the route would take for its own.
fn add_exceptions(
    proposal: &mut Proposal,
    route: &RouteConfig,
    codec: &KeyCodec,
    own: &Account,
    all: &[Account],
) -> Result<(), String> {
    let owns =
        |key: &String| route.key.matches(key.as_bytes()) && codec.readings(key.as_bytes()).is_ok();
    let others = all.iter().filter(|it| it.db == own.db && it.proposal().is_none());
    for other in others.filter(|it| it.samples.iter().any(owns)) {
        let is_own_too = |glob: &String| {
            crate::key::glob_matcher(glob.as_bytes())
                .is_none_or(|it| own.samples.iter().any(|key| it.is_match(key.as_bytes())))
        };
        let lengths: BTreeSet<_> = other.samples.iter().map(String::len).collect();
        let by_length = lengths.first().filter(|_| lengths.len() == 1);
        let by_length = by_length.and_then(|it| other.shape.glob_of_length(*it));
        let glob = [other.shape.glob()].into_iter().chain(by_length).find(|it| !is_own_too(it));
        proposal.add_to("except", glob.ok_or("some keys of the same shape are no cache")?);
    }
    Ok(())
}
