//! Resolves a condition that must be true, as in `WHERE`.
//!
//! Invariant: only what is joined by `AND` and `OR` counts, so nothing under a `NOT` ever narrows it.

use sqlparser::ast::{BinaryOperator, Expr, Function, FunctionArguments, InTarget, Query};

use super::resolver::{Clause, Resolver};
use super::scope::Scope;
use crate::analysis::catalog::Type;
use crate::analysis::model::condition::Condition;
use crate::analysis::model::flow::Mention;
use crate::analysis::model::term::{Form, Term, Variable};
use crate::analysis::syntax::{Unreadable, is_star};
use crate::key::Kind;

const LONGEST_QUOTE: usize = 80;
/// A longer list is no use to look into.
const MOST_CHOICES: usize = 16;

impl Resolver<'_> {
    pub(super) fn predicate(
        &mut self,
        expr: &Expr,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Condition, Unreadable> {
        self.deeper(|this| match expr {
            Expr::Nested(inside) => this.predicate(inside, scope, clause),
            Expr::BinaryOp { left, op: op @ (BinaryOperator::And | BinaryOperator::Or), right } => {
                let both = vec![
                    this.predicate(left, scope, clause)?,
                    this.predicate(right, scope, clause)?,
                ];
                Ok(if *op == BinaryOperator::And {
                    Condition::All(both)
                } else {
                    Condition::Any(both)
                })
            }
            _ => {
                let before = (clause.subqueries.len(), clause.mentions.len());
                let found = this.comparison(expr, scope, clause)?;
                let mentions = clause.mentions[before.1..].iter().copied();
                let untied: Vec<_> = mentions.filter(|(it, _)| !names(&found, *it)).collect();
                this.note_loose(&untied, || expr.to_string().chars().take(LONGEST_QUOTE).collect());
                Ok(Condition::All(clause.subqueries.drain(before.0..).chain([found]).collect()))
            }
        })
    }

    fn comparison(
        &mut self,
        expr: &Expr,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Condition, Unreadable> {
        match expr {
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                self.one_equals(left, std::slice::from_ref(right), scope, clause)
            }
            Expr::IsNotDistinctFrom(left, right) => {
                let one = self.expression(left, scope, clause)?;
                let other = self.expression(right, scope, clause)?;
                let has_no_null = one.iter().chain(&other).any(|it| it.is_never_null);
                Ok(has_no_null.then(|| self.equal(one, other)).flatten().unwrap_or(Condition::TRUE))
            }
            Expr::Exists { subquery, negated: false } => Ok(self.query(subquery, scope)?.condition),
            Expr::In { expr: left, target: InTarget::List(list), negated: false, .. } => {
                self.one_equals(left, list, scope, clause)
            }
            Expr::In { expr: left, target: InTarget::Subquery(query), negated: false, .. } => {
                self.membership(left, query, |_| true, scope, clause)
            }
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } => match &**right {
                Expr::Subquery(query) => self.membership(left, query, |_| true, scope, clause),
                Expr::Function(Function {
                    args: FunctionArguments::Subquery(query), name, ..
                }) if name.to_string().eq_ignore_ascii_case("array") => {
                    self.membership(left, query, |_| true, scope, clause)
                }
                Expr::Array(list) => self.one_equals(left, &list.elem, scope, clause),
                _ => self.expression(expr, scope, clause).map(|_| Condition::TRUE),
            },
            _ => self.expression(expr, scope, clause).map(|_| Condition::TRUE),
        }
    }

    fn one_equals(
        &mut self,
        left: &Expr,
        choices: &[Expr],
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Condition, Unreadable> {
        let (own, mut branches) = (self.fields(left, scope, clause)?, Vec::new());
        let choices = choices.iter().map(|it| self.fields(it, scope, clause));
        let choices = choices.collect::<Result<Vec<_>, _>>()?;
        // Postgres gives a list one type, which an unknown entry could make an inexact one.
        if choices.len() > MOST_CHOICES || choices.iter().any(|it| it.len() != own.len()) {
            return Ok(Condition::TRUE);
        }
        for choice in choices {
            let pairs = own.iter().cloned().zip(choice);
            branches.push(Condition::All(pairs.filter_map(|(a, b)| self.equal(a, b)).collect()));
        }
        Ok(if branches.len() == 1 { branches.remove(0) } else { Condition::Any(branches) })
    }

    /// That `left` is among the query's results. Only the fields that `counts` accepts are compared.
    pub(super) fn membership(
        &mut self,
        left: &Expr,
        query: &Query,
        counts: fn(&Term) -> bool,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Condition, Unreadable> {
        let (own, rows) = (self.fields(left, scope, clause)?, self.query(query, scope)?);
        self.model.flows.test(rows.variables());
        let mut parts = vec![rows.condition];
        for (field, column) in own.into_iter().zip(rows.columns) {
            parts.extend(self.equal(field.filter(counts), column.term.filter(counts)));
        }
        Ok(Condition::All(parts))
    }

    /// The terms of `(a, b)`, or the one of anything else.
    fn fields(
        &mut self,
        expr: &Expr,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Vec<Option<Term>>, Unreadable> {
        let fields = match expr {
            Expr::Tuple(fields) if !fields.iter().any(is_star) => fields,
            other => std::slice::from_ref(other),
        };
        fields.iter().map(|it| self.expression(it, scope, clause)).collect()
    }

    /// Nothing unless their equality is one that can tie a row to a key.
    pub(super) fn equal(&mut self, one: Option<Term>, other: Option<Term>) -> Option<Condition> {
        let (one, other) = (one?, other?);
        let (at, parameter, column) = match (one.parameter(), other.parameter()) {
            (None, None) if one.compared_as.is_like(&other.compared_as) => {
                return Some(Condition::Equal(one.operand, other.operand));
            }
            (Some(at), None) => (at, one, other),
            (None, Some(at)) => (at, other, one),
            _ => return None,
        };
        let (seen, side) = (
            &mut self.model.comparisons[at],
            parameter.beside(&column, &self.model.parameters[at]),
        );
        if column.operand.form == Form::Lowered {
            seen.casts.push(Kind::Citext);
        } else {
            seen.columns.extend(column.compared_as.kind());
            let is_exact_text = parameter.operand.form == Form::AsText && !parameter.is_loose;
            seen.is_compared_as_text |= column.compared_as.is_text()
                || is_exact_text && column.compared_as == Type::Key(Kind::Citext);
        }
        seen.is_tied |= side.is_some();
        Some(Condition::Equal(side?, column.operand))
    }

    pub(super) fn note_loose(&mut self, mentions: &[Mention], place: impl Fn() -> String) {
        for (variable, _) in mentions {
            if let Variable::Parameter(at) = variable {
                self.model.comparisons[*at].loose.get_or_insert_with(&place);
            }
        }
    }
}

/// Whether one of its own equalities has the variable on a side.
fn names(condition: &Condition, variable: Variable) -> bool {
    match condition {
        Condition::All(parts) | Condition::Any(parts) => parts.iter().any(|it| names(it, variable)),
        Condition::Equal(one, other) => [one.variable, other.variable].contains(&variable),
        _ => false,
    }
}
