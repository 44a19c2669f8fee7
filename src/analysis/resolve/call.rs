//! Resolves a call of a function, an aggregate or a window function.
//!
//! Invariant: only `lower` and `coalesce` are looked into. The tables that a function itself reads
//! are found elsewhere.

use sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgOperator, FunctionArguments,
    WindowSpec, WindowType,
};

use super::resolver::{Clause, Resolver};
use super::scope::Scope;
use crate::analysis::model::flow::Flow;
use crate::analysis::model::term::{Operand, Term};
use crate::analysis::syntax::{Unreadable, name, name_parts};
use crate::key::Kind;

/// They are syntax, so the catalog does not list them.
const BUILT_IN_AGGREGATES: [&str; 3] = ["json_arrayagg", "json_objectagg", "grouping"];

impl Resolver<'_> {
    pub(super) fn call(
        &mut self,
        call: &Function,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Option<Term>, Unreadable> {
        let mut schema = name_parts(&call.name);
        let function = schema.pop().unwrap_or_default();
        let before = (clause.subqueries.len(), self.named_rows.len());
        let terms = match &call.args {
            FunctionArguments::List(list) => {
                self.children(&list.clauses, scope, clause)?;
                let flow = if function == "count" { Flow::Computed } else { Flow::InRow };
                self.arguments(&list.args, flow, scope, clause)?
            }
            other => self.children(other, scope, clause).map(|()| Vec::new())?,
        };
        self.children(&call.filter, scope, clause)?;
        self.children(&call.within_group, scope, clause)?;
        clause.returns_set |= self.catalog.set_returning.contains(&function);
        match &call.over {
            Some(WindowType::NamedWindow(base)) => {
                clause.windows.push((Vec::new(), Some(name(base))))
            }
            Some(WindowType::WindowSpec(window)) => {
                let by = self.window(window, scope, clause)?;
                clause.windows.push((by, window.window_name.as_ref().map(name)));
            }
            None if self.is_aggregate(&function) => self.aggregate(before, clause)?,
            None if schema.iter().all(|it| it == "pg_catalog") => {
                return Ok(self.known_function(&function, terms));
            }
            None => {}
        }
        Ok(None)
    }

    /// `flow` is that of a whole row among them.
    pub(super) fn arguments(
        &mut self,
        arguments: &[FunctionArg],
        flow: Flow,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Vec<Option<Term>>, Unreadable> {
        let mut terms = Vec::new();
        for argument in arguments {
            let value = match argument {
                FunctionArg::ExprNamed { name, arg, operator } => {
                    let is_label = matches!(name, Expr::Identifier(_))
                        && matches!(
                            operator,
                            FunctionArgOperator::RightArrow | FunctionArgOperator::Assignment
                        );
                    if !is_label {
                        self.expression(name, scope, clause)?;
                    }
                    arg
                }
                FunctionArg::Named { arg, .. } | FunctionArg::Unnamed(arg) => arg,
            };
            terms.push(match value {
                FunctionArgExpr::Expr(expr) => self.expression(expr, scope, clause)?,
                FunctionArgExpr::QualifiedWildcard(of) => {
                    self.whole_row(&name_parts(of), flow, scope, clause).map(|()| None)?
                }
                _ => None,
            });
        }
        Ok(terms)
    }

    /// Gives what it is partitioned by.
    pub(super) fn window(
        &mut self,
        window: &WindowSpec,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Vec<Operand>, Unreadable> {
        let mut by = Vec::new();
        for expr in &window.partition_by {
            by.extend(self.expression(expr, scope, clause)?.map(|it| it.operand));
        }
        self.children(&window.order_by, scope, clause)?;
        self.children(&window.window_frame, scope, clause)?;
        Ok(by)
    }

    fn is_aggregate(&self, function: &String) -> bool {
        self.catalog.aggregates.contains(function) || BUILT_IN_AGGREGATES.contains(&&**function)
    }

    /// `before` is how many subqueries and named rows there were ahead of its arguments.
    fn aggregate(&self, before: (usize, usize), clause: &mut Clause) -> Result<(), Unreadable> {
        let outside = self.named_rows[before.1..].iter().filter(|row| **row < clause.from.end);
        // It would then aggregate the rows of the query around this one.
        if outside.max().is_some_and(|nearest| *nearest < clause.from.start) {
            return Err(Unreadable::Unsupported("an aggregate of an outer query's columns alone"));
        }
        clause.has_aggregate = true;
        clause.aggregated.extend(clause.subqueries.drain(before.0..));
        Ok(())
    }

    fn known_function(&mut self, function: &str, mut terms: Vec<Option<Term>>) -> Option<Term> {
        match function {
            "coalesce" => self.one_of(terms.into_iter().collect()),
            "lower" if terms.len() == 1 => {
                let term = terms.pop()??;
                let at = term.parameter();
                at.inspect(|at| self.model.comparisons[*at].casts.push(Kind::Citext));
                term.lower(at.map(|at| &self.model.parameters[at]))
            }
            _ => None,
        }
    }
}
