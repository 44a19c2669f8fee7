//! Stops a route's queries while they keep failing.
//!
//! Invariant: an open breaker lets one load through each second, and one success closes it.

use std::sync::Arc;
use std::time::{Duration, Instant};

const FAILURES_TO_OPEN: u32 = 5;
const BETWEEN_TRIALS: Duration = Duration::from_secs(1);

pub enum Breaker {
    Closed { failures: u32 },
    Open { next_trial: Instant, cause: Arc<str> },
}

impl Breaker {
    pub const CLOSED: Self = Self::Closed { failures: 0 };

    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open { .. })
    }

    /// Whether the last query failed.
    pub fn is_failing(&self) -> bool {
        !matches!(self, Self::Closed { failures: 0 })
    }

    /// Gives the last failure if the load may not go ahead.
    pub fn admit(&mut self, now: Instant) -> Result<(), Arc<str>> {
        match self {
            Self::Open { next_trial, cause } if now < *next_trial => return Err(cause.clone()),
            Self::Open { next_trial, .. } => *next_trial = now + BETWEEN_TRIALS,
            Self::Closed { .. } => {}
        }
        Ok(())
    }

    pub fn fail(&mut self, cause: Arc<str>, now: Instant) {
        match self {
            Self::Closed { failures } if *failures + 1 < FAILURES_TO_OPEN => *failures += 1,
            _ => *self = Self::Open { next_trial: now + BETWEEN_TRIALS, cause },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_on_the_fifth_failure_and_then_allows_one_trial_a_second() {
        let (mut breaker, now) = (Breaker::CLOSED, Instant::now());
        for _ in 0..5 {
            assert!(breaker.admit(now).is_ok());
            breaker.fail("down".into(), now);
        }
        let later = now + BETWEEN_TRIALS;
        assert_eq!([now, later, later].map(|at| breaker.admit(at).is_ok()), [false, true, false]);
    }
}
