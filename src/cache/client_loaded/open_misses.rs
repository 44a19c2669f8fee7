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
    build: Option<Build>,
}

/// A build record, as a script left it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Receipt {
    /// Its id.
    pub record: u64,
    /// When it took the call.
    pub last: u64,
}

/// One key's open misses.
#[derive(Clone, Copy, Debug, Default)]
pub struct OwnMisses {
    /// For the record that holds `recorded`, and the era of Redis in which it did.
    pub receipt: Receipt,
    era: u64,
    pub is_from_earlier_era: bool,
    pub recorded: u32,
    pub unrecorded: u32,
}

/// A key's misses up to a fill, and the fills that followed them.
#[derive(Clone, Copy)]
pub struct Build {
    pub began: Instant,
    pub last_miss_at: Instant,
    pub misses: u32,
    pub fills: u32,
    /// When the key was last filled, in this build or an earlier one.
    pub filled_at: Option<Instant>,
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
        let unrecorded = std::mem::take(&mut own.unrecorded);
        OwnMisses { unrecorded, era, is_from_earlier_era: own.era != era, ..*own }
    }

    /// There is a `receipt` if the script wrote the record.
    pub fn end_call(&self, key: &[u8], sent: OwnMisses, receipt: Option<Receipt>, now: Instant) {
        let mut keys = self.keys.lock();
        let Some((_, KeyMisses { own, .. })) = keys.get(key, now) else { return };
        let Some(receipt) = receipt.filter(|_| own.era <= sent.era) else {
            return own.unrecorded += sent.unrecorded;
        };
        if (own.receipt.record, own.era) != (receipt.record, sent.era) {
            let carried = if own.receipt.record == sent.receipt.record { sent.recorded } else { 0 };
            let lost = own.recorded.saturating_sub(carried);
            (own.receipt, own.era, own.recorded) = (receipt, sent.era, own.recorded - lost);
            own.unrecorded += lost;
        }
        own.receipt.last = own.receipt.last.max(receipt.last);
        own.recorded += sent.unrecorded;
    }

    /// A reader who asked at `asked_at` gets nil. `counted` is the call that recorded that. A probe
    /// says nothing of how many build.
    pub fn open(
        &self,
        key: &[u8],
        is_probe: bool,
        counted: Option<(OwnMisses, Receipt)>,
        asked_at: Instant,
        now: Instant,
    ) {
        let mut keys = self.keys.lock();
        let until = keys.get(key, now).map_or(now, |(until, _)| until);
        let mut misses = keys.remove(key, now).unwrap_or_default();
        let own = &mut misses.own;
        match counted {
            Some((sent, receipt))
                if own.recorded == 0
                    || (own.receipt.record, own.era) == (receipt.record, sent.era) =>
            {
                let last = if own.recorded == 0 {
                    receipt.last
                } else {
                    own.receipt.last.max(receipt.last)
                };
                (own.receipt, own.era) = (Receipt { last, ..receipt }, sent.era);
                own.recorded = own.recorded.saturating_add(1);
            }
            _ => own.unrecorded = own.unrecorded.saturating_add(1),
        }
        let earlier =
            misses.build.filter(|it| it.fills == 0 && now - it.began < self.build_timeout);
        let filled_at = misses.build.and_then(|it| it.filled_at);
        let build = misses.build.insert(earlier.unwrap_or(Build {
            began: now,
            last_miss_at: now,
            misses: 0,
            fills: 0,
            filled_at,
        }));
        (build.misses, build.last_miss_at) =
            (build.misses.saturating_add(u32::from(!is_probe)), now);
        // From before the script ran, so that the record lasts longer.
        keys.insert(key, misses, until.max(asked_at + self.build_timeout), now);
    }

    /// Whether Redis has a record of one of them.
    pub fn is_recorded(&self, key: &[u8], now: Instant) -> bool {
        self.keys.lock().get(key, now).is_some_and(|(_, misses)| misses.own.recorded > 0)
    }

    #[inline]
    pub fn has_any(&self, key: &[u8], now: Instant) -> bool {
        let mut keys = self.keys.lock();
        keys.get(key, now).is_some_and(|(_, it)| it.own.recorded > 0 || it.own.unrecorded > 0)
    }

    pub fn is_being_built(&self, key: &[u8], now: Instant) -> bool {
        self.latest_build(key, now).is_some_and(|it| it.misses > 0 && it.fills == 0)
    }

    pub fn latest_build(&self, key: &[u8], now: Instant) -> Option<Build> {
        self.keys.lock().get(key, now).and_then(|(_, misses)| misses.build)
    }

    /// A fill has come. None if no miss was open for it.
    pub fn close(&self, key: &[u8], now: Instant) -> Option<Build> {
        let mut keys = self.keys.lock();
        let (_, KeyMisses { own, build }) = keys.get(key, now)?;
        let open = if own.recorded > 0 { &mut own.recorded } else { &mut own.unrecorded };
        *open = open.checked_sub(1)?;
        build.as_mut().map(|build| {
            (build.fills, build.filled_at) = (build.fills + 1, Some(now));
            *build
        })
    }
}
