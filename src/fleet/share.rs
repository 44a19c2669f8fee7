//! Decides what part of the fleet's budget this sidecar asks for. It does no I/O and reads no clock.
//!
//! Invariant: a member can always have what it needs up to an equal share, and an equal share is
//! left for each one that has gone missing or does not take part.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::cache::Usage;

/// Of an equal share, what an idle member keeps for its first misses.
const FLOOR: f64 = 0.2;
/// A member asks for this much more than it uses.
const HEADROOM: f64 = 1.5;
const HALF_LIFE: Duration = Duration::from_millis(250);
/// Members that Redis has forgotten have this long to announce themselves again.
const GRACE: Duration = Duration::from_secs(5);
/// The fleet that is assumed by one who has never reached Redis.
const UNKNOWN_SIZE: f64 = 10.0;

/// Sums over members. All but the counts are parts of the budget, since a rollout may give members
/// different ones.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub count: f64,
    /// How many have a fleet budget, and how many have lately probed for strict reads.
    pub sharing: f64,
    pub probing: f64,
    /// Demand up to an equal share, and beyond it.
    pub base: f64,
    pub excess: f64,
    pub share: f64,
}

#[derive(Default)]
pub struct ShareClaim {
    pub base: f64,
    pub excess: f64,
    pub wanted: f64,
    /// It has this much even if others still hold all the rest.
    pub floor: f64,
    /// What all shares together may come to.
    pub room: f64,
}

#[derive(Default)]
pub struct Share {
    others: Totals,
    size: Option<f64>,
    shrunk_at: Option<Instant>,
    rate: f64,
    is_short: bool,
}

impl Share {
    pub fn note_usage(&mut self, usage: Usage, span: Duration) {
        let measured = f64::from(usage.queries) / span.max(HALF_LIFE).as_secs_f64();
        self.rate = measured.max(self.rate * 0.5_f64.powf(span.div_duration_f64(HALF_LIFE)));
        self.is_short = usage.was_short;
    }

    pub fn note_others(&mut self, others: Totals, now: Instant) {
        let listed = others.count + 1.0;
        self.others = others;
        if self.size.is_none_or(|size| listed >= size)
            || now - *self.shrunk_at.get_or_insert(now) > GRACE
        {
            (self.size, self.shrunk_at) = (Some(listed), None);
        }
    }

    pub fn note_outage(&mut self) {
        self.shrunk_at = None;
    }

    /// What each member takes while Redis cannot be asked.
    pub fn equal(&self) -> f64 {
        1.0 / self.size.unwrap_or(UNKNOWN_SIZE)
    }

    /// Whether it holds or needs so much that the others should hear from it often.
    pub fn is_busy(&self, budget: f64) -> bool {
        self.is_short || self.rate * HEADROOM > budget * self.equal() * FLOOR
    }

    pub fn claim(&self, budget: f64) -> ShareClaim {
        let (equal, others) = (self.equal(), self.others);
        let floor = equal * FLOOR;
        let demand = if self.is_short { 1.0 } else { (self.rate * HEADROOM / budget).min(1.0) };
        let (base, excess) = (demand.clamp(floor, equal), (demand - equal).max(0.0));
        let absent = (self.size.unwrap_or(UNKNOWN_SIZE) - 1.0 - others.sharing).max(0.0);
        let room = 1.0 - absent * equal;
        let (spare, all_excess) = ((room - others.base - base).max(0.0), others.excess + excess);
        let extra = if all_excess > spare {
            spare * excess / all_excess
        } else {
            excess + (spare - all_excess) / (others.sharing + 1.0)
        };
        ShareClaim { base, excess, wanted: base + extra, floor, room }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(queries: u32, was_short: bool, others: Totals, now: Instant) -> Share {
        let mut share = Share::default();
        share.note_others(others, now);
        share.note_usage(Usage { queries, was_short }, Duration::from_secs(1));
        share
    }

    #[test]
    fn demand_takes_what_the_idle_leave_and_no_one_is_denied_an_equal_share() {
        let idle = Totals { count: 9.0, sharing: 9.0, base: 0.18, ..Totals::default() };
        let busy = Totals { base: 0.9, excess: 8.1, ..idle };
        let unsharing = Totals { sharing: 4.0, base: 0.08, ..idle };
        let wanted = [
            (0, false, idle),
            (5, true, idle),
            (0, false, busy),
            (5, true, busy),
            (5, true, unsharing),
        ]
        .map(|(queries, is_short, others)| {
            (member(queries, is_short, others, Instant::now()).claim(100.0).wanted * 100.0).round()
        });
        assert_eq!(wanted, [10.0, 82.0, 2.0, 10.0, 42.0]);
    }

    #[test]
    fn members_that_redis_has_forgotten_keep_their_shares_for_a_while() {
        let (now, nine) =
            (Instant::now(), Totals { count: 9.0, sharing: 9.0, ..Totals::default() });
        let mut share = member(5, true, nine, now);
        let wanted = [0, 4, 6].map(|seconds| {
            share.note_others(Totals::default(), now + Duration::from_secs(seconds));
            (share.claim(100.0).wanted * 100.0).round()
        });
        assert_eq!(wanted, [10.0, 10.0, 100.0]);
    }
}
