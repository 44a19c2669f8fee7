//! The limit on queries a second. Invariant: any span of time sees at most its share of the
//! rate, plus a tenth of a second's worth.

use std::time::{Duration, Instant};

const BURST: Duration = Duration::from_millis(100);
const SLOWEST: f64 = 0.001;
const FASTEST: f64 = 1e8;

pub struct Budget {
    interval: Duration,
    /// When the queries so far will have been paid for.
    paid_at: Instant,
}

impl Budget {
    pub fn new(per_second: u32, now: Instant) -> Self {
        Self { interval: Duration::from_secs(1) / per_second, paid_at: now }
    }

    /// What has not been paid for yet is paid for at the new rate.
    pub fn set_rate(&mut self, per_second: f64, now: Instant) {
        let owed = self.paid_at.saturating_duration_since(now).div_duration_f64(self.interval);
        self.interval = Duration::from_secs_f64(1.0 / per_second.clamp(SLOWEST, FASTEST));
        self.paid_at = now + self.interval.mul_f64(owed);
    }

    /// How long until a query may start. One that can wait leaves the burst to the others.
    pub fn delay(&self, now: Instant, can_wait: bool) -> Duration {
        let allowance = if can_wait { BURST / 4 } else { BURST };
        self.paid_at.saturating_duration_since(now + allowance)
    }

    pub fn spend(&mut self, now: Instant) {
        self.paid_at = self.paid_at.max(now) + self.interval;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_hour_buys_no_more_than_the_burst() {
        let start = Instant::now();
        let (mut budget, mut spent) = (Budget::new(100, start), 0);
        for now in (0..2000).map(|ms| start + Duration::from_millis(3_600_000 + ms)) {
            while budget.delay(now, false).is_zero() {
                budget.spend(now);
                spent += 1;
            }
        }
        assert_eq!(spent, 210);
    }
}
