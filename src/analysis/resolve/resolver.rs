//! The state of one walk through a query. Invariant: its depth and its work are bounded, however
//! often views and `WITH` queries use one another.

use std::ops::Range;

use sqlparser::ast::Cte;

use super::scope::{Output, Rows, Scope};
use crate::analysis::catalog::{Catalog, Table};
use crate::analysis::model::condition::Condition;
use crate::analysis::model::flow::{Flow, Flows, Mention};
use crate::analysis::model::model::Model;
use crate::analysis::model::term::{Operand, Parameter, Row, Term, Variable};
use crate::analysis::syntax::{DEEPEST, Unreadable, parse};

const MOST_USES: usize = 256;
const MOST_STEPS: usize = 500_000;

pub struct Resolver<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) model: Model<'a>,
    /// What holds everywhere, such as that a `coalesce` equals one of its arguments.
    pub(super) truths: Vec<Condition>,
    /// The row of each column that has been named so far.
    pub(super) named_rows: Vec<Row>,
    /// The `WITH` queries that are being written out, and whether each has used itself.
    pub(super) open_queries: Vec<(*const Cte, bool)>,
    depth: usize,
    steps: usize,
}

/// What the expressions of one clause hold.
#[derive(Default)]
pub struct Clause {
    /// The rows of the `FROM` that it belongs to.
    pub from: Range<Row>,
    pub mentions: Vec<Mention>,
    pub subqueries: Vec<Condition>,
    /// Those in an aggregate's arguments, which run for each row and not for each result.
    pub aggregated: Vec<Condition>,
    pub has_aggregate: bool,
    pub returns_set: bool,
    /// For each window, what it is partitioned by, and the window that it builds on.
    pub windows: Vec<(Vec<Operand>, Option<String>)>,
}

/// A result's column, before it has a row.
pub struct Computed {
    pub name: Option<String>,
    pub term: Option<Term>,
    pub mentions: Vec<Mention>,
}

impl From<&Output> for Computed {
    fn from(column: &Output) -> Self {
        let mentions = vec![(column.variable, Flow::Same)];
        Self { name: column.name.clone(), term: column.term.clone(), mentions }
    }
}

/// `gives` has the parameter that each of the result's first columns is taken to equal.
pub fn resolve<'a>(
    sql: &str,
    parameters: &'a [Parameter],
    gives: &[usize],
    catalog: &'a Catalog,
) -> Result<Model<'a>, Unreadable> {
    let model = Model {
        parameters,
        rows: Vec::new(),
        condition: Condition::TRUE,
        flows: Flows::default(),
        comparisons: vec![Default::default(); parameters.len()],
        is_monotone: true,
    };
    let (truths, named_rows, open_queries) = Default::default();
    let mut resolver =
        Resolver { catalog, model, truths, named_rows, open_queries, depth: 0, steps: 0 };
    let result = resolver.query(&*parse(sql)?, Scope::Top)?;
    resolver.model.flows.give(result.variables());
    let mut parts = vec![result.condition];
    for (column, at) in result.columns.into_iter().zip(gives) {
        parts.extend(resolver.equal(column.term, resolver.parameter(*at)));
    }
    parts.append(&mut resolver.truths);
    Ok(Model { condition: Condition::All(parts), ..resolver.model })
}

impl<'a> Resolver<'a> {
    /// Every step into a part of the query goes through here.
    pub(super) fn deeper<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Unreadable>,
    ) -> Result<T, Unreadable> {
        self.spend(1)?;
        self.depth += 1;
        let outcome = if self.depth > DEEPEST { Err(Unreadable::TooLarge) } else { work(self) };
        self.depth -= 1;
        outcome
    }

    pub(super) fn spend(&mut self, steps: usize) -> Result<(), Unreadable> {
        self.steps += steps;
        if self.steps > MOST_STEPS { Err(Unreadable::TooLarge) } else { Ok(()) }
    }

    pub(super) fn next_row(&self) -> Row {
        self.model.rows.len()
    }

    pub(super) fn new_row(&mut self) -> Row {
        self.model.rows.push(None);
        self.next_row() - 1
    }

    pub(super) fn new_use(&mut self, table: &'a Table) -> Result<Row, Unreadable> {
        self.model.rows.push(Some(table));
        (self.model.uses().count() <= MOST_USES)
            .then_some(self.next_row() - 1)
            .ok_or(Unreadable::TooLarge)
    }

    pub(super) fn parameter(&self, at: usize) -> Option<Term> {
        let compared_as = self.model.parameters.get(at)?.compared_as.clone();
        Some(Term::new(Variable::Parameter(at), compared_as, true))
    }

    /// These decide which rows there are.
    pub(super) fn test(&mut self, mentions: &mut Vec<Mention>) {
        self.model.flows.test(mentions.drain(..).map(|(variable, _)| variable));
    }

    /// Makes a result of `columns`, wherever `parts` hold. `barrier` is asked of each column's source.
    pub(super) fn result(
        &mut self,
        mut parts: Vec<Condition>,
        columns: Vec<Computed>,
        barrier: impl Fn(Operand) -> Option<&'static str>,
    ) -> Result<Rows, Unreadable> {
        self.spend(columns.len())?;
        let (row, mut outputs) = (self.new_row(), Vec::new());
        for (at, Computed { name, term, mentions }) in columns.into_iter().enumerate() {
            let (column, term) = (Variable::Column(row, at), term.filter(|it| !it.is_loose));
            self.model.flows.define(column, mentions);
            parts.extend(term.as_ref().map(|Term { operand: source, .. }| Condition::Gives {
                column,
                source: *source,
                barrier: barrier(*source),
            }));
            let term = term.map(|it| Term::new(column, it.compared_as, it.is_never_null));
            outputs.push(Output { name, variable: column, term });
        }
        Ok(Rows { columns: outputs, condition: Condition::All(parts) })
    }

    /// The same columns, behind a barrier.
    pub(super) fn behind(&mut self, barrier: &'static str, rows: Rows) -> Result<Rows, Unreadable> {
        self.model.is_monotone = false;
        let columns = rows.columns.iter().map(Computed::from).collect();
        self.result(vec![rows.condition], columns, |_| Some(barrier))
    }

    /// A value that is one of `terms`.
    pub(super) fn one_of(&mut self, terms: Option<Vec<Term>>) -> Option<Term> {
        let terms = terms.filter(|all| all.iter().all(|it| !it.is_loose))?;
        let mut types = terms.iter().map(|it| &it.compared_as);
        let first = types.next()?.clone();
        let compared_as = types.try_fold(first, |united, next| united.unite(next))?;
        let column = Variable::Column(self.new_row(), 0);
        let gives = |it: &Term| Condition::Gives { column, source: it.operand, barrier: None };
        self.truths.push(Condition::Any(terms.iter().map(gives).collect()));
        Some(Term::new(column, compared_as, terms.iter().any(|it| it.is_never_null)))
    }
}
