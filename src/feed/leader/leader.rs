//! Decides the leader's every step: take a batch, invalidate it, append it, and at each checkpoint
//! confirm it. It does no I/O and reads no clock.
//!
//! Invariant: Postgres is told to forget a change only after Redis has removed its keys, listed
//! them, and stored a mark that says so.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::action::{LeaderAction as Action, LeaderEvent as Event};
use super::error::LeaderError;
use super::history::History;
use super::listed_batch::ListedBatch;
use super::lookup_fence::LookupFence;
use super::position_pace::PositionPace;
use super::purges::tracker::{PurgeTracker, RouteFacts};
use super::step::{Check, Phase, Step};
use super::takeover::Takeover;
use crate::cache::{RouteTable, RoutedKey};
use crate::config::RouteId;
use crate::feed::stream::format::{
    Appended, Author, Head, Heartbeat, LeaderState, Mark, StoredMark,
};
use crate::postgres::{Change, DatabaseId, SourceStart};
use crate::redis::{Failure, Outage, Topology};

const CHECKPOINT_EVERY: Duration = Duration::from_millis(200);
/// How long Redis may fail before the lead is left to a sidecar that can reach it.
const GRACE: Duration = Duration::from_secs(3);
/// The same for one shard that the rest of the cluster can reach.
const SHARD_GRACE: Duration = Duration::from_secs(30);
/// How long one slot may hold up the others.
const SLOT_GRACE: Duration = Duration::from_millis(500);
const STUCK_SLOT: &str = "no node serves the slot of a key that has changed";
const RETRY: Duration = Duration::from_millis(50);
const LOST_TOO_MUCH: &str =
    "Redis was flushed, or has gone further back in time than the feed remembers";

pub struct Leader {
    routes: Arc<RouteTable>,
    topology: Arc<Topology>,
    start: SourceStart,
    server: String,
    recovery: Option<String>,
    database: Option<DatabaseId>,
    author: Author,
    purges: PurgeTracker,
    history: History,
    step: Step,
    /// With the time of its first attempt.
    phase: (Phase, Instant),
    batch: ListedBatch,
    /// Everything up to here has left Redis.
    position: u64,
    fence: LookupFence,
    pub pace: PositionPace,
    checkpoint: u64,
    checkpoint_at: Instant,
    /// Whether the batch in hand, or the next, must end in a checkpoint.
    must_checkpoint: bool,
    /// Whether its checkpoint is being repeated, to give the marks their position.
    is_repeat: bool,
    is_stopping: bool,
    marked_slots: Vec<u16>,
    /// As they were at the takeover, until this leader has written its own.
    inherited_marks: Vec<StoredMark>,
    /// The state in Redis may list epochs that no longer hold. Until a heartbeat has replaced it,
    /// marks carry no position, or the next leader would take those epochs on.
    is_in_doubt: bool,
    /// The era of Redis at the last checkpoint. None once a shard is back that has missed changes.
    era: Option<u64>,
    /// The shards that are being passed over. Their marks stay behind, to show what they miss.
    outage: Outage,
    all_reached_at: Instant,
}

impl Leader {
    pub fn new(
        routes: Arc<RouteTable>,
        topology: Arc<Topology>,
        takeover: Takeover,
        now: Instant,
    ) -> Self {
        let SourceStart { confirmed, end, .. } = takeover.start;
        Self {
            fence: LookupFence::new(takeover.lookups, confirmed, end),
            purges: PurgeTracker::new(&routes, &takeover),
            is_in_doubt: takeover.doubt().is_some(),
            marked_slots: takeover.slots_to_check(),
            inherited_marks: takeover.marks,
            position: confirmed,
            start: takeover.start,
            server: takeover.server,
            recovery: takeover.recovery,
            database: takeover.database,
            author: Author { term: takeover.term, last_entry: None },
            era: Some(takeover.era),
            outage: takeover.outage,
            history: History::default(),
            pace: PositionPace::default(),
            step: Step::Confirming,
            phase: (Phase::Append, now),
            batch: ListedBatch::default(),
            checkpoint: 0,
            checkpoint_at: now + CHECKPOINT_EVERY / 10,
            must_checkpoint: false,
            is_repeat: false,
            is_stopping: false,
            all_reached_at: now,
            routes,
            topology,
        }
    }

    /// Only while a batch is asked for, which must then be read by what this catalog says.
    pub fn note_catalog(&mut self, catalog: Vec<RouteFacts>, now: Instant) {
        catalog.iter().for_each(|it| self.fence.lengthen(it.lookups));
        self.purges.reconcile(catalog, now);
        self.must_checkpoint = true;
    }

