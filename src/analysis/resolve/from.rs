//! Resolves a `FROM` clause: tables, views, subqueries, functions and their joins.
//!
//! Invariant: what an outer join asks of its nullable side holds only where that side is real.

use sqlparser::ast::{
    Join, JoinConstraint, JoinOperator, ObjectName, TableAlias, TableFactor, TableWithJoins,
};

use super::resolver::{Clause, Resolver};
use super::scope::{Level, Output, Rows, Scope, Source, column_aliases, named, rename, unnamed};
use crate::analysis::catalog::{Relation, Table};
use crate::analysis::model::condition::Condition;
use crate::analysis::model::flow::Flow;
use crate::analysis::model::term::{Row, Term, Variable};
use crate::analysis::syntax::{Unreadable, name, name_parts, parse, relation_name};

/// What a part of `FROM` can see: as a plain subquery, and as a lateral one or a function.
#[derive(Clone, Copy)]
struct Surroundings<'a> {
    outer: Scope<'a>,
    lateral: Scope<'a>,
}

/// Whether the left and the right side of a join may be NULLs.
type Nullable = [bool; 2];

impl<'a> Resolver<'a> {
    pub(super) fn sources(
        &mut self,
        from: &[TableWithJoins],
        outer: Scope<'_>,
    ) -> Result<(Level, Vec<Condition>), Unreadable> {
        let (mut level, mut conditions) = (Level::default(), Vec::new());
        for item in from {
            let around = Surroundings { outer, lateral: Scope::Columns(&level, &outer) };
            let (next, condition) = self.joined(item, around)?;
            level.append(next);
            conditions.push(condition);
        }
        Ok((level, conditions))
    }

    fn joined(
        &mut self,
        item: &TableWithJoins,
        around: Surroundings<'_>,
    ) -> Result<(Level, Condition), Unreadable> {
        let first = self.next_row();
        let mut left = self.deeper(|this| this.factor(&item.relation, around))?;
        for join in &item.joins {
            left = self.join(left, first, join, around)?;
        }
        Ok(left)
    }

    fn join(
        &mut self,
        (mut left, left_holds): (Level, Condition),
        first: Row,
        join: &Join,
        around: Surroundings<'_>,
    ) -> Result<(Level, Condition), Unreadable> {
        let (constraint, nullable) = read_operator(&join.join_operator)?;
        let (middle, lateral) = (self.next_row(), Scope::Columns(&left, &around.lateral));
        let (mut right, right_holds) =
            self.deeper(|this| this.factor(&join.relation, Surroundings { lateral, ..around }))?;
        let (left_rows, right_rows) = (first..middle, middle..self.next_row());
        self.spend(left.columns.len() + right.columns.len())?;
        let (matches, mut columns) = match constraint {
            JoinConstraint::On(condition) => {
                let (mut both, mut clause) = (left.clone(), Clause::default());
                both.append(right.clone());
                let scope = Scope::Columns(&both, &around.outer);
                let matches = self.predicate(condition, scope, &mut clause)?;
                self.test(&mut clause.mentions);
                (matches, Vec::new())
            }
            JoinConstraint::None => (Condition::TRUE, Vec::new()),
            using => self.join_using(using, [&mut left, &mut right], nullable)?,
        };
        let sides = [&mut left, &mut right].into_iter().zip(nullable);
        sides.filter(|(_, is_nullable)| *is_nullable).for_each(|(side, _)| side.make_nullable());
        left.append(right);
        columns.append(&mut left.columns);
        self.model.is_monotone &= nullable == [false, false];
        let parts = match nullable {
            [false, false] => vec![left_holds, right_holds, matches],
            [false, true] => {
                let matched = Condition::All(vec![right_holds, matches]);
                vec![left_holds, Condition::when(&[&right_rows], matched)]
            }
            [true, false] => {
                let matched = Condition::All(vec![left_holds, matches]);
                vec![right_holds, Condition::when(&[&left_rows], matched)]
            }
            [true, true] => vec![
                Condition::when(&[&left_rows], left_holds),
                Condition::when(&[&right_rows], right_holds),
                Condition::when(&[&left_rows, &right_rows], matches),
            ],
        };
        Ok((Level { columns, ..left }, Condition::All(parts)))
    }

    /// Takes the shared columns out of both sides, and gives the ones that replace them.
    fn join_using(
        &mut self,
        constraint: &JoinConstraint,
        [left, right]: [&mut Level; 2],
        nullable: Nullable,
    ) -> Result<(Condition, Vec<Output>), Unreadable> {
        let unknown = || Unreadable::Unsupported("a join on columns that snowshed cannot resolve");
        let names: Vec<_> = match constraint {
            JoinConstraint::Using(names) => names.iter().flat_map(name_parts).collect(),
            JoinConstraint::Natural
                if unnamed(&left.columns).chain(unnamed(&right.columns)).next().is_none() =>
            {
                let names = left.columns.iter().filter_map(|it| it.name.clone());
                names.filter(|it| named(&right.columns, it).is_some()).collect()
            }
            _ => return Err(unknown()),
        };
        let (mut equalities, mut shared) = (Vec::new(), Vec::new());
        for name in names {
            let take = |side: &mut Level| {
                let at = side.columns.iter().position(|it| it.name.as_ref() == Some(&name));
                at.map(|at| side.columns.remove(at)).ok_or_else(unknown)
            };
            let (one, other) = (take(left)?, take(right)?);
            self.model.flows.test([one.variable, other.variable]);
            let equality = self.equal(one.term.clone(), other.term.clone());
            let terms = one.term.clone().zip(other.term).filter(|_| equality.is_some());
            let term = terms.and_then(|(one, other)| {
                let compared_as = one.compared_as.unite(&other.compared_as)?;
                let either = match nullable {
                    [false, _] => one,
                    [true, false] => other,
                    [true, true] => {
                        Term { is_never_null: false, ..self.one_of(Some(vec![one, other]))? }
                    }
                };
                Some(Term { compared_as, ..either })
            });
            equalities.extend(equality);
            shared.push(Output { term, ..one });
        }
        Ok((Condition::All(equalities), shared))
    }

