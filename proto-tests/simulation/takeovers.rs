//! `Leader`'s first checkpoints, scripted. Invariant: each test forces an interleaving that seeds
//! reach too rarely, or not at all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use snowshed::cache::{Cache, Route};
use snowshed::feed::{
    Appended, Basis, EntryId, Leader, LeaderAction, LeaderEvent, LeaderState, Mark, RouteEpoch,
    RouteFacts, StoredMark, Takeover,
};
use snowshed::postgres::{Batch, Health, SourceStart};
use snowshed::redis::{Failure, Outage, Topology};

use crate::redis_model::RedisModel;
use crate::world::Settings;

const POSITION: u64 = 7;
/// Of the last leader's last heartbeat.
const CHECKPOINT: u64 = 5;

struct Fleet {
    cache: Arc<Cache>,
    topology: Arc<Topology>,
}

fn mark_at(checkpoint: u64) -> Vec<StoredMark> {
    let mark = Mark { position: POSITION, term: "old".into(), checkpoint };
    vec![StoredMark { slot: 0, text: serde_json::to_vec(&mark).unwrap().into() }]
}

impl Fleet {
    fn new() -> Self {
        let Settings { config, database, .. } = &*Settings::new();
        Self {
            cache: Cache::new(config, Some(database), Arc::default()),
            topology: Topology::new(&config.redis, Arc::default()),
        }
    }

    /// From a leader that had every route covered.
    fn takeover(&self, marks: Vec<StoredMark>) -> Takeover {
        let basis = Basis::default();
        let routes = self.cache.routes();
        let epochs = routes.iter().map(|route| {
            (
                route.name.clone(),
                RouteEpoch {
                    fingerprint: route.fingerprint().into(),
                    basis: basis.clone(),
                    shadowed_by: Vec::new(),
                    ownership: None,
                    epoch: 1,
                },
            )
        });
        let state = LeaderState {
            epochs: epochs.collect(),
            marks: vec![0],
            checkpoint: Some(("old".into(), CHECKPOINT)),
            ..LeaderState::default()
        };
        Takeover {
            lookups: 0,
            term: "new".into(),
            era: self.topology.era(),
            inherited: Some(state),
            marks,
            outage: Outage::default(),

            start: SourceStart {
                lineage: String::new(),
                confirmed: POSITION,
                end: POSITION,
                durable: true,
            },
            server: String::new(),
            recovery: None,
            database: None,
        }
    }

    /// Gives the position of the first mark, and the action after it. `meanwhile` happens as that
    /// mark is written.
    fn first_mark(
        &self,
        inherited: u64,
        found: u64,
        meanwhile: fn(&Topology),
    ) -> (u64, LeaderAction) {
        let (takeover, began) = (self.takeover(mark_at(inherited)), Instant::now());
        let mut leader = Leader::new(self.cache.routes(), self.topology.clone(), takeover, began);
        let (mut event, now) = (LeaderEvent::Done, began + Duration::from_secs(1));
        loop {
            event = match leader.handle(event, now) {
                LeaderAction::ReadBatch { .. } => LeaderEvent::Batch {
                    batch: Batch { position: POSITION, ..Batch::default() },
                    awaits_confirmation: false,
                },
                LeaderAction::Invalidate(_) => LeaderEvent::Done,
                LeaderAction::CheckHealth => {
                    LeaderEvent::Health(Health { lag: None, retained_wal: 0 })
                }
                LeaderAction::ReadTerm => LeaderEvent::Term(Some("new".into())),
                LeaderAction::ReadMarks(_) => LeaderEvent::Marks(mark_at(found)),
                LeaderAction::ReplaceMarks(_, mark) => {
                    meanwhile(&self.topology);
                    return (mark.position, leader.handle(LeaderEvent::Done, now));
                }
                _ => panic!("it is no step of a quiet checkpoint"),
            };
        }
    }
}

/// How many routes the heartbeat covers, if the action is one.
fn covered((position, action): (u64, LeaderAction)) -> (u64, Option<usize>) {
    let LeaderAction::Append(_, _, head) = action else { return (position, None) };
    (position, head.beat.map(|beat| beat.state.epochs.len()))
}

#[test]
fn a_clean_takeover_keeps_every_epoch() {
    assert_eq!(
        covered(Fleet::new().first_mark(CHECKPOINT, CHECKPOINT, |_| ())),
        (POSITION, Some(4))
    );
}

