//! A route that is being proposed, and its text. Invariant: the text only observes.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::encoding::Encoding;
use super::statement::Statement;
use crate::config::LOCAL_ADVICE;
use crate::key::{KeyGroup, Shape};
use crate::postgres::SqlText;

/// Of a route. Any more count by their tables alone.
pub const MOST_READS: usize = 100;

#[derive(Clone, Default)]
pub struct Proposal {
    pub key: String,
    /// Sentences, one for each line of its comment.
    pub evidence: Vec<String>,
    pub reads: Vec<Read>,
    /// Any change to these deletes every key.
    pub whole_tables: BTreeSet<String>,
    /// Bare names of tables or views that count as wholes, until Postgres has said which they are.
    pub unplaced_tables: BTreeSet<String>,
    /// The rest of its settings.
    pub settings: toml::Table,
    /// A value for `absent`, which is only suggested.
    pub null: Option<String>,
    pub suggests_local: bool,
}

#[derive(Clone)]
pub struct Read {
    pub statement: Rc<Statement>,
    /// By slot, the placeholder that it was given.
    pub ties: BTreeMap<usize, usize>,
    pub evidence: String,
}

impl Read {
    pub fn as_written((statement, ties): (Rc<Statement>, BTreeMap<usize, usize>)) -> Self {
        Self { statement, ties, evidence: String::new() }
    }

    pub fn sql(&self) -> String {
        self.statement.sql(&self.ties)
    }

    /// As they are named in it, with no schema.
    pub fn tables(&self) -> Vec<String> {
        let [_, tables] = SqlText::new(&self.sql()).names();
        tables
    }
}

impl Proposal {
    pub fn new(key: String, evidence: String) -> Self {
        Self { key, evidence: vec![evidence], ..Self::default() }
    }

    /// Nobody waits for a version, as it takes no query to make one.
    pub fn of_version_key(key: &str, evidence: String) -> Self {
        let mut this = Self::new(Shape(vec![key.into()]).to_string(), evidence);
        this.set("hold", "0s");
        this
    }

    /// `columns` has the name of the column that holds each of some placeholders.
    pub fn of_group(group: &KeyGroup, columns: &BTreeMap<usize, String>, evidence: String) -> Self {
        let (mut names, mut params) = (Vec::<String>::new(), toml::Table::new());
        for at in 0..group.placeholders() {
            let is_plain = |name: &&String| {
                !name.is_empty() && !name.contains(['{', '}', ':']) && name.trim() == *name
            };
            let usual = if group.is_number(at) { "id" } else { "part" };
            let name = columns.get(&at).filter(is_plain).map_or(usual, |it| it);
            let mut choices =
                std::iter::once(name.into()).chain((2..).map(|n| format!("{name}{n}")));
            let name = choices.find(|it| !names.contains(it)).unwrap_or_default();
            if !(group.is_number(at) && columns.contains_key(&at)) {
                let rule = toml::Table::from_iter([("pattern".into(), group.pattern(at).into())]);
                params.insert(name.clone(), rule.into());
            }
            names.push(name);
        }
        let padded = names.into_iter().enumerate().map(|(at, name)| match group.padding(at) {
            Some(width) if columns.contains_key(&at) => format!("{name}:0{width}"),
            _ => name,
        });
        let mut this = Self::new(group.shape.template(padded), evidence);
        this.settings.extend((!params.is_empty()).then(|| ("params".into(), params.into())));
        this
    }

    pub fn take_reads(&mut self, reads: &[Read]) {
        let (kept, rest) = reads.split_at(reads.len().min(MOST_READS));
        self.reads = kept.to_vec();
        self.unplaced_tables.extend(rest.iter().flat_map(Read::tables));
    }

    pub fn set(&mut self, setting: &str, value: impl Into<toml::Value>) {
        self.settings.insert(setting.into(), value.into());
    }

    pub fn add_to(&mut self, setting: &str, item: impl Into<toml::Value>) {
        let list = self.settings.entry(setting).or_insert(toml::Value::Array(Vec::new()));
        let item = item.into();
        list.as_array_mut()
            .filter(|it| !it.contains(&item))
            .into_iter()
            .for_each(|it| it.push(item.clone()));
    }

    pub fn suit(&mut self, encoding: Encoding) {
        self.null = encoding.null();
        // Rails gives up on a read after a second.
        if encoding == Encoding::Marshal {
            self.set("hold", "800ms");
        }
    }

    /// Those that it names, the most telling first.
    pub fn tables(&self) -> Vec<String> {
        let declared =
            self.settings.get("depends_on").and_then(toml::Value::as_array).into_iter().flatten();
        let named =
            self.settings.get("table").into_iter().chain(declared.filter_map(|it| it.get("table")));
        let named = named.filter_map(|it| Some(it.as_str()?.to_owned()));
        named
            .chain(self.reads.iter().flat_map(Read::tables))
            .chain(self.whole_tables.iter().cloned())
            .collect()
    }

    pub fn text(&self, db: u32) -> String {
        let comment = |text: &str| format!("# {}", text.replace(char::is_control, " "));
        let mut lines = vec!["[[route]]".to_owned()];
        lines.extend(self.evidence.iter().map(|it| comment(it)));
        lines.push(format!("key = {}", toml::Value::from(&*self.key)));
        lines.extend((db != 0).then(|| format!("db = {db}")));
        lines.push("loader = \"client\"".into());
        let mut with_tables = self.clone();
        for table in &self.whole_tables {
            with_tables.add_to(
                "depends_on",
                toml::Table::from_iter([("table".to_owned(), table.as_str().into())]),
            );
        }
        lines.extend(with_tables.settings.iter().map(|(name, value)| format!("{name} = {value}")));
        if !self.reads.is_empty() {
            lines.push("reads = [".into());
            for read in &self.reads {
                lines.extend(
                    (!read.evidence.is_empty()).then(|| format!("  {}", comment(&read.evidence))),
                );
                lines.push(format!("  {},", toml::Value::from(read.sql())));
            }
            lines.push("]".into());
        }
        lines.push("observe = true".into());
        lines.extend(self.suggests_local.then(|| format!("# local = true    # {LOCAL_ADVICE}")));
        lines.extend(self.null.iter().filter(|_| self.settings.contains_key("table")).map(|it| {
            format!("# absent = {it}    # for a row that does not exist, if the application stores this null for one")
        }));
        lines.join("\n") + "\n"
    }
}
