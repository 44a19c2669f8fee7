//! Finds the tables that a lookup would read whole, for want of an index.

use std::collections::BTreeSet;

use super::equalities::Equalities;
use super::joins::{Joins, Member, Side};
use crate::analysis::catalog::quoted;
use crate::analysis::model::model::Model;
use crate::analysis::model::term::Form;

/// Each is the rest of a `CREATE INDEX ON`. Only tables that are reached by equalities are judged.
pub fn missing(model: &Model<'_>) -> Vec<String> {
    let condition = model.condition.for_row(None, &mut None);
    let joins = Joins::new(model, &Equalities::new(&condition, None).classes());
    let classes = 0..joins.has_parameter.len();
    let mut known: BTreeSet<_> = classes.filter(|it| joins.has_parameter[*it]).collect();
    let (mut left, mut missing) = (Vec::from_iter(joins.members.values()), Vec::new());
    loop {
        let ways_in = |member: &Member<'_>| -> Vec<(String, bool)> {
            let sides = member.sides.iter().filter(|(class, _)| known.contains(class));
            sides.map(|(_, side)| index_on(side)).collect()
        };
        let indexed = left.iter().position(|it| ways_in(it).iter().any(|(_, is_there)| *is_there));
        let Some(at) = indexed.or_else(|| left.iter().position(|it| !ways_in(it).is_empty()))
        else {
            return missing;
        };
        let member = left.remove(at);
        if indexed.is_none() {
            let columns: Vec<_> = ways_in(member).into_iter().map(|(column, _)| column).collect();
            missing.push(format!("{} ({})", member.table.name, columns.join(", ")));
        }
        known.extend(member.sides.keys());
    }
}

/// What an index would start with, and whether there is one. One on a cast cannot be seen.
fn index_on(Side { column, form }: &Side<'_>) -> (String, bool) {
    let name = quoted(&column.name);
    match form {
        Form::Plain => (name, column.is_indexed),
        Form::Lowered => (format!("lower({name})"), column.is_indexed_in_lower_case),
        Form::AsText => (name, true),
    }
}
