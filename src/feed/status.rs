//! The feed as `/status` and the metrics show it. Invariant: it is a copy, taken at one moment.

use std::time::{Duration, Instant};

use super::view::FeedView;

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum FeedState {
    Off,
    Starting,
    Live,
    Stale,
}

impl FeedState {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

pub struct FeedStatus {
    pub state: FeedState,
    pub is_leader: bool,
    pub lag: Option<Duration>,
    pub retained_wal: Option<u64>,
    pub durable: Option<bool>,
    /// Why it is not live.
    pub trouble: Option<String>,
    /// What the last look at the catalog found wrong.
    pub warnings: Vec<String>,
}

impl FeedStatus {
    pub fn new(view: &FeedView, state: FeedState, now: Instant) -> Self {
        let (beat, is_live) = (view.beat.as_ref(), state == FeedState::Live);
        Self {
            state,
            is_leader: view.is_leader,
            lag: view.lag(now),
            retained_wal: beat
                .filter(|_| is_live)
                .map(|beat| beat.retained_wal)
                .or(view.retained_wal),
            durable: beat.map(|beat| beat.durable),
            trouble: view.trouble(now).filter(|_| !is_live),
            warnings: view.warnings.clone(),
        }
    }
}