    fn factor(
        &mut self,
        factor: &TableFactor,
        around: Surroundings<'_>,
    ) -> Result<(Level, Condition), Unreadable> {
        let width = |alias: &Option<TableAlias>| alias.as_ref().map_or(0, |it| it.columns.len());
        let (mut own_name, mut whole) = (None, None);
        let (alias, Rows { mut columns, condition }) = match factor {
            TableFactor::Table { name, alias, args: None, sample: None, .. } => {
                let rows = self.relation(name, around.outer)?;
                if let Condition::Use(row) = rows.condition {
                    whole = Some(vec![Variable::Whole(row)]);
                }
                own_name = name_parts(name).pop();
                (alias, rows)
            }
            TableFactor::Table { name, alias, args: Some(arguments), .. } => {
                own_name = name_parts(name).pop();
                (alias, self.function_rows(&arguments.args, width(alias), around.lateral)?)
            }
            TableFactor::Function { name, alias, args, .. } => {
                own_name = name_parts(name).pop();
                (alias, self.function_rows(args, width(alias), around.lateral)?)
            }
            TableFactor::UNNEST { alias, .. }
            | TableFactor::JsonTable { alias, .. }
            | TableFactor::XmlTable { alias, .. } => {
                (alias, self.opaque(factor, width(alias), around.lateral)?)
            }
            TableFactor::Derived { lateral, subquery, alias, sample: None } => {
                (alias, self.query(subquery, if *lateral { around.lateral } else { around.outer })?)
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let (level, condition) = self.joined(table_with_joins, around)?;
                if alias.is_none() {
                    return Ok((level, condition));
                }
                (alias, Rows { columns: level.columns, condition })
            }
            _ => {
                return Err(Unreadable::Unsupported(
                    "something in FROM that snowshed does not know",
                ));
            }
        };
        rename(&mut columns, alias.iter().flat_map(column_aliases));
        let whole = whole.unwrap_or_else(|| columns.iter().map(|it| it.variable).collect());
        let alias = alias.as_ref().map(|it| name(&it.name)).or(own_name);
        Ok((Level::of(Source { alias, columns, whole }), condition))
    }

    fn function_rows(
        &mut self,
        arguments: &[sqlparser::ast::FunctionArg],
        width: usize,
        scope: Scope<'_>,
    ) -> Result<Rows, Unreadable> {
        let mut clause = Clause::default();
        self.arguments(arguments, Flow::InRow, scope, &mut clause)?;
        self.note_loose(&clause.mentions, || "an argument of a function".into());
        self.opaque_of(clause, width)
    }

    fn relation(&mut self, object: &ObjectName, scope: Scope<'_>) -> Result<Rows, Unreadable> {
        if let [word] = &name_parts(object)[..]
            && let Some((cte, scope)) = scope.with_query(word)
        {
            return self.with_query(cte, scope);
        }
        match self.catalog.relations.get(&relation_name(object)) {
            Some(Some(Relation::Table(table))) => self.table(table),
            Some(Some(Relation::View(view))) => {
                self.spend(view.definition.len() / 16)?;
                let mut rows = self.query(&*parse(&view.definition)?, Scope::Top)?;
                rename(&mut rows.columns, view.columns.iter().cloned());
                Ok(rows)
            }
            _ => Err(Unreadable::Unsupported("a table's name that snowshed cannot resolve")),
        }
    }

    fn table(&mut self, table: &'a Table) -> Result<Rows, Unreadable> {
        self.spend(table.columns.len())?;
        let row = self.new_use(table)?;
        let columns = table.columns.iter().enumerate().map(|(at, column)| {
            let variable = Variable::Column(row, at);
            let term =
                column.compared_as.clone().map(|it| Term::new(variable, it, column.is_never_null));
            Output { name: Some(column.name.clone()), variable, term }
        });
        Ok(Rows { columns: columns.collect(), condition: Condition::Use(row) })
    }
}

fn read_operator(operator: &JoinOperator) -> Result<(&JoinConstraint, Nullable), Unreadable> {
    let (constraint, nullable) = match operator {
        JoinOperator::CrossJoin(none @ JoinConstraint::None) => return Ok((none, [false, false])),
        JoinOperator::Join(it) | JoinOperator::Inner(it) => (it, [false, false]),
        JoinOperator::Left(it) | JoinOperator::LeftOuter(it) => (it, [false, true]),
        JoinOperator::Right(it) | JoinOperator::RightOuter(it) => (it, [true, false]),
        JoinOperator::FullOuter(it) => (it, [true, true]),
        _ => (&JoinConstraint::None, [false, false]),
    };
    match constraint {
        // Postgres has read it otherwise than the parser did.
        JoinConstraint::None => Err(Unreadable::Unsupported("a join that needs brackets")),
        _ => Ok((constraint, nullable)),
    }
}