    /// The batch that is being read has had a lookup, which saw no commit past `snapshot`.
    pub fn note_lookup(&mut self, snapshot: u64) {
        self.fence.note_lookup(snapshot);
    }

    /// For a cause outside the feed, such as a database that was swapped in.
    pub fn owe_purge(&mut self, route: RouteId, cause: &'static str, now: Instant) {
        self.is_in_doubt |= self.purges.owe(route, cause, now);
    }

    /// These are all the routes whose fills some member stores unjudged.
    pub fn note_unguarded(&mut self, names: &BTreeSet<String>, now: Instant) {
        self.is_in_doubt |= self.purges.note_unguarded(names, now);
    }

    /// The purge that was last started for the route has succeeded.
    pub fn note_purged(&mut self, route: RouteId, now: Instant) {
        self.purges.note_purged(route, now);
    }

    /// It resigns after its next checkpoint.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Action {
        let (step, action) = match (std::mem::replace(&mut self.step, Step::Resting), event) {
            (Step::Invalidating { position }, Event::Failed(LeaderError::Redis(failure)))
                if self.is_slot_stuck(&failure, now) =>
            {
                for RoutedKey { route, .. } in self.batch.keys.iter() {
                    self.is_in_doubt |= self.purges.owe(route.id, STUCK_SLOT, now);
                }
                self.invalidated(position, now)
            }
            (_, Event::Failed(error)) => self.fail(error, now),
            (Step::Resting, _) => self.attempt(),
            (Step::Confirming, _) if self.checkpoint == 0 => self.read(),
            (Step::Confirming, _) if self.is_stopping => (Step::Resting, Action::Resign(Ok(()))),
            (Step::Confirming, _) => {
                self.checkpoint_at = now + CHECKPOINT_EVERY;
                self.read()
            }
            (Step::Reading, Event::Batch { batch, awaits_confirmation }) => {
                self.batch = self.keys_of(batch.changes, None, now);
                self.must_checkpoint |= awaits_confirmation;
                self.begin(Phase::Invalidate { position: batch.position }, now)
            }
            (Step::Invalidating { position }, _) => self.invalidated(position, now),
            (Step::CheckingHealth, Event::Health(health)) => {
                self.begin(Phase::Checkpoint(health), now)
            }
            (Step::CheckingTerm, Event::Term(Some(latest))) if latest != self.author.term => {
                self.fail(LeaderError::Deposed, now)
            }
            (Step::CheckingTerm, _) => self.read_marks(),
            (Step::CheckingMarks(check), Event::Marks(marks)) => {
                self.repair(Check { marks, ..check }, now)
            }
            (Step::Repeating(check, keys), _) => {
                (Step::ListingRepeats(check), self.append(keys, Head::default()))
            }
            (Step::WritingMarks { slots }, _) => self.marked(slots, now),
            (step, Event::Appended(outcome)) => self.appended(step, outcome, now),
            // After `Reclaiming`, the step that failed is tried again.
            (_, _) => self.fail(Failure::Error("the feed's state was lost".into()).into(), now),
        };
        self.step = step;
        action
    }

    fn read(&self) -> (Step, Action) {
        (Step::Reading, Action::ReadBatch { deadline: self.pace.deadline(self.checkpoint_at) })
    }

    fn begin(&mut self, phase: Phase, now: Instant) -> (Step, Action) {
        self.phase = (phase, now);
        self.attempt()
    }

    fn attempt(&mut self) -> (Step, Action) {
        let earlier = std::mem::replace(&mut self.outage, Outage::now(&self.topology));
        self.era.take_if(|_| self.outage.has_shrunk_since(&earlier));
        match self.phase.0 {
            Phase::Invalidate { position } => {
                (Step::Invalidating { position }, self.invalidate(&self.batch.keys))
            }
            Phase::Append => {
                // If a route may have lost its epoch, the heartbeat that says so gives the position.
                let head = if self.must_checkpoint || self.is_in_doubt {
                    Head::default()
                } else {
                    self.head()
                };
                let head = Head { partial_keys: self.batch.partial_keys.clone(), ..head };
                (Step::Appending, self.append(self.batch.keys.clone(), head))
            }
            Phase::Checkpoint(_) => (Step::CheckingTerm, Action::ReadTerm),
        }
    }

    /// Whether some key's slot is served by no node, though every shard is up.
    fn is_slot_stuck(&self, failure: &Failure, now: Instant) -> bool {
        self.topology.is_cluster()
            && self.topology.check().is_ok()
            && failure.is_unserved()
            && now - self.phase.1 >= SLOT_GRACE
    }

    fn fail(&self, error: LeaderError, now: Instant) -> (Step, Action) {
        let may_pass = matches!(error, LeaderError::Redis(_)) && now - self.phase.1 < GRACE;
        (Step::Resting, if may_pass { Action::Sleep(RETRY) } else { Action::Resign(Err(error)) })
    }

    /// Gives the keys to remove. A change to a whole route is owed as a purge.
    fn keys_of(
        &mut self,
        changes: impl IntoIterator<Item = Change>,
        repeated_because: Option<&'static str>,
        now: Instant,
    ) -> ListedBatch {
        let mut batch = ListedBatch::default();
        let (mut changes, mut keys) = (Vec::from_iter(changes), Vec::new());
        // By route, so that one database's keys share a command.
        changes.sort_unstable();
        for change in changes {
            match change {
                Change::Key(route, key) => {
                    let route =
                        self.routes.get(route).filter(|route| self.routes.leads_to(route, &key));
                    keys.extend(route.cloned().map(|route| RoutedKey { route, key }));
                }
                Change::Partial(route, partial) if repeated_because.is_none() => {
                    self.history.record(self.checkpoint, change);
                    self.routes.get(route).inspect(|route| batch.add_partial(route, partial));
                }
                Change::Everything(route)
                | Change::EveryValue(route)
                | Change::Partial(route, _) => {
                    let keys_stand = matches!(change, Change::EveryValue(_));
                    let was_covered = match repeated_because {
                        Some(cause) => self.purges.owe(route, cause, now),
                        None => self.purges.owe_for_rows(route, keys_stand, now),
                    };
                    self.is_in_doubt |= was_covered;
                }
            }
        }
        ListedBatch { keys: keys.into(), ..batch }
    }

    fn invalidate(&self, keys: &Rc<[RoutedKey]>) -> Action {
        let reachable = keys.iter().filter(|it| !self.outage.has_key(&it.key)).cloned();
        Action::Invalidate(if self.outage.is_empty() { keys.clone() } else { reachable.collect() })
    }

    fn invalidated(&mut self, position: u64, now: Instant) -> (Step, Action) {
        for RoutedKey { route, key } in self.batch.keys.iter() {
            route.metrics.invalidations.add(1);
            self.history.record(self.checkpoint, Change::Key(route.id, key.clone()));
        }
        let released = self.fence.released();
        self.position = position;
        self.fence.advance(position);
        let has_advanced = self.fence.released() != released;
        let is_due = self.pace.is_due(has_advanced, !self.batch.is_empty(), now);
        // Keys are listed before any mark, which the next leader takes as proof that they were.
        if !self.batch.is_empty() || is_due && !self.is_checkpoint_due(now) {
            return self.begin(Phase::Append, now);
        }
        self.listed(now)
    }

    fn is_checkpoint_due(&self, now: Instant) -> bool {
        self.must_checkpoint || self.is_in_doubt || self.is_stopping || now >= self.checkpoint_at
    }

    fn listed(&mut self, now: Instant) -> (Step, Action) {
        if !self.is_checkpoint_due(now) {
            return self.read();
        }
        match self.ensure_shards_in_reach(now) {
            Ok(()) => (Step::CheckingHealth, Action::CheckHealth),
            Err(failure) => (Step::Resting, Action::Resign(Err(failure.into()))),
        }
    }

    fn ensure_shards_in_reach(&mut self, now: Instant) -> Result<(), Failure> {
        if !self.outage.may_be_ours_alone() {
            self.all_reached_at = now;
        }
        if now - self.all_reached_at > SHARD_GRACE { self.topology.check() } else { Ok(()) }
    }

    fn read_marks(&self) -> (Step, Action) {
        let (era, slots) = (self.topology.era(), self.topology.map().sample_slots());
        let old_and_new: BTreeSet<_> = self.marked_slots.iter().chain(&slots).copied().collect();
        let action = Action::ReadMarks(self.outage.reachable(&Vec::from_iter(old_and_new)));
        (Step::CheckingMarks(Check { era, slots, marks: Vec::new() }), action)
    }

    /// Does again whatever Redis may have lost by going back in time.
    fn repair(&mut self, check: Check, now: Instant) -> (Step, Action) {
        let checkpoint_of = |stored: &StoredMark| match stored.parse() {
            Some(mark) if mark.term == self.author.term => Some(mark.checkpoint),
            _ => self.inherited_marks.contains(stored).then_some(0),
        };
        let marks = check.marks.iter().filter(|it| self.marked_slots.contains(&it.slot));
        let oldest = marks.map(checkpoint_of).min().unwrap_or(Some(0));
        if self.era == Some(check.era) && oldest.is_some_and(|oldest| oldest >= self.checkpoint) {
            return self.write_marks(check);
        }
        (self.author.last_entry, self.is_in_doubt) = (None, true);
        // One further back, in case the last mark was written just after a loss.
        let Some(changes) = oldest.and_then(|oldest| {
            self.history.repeat_since(oldest.saturating_sub(1), self.checkpoint)
        }) else {
            self.purges.owe_everything(LOST_TOO_MUCH, now);
            return self.write_marks(check);
        };
        self.purges.doubt_purges();
        let keys = self.keys_of(changes, Some("Redis may have lost its last purge"), now).keys;
        let action = self.invalidate(&keys);
        (Step::Repeating(check, keys), action)
    }

    /// Redis has lost nothing up to the check, or has been repaired.
    fn write_marks(&mut self, Check { era, slots, mut marks }: Check) -> (Step, Action) {
        self.era = Some(era);
        for route in self.purges.cover_purged() {
            self.history.record(self.checkpoint, Change::Everything(route));
        }
        let position = if self.is_in_doubt { Mark::NO_POSITION } else { self.position };
        let mark =
            Mark { position, term: self.author.term.clone(), checkpoint: self.checkpoint + 1 };
        marks.retain(|it| slots.contains(&it.slot));
        (Step::WritingMarks { slots }, Action::ReplaceMarks(marks, mark))
    }

    fn marked(&mut self, slots: Vec<u16>, now: Instant) -> (Step, Action) {
        (self.marked_slots, self.checkpoint) = (slots, self.checkpoint + 1);
        self.inherited_marks.clear();
        let (Phase::Checkpoint(health), true) =
            (self.phase.0, Some(self.topology.era()) == self.era)
        else {
            return self.fail(Failure::Lost("it changed during a checkpoint".into()).into(), now);
        };
        let beat = Heartbeat {
            state: LeaderState {
                lineage: self.start.lineage.clone(),
                epochs: self.purges.epochs(),
                keys_epochs: self.purges.keys_epochs(),
                unguarded: self.purges.unguarded(),
                overdue_replicas: BTreeSet::new(),
                marks: self.marked_slots.clone(),
                recovery: self.recovery.clone(),
                database: self.database.clone(),
                checkpoint: Some((self.author.term.clone(), self.checkpoint)),
                digest: None,
            },
            abridged: false,
            replicas: Default::default(),
            lag_ms: health.lag.filter(|_| self.outage.is_empty()).map(|lag| lag.as_millis() as u64),
            retained_wal: health.retained_wal,
            durable: self.start.durable,
            server: Some(self.server.clone()),
            uncovered: Some(self.purges.uncovered()),
            purged_for_rows: self.purges.purged_for_rows(),
            trouble: self.outage.cause().map(|cause| {
                cause + "; the other shards are still followed, and it catches up when it is back"
            }),
        };
        (Step::Beating, self.append(Rc::default(), Head { beat: Some(beat), ..self.head() }))
    }

    /// It gives a position only if every shard has come that far.
    fn head(&self) -> Head {
        let is_whole = self.outage.is_empty() && self.era.is_some();
        Head { position: self.fence.released().filter(|_| is_whole), ..Head::default() }
    }

    fn append(&self, keys: Rc<[RoutedKey]>, head: Head) -> Action {
        Action::Append(self.author.clone(), keys, Box::new(head))
    }

    fn appended(&mut self, step: Step, outcome: Appended, now: Instant) -> (Step, Action) {
        self.author.last_entry = if let Appended::Yes(id) = outcome { Some(id) } else { None };
        match (outcome, step) {
            (Appended::Yes(_), Step::ListingRepeats(check)) => self.write_marks(check),
            // Only once, as a Redis that evicts every mark would otherwise stop the feed.
            (Appended::Yes(_), Step::Beating) if self.is_in_doubt && !self.is_repeat => {
                (self.is_in_doubt, self.is_repeat) = (false, true);
                self.begin(self.phase.0, now)
            }
            (Appended::Yes(_), Step::Beating) => {
                (self.must_checkpoint, self.is_in_doubt, self.is_repeat) = (false, false, false);
                (Step::Confirming, Action::Confirm { purges: self.purges.start_purges(now) })
            }
            (Appended::Yes(_), _) => self.listed(now),
            (Appended::Deposed, _) => self.fail(LeaderError::Deposed, now),
            // No mark shows a loss that began and ended between two of them.
            (Appended::Undone, _) => {
                self.topology.begin_era();
                self.fail(Failure::Lost("it went back in time".into()).into(), now)
            }
            (Appended::Forgotten, _) => {
                self.purges.owe_everything(LOST_TOO_MUCH, now);
                self.is_in_doubt = true;
                (Step::Reclaiming, Action::ClaimTerm(self.author.term.clone()))
            }
        }
    }
}
