//! Knows the keys in `libraries.toml`. Invariant: no code names a library.

use std::collections::{BTreeMap, HashMap};

use regex::Regex;
use serde::Deserialize;

use super::account::{Account, Verdict};
use super::proposal::{Proposal, Read};
use super::statement::Statement;
use crate::key::{Shape, Template};
use crate::postgres::{Connection, Error, Names};

const DIGEST_LENGTH: usize = 40;
const MOST_TABLES: u32 = 10_000;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub name: String,
    key: String,
    route: Option<toml::Table>,
    not_a_cache: Option<String>,
    table_version: Option<String>,
    #[serde(default)]
    version_in_key: bool,
}

#[derive(Clone)]
pub struct Libraries {
    /// Those with a `route` or `not_a_cache`, each with a pattern whose first group is the application's prefix.
    by_name: Vec<(Entry, Regex)>,
    /// What the names of such version keys end in.
    version_endings: Vec<(String, String)>,
    /// By digest, a version key's library and table.
    table_versions: HashMap<String, (String, String)>,
}

/// Keys of one entry, under one prefix.
pub struct LibraryKeys {
    pub account: Account,
    /// Their positions among those given.
    pub members: Vec<usize>,
}

impl Libraries {
    /// Leaves out the routes whose tables this database does not use.
    pub async fn of_database(connection: &mut Connection, names: &Names) -> Result<Self, Error> {
        let mut this = Self {
            by_name: Vec::new(),
            version_endings: Vec::new(),
            table_versions: HashMap::new(),
        };
        for entry in entries() {
            if let Some(text) = &entry.table_version {
                for table in connection.table_names(MOST_TABLES).await? {
                    let digest = sha1_smol::Sha1::from(text.replace(
                        "{table}",
                        &table.rsplit('.').next().unwrap_or_default().replace('"', ""),
                    ));
                    this.table_versions.insert(digest.hexdigest(), (entry.name.clone(), table));
                }
            } else if entry.version_in_key {
                let ending = entry.key.rsplit('}').next().unwrap_or_default();
                this.version_endings.push((entry.name.clone(), ending.into()));
            } else if match entry.proposal("").and_then(|it| it.reads.first()?.tables().pop()) {
                Some(table) => connection.has_rows(&table, names).await?,
                None => true,
            } {
                let matcher = entry.matcher();
                this.by_name.push((entry, matcher));
            }
        }
        Ok(this)
    }

    /// The library's name, if it is a version key whose value is part of other keys.
    pub fn version_in_key(&self, key: &str) -> Option<&str> {
        self.version_endings
            .iter()
            .find(|(_, ending)| key.ends_with(ending))
            .map(|(name, _)| &**name)
    }

    /// Accounts for the keys that it knows.
    pub fn recognize(&self, db: u32, keys: &[&str]) -> Vec<LibraryKeys> {
        let (mut named, mut digests) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for (at, key) in keys.iter().enumerate() {
            let mut matchers = self.by_name.iter().enumerate();
            let found = matchers
                .find_map(|(entry, (_, it))| Some((entry, it.captures(key)?.get(1)?.as_str())));
            match (found, split_digest(key)) {
                (Some(found), _) => named.entry(found).or_default().push(at),
                (None, Some((prefix, digest))) => {
                    digests.entry(prefix).or_default().push((at, digest))
                }
                (None, None) => {}
            }
        }
        let mut found = Vec::new();
        for ((entry, prefix), members) in named {
            let entry = &self.by_name[entry].0;
            let verdict = match entry.proposal(prefix) {
                Some(proposal) => Verdict::Route(proposal),
                None => Verdict::NotACache(format!(
                    "{}, and {}",
                    entry.name,
                    entry.not_a_cache.as_deref().unwrap_or_default()
                )),
            };
            let (shape, keys) = (entry.shape(prefix), members.iter().map(|at| keys[*at]));
            found.push(LibraryKeys { account: Account::new(db, shape, keys, verdict), members });
        }
        for (prefix, members) in digests {
            found.extend(self.table_version_accounts(db, keys, prefix, &members));
        }
        found
    }