#[test]
fn a_mark_from_before_the_last_heartbeat_is_doubted_and_the_next_does_not_hide_that() {
    let outcome = Fleet::new().first_mark(CHECKPOINT - 1, CHECKPOINT - 1, |_| ());
    assert_eq!(covered(outcome), (Mark::NO_POSITION, Some(0)));
}

#[test]
fn a_shard_that_goes_back_just_after_the_takeover_is_purged() {
    let outcome = Fleet::new().first_mark(CHECKPOINT, CHECKPOINT - 1, |_| ());
    assert_eq!(covered(outcome), (Mark::NO_POSITION, Some(0)));
}

#[test]
fn no_heartbeat_follows_a_mark_that_was_written_as_a_connection_broke() {
    let outcome = Fleet::new().first_mark(CHECKPOINT, CHECKPOINT, Topology::begin_era);
    assert_eq!(covered(outcome), (POSITION, None));
}

#[test]
fn a_leader_that_finds_no_state_doubts_every_route() {
    let mut takeover = Fleet::new().takeover(mark_at(CHECKPOINT));
    takeover.inherited = None;
    assert!(takeover.doubt().is_some());
}

#[test]
fn a_loss_during_a_purge_starts_it_over() {
    assert_eq!(purges_before_and_after_a_loss(false), [4, 4]);
}

#[test]
fn a_loss_between_reading_a_mark_and_replacing_it_is_not_hidden() {
    assert_eq!(purges_before_and_after_a_loss(true), [4, 4]);
}

/// Redis goes back by one mark, either between two checkpoints or inside one.
fn purges_before_and_after_a_loss(is_inside_checkpoint: bool) -> [usize; 2] {
    const LOST_AFTER: usize = 5;
    let (fleet, mut now) = (Fleet::new(), Instant::now());
    let (routes, mut redis) = (fleet.cache.routes(), RedisModel::default());
    redis.mark = mark_at(CHECKPOINT)[0].text.clone();
    let (mut snapshot, mut has_lost) = (redis.clone(), false);
    let takeover = Takeover { inherited: None, ..fleet.takeover(mark_at(CHECKPOINT)) };
    let mut leader = Leader::new(routes.clone(), fleet.topology.clone(), takeover, now);
    let facts = |route: &Arc<Route>| RouteFacts {
        lookups: 0,
        stands_since: None,
        route: route.id,
        basis: Some(Basis::default()),
        obstacle: None,
        tables: Vec::new(),
    };
    leader.note_catalog(routes.iter().map(facts).collect(), now);
    // How many purges each checkpoint starts. The first ones end a little after the loss.
    let (mut event, mut started, mut entries) = (LeaderEvent::Done, Vec::new(), 0);
    while started.len() < LOST_AFTER * 4 {
        now += Duration::from_millis(20);
        let action = leader.handle(event, now);
        let is_moment = !is_inside_checkpoint || matches!(action, LeaderAction::ReplaceMarks(..));
        if started.len() == LOST_AFTER && is_moment && !std::mem::replace(&mut has_lost, true) {
            redis = snapshot.clone();
        }
        event = match action {
            LeaderAction::ReadBatch { .. } => LeaderEvent::Batch {
                batch: Batch { position: POSITION, ..Batch::default() },
                awaits_confirmation: false,
            },
            LeaderAction::CheckHealth => LeaderEvent::Health(Health { lag: None, retained_wal: 0 }),
            LeaderAction::ReadTerm => LeaderEvent::Term(Some("new".into())),
            LeaderAction::ReadMarks(_) => LeaderEvent::Marks(vec![redis.read_mark()]),
            LeaderAction::ReplaceMarks(old, new) => {
                snapshot = redis.clone();
                match redis.replace_mark(&old[0], &new) {
                    true => LeaderEvent::Done,
                    false => LeaderEvent::Failed(Failure::Lost("the mark changed".into()).into()),
                }
            }
            LeaderAction::Append(..) => {
                entries += 1;
                LeaderEvent::Appended(Appended::Yes(EntryId(entries, 0)))
            }
            LeaderAction::Confirm { purges } => {
                started.push(purges.len());
                if started.len() == LOST_AFTER + 2 {
                    routes.iter().for_each(|it| leader.note_purged(it.id, now));
                }
                LeaderEvent::Done
            }
            _ => LeaderEvent::Done,
        };
    }
    let (before, after) = started.split_at(LOST_AFTER);
    [before, after].map(|it| it.iter().sum())
}
