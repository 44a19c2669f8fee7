//! What goes wrong. Invariant: each fault is one that the manual makes no exception for.

use std::rc::Rc;
use std::time::Duration;

use crate::clock::milliseconds;
use crate::redis_model::RedisModel;
use crate::sidecar::Sidecar;
use crate::world::{World, pick};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Crash,
    /// A clean shutdown, which hands the lead over.
    Stop,
    Freeze,
    CutOffFromRedis,
    /// Redis restarts from one of its snapshots.
    RollBack,
    Flush,
    Evict,
    /// The slot's holder loses its connection, and may not notice for a while.
    EndReplication,
    DropSlot,
    AlterTable,
}

impl Fault {
    pub const ALL: [Self; 10] = [
        Self::Crash,
        Self::Stop,
        Self::Freeze,
        Self::CutOffFromRedis,
        Self::RollBack,
        Self::Flush,
        Self::Evict,
        Self::EndReplication,
        Self::DropSlot,
        Self::AlterTable,
    ];

    /// `snapshots` are Redis's earlier states, oldest first.
    pub fn inflict(
        self,
        world: &Rc<World>,
        sidecar: &Rc<Sidecar>,
        snapshots: &mut Vec<RedisModel>,
    ) {
        world.counts.borrow_mut().faults += 1;
        sidecar.log(|| format!("FAULT {self:?}"));
        let (mut redis, mut postgres) = (world.redis.borrow_mut(), world.postgres.borrow_mut());
        let until = sidecar.now() + milliseconds(1..pick([30, 600, 5000]));
        match self {
            Self::Crash => drop(world.spawn(kill(sidecar.clone(), Duration::ZERO))),
            Self::Stop => drop(world.spawn(kill(sidecar.clone(), milliseconds(50..500)))),
            Self::Freeze => sidecar.frozen_until.set(until),
            Self::CutOffFromRedis => sidecar.cut_off_until.set(until),
            Self::RollBack => {
                snapshots.truncate(
                    snapshots.len().saturating_sub(fastrand::usize(..pick([2, 10, 200]))),
                );
                *redis = snapshots.last().cloned().unwrap_or_default();
                world.redis_run.update(|run| run + 1);
                world.appended.notify_waiters();
                world.log(|| format!("Redis is back at the mark {:?}", redis.mark));
            }
            Self::Flush => *redis = RedisModel::default(),
            Self::Evict => match fastrand::u8(..6) {
                0 => redis.leases.0.clear(),
                1 => redis.values.0.retain(|_, _| fastrand::bool()),
                2 => redis.mark.clear(),
                4 => world.evicts_marks.update(|evicts| !evicts),
                3 => redis.stream.clear(),
                _ => (redis.term, redis.state) = (None, None),
            },
            Self::EndReplication => postgres.slot_holder = None,
            Self::DropSlot => (postgres.slot_holder, postgres.slot) = (None, None),
            Self::AlterTable => postgres.alter_table(),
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
