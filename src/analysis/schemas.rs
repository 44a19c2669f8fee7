//! Finds the relations that some SQL names with no schema, and gives them one.
//!
//! Invariant: the name of a `WITH` query is never taken for a relation's.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;

use sqlparser::ast::{
    Ident, ObjectName, ObjectNamePart, Query, Visit, Visitor, visit_relations_mut,
};

use super::syntax::{name, name_parts, on_large_stack, parse};

#[derive(Default)]
struct Names {
    relations: BTreeSet<String>,
    with_queries: BTreeSet<String>,
}

impl Visitor for Names {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        self.with_queries
            .extend(query.with.iter().flat_map(|it| &it.cte_tables).map(|it| name(&it.alias.name)));
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, relation: &ObjectName) -> ControlFlow<()> {
        self.relations.extend(bare_name(relation));
        ControlFlow::Continue(())
    }
}

fn bare_name(relation: &ObjectName) -> Option<String> {
    <[String; 1]>::try_from(name_parts(relation)).ok().map(|[name]| name)
}

/// None at all if it cannot be parsed.
pub fn bare_relations(sql: &str) -> BTreeSet<String> {
    let search = || {
        let mut names = Names::default();
        let _ = parse(sql)?.visit(&mut names);
        Ok(&names.relations - &names.with_queries)
    };
    on_large_stack(search).unwrap_or_default()
}

/// `schemas` has one for each of some `bare_relations`.
pub fn with_schemas(sql: &str, schemas: &HashMap<String, String>) -> Option<String> {
    let rewrite = || {
        let mut query = parse(sql)?;
        let _ = visit_relations_mut(&mut query, |relation| {
            if let Some(schema) = bare_name(relation).and_then(|it| schemas.get(&it)) {
                relation.0.insert(0, ObjectNamePart::Identifier(Ident::with_quote('"', schema)));
            }
            ControlFlow::<()>::Continue(())
        });
        Ok(query.to_string())
    };
    on_large_stack(rewrite).ok()
}
