//! Gives each use of a table its dependencies: one for each way through the query's `OR`s.
//!
//! Invariant: an `OR` that there is no time to look into is taken to be true.

use std::collections::BTreeSet;

use super::equalities::Equalities;
use super::joins::Joins;
use super::path::{Allowed, Path};
use crate::analysis::catalog::Table;
use crate::analysis::dependency::{Dependency, Gap, merge};
use crate::analysis::model::model::Model;
use crate::analysis::model::term::Row;
use crate::analysis::syntax::Unreadable;

/// For one use.
const MOST_BRANCHES: usize = 256;
/// For all uses: the size of the condition, and the square of the number of uses, for each branch.
const MOST_WORK: usize = 30_000_000;

struct Use<'a, 'm> {
    model: &'a Model<'m>,
    row: Row,
    table: &'m Table,
    read: Option<BTreeSet<String>>,
    barrier: Option<&'static str>,
}

pub fn dependencies(model: &Model<'_>) -> Result<Vec<Dependency>, Unreadable> {
    let (read, uses, mut found) = (model.flows.read(), model.uses().count(), Vec::new());
    let work_for_one = uses * (model.condition.size() + uses * uses);
    let branches = MOST_BRANCHES.min(MOST_WORK / work_for_one.max(1));
    for (row, table) in model.uses() {
        let mut barrier = None;
        let condition = model.condition.for_row(Some(row), &mut barrier);
        let this = Use { model, row, table, read: model.columns_among(row, &read), barrier };
        let mut branches_left = branches.checked_sub(1).ok_or(Unreadable::TooLarge)?;
        found.extend(merge(this.reach(Equalities::new(&condition, Some(row)), &mut branches_left)));
    }
    Ok(merge(found))
}

impl Use<'_, '_> {
    fn reach(&self, mut known: Equalities<'_>, branches_left: &mut usize) -> Vec<Dependency> {
        let placeholders = self.model.parameters.len();
        let joins = Joins::new(self.model, &known.classes());
        let path = Path::best(&joins, self.row, placeholders);
        let is_exact =
            placeholders == 0 || path.as_ref().is_some_and(|it| it.gives_all(placeholders));
        if let Some(branches) =
            known.take_choice().filter(|it| !is_exact && it.len() <= *branches_left)
        {
            *branches_left -= branches.len();
            let reach = |branch| self.reach(known.clone().and(branch), branches_left);
            return branches.iter().flat_map(reach).collect();
        }
        match path {
            Some(path) => path.dependencies(self.read.clone()),
            None => {
                let all =
                    Dependency::on_every_key(&self.table.name, placeholders, self.gap(&joins));
                vec![Dependency { read: self.read.clone(), ..all }]
            }
        }
    }

    fn gap(&self, joins: &Joins<'_>) -> Gap {
        let Model { parameters, comparisons, .. } = self.model;
        let forbidden = Path::search(joins, self.row, parameters.len(), Allowed::Any);
        if let Some(table) = forbidden.and_then(|it| it.unreadable_table()) {
            return Gap::new(
                format!("finding its keys takes a lookup in {table}, which the role may not read"),
                format!("grant the role SELECT on {table}"),
            );
        }
        let untied = parameters.iter().zip(comparisons).filter(|(_, seen)| !seen.is_tied);
        let loose = untied.filter_map(|(it, seen)| Some((&it.name, seen.loose.as_ref()?))).next();
        match (loose, self.barrier) {
            (Some((name, place)), _) if place.to_lowercase().contains("lower(") => Gap::new(
                format!("{{{name}}} is compared in lower case, in {place}"),
                format!("set params.{name} = {{ case = \"insensitive\" }}"),
            ),
            (Some((name, place)), _) => Gap::new(
                format!("{{{name}}} does not have to equal a plain column, in {place}"),
                "have the SQL compare the two with no operator, function or other cast, as in column = $1",
            ),
            (None, Some(barrier)) if comparisons.iter().any(|it| it.is_tied) => Gap::new(
                format!(
                    "it is read under {barrier}, where one row can change the result for any key"
                ),
                "compare it with the placeholders inside that subquery",
            ),
            _ => Gap::new(
                "no chain of equalities ties all of its rows to a placeholder",
                "join it by = to a placeholder, or to a table that has one, on each side of any OR",
            ),
        }
    }
}
