//! Reads sets of equal operands as a graph of tables: which hold a placeholder, and which join.

use std::collections::BTreeMap;

use crate::analysis::catalog::{Column, Table};
use crate::analysis::model::model::Model;
use crate::analysis::model::term::{Form, Operand, Row, Variable};

/// A table's column, as it stands in an equality.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub column: &'a Column,
    pub form: Form,
}

/// One use of a table.
pub struct Member<'a> {
    pub table: &'a Table,
    /// Its column in each class where it has one, by the class's number.
    pub sides: BTreeMap<usize, Side<'a>>,
    /// The column that holds each placeholder, and the class by which it does.
    pub held: BTreeMap<usize, (&'a Column, usize)>,
}

pub struct Joins<'a> {
    pub members: BTreeMap<Row, Member<'a>>,
    /// For each class, whether a parameter is in it.
    pub has_parameter: Vec<bool>,
}

impl<'a> Joins<'a> {
    pub fn new(model: &Model<'a>, classes: &[Vec<Operand>]) -> Self {
        let (mut members, mut has_parameter) = (BTreeMap::<Row, Member<'a>>::new(), Vec::new());
        for (number, class) in classes.iter().enumerate() {
            let is_spelt_alike =
                |form, at: usize| form != Form::Lowered || model.parameters[at].is_caseless();
            let parameter = |it: &Operand| match it.variable {
                Variable::Parameter(at) if is_spelt_alike(it.form, at) => Some(at),
                _ => None,
            };
            let parameters: Vec<_> = class.iter().filter_map(parameter).collect();
            has_parameter.push(!parameters.is_empty());
            for &Operand { variable, form } in class {
                let Some((row, column)) = variable.row().zip(model.column(variable)) else {
                    continue;
                };
                let Some(table) = model.rows[row] else { continue };
                let new = || Member { table, sides: BTreeMap::new(), held: BTreeMap::new() };
                let member = members.entry(row).or_insert_with(new);
                // Of two columns that are equal, the better is one whose old value is in the log.
                let is_better = |known: &Column| column.is_in_identity && !known.is_in_identity;
                if member.sides.get(&number).is_none_or(|it| is_better(it.column)) {
                    member.sides.insert(number, Side { column, form });
                }
                for at in &parameters {
                    if is_spelt_alike(form, *at)
                        && member.held.get(at).is_none_or(|(it, _)| is_better(it))
                    {
                        member.held.insert(*at, (column, number));
                    }
                }
            }
        }
        Self { members, has_parameter }
    }
}

impl<'a> Member<'a> {
    pub fn holds_all_of(&self, columns: &[String]) -> bool {
        !columns.is_empty()
            && columns.iter().all(|name| self.held.values().any(|(it, _)| it.name == *name))
    }

    /// The pairs of its own and the other's columns by which a lookup gets from it to `other`.
    /// Two tables that only hold the same placeholder are not joined.
    pub fn join_to(&self, other: &Self) -> Vec<(Side<'a>, Side<'a>)> {
        let shared = || self.sides.iter().filter(|(class, _)| other.sides.contains_key(class));
        let is_held = |class: &usize| self.held.values().any(|(_, it)| it == class);
        if shared().all(|(class, _)| is_held(class)) {
            return Vec::new();
        }
        shared().map(|(class, own)| (*own, other.sides[class])).collect()
    }

    /// The same for a changed row. Its identity finds as few rows as more columns would, and is in the log.
    pub fn join_from_log(&self, other: &Self) -> Vec<(Side<'a>, Side<'a>)> {
        let mut pairs = self.join_to(other);
        let mut identity = self.table.columns.iter().filter(|it| it.is_in_identity).peekable();
        if identity.peek().is_some()
            && identity.all(|it| pairs.iter().any(|(own, _)| own.column.name == it.name))
        {
            pairs.retain(|(own, _)| own.column.is_in_identity);
        }
        pairs
    }
}
