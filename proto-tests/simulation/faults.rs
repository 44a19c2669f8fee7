//! What goes wrong. Invariant: each fault is one that the manual makes no exception for.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use crate::clock::milliseconds;
use crate::postgres_model::Commit;
use crate::redis_model::RedisModel;
use crate::sidecar::Sidecar;
use crate::world::{World, pick};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Crash,
    /// A clean shutdown, which hands the lead over.
    Stop,
    Freeze,
    CutOffFromRedis,
    /// Redis restarts from one of its snapshots.
    RollBack,
    /// The same for a shard that holds the keys, but not the stream.
    RollBackKeys,
    Flush,
    Evict,
    /// The slot's holder loses its connection, and may not notice for a while.
    EndReplication,
    DropSlot,
    AlterTable,
}

/// The faults of the present spell.
#[derive(Default)]
pub struct FaultPlan {
    kinds: RefCell<Vec<Fault>>,
    /// One step of a checkpoint in this many meets a fault.
    checkpoint_odds: Cell<u32>,
    /// Redis's earlier states, oldest first.
    snapshots: RefCell<Vec<RedisModel>>,
}

impl FaultPlan {
    /// Each spell has its own mix, since a fault that always comes hides the effects of the others.
    pub fn begin_spell(&self) {
        let is_rollback = |kind: &Fault| matches!(kind, Fault::RollBack | Fault::RollBackKeys);
        let odds = pick([3, 3, 12]);
        let is_chosen =
            |kind: &Fault| fastrand::u8(..if is_rollback(kind) { 2 } else { odds }) == 0;
        self.kinds.replace(Fault::ALL.into_iter().filter(is_chosen).collect());
        self.checkpoint_odds.set(pick([8, 30, 10_000]));
        self.snapshots.take();
    }

    pub fn take_snapshot(&self, world: &World) {
        self.snapshots.borrow_mut().push(world.redis.borrow().clone());
    }

    pub fn inflict(&self, sidecar: &Rc<Sidecar>) {
        if let Some(fault) = fastrand::choice(&*self.kinds.borrow()) {
            fault.inflict(&sidecar.world, sidecar, &mut self.snapshots.borrow_mut());
        }
    }

    /// The gaps between a checkpoint's steps are too short for chance alone to find.
    pub async fn interrupt_checkpoint(&self, leader: &Rc<Sidecar>) {
        if leader.world.is_calm.get() {
            return;
        }
        self.take_snapshot(&leader.world);
        if fastrand::u32(..self.checkpoint_odds.get()) == 0 {
            self.inflict(leader);
            leader.sleep(milliseconds(0..80)).await;
        }
    }
}

impl Fault {
    const ALL: [Self; 11] = [
        Self::Crash,
        Self::Stop,
        Self::Freeze,
        Self::CutOffFromRedis,
        Self::RollBack,
        Self::RollBackKeys,
        Self::Flush,
        Self::Evict,
        Self::EndReplication,
        Self::DropSlot,
        Self::AlterTable,
    ];

    fn inflict(self, world: &Rc<World>, sidecar: &Rc<Sidecar>, snapshots: &mut Vec<RedisModel>) {
        let may_lose_records = matches!(
            self,
            Self::RollBack | Self::RollBackKeys | Self::Flush | Self::CutOffFromRedis
        );
        if world.is_shared_tier && may_lose_records {
            return;
        }
        world.counts.borrow_mut().faults += 1;
        sidecar.log(|| format!("FAULT {self:?}"));
        let (mut redis, mut postgres) = (world.redis.borrow_mut(), world.postgres.borrow_mut());
        let until = sidecar.now() + milliseconds(1..pick([30, 600, 5000]));
        match self {
            Self::Crash => drop(world.spawn(kill(sidecar.clone(), Duration::ZERO))),
            Self::Stop => drop(world.spawn(kill(sidecar.clone(), milliseconds(50..500)))),
            Self::Freeze => sidecar.frozen_until.set(until),
            Self::CutOffFromRedis => sidecar.cut_off_until.set(until),
            Self::RollBack | Self::RollBackKeys => {
                snapshots.truncate(
                    snapshots.len().saturating_sub(fastrand::usize(..pick([2, 10, 200]))),
                );
                let earlier = snapshots.last().cloned().unwrap_or_default();
                let RedisModel { term, state, stream, .. } =
                    std::mem::replace(&mut *redis, earlier);
                if self == Self::RollBackKeys {
                    (redis.term, redis.state, redis.stream) = (term, state, stream);
                }
                world.redis_run.update(|run| run + 1);
                world.appended.notify_waiters();
                world.log(|| format!("Redis is back at the mark {:?}", redis.mark));
            }
            Self::Flush => *redis = RedisModel::default(),
            Self::Evict => match fastrand::u8(..7) {
                0 => redis.leases.0.clear(),
                1 => redis.values.0.retain(|_, _| fastrand::bool()),
                2 => redis.mark.clear(),
                4 => world.evicts_marks.update(|evicts| !evicts),
                3 => redis.stream.clear(),
                5 if !world.is_shared_tier => redis.records.0.clear(),
                _ => (redis.term, redis.state) = (None, None),
            },
            Self::EndReplication => postgres.slot_holder = None,
            Self::DropSlot => (postgres.slot_holder, postgres.slot) = (None, None),
            Self::AlterTable => {
                postgres.alter_table();
                // A replica learns of it from the log.
                let at = sidecar.now();
                let record = world.replica.as_ref().map(|_| Commit {
                    rows: Vec::new(),
                    hides_rows: false,
                    at,
                });
                postgres.log.extend(record);
            }
        }
    }
}

async fn kill(sidecar: Rc<Sidecar>, grace: Duration) {
    if !grace.is_zero() {
        sidecar.is_stopping.set(true);
        tokio::time::sleep(grace).await;
    }
    sidecar.is_dead.set(true);
    sidecar.world.delay().await;
    sidecar
        .world
        .postgres
        .borrow_mut()
        .slot_holder
        .take_if(|term| Some(*term) == sidecar.term.get());
}
