//! The questions that can be asked of some SQL. Invariant: each is answered on a stack of its own,
//! and no tree of SQL outlives it.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use sqlparser::ast::visit_relations;

use super::catalog::{Catalog, Relation};
use super::dependency::{Dependency, Listing};
use super::model::model::Model;
use super::model::term::{Comparisons, Parameter};
use super::resolve::resolver::resolve;
use super::solve::equalities::Equalities;
use super::solve::joins::Joins;
use super::solve::{indexes, uses};
use super::syntax::{Unreadable, on_large_stack, parse, relation_name};

pub struct Analysed {
    pub dependencies: Vec<Dependency>,
    /// One for each parameter.
    pub comparisons: Vec<Comparisons>,
    /// The columns that the result may show as they are, by table. None is for all of them.
    pub shown: Vec<(String, Option<BTreeSet<String>>)>,
    /// A table that has one row for each key that has a result, if there provably is one.
    pub key_table: Option<Dependency>,
}

/// The relations that `sql` or its views name, and that the catalog has yet to be asked for.
pub fn missing_relations(sql: &str, catalog: &Catalog) -> BTreeSet<String> {
    let search = || {
        let (mut named, mut open) = (BTreeSet::new(), vec![sql]);
        while let Some(sql) = open.pop() {
            let Ok(query) = parse(sql) else { continue };
            let _ = visit_relations(&query, |object| {
                let name = relation_name(object);
                let found = catalog.relations.get(&name);
                if let (true, Some(Some(Relation::View(view)))) = (named.insert(name), found) {
                    open.push(&view.definition);
                }
                ControlFlow::<()>::Continue(())
            });
        }
        named.retain(|name| !catalog.relations.contains_key(name));
        Ok(named)
    };
    on_large_stack(search).unwrap_or_default()
}

/// For SQL whose result is a key's value, or goes into it.
pub fn analyse(
    sql: &str,
    parameters: &[Parameter],
    catalog: &Catalog,
) -> Result<Analysed, Unreadable> {
    on_large_stack(|| {
        let model = resolve(sql, parameters, &[], catalog)?;
        let shown = model.flows.shown().collect();
        let shown =
            model.uses().map(|(row, it)| (it.name.clone(), model.columns_among(row, &shown)));
        Ok(Analysed {
            dependencies: uses::dependencies(&model)?,
            shown: shown.collect(),
            key_table: key_table(&model),
            comparisons: model.comparisons,
        })
    })
}

/// For SQL whose rows are keys. `gives` has the placeholder of each of its columns.
pub fn analyse_keys(
    sql: &str,
    parameters: &[Parameter],
    gives: &[usize],
    catalog: &Catalog,
) -> Result<Vec<Dependency>, Unreadable> {
    on_large_stack(|| {
        let model = resolve(sql, parameters, gives, catalog)?;
        let listing = if model.is_monotone { Listing::NewRows } else { Listing::AnyRows };
        let for_keys = |it| Dependency { listing, shapes_values: false, ..it };
        Ok(uses::dependencies(&model)?.into_iter().map(for_keys).collect())
    })
}

/// For a lookup: each index that it lacks, as the rest of a `CREATE INDEX ON`.
pub fn missing_indexes(sql: &str, parameters: &[Parameter], catalog: &Catalog) -> Vec<String> {
    on_large_stack(|| Ok(indexes::missing(&resolve(sql, parameters, &[], catalog)?)))
        .unwrap_or_default()
}

fn key_table(model: &Model<'_>) -> Option<Dependency> {
    let condition = model.condition.for_row(None, &mut None);
    let joins = Joins::new(model, &Equalities::new(&condition, None).classes());
    let member = joins.members.values().find(|it| {
        it.held.len() == model.parameters.len()
            && it.held.values().all(|(column, _)| column.is_readable)
            && it.table.unique.iter().any(|columns| it.holds_all_of(columns))
    })?;
    let columns: Vec<_> = member.held.values().map(|(column, _)| column.name.clone()).collect();
    Some(Dependency::listing_keys(
        &member.table.name,
        columns.clone(),
        Some(columns.into_iter().collect()),
    ))
}
