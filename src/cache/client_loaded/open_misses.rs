//! The nils that this sidecar has given on a route, and seen no fill for. It does no I/O and reads
//! no clock.
//!
//! Invariant: a miss that Redis never recorded, or may have lost, is reported to it with the next
//! miss or fill of that key.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::recent_keys::RecentKeys;

pub struct OpenMisses {
    build_timeout: Duration,
    keys: Mutex<RecentKeys<KeyMisses>>,
}

#[derive(Default)]
struct KeyMisses {
    own: OwnMisses,
    /// When the first came, and how many have since, until a fill has been seen.
    build: Option<(Instant, u32)>,
}

/// One key's open misses.
#[derive(Clone, Copy, Debug, Default)]
pub struct OwnMisses {
    /// The id of the build record that holds `recorded`, and the era of Redis in which it did.
    pub record: u64,
    era: u64,
    pub recorded: u32,
    pub unrecorded: u32,
    /// The fill's connection has had a nil that was taken for a second look, and not counted.
    pub has_reread: bool,
}

impl OwnMisses {
    pub fn with_reread(self, has_reread: bool) -> Self {
        Self { has_reread, ..self }
    }
}

/// What a fill has ended.
pub struct Build {
    /// None if an earlier fill has ended it.
    pub took: Option<Duration>,
    /// The misses that came while it was under way.
    pub duplicates: u32,
}

impl OpenMisses {
    pub fn new(build_timeout: Duration) -> Self {
        Self { build_timeout, keys: Mutex::default() }
    }

    /// For a script that is about to be called. `end_call` must follow.
    pub fn begin_call(&self, key: &[u8], era: u64, now: Instant) -> OwnMisses {
        let mut keys = self.keys.lock();
        let Some((_, KeyMisses { own, .. })) = keys.get(key, now) else {
            return OwnMisses { era, ..OwnMisses::default() };
        };
        if std::mem::replace(&mut own.era, era) != era {
            own.unrecorded += std::mem::take(&mut own.recorded);
        }
        OwnMisses { unrecorded: std::mem::take(&mut own.unrecorded), ..*own }
    }

    /// `record` is the id of the record that the script wrote, if it did.
    pub fn end_call(&self, key: &[u8], sent: OwnMisses, record: Option<u64>, now: Instant) {
        let mut keys = self.keys.lock();
        let Some((_, KeyMisses { own, .. })) = keys.get(key, now) else { return };
        let Some(record) = record.filter(|_| own.era == sent.era) else {
            return own.unrecorded += sent.unrecorded;
        };
        if own.record != record {
            let carried = if own.record == sent.record { sent.recorded } else { 0 };
            let lost = own.recorded.saturating_sub(carried);
            (own.record, own.recorded) = (record, own.recorded - lost);
            own.unrecorded += lost;
        }
        own.recorded += sent.unrecorded;
    }

    /// A reader who asked at `asked_at` gets nil. `counted` is the call that recorded that, with
    /// the record's id.
    pub fn open(
        &self,
        key: &[u8],
        counted: Option<(OwnMisses, u64)>,
        asked_at: Instant,
        now: Instant,
    ) {
        let mut keys = self.keys.lock();
        let until = keys.get(key, now).map_or(now, |(until, _)| until);
        let mut misses = keys.remove(key, now).unwrap_or_default();
        let own = &mut misses.own;
        match counted {
            Some((sent, record))
                if own.recorded == 0 || (own.record, own.era) == (record, sent.era) =>
            {
                (own.record, own.era) = (record, sent.era);
                own.recorded = own.recorded.saturating_add(1);
            }
            _ => own.unrecorded = own.unrecorded.saturating_add(1),
        }
        misses.build = Some(match misses.build {
            Some((began, duplicates)) if now - began < self.build_timeout => {
                (began, duplicates.saturating_add(1))
            }
            _ => (now, 0),
        });
        // From before the script ran, so that the record lasts longer.
        keys.insert(key, misses, until.max(asked_at + self.build_timeout), now);
    }

    /// Whether Redis has a record of one of them.
    pub fn is_recorded(&self, key: &[u8], now: Instant) -> bool {
        self.keys.lock().get(key, now).is_some_and(|(_, misses)| misses.own.recorded > 0)
    }

    /// How long the key has been waiting for a fill.
    pub fn unfilled_for(&self, key: &[u8], now: Instant) -> Duration {
        let build = self.keys.lock().get(key, now).and_then(|(_, misses)| misses.build);
        build.map_or(Duration::ZERO, |(began, _)| now - began)
    }

    /// A fill has come. None if no miss was open for it.
    pub fn close(&self, key: &[u8], now: Instant) -> Option<Build> {
        let mut keys = self.keys.lock();
        let (_, KeyMisses { own, build }) = keys.get(key, now)?;
        let open = if own.recorded > 0 { &mut own.recorded } else { &mut own.unrecorded };
        *open = open.checked_sub(1)?;
        let build = build.take();
        Some(Build {
            took: build.map(|(began, _)| now - began),
            duplicates: build.map_or(0, |it| it.1),
        })
    }
}
