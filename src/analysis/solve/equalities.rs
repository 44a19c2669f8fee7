//! Gathers the equalities that follow from a condition, one choice among its `OR`s at a time.
//!
//! Invariant: each equality that it holds is true wherever the condition and those choices are.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::model::condition::Condition;
use crate::analysis::model::term::{Operand, Row, Variable};

#[derive(Clone, Default)]
pub struct Equalities<'a> {
    pairs: Vec<(Operand, Operand)>,
    /// Those that are known not to be NULL, and the rows that are therefore real.
    operands: BTreeSet<Operand>,
    real: BTreeSet<Row>,
    /// Where each of a subquery's columns has its value from.
    sources: BTreeMap<Variable, Vec<Operand>>,
    waiting: Vec<&'a Condition>,
    choices: Vec<&'a [Condition]>,
}

impl<'a> Equalities<'a> {
    /// `condition` is from `Condition::for_row`.
    pub fn new(condition: &'a Condition, row: Option<Row>) -> Self {
        Self { real: row.into_iter().collect(), ..Self::default() }.and(condition)
    }

    pub fn and(mut self, condition: &'a Condition) -> Self {
        let mut open = vec![condition];
        while let Some(condition) = open.pop() {
            match condition {
                Condition::All(parts) => open.extend(parts.iter().rev()),
                Condition::Any(branches) => self.choices.push(branches),
                Condition::Equal(one, other) => self.equate(*one, *other),
                Condition::When(..) => self.waiting.push(condition),
                Condition::Gives { column, source, .. } => {
                    self.sources.entry(*column).or_default().push(*source);
                    let used: Vec<_> = self.forms_of(*column).collect();
                    used.into_iter().for_each(|it| self.equate(it, source.in_form(it.form)));
                }
                Condition::Use(_) | Condition::Inner { .. } => {}
            }
            if open.is_empty() {
                let real = &self.real;
                self.waiting.retain(|it| match it {
                    Condition::When(ranges, then)
                        if ranges.iter().all(|rows| real.range(rows.clone()).next().is_some()) =>
                    {
                        open.push(then);
                        false
                    }
                    _ => true,
                });
            }
        }
        self
    }

    fn equate(&mut self, one: Operand, other: Operand) {
        let mut open = vec![(one, other)];
        while let Some(pair) = open.pop() {
            self.pairs.push(pair);
            for operand in [pair.0, pair.1] {
                if self.operands.insert(operand) {
                    self.real.extend(operand.variable.row());
                    let sources = self.sources.get(&operand.variable).into_iter().flatten();
                    open.extend(sources.map(|source| (operand, source.in_form(operand.form))));
                }
            }
        }
    }

    fn forms_of(&self, variable: Variable) -> impl Iterator<Item = Operand> {
        let from = self.operands.range(Operand::plain(variable)..);
        from.take_while(move |it| it.variable == variable).copied()
    }

    /// Takes out an `OR` that could tell more about the rows that are known.
    pub fn take_choice(&mut self) -> Option<&'a [Condition]> {
        let at = self.choices.iter().position(|it| it.iter().any(|it| self.bears_on(it)))?;
        Some(self.choices.remove(at))
    }

    fn bears_on(&self, condition: &Condition) -> bool {
        let is_known = |it: &Operand| it.variable.row().is_some_and(|row| self.real.contains(&row));
        match condition {
            Condition::All(parts) | Condition::Any(parts) => {
                parts.iter().any(|it| self.bears_on(it))
            }
            Condition::Equal(one, other) => is_known(one) || is_known(other),
            Condition::Gives { column, .. } => self.forms_of(*column).next().is_some(),
            Condition::When(_, inside) | Condition::Inner { body: inside, .. } => {
                self.bears_on(inside)
            }
            Condition::Use(_) => false,
        }
    }

    /// The sets of operands that are all equal, each in order.
    pub fn classes(&self) -> Vec<Vec<Operand>> {
        let mut neighbours = BTreeMap::<Operand, Vec<Operand>>::new();
        for (one, other) in &self.pairs {
            neighbours.entry(*one).or_default().push(*other);
            neighbours.entry(*other).or_default().push(*one);
        }
        let mut classes = Vec::new();
        while let Some((first, mut open)) = neighbours.pop_first() {
            let mut class = vec![first];
            while let Some(next) = open.pop() {
                if let Some(further) = neighbours.remove(&next) {
                    class.push(next);
                    open.extend(further);
                }
            }
            class.sort();
            classes.push(class);
        }
        classes
    }
}
