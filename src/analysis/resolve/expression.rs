//! Resolves an expression whose value may be used in any way.
//!
//! Invariant: every column and subquery in it is found, whatever syntax it stands in.

use sqlparser::ast::{AccessExpr, Expr, InTarget, Query, Value, Visit};

use super::resolver::{Clause, Resolver};
use super::scope::{Scope, named};
use crate::analysis::model::condition::Condition;
use crate::analysis::model::flow::Flow;
use crate::analysis::model::term::{Term, type_named};
use crate::analysis::syntax::{Child, Unreadable, name, name_parts, visit_children};
use crate::key::Kind;

impl Resolver<'_> {
    pub(super) fn expression(
        &mut self,
        expr: &Expr,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Option<Term>, Unreadable> {
        self.deeper(|this| match expr {
            Expr::Identifier(word) => this.column(&[name(word)], scope, clause),
            Expr::CompoundIdentifier(words) => {
                this.column(&words.iter().map(name).collect::<Vec<_>>(), scope, clause)
            }
            Expr::Value(it) => {
                let Value::Placeholder(number) = &it.value else { return Ok(None) };
                let at = number
                    .strip_prefix('$')
                    .and_then(|it| it.parse::<usize>().ok()?.checked_sub(1));
                let term = at.and_then(|at| this.parameter(at));
                clause.mentions.extend(term.iter().map(|it| (it.operand.variable, Flow::Computed)));
                Ok(term)
            }
            Expr::Nested(inside) => this.expression(inside, scope, clause),
            Expr::Cast { expr, data_type, .. } => {
                let term = this.expression(expr, scope, clause)?;
                Ok(term.and_then(|it| this.cast(it, &data_type.to_string())))
            }
            Expr::Function(call) => this.call(call, scope, clause),
            Expr::Subquery(query) => this.scalar(query, scope, clause),
            other => this.untied(other, scope, clause).map(|()| None),
        })
    }

    fn untied(
        &mut self,
        expr: &Expr,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<(), Unreadable> {
        match expr {
            Expr::BinaryOp { left, right, .. } => {
                self.expression(left, scope, clause)?;
                self.expression(right, scope, clause).map(drop)
            }
            Expr::QualifiedWildcard(of, _) => {
                self.whole_row(&name_parts(of), Flow::InRow, scope, clause)
            }
            Expr::CompoundFieldAccess { root, access_chain } => {
                self.field(root, access_chain, scope, clause)
            }
            Expr::Exists { subquery, .. } => {
                let condition = self.query(subquery, scope)?.condition;
                self.optional(condition, clause);
                Ok(())
            }
            // With no NULL on either side, only an equal row can change the answer.
            Expr::In { expr: left, target: InTarget::Subquery(query), .. } => {
                let condition =
                    self.membership(left, query, |it| it.is_never_null, scope, clause)?;
                self.optional(condition, clause);
                Ok(())
            }
            // These are followed by a query of any number of rows.
            Expr::AnyOp { left, right, .. } | Expr::AllOp { left, right, .. }
                if matches!(**right, Expr::Subquery(_)) =>
            {
                self.expression(left, scope, clause)?;
                self.children_below(&**right, 1, scope, clause)
            }
            _ => self.children_below(expr, 1, scope, clause),
        }
    }

    /// Resolves the outermost expressions and queries in something that is neither.
    pub(super) fn children(
        &mut self,
        node: &impl Visit,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<(), Unreadable> {
        self.children_below(node, 0, scope, clause)
    }

    fn children_below(
        &mut self,
        node: &impl Visit,
        skipped: usize,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<(), Unreadable> {
        visit_children(node, skipped, |child| match child {
            Child::Expr(expr) => self.expression(expr, scope, clause).map(drop),
            Child::Query(query) => {
                let rows = self.query(query, scope)?;
                clause.mentions.extend(rows.variables().into_iter().map(|it| (it, Flow::Computed)));
                self.optional(rows.condition, clause);
                Ok(())
            }
        })
    }

    fn optional(&mut self, subquery: Condition, clause: &mut Clause) {
        self.model.is_monotone = false;
        clause.subqueries.push(Condition::inner(subquery, false));
    }

    fn column(
        &mut self,
        words: &[String],
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Option<Term>, Unreadable> {
        let before = clause.mentions.len();
        let term = match words {
            [column] => scope.column(column, &mut clause.mentions),
            [qualifier @ .., column] => {
                let source = scope.source(qualifier)?;
                let changes_rows = self.catalog.aggregates.contains(column)
                    || self.catalog.set_returning.contains(column);
                if changes_rows && named(&source.columns, column).is_none() && source.is_closed() {
                    return Err(Unreadable::Unsupported(
                        "an aggregate that is written as a column",
                    ));
                }
                source.column(column, &mut clause.mentions)
            }
            [] => None,
        };
        self.spend(clause.mentions.len() - before)?;
        // A name that is in doubt counts as the outermost that it could be.
        self.named_rows
            .extend(clause.mentions[before..].iter().filter_map(|(it, _)| it.row()).min());
        Ok(term)
    }

    pub(super) fn whole_row(
        &mut self,
        qualifier: &[String],
        flow: Flow,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<(), Unreadable> {
        let whole = &scope.source(qualifier)?.whole;
        clause.mentions.extend(whole.iter().map(|it| (*it, flow)));
        self.named_rows.extend(whole.iter().filter_map(|it| it.row()));
        self.spend(whole.len())
    }

    /// Such as `t.tags[1]`, whose first words name a column, and `(t.address).city`.
    fn field(
        &mut self,
        root: &Expr,
        chain: &[AccessExpr],
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<(), Unreadable> {
        let word = |access: &AccessExpr| match access {
            AccessExpr::Dot(Expr::Identifier(word)) => Some(name(word)),
            _ => None,
        };
        match root {
            Expr::Identifier(first) => {
                let words = std::iter::once(name(first)).chain(chain.iter().map_while(word));
                self.column(&words.collect::<Vec<_>>(), scope, clause)?
            }
            other => self.expression(other, scope, clause)?,
        };
        let mut rest = chain.iter().filter(|it| word(it).is_none());
        rest.try_for_each(|access| self.children(access, scope, clause))
    }

    fn cast(&mut self, term: Term, type_name: &str) -> Option<Term> {
        let target = type_named(type_name);
        let Some(at) = term.parameter() else { return term.cast_column(target) };
        self.model.comparisons[at].casts.extend(target.kind().filter(|it| *it != Kind::Text));
        Some(term.cast_parameter(target, &self.model.parameters[at]))
    }

    /// A subquery that gives one value, which is NULL if it has no row.
    fn scalar(
        &mut self,
        query: &Query,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Option<Term>, Unreadable> {
        let first = self.next_row();
        let rows = self.query(query, scope)?;
        // A second row is an error, whatever its value.
        let rows = self.behind("a subquery whose result is compared", rows)?;
        clause.mentions.extend(rows.variables().into_iter().map(|it| (it, Flow::Computed)));
        clause.subqueries.push(Condition::when(&[&(first..self.next_row())], rows.condition));
        let term = if let [only] = &rows.columns[..] { only.term.clone() } else { None };
        Ok(term.map(|it| Term { is_never_null: false, ..it }))
    }
}
