//! Resolves one `SELECT`.
//!
//! Invariant: a condition on a result's column reaches the rows inside only if they can change no
//! result that has another value in that column.

use sqlparser::ast::{
    Distinct, Expr, GroupByExpr, NamedWindowExpr, OrderBy, Select, SelectItem,
    SelectItemQualifiedWildcardKind, Value,
};

use super::resolver::{Clause, Computed, Resolver};
use super::scope::{Level, Output, Rows, Scope};
use crate::analysis::model::condition::Condition;
use crate::analysis::model::flow::Flow;
use crate::analysis::model::term::{Form, Operand, Term};
use crate::analysis::syntax::{Child, Unreadable, is_star, name, name_parts, visit_children};

/// A list of expressions by which rows are kept apart, and what the SQL calls it.
type Partition = (Vec<Operand>, &'static str);

impl Resolver<'_> {
    pub(super) fn select(
        &mut self,
        select: &Select,
        order: Option<&OrderBy>,
        outer: Scope<'_>,
    ) -> Result<Rows, Unreadable> {
        let first = self.next_row();
        let (mut level, mut filters) = self.sources(&select.from, outer)?;
        let GroupByExpr::Expressions(groups, _) = &select.group_by else {
            return Err(Unreadable::Unsupported("GROUP BY ALL"));
        };
        if groups.iter().any(is_grouping_set) {
            level.make_nullable();
        }
        let scope = Scope::Columns(&level, &outer);
        let mut clause = Clause { from: first..self.next_row(), ..Clause::default() };
        if let Some(condition) = &select.selection {
            filters.push(self.predicate(condition, scope, &mut clause)?);
        }
        self.test(&mut clause.mentions);
        let mut columns = self.select_list(select, &level, scope, &mut clause)?;

        let before = clause.subqueries.len();
        self.by_name_or_number(groups, &columns, scope, &mut clause)?;
        filters.extend(clause.subqueries.drain(before..));
        self.by_name_or_number(&order.cloned(), &columns, scope, &mut clause)?;
        let having = select.having.as_ref().map(|it| self.predicate(it, scope, &mut clause));
        let having = having.transpose()?;
        let partitions = self.partitions(select, &columns, scope, &mut clause)?;
        if select.distinct == Some(Distinct::Distinct) {
            clause.mentions.extend(columns.iter().flat_map(|it| it.mentions.clone()));
        }
        self.test(&mut clause.mentions);

        let is_aggregate = clause.has_aggregate || having.is_some();
        self.model.is_monotone &= !is_aggregate && partitions.is_empty();
        filters.append(&mut clause.aggregated);
        let mut parts = clause.subqueries;
        parts.extend(having);
        // It can have a result with no row behind it.
        if is_aggregate && groups.is_empty() || groups.iter().any(is_grouping_set) {
            columns.iter_mut().for_each(|it| it.term = None);
            parts.push(Condition::inner(Condition::All(filters), false));
        } else {
            parts.append(&mut filters);
        }
        self.result(parts, columns, |source| {
            let keeps_apart = |by: &Operand| {
                *by == source || by.variable == source.variable && by.form == Form::Plain
            };
            partitions.iter().find(|(by, _)| !by.iter().any(keeps_apart)).map(|(_, name)| *name)
        })
    }

    fn select_list(
        &mut self,
        select: &Select,
        level: &Level,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Vec<Computed>, Unreadable> {
        // After a `*` of unknown width, no column's position is known.
        let (mut columns, mut has_lost_count) = (Vec::new(), false);
        for item in &select.projection {
            let star = match item {
                SelectItem::Wildcard(_) => &level.columns,
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(of),
                    _,
                ) => &scope.source(&name_parts(of))?.columns,
                SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }
                    if !is_star(expr) =>
                {
                    let mut column = self.selected(expr, scope, clause)?;
                    if let SelectItem::ExprWithAlias { alias, .. } = item {
                        column.name = Some(name(alias));
                    }
                    column.term.take_if(|_| has_lost_count);
                    columns.push(column);
                    continue;
                }
                _ => return Err(Unreadable::Unsupported("the * of an expression")),
            };
            self.spend(star.len())?;
            for column @ Output { name, .. } in star {
                has_lost_count |= name.is_none();
                let term = column.term.clone().filter(|_| !has_lost_count);
                columns.push(Computed { term, ..column.into() });
            }
        }
        if has_lost_count {
            clause.mentions.extend(columns.iter().flat_map(|it| it.mentions.clone()));
        }
        Ok(columns)
    }

    fn selected(
        &mut self,
        expr: &Expr,
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Computed, Unreadable> {
        let before = clause.mentions.len();
        let term = self.expression(expr, scope, clause)?;
        let mut mentions = clause.mentions.split_off(before);
        if let (Expr::Identifier(_) | Expr::CompoundIdentifier(_), [(_, flow @ Flow::Computed)]) =
            (expr, &mut mentions[..])
        {
            *flow = Flow::Same;
        }
        // It decides how many rows there are, whether or not anything reads it.
        if std::mem::take(&mut clause.returns_set) {
            clause.mentions.extend(&mentions);
        }
        Ok(Computed { name: own_name(expr), term, mentions })
    }

    /// Resolves a list whose entries may stand for the result's columns. Gives the terms that are certain.
    fn by_name_or_number(
        &mut self,
        list: &impl sqlparser::ast::Visit,
        columns: &[Computed],
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Vec<Operand>, Unreadable> {
        let mut terms = Vec::<Term>::new();
        visit_children(list, 0, |child| {
            let Child::Expr(mut expr) = child else { return Ok(()) };
            while let Expr::Nested(inside) = expr {
                expr = inside;
            }
            let is_meant = |(at, column): &(usize, &Computed)| match expr {
                Expr::Identifier(word) => column.name.as_ref().is_none_or(|it| *it == name(word)),
                Expr::Value(it) => {
                    matches!(&it.value, Value::Number(n, _) if n.parse() == Ok(at + 1))
                }
                expr => is_grouping_set(expr) || matches!(expr, Expr::Tuple(_)),
            };
            let meant: Vec<_> = columns.iter().enumerate().filter(is_meant).collect();
            clause.mentions.extend(meant.iter().flat_map(|(_, it)| &it.mentions));
            let is_alias = |(_, it): &(usize, &Computed)| it.name.is_some();
            match expr {
                Expr::Identifier(word) if meant.iter().any(is_alias) => {
                    // GROUP BY would prefer a table's column of that name.
                    scope.column_if_any(&name(word), &mut clause.mentions);
                    terms.extend(meant.into_iter().find(is_alias).and_then(|it| it.1.term.clone()));
                }
                Expr::Value(_) => terms.extend(meant.first().and_then(|it| it.1.term.clone())),
                _ => {
                    terms.extend(self.expression(expr, scope, clause)?.filter(|_| meant.is_empty()))
                }
            }
            Ok(())
        })?;
        Ok(terms.into_iter().map(|it| it.operand).collect())
    }

    /// Those of its windows and of `DISTINCT ON`.
    fn partitions(
        &mut self,
        select: &Select,
        columns: &[Computed],
        scope: Scope<'_>,
        clause: &mut Clause,
    ) -> Result<Vec<Partition>, Unreadable> {
        let mut partitions = Vec::new();
        if let Some(Distinct::On(list)) = &select.distinct {
            partitions.push((self.by_name_or_number(list, columns, scope, clause)?, "DISTINCT ON"));
        }
        let mut defined = Vec::new();
        for definition in &select.named_window {
            if let NamedWindowExpr::WindowSpec(window) = &definition.1 {
                defined.push((name(&definition.0), self.window(window, scope, clause)?));
            }
        }
        for (mut by, base) in std::mem::take(&mut clause.windows) {
            let inherited = defined.iter().filter(|(it, _)| Some(it) == base.as_ref());
            by.extend(inherited.flat_map(|(_, by)| by));
            partitions.push((by, "a window"));
        }
        Ok(partitions)
    }
}

fn is_grouping_set(expr: &Expr) -> bool {
    matches!(expr, Expr::GroupingSets(_) | Expr::Cube(_) | Expr::Rollup(_))
        || matches!(expr, Expr::Tuple(list) if list.is_empty())
}

/// What Postgres calls a column that has no alias, where that is certain.
fn own_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(word) => Some(name(word)),
        Expr::CompoundIdentifier(words) => words.last().map(name),
        Expr::Function(call) => name_parts(&call.name).pop(),
        Expr::Nested(inside) | Expr::Cast { expr: inside, .. } => {
            own_name(inside).filter(|it| it != "?column?")
        }
        Expr::BinaryOp { .. } | Expr::Value(_) => Some("?column?".into()),
        _ => None,
    }
}
