//! Leaves a long ledger out of the heartbeats that only repeat it, and puts it back for readers.
//!
//! Invariant: a heartbeat gets back only the ledger with its own digest. One that gets none covers
//! no route.

use std::cell::RefCell;

use super::format::{Head, Heartbeat, LeaderState};

/// A ledger of this many routes or fewer is always sent whole.
pub const FEW_ROUTES: usize = 8;

#[derive(Default)]
pub struct Abridger {
    /// The digest of the ledger that Redis has from this writer.
    written: RefCell<Option<String>>,
    /// The last whole one that this reader has seen.
    read: RefCell<Option<LeaderState>>,
}

impl Abridger {
    /// Gives the entry's `head`, and the field of the state to store with it, if any, and its value.
    pub fn write(&self, head: &Head, may_abridge: bool) -> (Vec<u8>, &'static str, Vec<u8>) {
        let mut head = head.clone();
        let Some(beat) = &mut head.beat else { return (json(&head), "", Vec::new()) };
        let checkpoint = beat.state.checkpoint.take();
        let is_long = beat.state.epochs.len() > FEW_ROUTES;
        let digest = is_long.then(|| sha1_smol::Sha1::from(json(&beat.state)).hexdigest());
        let earlier = self.written.replace(digest.clone());
        beat.abridged = may_abridge && is_long && earlier == digest;
        let state =
            if beat.abridged { LeaderState::default() } else { std::mem::take(&mut beat.state) };
        beat.state = LeaderState { checkpoint, digest, ..state };
        let (field, stored) = match beat.abridged {
            true => ("checkpoint", json(&beat.state.checkpoint)),
            false => ("ledger", json(&beat.state)),
        };
        (json(&head), field, stored)
    }

    /// The last write may not have reached Redis.
    pub fn forget_written(&self) {
        self.written.take();
    }

    /// Makes the heartbeat whole. False if its ledger is not known.
    pub fn read(&self, beat: &mut Heartbeat) -> bool {
        if !beat.abridged {
            self.note_whole(&beat.state);
            return true;
        }
        let known = self.read.borrow().clone().filter(|it| it.digest == beat.state.digest);
        let checkpoint = beat.state.checkpoint.clone();
        known.map(|state| beat.state = LeaderState { checkpoint, ..state }).is_some()
    }

    pub fn note_whole(&self, state: &LeaderState) {
        self.read.replace(state.digest.is_some().then(|| state.clone()));
    }
}

fn json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}
