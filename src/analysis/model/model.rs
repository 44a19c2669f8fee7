//! One query, with its views and `WITH` queries written out wherever they are used.

use std::collections::BTreeSet;

use super::condition::Condition;
use super::flow::Flows;
use super::term::{Comparisons, Parameter, Row, Variable};
use crate::analysis::catalog::{Column, Table};

pub struct Model<'a> {
    pub parameters: &'a [Parameter],
    /// For each `Row`, its table, unless it is a subquery's result.
    pub rows: Vec<Option<&'a Table>>,
    pub condition: Condition,
    pub flows: Flows,
    /// One for each parameter.
    pub comparisons: Vec<Comparisons>,
    /// Whether its results can only grow with a new row, and only shrink with a lost one.
    pub is_monotone: bool,
}

impl<'a> Model<'a> {
    pub fn uses(&self) -> impl Iterator<Item = (Row, &'a Table)> {
        self.rows.iter().enumerate().filter_map(|(row, table)| Some((row, (*table)?)))
    }

    /// Nothing unless it is a table's column.
    pub fn column(&self, variable: Variable) -> Option<&'a Column> {
        let Variable::Column(row, at) = variable else { return None };
        self.rows[row]?.columns.get(at)
    }

    /// The names of one row's columns among `variables`. None if that is all that it may ever have.
    pub fn columns_among(
        &self,
        row: Row,
        variables: &BTreeSet<Variable>,
    ) -> Option<BTreeSet<String>> {
        let own = variables.range(Variable::Column(row, 0)..Variable::Column(row + 1, 0));
        let names = own.filter_map(|it| Some(self.column(*it)?.name.clone()));
        (!variables.contains(&Variable::Whole(row))).then(|| names.collect())
    }
}
