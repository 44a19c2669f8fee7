//! What must hold among a query's rows for them to count towards its result.
//!
//! Invariant: it has only equalities, joined by "and" and "or", so leaving any part out makes it
//! wider. An equality also says that neither side is NULL, and so that its rows are real ones.

use std::ops::Range;

use super::term::{Operand, Row, Variable};

#[derive(Clone, Debug)]
pub enum Condition {
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Equal(Operand, Operand),
    /// A table is read here.
    Use(Row),
    /// It holds if a row of each range is a real one, and not the NULLs of an outer join.
    When(Vec<Range<Row>>, Box<Condition>),
    /// A subquery's column has its value from `source`. With a `barrier`, a row inside can also
    /// change the results that have other values, as under a `LIMIT`.
    Gives {
        column: Variable,
        source: Operand,
        barrier: Option<&'static str>,
    },
    /// A subquery. Unless `is_required`, the query around it can have a result with no row of it.
    Inner {
        body: Box<Condition>,
        is_required: bool,
    },
}

impl Condition {
    pub const TRUE: Self = Self::All(Vec::new());

    pub fn when(ranges: &[&Range<Row>], then: Self) -> Self {
        Self::When(ranges.iter().map(|it| (*it).clone()).collect(), Box::new(then))
    }

    pub fn inner(body: Self, is_required: bool) -> Self {
        Self::Inner { body: Box::new(body), is_required }
    }

    /// What must hold, before or after a change to `row`, for that change to alter the result. With
    /// no row, it is what holds wherever there is a result. `barrier` gets the innermost that counted.
    pub fn for_row(&self, row: Option<Row>, barrier: &mut Option<&'static str>) -> Self {
        self.narrow(row, barrier).0
    }

    /// Also gives whether the row is inside.
    fn narrow(&self, row: Option<Row>, found: &mut Option<&'static str>) -> (Self, bool) {
        match self {
            Self::Equal(..) | Self::Gives { .. } => (self.clone(), false),
            Self::Use(used) => (Self::TRUE, Some(*used) == row),
            Self::All(parts) => {
                let (mut parts, has_row): (Vec<_>, Vec<_>) =
                    parts.iter().map(|it| it.narrow(row, found)).unzip();
                let has_row = has_row.contains(&true);
                parts.retain(|part| match part {
                    Self::Gives { barrier: Some(barrier), .. } if has_row => {
                        found.get_or_insert(barrier);
                        false
                    }
                    part => !part.is_true(),
                });
                (Self::All(parts), has_row)
            }
            Self::Any(branches) => {
                let mut branches: Vec<_> =
                    branches.iter().map(|it| it.narrow(row, found)).collect();
                // If another branch holds, this one changes nothing.
                match branches.iter().position(|(_, has_row)| *has_row) {
                    Some(at) => branches.swap_remove(at),
                    None if branches.iter().any(|(it, _)| it.is_true()) => (Self::TRUE, false),
                    None => (Self::Any(branches.into_iter().map(|(it, _)| it).collect()), false),
                }
            }
            Self::When(ranges, then) => match then.narrow(row, found) {
                (then, false) => (Self::When(ranges.clone(), Box::new(then)), false),
                inside => inside,
            },
            Self::Inner { body, is_required } => match body.narrow(row, found) {
                (_, false) if !is_required => (Self::TRUE, false),
                body => body,
            },
        }
    }

    fn is_true(&self) -> bool {
        matches!(self, Self::All(parts) if parts.is_empty())
    }

    pub fn size(&self) -> usize {
        match self {
            Self::All(parts) | Self::Any(parts) => 1 + parts.iter().map(Self::size).sum::<usize>(),
            Self::When(_, inside) | Self::Inner { body: inside, .. } => 1 + inside.size(),
            Self::Equal(..) | Self::Use(_) | Self::Gives { .. } => 1,
        }
    }
}
