//! Which columns a query reads, and which of them its result may show.
//!
//! Invariant: a subquery's column reads what it is made of only if something reads that column.

use std::collections::{BTreeSet, HashMap};

use super::term::Variable;

/// How a value gets into an expression.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    /// It is the whole expression.
    Same,
    Computed,
    /// As one of all the columns of a row, which nobody has named.
    InRow,
}

pub type Mention = (Variable, Flow);

#[derive(Default)]
pub struct Flows {
    made_of: HashMap<Variable, Vec<Mention>>,
    /// What decides which rows there are, or their order.
    tested: Vec<Variable>,
    given: Vec<Variable>,
}

impl Flows {
    pub fn define(&mut self, variable: Variable, mentions: impl IntoIterator<Item = Mention>) {
        self.made_of.entry(variable).or_default().extend(mentions);
    }

    pub fn test(&mut self, variables: impl IntoIterator<Item = Variable>) {
        self.tested.extend(variables);
    }

    pub fn give(&mut self, variables: impl IntoIterator<Item = Variable>) {
        self.given.extend(variables);
    }

    pub fn read(&self) -> BTreeSet<Variable> {
        self.reached(self.tested.iter().chain(&self.given)).into_iter().map(|(it, _)| it).collect()
    }

    /// Those that reach the result as they are, or within a whole row.
    pub fn shown(&self) -> impl Iterator<Item = Variable> {
        self.reached(&self.given).into_iter().filter_map(|(it, is_shown)| is_shown.then_some(it))
    }

    fn reached<'a>(
        &self,
        from: impl IntoIterator<Item = &'a Variable>,
    ) -> BTreeSet<(Variable, bool)> {
        let (mut reached, mut open) =
            (BTreeSet::new(), Vec::from_iter(from.into_iter().map(|it| (*it, true))));
        while let Some((variable, is_shown)) = open.pop() {
            if reached.insert((variable, is_shown)) {
                let sources = self.made_of.get(&variable).into_iter().flatten();
                open.extend(sources.map(|(source, flow)| {
                    (*source, *flow == Flow::InRow || *flow == Flow::Same && is_shown)
                }));
            }
        }
        reached
    }
}