    /// Any table's version may be read later, so one that has been seen brings a route for each.
    fn table_version_accounts(
        &self,
        db: u32,
        keys: &[&str],
        prefix: &str,
        members: &[(usize, &str)],
    ) -> Vec<LibraryKeys> {
        let Some((library, _)) = members.iter().find_map(|(_, it)| self.table_versions.get(*it))
        else {
            return Vec::new();
        };
        let tables = self.table_versions.iter().filter(|(_, (name, _))| name == library);
        let tables: BTreeMap<_, _> = tables.map(|(digest, (_, table))| (table, digest)).collect();
        let route = |(table, digest): (&String, &String)| {
            let key = format!("{prefix}{digest}");
            let mut proposal =
                Proposal::of_version_key(&key, format!("One of {library}, for {table}."));
            proposal.whole_tables.insert(table.clone());
            let account =
                Account::new(db, Shape(vec![key.clone()]), [&*key], Verdict::Route(proposal));
            let members =
                members.iter().filter(|(_, it)| it == digest).map(|(at, _)| *at).collect();
            LibraryKeys { account, members }
        };
        let mut found: Vec<_> = tables.into_iter().map(route).collect();
        let others = members.iter().filter(|(_, it)| !self.table_versions.contains_key(*it));
        let members: Vec<_> = others.map(|(at, _)| *at).collect();
        if !members.is_empty() {
            let (shape, verdict) =
                (Shape(vec![prefix.into(), String::new()]), Verdict::Versioned(library.clone()));
            let account = Account::new(db, shape, members.iter().map(|at| keys[*at]), verdict);
            found.push(LibraryKeys { account, members });
        }
        found
    }
}

fn entries() -> Vec<Entry> {
    #[derive(Deserialize)]
    struct File {
        keys: Vec<Entry>,
    }
    toml::from_str::<File>(include_str!("libraries.toml")).expect("a test reads this file").keys
}

fn split_digest(key: &str) -> Option<(&str, &str)> {
    let (prefix, digest) = key.split_at_checked(key.len().checked_sub(DIGEST_LENGTH)?)?;
    digest.bytes().all(|it| it.is_ascii_hexdigit()).then_some((prefix, digest))
}

impl Entry {
    fn template(&self) -> Template {
        Template::parse(&self.key).expect("a test parses each entry's key")
    }

    fn shape(&self, prefix: &str) -> Shape {
        let literals = String::from_utf8_lossy(&self.template().sample("\0")).into_owned();
        Shape(format!("{prefix}{literals}").split('\0').map(From::from).collect())
    }

    fn matcher(&self) -> Regex {
        let pattern = |name: &str| match &self.route {
            Some(route) => route
                .get("params")
                .and_then(|it| it.get(name)?.get("pattern")?.as_str())
                .unwrap_or("[0-9]+"),
            None => ".*",
        };
        let Shape(literals) = self.shape("");
        let mut source = format!("^(.*?){}", regex::escape(&literals[0]));
        for (placeholder, literal) in self.template().placeholders().iter().zip(&literals[1..]) {
            source += &format!("(?:{}){}", pattern(&placeholder.name), regex::escape(literal));
        }
        Regex::new(&(source + "$")).expect("a test compiles each entry's patterns")
    }

    fn proposal(&self, prefix: &str) -> Option<Proposal> {
        let mut settings = self.route.clone()?;
        let reads = settings.remove("reads").and_then(|it| it.try_into::<Vec<String>>().ok());
        let read = |sql: &String| Some(Read::as_written(Statement::of_read(sql)?));
        let key = Shape(vec![prefix.into()]).to_string() + &self.key;
        let mut proposal = Proposal::new(key, format!("{}.", self.name));
        proposal.reads = reads.iter().flatten().filter_map(read).collect();
        Some(Proposal { settings, ..proposal })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn each_entry_is_of_one_kind_and_makes_a_valid_route() {
        for entry in entries() {
            let kinds = [
                entry.route.is_some(),
                entry.not_a_cache.is_some(),
                entry.table_version.is_some(),
                entry.version_in_key,
            ];
            assert_eq!(kinds.iter().filter(|it| **it).count(), 1, "{}", entry.name);
            assert!(!entry.matcher().is_match(":1:product:7") || entry.table_version.is_some());
            if let Some(proposal) = entry.proposal("{app}:1:") {
                let text = format!("[postgres]\nurl = 'postgres://a@b/c'\n{}", proposal.text(0));
                assert_eq!(Config::parse(None, &text, Default::default()).unwrap().routes.len(), 1);
                assert!(!proposal.tables().is_empty(), "{}", entry.name);
            }
        }
    }
}
