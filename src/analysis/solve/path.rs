//! Finds the chain of joins from a changed row to the placeholders, and writes its lookup.
//!
//! Invariant: each table on a chain is followed by the rest of that same chain. A lookup sees a later
//! snapshot than its change, and a row that has left the chain by then is found by its own change.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::joins::{Joins, Member, Side};
use crate::analysis::catalog::quoted;
use crate::analysis::dependency::{Dependency, Reach};
use crate::analysis::model::term::{Form, Row};

/// It starts at the changed row.
pub struct Path<'a, 'm>(Vec<&'a Member<'m>>);

/// Which joins a search may take.
#[derive(Clone, Copy, PartialEq)]
pub enum Allowed {
    /// Those by columns whose old values are in the log.
    Logged,
    Readable,
    Any,
}

impl<'a, 'm> Path<'a, 'm> {
    /// Nothing if no placeholder can be reached.
    pub fn best(joins: &'a Joins<'m>, row: Row, placeholders: usize) -> Option<Self> {
        let paths = [Allowed::Readable, Allowed::Logged]
            .map(|allowed| Self::search(joins, row, placeholders, allowed));
        paths.into_iter().flatten().max_by_key(|it| rank(it.0[it.0.len() - 1], placeholders))
    }

    pub fn search(
        joins: &'a Joins<'m>,
        row: Row,
        placeholders: usize,
        allowed: Allowed,
    ) -> Option<Self> {
        let start = joins.members.get(&row)?;
        let (mut open, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::from([row]));
        let mut best = vec![start];
        while let Some(path) = open.pop_front() {
            let last = path[path.len() - 1];
            if rank(last, placeholders) > rank(best[best.len() - 1], placeholders)
                && last.held.keys().any(|at| !start.held.contains_key(at))
            {
                best.clone_from(&path);
            }
            for (row, next) in &joins.members {
                if !seen.contains(row) && allowed.lets_join(last, next) {
                    seen.insert(*row);
                    open.push_back([&path[..], &[next]].concat());
                }
            }
        }
        (!best[best.len() - 1].held.is_empty()).then_some(Self(best))
    }

    pub fn gives_all(&self, placeholders: usize) -> bool {
        (0..placeholders).all(|at| self.0.iter().any(|it| it.held.contains_key(&at)))
    }

    /// The first table on the way that the role may not read.
    pub fn unreadable_table(&self) -> Option<&'m str> {
        self.0[1..].iter().find(|it| !is_readable(it)).map(|it| &*it.table.name)
    }

    /// One for the changed row, which reads `read`, and one for each table on the way.
    pub fn dependencies(&self, read: Option<BTreeSet<String>>) -> Vec<Dependency> {
        let on_the_way = (1..self.0.len()).map(|at| {
            let joined_by = self.0[at].sides.values().map(|it| it.column.name.clone());
            Dependency { read: Some(joined_by.collect()), ..dependency(&self.0[at..]) }
        });
        std::iter::once(Dependency { read, ..dependency(&self.0) }).chain(on_the_way).collect()
    }
}

impl Allowed {
    fn lets_join(self, from: &Member<'_>, to: &Member<'_>) -> bool {
        let pairs = from.join_from_log(to);
        !pairs.is_empty()
            && (self == Self::Any || is_readable(to))
            && (self != Self::Logged || pairs.iter().all(|(own, _)| own.column.is_in_identity))
    }
}

fn is_readable(member: &Member<'_>) -> bool {
    member.sides.values().all(|it| it.column.is_readable)
}

/// Chains lead towards a higher rank, so no two tables look each other up.
fn rank(member: &Member<'_>, placeholders: usize) -> (u8, usize, Option<Reverse<usize>>) {
    let (count, first) = (member.held.len(), member.held.keys().next().copied().map(Reverse));
    match member.holds_all_of(&member.table.primary_key) {
        _ if count == placeholders => (2, count, first),
        is_one_row => (u8::from(is_one_row), count, first),
    }
}

fn dependency(path: &[&Member<'_>]) -> Dependency {
    let (changed, joined) = (path[0], &path[1..]);
    if joined.is_empty() {
        let (held, columns) =
            changed.held.iter().map(|(at, (it, _))| (*at, it.name.clone())).unzip();
        return Dependency::new(&changed.table.name, columns, Reach::Placeholders(held));
    }
    let mut columns = Vec::<String>::new();
    let mut value = |step: usize, name: &String| match step {
        0 if let Some(at) = columns.iter().position(|it| it == name) => format!("${}", at + 1),
        0 => {
            columns.push(name.clone());
            format!("${}", columns.len())
        }
        _ => format!("t{step}.{}", quoted(name)),
    };
    let mut conditions = Vec::new();
    for (step, pair) in path.windows(2).enumerate() {
        let pairs =
            if step == 0 { changed.join_from_log(pair[1]) } else { pair[0].join_to(pair[1]) };
        for (from, to) in pairs {
            let from = in_form(from, value(step, &from.column.name));
            conditions.push(format!("{} = {from}", in_form(to, value(step + 1, &to.column.name))));
        }
    }
    let mut given = BTreeMap::new();
    for (step, member) in path.iter().enumerate().rev() {
        for (at, (column, _)) in
            member.held.iter().filter(|(_, it)| step > 0 || it.0.is_in_identity)
        {
            given.entry(*at).or_insert_with(|| value(step, &column.name));
        }
    }
    let tables: Vec<_> =
        joined.iter().zip(1..).map(|(it, n)| format!("{} t{n}", it.table.name)).collect();
    let (gives, given): (Vec<_>, Vec<_>) = given.into_iter().unzip();
    let sql = format!(
        "select {} from {} where {}",
        given.join(", "),
        tables.join(", "),
        conditions.join(" and ")
    );
    Dependency::new(&changed.table.name, columns, Reach::Lookup { sql, gives: Some(gives) })
}

fn in_form(side: Side<'_>, value: String) -> String {
    match side.form {
        Form::Plain => value,
        Form::AsText => format!("{value}::text"),
        Form::Lowered => format!("lower({value}::text)"),
    }
}
