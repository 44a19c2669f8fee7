//! Reads settings out of one TOML table, collecting faults instead of stopping at the first.
//!
//! Invariants: a key that nobody asked for is a fault, so no setting is accepted and ignored.
//! No fault quotes a line of the file, which may hold a password.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;

use toml::de::{DeTable, DeValue};

/// A piece of TOML and the faults found in it so far.
pub struct Document<'a> {
    /// The file's path; none for settings that came from flags.
    path: Option<String>,
    text: &'a str,
    line_ends: Vec<usize>,
    faults: RefCell<Vec<(usize, String)>>,
}

impl<'a> Document<'a> {
    pub fn new(path: Option<String>, text: &'a str) -> Self {
        let line_ends = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
        Self { path, text, line_ends, faults: RefCell::default() }
    }

    pub fn root(&'a self) -> Result<Section<'a>, String> {
        match DeTable::parse(self.text) {
            Ok(table) => Ok(Section::new(self, "the top level", 0, table.into_inner())),
            Err(error) => {
                let at = error.span().map_or(0, |span| span.start);
                Err(format!("{}this is not valid TOML: {}", self.place(at), error.message()))
            }
        }
    }

    /// The faults, in the order of the file.
    pub fn faults(&self) -> Vec<String> {
        let mut faults = self.faults.take();
        faults.sort();
        faults.into_iter().map(|(at, message)| self.place(at) + &message).collect()
    }

    fn place(&self, offset: usize) -> String {
        let line = 1 + self.line_ends.partition_point(|end| *end < offset);
        self.path.as_ref().map_or_else(String::new, |path| format!("{path}, line {line}: "))
    }
}

/// Where a table and each of its settings stand in the file, in the words that open a fault.
#[derive(Debug)]
pub struct Places {
    table: String,
    settings: BTreeMap<String, String>,
}

impl Places {
    /// The table's own, if it lacks the setting.
    pub fn of(&self, setting: &str) -> &str {
        self.settings.get(setting).unwrap_or(&self.table)
    }
}

pub struct Section<'a> {
    document: &'a Document<'a>,
    /// What to call this table in a message.
    pub name: &'static str,
    start: usize,
    table: DeTable<'a>,
    asked: Vec<String>,
}

impl<'a> Section<'a> {
    fn new(
        document: &'a Document<'a>,
        name: &'static str,
        start: usize,
        table: DeTable<'a>,
    ) -> Self {
        Self { document, name, start, table, asked: Vec::new() }
    }

    pub fn has(&self, key: &str) -> bool {
        self.table.contains_key(key)
    }

    pub fn places(&self) -> Places {
        let keys = self.table.keys();
        let settings =
            keys.map(|key| (key.get_ref().to_string(), self.document.place(key.span().start)));
        Places { table: self.document.place(self.start), settings: settings.collect() }
    }

    /// The setting, if it is there and `read` accepts it.
    pub fn get<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&DeValue<'a>) -> Result<T, String>,
    ) -> Option<T> {
        self.asked.push(key.to_owned());
        let value = self.table.get(key)?.get_ref();
        read(value).map_err(|why| self.fault(key, format_args!("`{key}`: {why}"))).ok()
    }

    /// A table inside this one; an empty one if it is missing.
    pub fn section(&mut self, key: &str, name: &'static str) -> Self {
        let table = self.get(key, |value| {
            value.as_table().cloned().ok_or_else(|| "expected a table of settings".to_owned())
        });
        Self::new(self.document, name, self.offset(key), table.unwrap_or_default())
    }

    pub fn sections(&mut self, key: &str, name: &'static str) -> Vec<Self> {
        let document = self.document;
        let sections = self.get(key, |value| {
            let items = value.as_array().and_then(|items| {
                let section = |item: &toml::Spanned<DeValue<'a>>| {
                    let table = item.get_ref().as_table()?.clone();
                    Some(Self::new(document, name, item.span().start, table))
                };
                items.iter().map(section).collect()
            });
            items.ok_or_else(|| match key {
                "depends_on" => {
                    r#"expected a list such as [{ table = "reviews", columns = ["product_id"] }]"#
                        .into()
                }
                _ => format!("expected a list of tables: [[{key}]], or [{{ ... }}]"),
            })
        });
        sections.unwrap_or_default()
    }

    /// Reports a fault at the line of `key`, or at this table's if it has no such key.
    pub fn fault(&self, key: &str, message: impl Display) {
        self.document.faults.borrow_mut().push((self.offset(key), message.to_string()));
    }

    /// After a fault that makes the remaining keys meaningless: reports only those that look like
    /// one of `vital`, misspelt.
    pub fn abandon(mut self, vital: &[&str]) {
        for key in std::mem::take(&mut self.table).keys() {
            let (shown, at) = (key.get_ref().escape_debug(), key.span().start);
            let is_near =
                |known: &&&str| strsim::osa_distance(known, &key.get_ref().to_lowercase()) <= 1;
            if let Some(meant) = vital
                .iter()
                .find(is_near)
                .filter(|meant| key.get_ref() != **meant && key.get_ref() != "keys")
            {
                self.document
                    .faults
                    .borrow_mut()
                    .push((at, format!("`{shown}` is not a setting; did you mean `{meant}`?")));
            }
        }
    }

    fn offset(&self, key: &str) -> usize {
        self.table.get_key_value(key).map_or(self.start, |(key, _)| key.span().start)
    }
}

impl Drop for Section<'_> {
    fn drop(&mut self) {
        for key in self.table.keys().map(|key| key.get_ref().as_ref()) {
            if self.asked.iter().any(|asked| asked == key) {
                continue;
            }
            let distance = |known: &&String| strsim::osa_distance(known, &key.to_lowercase());
            let remedy = match self.asked.iter().min_by_key(distance) {
                Some(nearest) if distance(&nearest) <= 2 => format!("did you mean `{nearest}`?"),
                Some(_) => format!("it takes {}", self.asked.join(", ")),
                None => "remove it".to_owned(),
            };
            let shown = key.escape_debug();
            self.fault(key, format_args!("`{shown}` does not belong in {}; {remedy}", self.name));
        }
    }
}
