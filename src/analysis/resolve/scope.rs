//! What a name can stand for at one place in a query.
//!
//! Invariant: a name that might belong to a source whose columns are not all known gives no term.

use sqlparser::ast::{Cte, TableAlias, With};

use crate::analysis::model::condition::Condition;
use crate::analysis::model::flow::{Flow, Mention};
use crate::analysis::model::term::{Term, Variable};
use crate::analysis::syntax::{Unreadable, name};

const SYSTEM_COLUMNS: [&str; 6] = ["tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

/// A column of a table or of a query's result.
#[derive(Clone)]
pub struct Output {
    /// None if it is not known, and then it may stand for several columns.
    pub name: Option<String>,
    pub variable: Variable,
    pub term: Option<Term>,
}

/// A table, or a query's result.
pub struct Rows {
    pub columns: Vec<Output>,
    pub condition: Condition,
}

/// Something in `FROM` that has a name.
#[derive(Clone)]
pub struct Source {
    pub alias: Option<String>,
    pub columns: Vec<Output>,
    /// What its whole row is made of.
    pub whole: Vec<Variable>,
}

/// Some of one `FROM` clause.
#[derive(Clone, Default)]
pub struct Level {
    pub sources: Vec<Source>,
    /// As `*` lists them.
    pub columns: Vec<Output>,
}

#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Top,
    Columns(&'a Level, &'a Scope<'a>),
    /// With how many of its queries can be seen.
    With(&'a With, usize, &'a Scope<'a>),
}

impl Rows {
    pub fn variables(&self) -> Vec<Variable> {
        self.columns.iter().map(|it| it.variable).collect()
    }
}

/// A column with no name may stand for several, so the names may be more than the columns, or fewer.
pub fn rename(columns: &mut Vec<Output>, names: impl IntoIterator<Item = String>) {
    let mut several = None;
    for (at, name) in names.into_iter().enumerate() {
        let unknown = columns.get(at).filter(|it| it.name.is_none());
        several = unknown.map(|it| Output { term: None, ..it.clone() }).or(several);
        if at == columns.len() {
            columns.extend(several.clone());
        }
        columns.get_mut(at).into_iter().for_each(|it| it.name = Some(name.clone()));
    }
    columns.extend(several);
}

pub fn column_aliases(alias: &TableAlias) -> impl Iterator<Item = String> {
    alias.columns.iter().map(|it| name(&it.name))
}

pub fn named<'a>(columns: &'a [Output], name: &str) -> Option<&'a Output> {
    columns.iter().find(|it| it.name.as_deref() == Some(name))
}

pub fn unnamed(columns: &[Output]) -> impl Iterator<Item = Variable> {
    columns.iter().filter(|it| it.name.is_none()).map(|it| it.variable)
}

impl Level {
    pub fn of(source: Source) -> Self {
        Self { columns: source.columns.clone(), sources: vec![source] }
    }

    pub fn append(&mut self, mut other: Self) {
        self.sources.append(&mut other.sources);
        self.columns.append(&mut other.columns);
    }

    /// An outer join may put NULLs in its place.
    pub fn make_nullable(&mut self) {
        let qualified = self.sources.iter_mut().flat_map(|it| &mut it.columns);
        let terms = self.columns.iter_mut().chain(qualified).filter_map(|it| it.term.as_mut());
        terms.for_each(|term| term.is_never_null = false);
    }
}

impl<'a> Scope<'a> {
    fn chain(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |scope| match scope {
            Self::Top => None,
            Self::Columns(_, outer) | Self::With(_, _, outer) => Some(**outer),
        })
    }

    fn levels(self) -> impl Iterator<Item = &'a Level> {
        self.chain()
            .filter_map(|it| if let Self::Columns(level, _) = it { Some(level) } else { None })
    }

    /// The `WITH` query of that name, and what it can see.
    pub fn with_query(self, wanted: &str) -> Option<(&'a Cte, Self)> {
        self.chain().find_map(|scope| {
            let Self::With(with, visible, outer) = scope else { return None };
            let queries = &with.cte_tables;
            let at = queries[..visible].iter().position(|it| name(&it.alias.name) == wanted)?;
            let seen = if with.recursive { queries.len() } else { at };
            Some((&queries[at], Self::With(with, seen, outer)))
        })
    }

    /// `qualifier` is an alias, or a schema and a table.
    pub fn source(self, qualifier: &[String]) -> Result<&'a Source, Unreadable> {
        let is_named = |it: &&Source| it.alias.as_ref() == qualifier.last();
        let mut levels = self.levels().map(|it| Vec::from_iter(it.sources.iter().filter(is_named)));
        let nearest = levels.find(|it| !it.is_empty()).unwrap_or_default();
        match nearest[..] {
            [source] if qualifier.len() == 1 || levels.all(|it| it.is_empty()) => Ok(source),
            _ => Err(Unreadable::Unsupported("a table's name that snowshed cannot resolve")),
        }
    }

    /// Adds to `mentions` the nearest column of that name, if there is one.
    pub fn column_if_any(self, column: &str, mentions: &mut Vec<Mention>) {
        let found = self.levels().find_map(|level| named(&level.columns, column));
        mentions.extend(found.map(|it| (it.variable, Flow::Computed)));
    }

    /// Adds to `mentions` all that `column` may stand for.
    pub fn column(self, column: &str, mentions: &mut Vec<Mention>) -> Option<Term> {
        let before = mentions.len();
        for level in self.levels() {
            if let Some(found) = named(&level.columns, column) {
                let is_certain = mentions.len() == before;
                mentions.push((found.variable, Flow::Computed));
                return found.term.clone().filter(|_| is_certain);
            }
            mentions.extend(unnamed(&level.columns).map(|it| (it, Flow::Computed)));
        }
        if let Ok(source) = self.source(&[column.into()]) {
            mentions.extend(source.whole.iter().map(|it| (*it, Flow::InRow)));
        } else if mentions.len() == before || SYSTEM_COLUMNS.contains(&column) {
            let rows = self.levels().flat_map(|it| &it.sources).flat_map(|it| &it.whole);
            mentions.extend(rows.map(|it| (*it, Flow::Computed)));
        }
        None
    }
}

impl Source {
    /// Whether the names of all its columns are known.
    pub fn is_closed(&self) -> bool {
        unnamed(&self.columns).next().is_none()
    }

    /// A name that is no column may be a function of the row.
    pub fn column(&self, column: &str, mentions: &mut Vec<Mention>) -> Option<Term> {
        let Some(found) = named(&self.columns, column) else {
            let is_column = SYSTEM_COLUMNS.contains(&column) || !self.is_closed();
            let flow = if is_column { Flow::Computed } else { Flow::InRow };
            mentions.extend(self.whole.iter().map(|it| (*it, flow)));
            return None;
        };
        mentions.push((found.variable, Flow::Computed));
        found.term.clone()
    }
}
