//! Resolves what stands around a `SELECT`: `WITH`, `UNION` and its kin, and `LIMIT`.

use sqlparser::ast::{
    Cte, LimitClause, OrderBy, Query, SetExpr, SetOperator, SetQuantifier, Values,
};

use super::resolver::{Clause, Computed, Resolver};
use super::scope::{Level, Output, Rows, Scope, column_aliases, rename, unnamed};
use crate::analysis::model::condition::Condition;
use crate::analysis::model::flow::Flow;
use crate::analysis::model::term::{Term, Variable};
use crate::analysis::syntax::{Unreadable, is_star};

impl Resolver<'_> {
    pub(super) fn query(&mut self, query: &Query, outer: Scope<'_>) -> Result<Rows, Unreadable> {
        let scope =
            query.with.as_ref().map_or(outer, |it| Scope::With(it, it.cte_tables.len(), &outer));
        let rows = self.body(&query.body, query.order_by.as_ref(), scope)?;
        let has_limit = match &query.limit_clause {
            None | Some(LimitClause::LimitOffset { limit: None, offset: None, .. }) => false,
            Some(_) => true,
        };
        if !has_limit && query.fetch.is_none() {
            return Ok(rows);
        }
        let mut clause = Clause::default();
        self.children(&query.limit_clause, scope, &mut clause)?;
        self.test(&mut clause.mentions);
        let Rows { columns, condition } = self.behind("LIMIT or OFFSET", rows)?;
        Ok(Rows { columns, condition: beside(condition, clause.subqueries) })
    }

    fn body(
        &mut self,
        body: &SetExpr,
        order: Option<&OrderBy>,
        scope: Scope<'_>,
    ) -> Result<Rows, Unreadable> {
        self.deeper(|this| {
            let rows = match body {
                SetExpr::Select(select) => return this.select(select, order, scope),
                // An order outside the brackets can name the tables inside them.
                SetExpr::Query(query) if order.is_some() && query.order_by.is_none() => {
                    let ordered = Query { order_by: order.cloned(), ..(**query).clone() };
                    return this.query(&ordered, scope);
                }
                SetExpr::Query(query) => this.query(query, scope)?,
                SetExpr::SetOperation { left, op, set_quantifier, right } => {
                    let arms = [this.body(left, None, scope)?, this.body(right, None, scope)?];
                    this.combine(arms, *op, *set_quantifier == SetQuantifier::All)?
                }
                SetExpr::Values(values) => this.values(values, scope)?,
                _ => {
                    return Err(Unreadable::Unsupported("a query that does not start with SELECT"));
                }
            };
            let Some(order) = order else { return Ok(rows) };
            let level = Level { sources: Vec::new(), columns: rows.columns.clone() };
            let mut clause = Clause::default();
            this.children(order, Scope::Columns(&level, &scope), &mut clause)?;
            this.test(&mut clause.mentions);
            this.model.flows.test(rows.variables());
            Ok(Rows { condition: beside(rows.condition, clause.subqueries), ..rows })
        })
    }

    fn values(&mut self, values: &Values, scope: Scope<'_>) -> Result<Rows, Unreadable> {
        let (mut clause, mut by_column) = (Clause::default(), Vec::<Vec<Option<Term>>>::new());
        for (at, expr) in values.rows.iter().flat_map(|row| row.content.iter().enumerate()) {
            if is_star(expr) {
                return Err(Unreadable::Unsupported("a * in VALUES"));
            }
            by_column.resize_with(by_column.len().max(at + 1), Vec::new);
            by_column[at].push(self.expression(expr, scope, &mut clause)?);
        }
        let source = Variable::Whole(self.new_row());
        self.model.flows.define(source, clause.mentions);
        self.model.flows.test([source]);
        let column = |(terms, n): (Vec<_>, usize)| Computed {
            name: Some(format!("column{n}")),
            term: self.one_of(terms.into_iter().collect()),
            mentions: vec![(source, Flow::Same)],
        };
        let columns = by_column.into_iter().zip(1..).map(column).collect();
        self.result(clause.subqueries, columns, |_| None)
    }

    fn combine(
        &mut self,
        [left, right]: [Rows; 2],
        operator: SetOperator,
        keeps_duplicates: bool,
    ) -> Result<Rows, Unreadable> {
        // After a `*` of unknown width, the arms' columns cannot be paired.
        let is_aligned = unnamed(&left.columns).chain(unnamed(&right.columns)).next().is_none();
        if operator != SetOperator::Union || !keeps_duplicates || !is_aligned {
            self.model.flows.test([left.variables(), right.variables()].concat());
        }
        self.spend(left.columns.len() * if is_aligned { 1 } else { right.columns.len() })?;
        let (row, mut columns) = (self.new_row(), Vec::new());
        let mut arms = [vec![left.condition], vec![right.condition]];
        for (at, own) in left.columns.iter().enumerate() {
            let (column, other) = (Variable::Column(row, at), right.columns.get(at));
            let sources = std::iter::once(own)
                .chain(other)
                .chain(right.columns.iter().filter(|_| !is_aligned));
            self.model.flows.define(column, sources.map(|it| (it.variable, Flow::Same)));
            let terms = own.term.as_ref().zip(other.and_then(|it| it.term.as_ref()));
            let term = terms.and_then(|(one, other)| {
                let united = one.compared_as.unite(&other.compared_as)?;
                for (arm, term) in arms.iter_mut().zip([one, other]) {
                    arm.push(Condition::Gives { column, source: term.operand, barrier: None });
                }
                Some(Term::new(column, united, one.is_never_null && other.is_never_null))
            });
            columns.push(Output { name: own.name.clone(), variable: column, term });
        }
        let [left, right] = arms.map(Condition::All);
        self.model.is_monotone &= operator == SetOperator::Union;
        let condition = match operator {
            SetOperator::Union => Condition::Any(vec![left, right]),
            SetOperator::Intersect => Condition::All(vec![left, right]),
            _ => Condition::All(vec![left, Condition::inner(right, false)]),
        };
        Ok(Rows { columns, condition })
    }

    pub(super) fn with_query(&mut self, cte: &Cte, scope: Scope<'_>) -> Result<Rows, Unreadable> {
        if let Some((_, is_recursive)) =
            self.open_queries.iter_mut().find(|(it, _)| std::ptr::eq(*it, cte))
        {
            *is_recursive = true;
            let mut rows = self.opaque(&None::<Query>, cte.alias.columns.len(), scope)?;
            rename(&mut rows.columns, column_aliases(&cte.alias));
            return Ok(rows);
        }
        self.open_queries.push((cte, false));
        let mut rows = self.query(&cte.query, scope)?;
        if self.open_queries.pop().is_some_and(|(_, is_recursive)| is_recursive) {
            self.model.flows.test(rows.variables());
            let Rows { columns, condition } = self.behind("recursion", rows)?;
            rows = Rows { columns, condition: Condition::inner(condition, false) };
        }
        rename(&mut rows.columns, column_aliases(&cte.alias));
        Ok(rows)
    }

    /// Rows of which nothing is known but the expressions in `node` that they come from. They have
    /// `width` columns, and one that stands for any more.
    pub(super) fn opaque(
        &mut self,
        node: &impl sqlparser::ast::Visit,
        width: usize,
        scope: Scope<'_>,
    ) -> Result<Rows, Unreadable> {
        let mut clause = Clause::default();
        self.children(node, scope, &mut clause)?;
        self.opaque_of(clause, width)
    }

    pub(super) fn opaque_of(&mut self, clause: Clause, width: usize) -> Result<Rows, Unreadable> {
        let source = Variable::Whole(self.new_row());
        self.model.flows.define(source, clause.mentions);
        self.model.flows.test([source]);
        let column = |_| Computed { name: None, term: None, mentions: vec![(source, Flow::Same)] };
        self.result(clause.subqueries, (0..=width).map(column).collect(), |_| None)
    }
}

fn beside(condition: Condition, mut subqueries: Vec<Condition>) -> Condition {
    subqueries.push(condition);
    Condition::All(subqueries)
}
