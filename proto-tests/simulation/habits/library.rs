//! What caching libraries do to read one value.
//!
//! Invariant: a habit sends the same commands to plain Redis as to snowshed, given the same replies.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use strum::VariantArray;
use tokio::time::sleep;

use super::cache::{Cache, Read, Store};
use crate::clock::milliseconds;
use crate::postgres_model::version_of;

#[derive(Clone, Copy, Debug, PartialEq, VariantArray)]
pub enum Habit {
    /// `GET`, build and `SET`, on any connections of a pool.
    Pool,
    /// Django: `SET NX`, and `GET` again.
    AddAndReread,
    /// dogpile.cache: `GET`, the process's own lock, and `GET` again.
    LockAndLookAgain,
    /// Laravel's `has`, which is a `GET`, before another.
    LookTwice,
    /// `EXISTS` before `GET`.
    AskFirst,
    /// Flask-Caching: `EXISTS` after a `GET` that has missed.
    AskAfter,
    /// Wagtail. Here each write comes up to 200 ms after its hit.
    WriteBack,
    /// The same, where the value holds the time of its writing.
    DatedWriteBack,
    /// cache-manager's `refreshThreshold`.
    RefreshAtLowTtl,
    /// Rails's `race_condition_ttl`: the old value with a later date, and then a new one.
    RebuildFromHit,
    /// Laravel's `flexible`: a rebuild from a hit, stored together with an unrouted key.
    CompanionKey,
    /// One connection for a process's reads, and for its other work.
    Multiplexed,
    Getex,
    /// Under `WATCH`, or from a script.
    UnseenFill,
    /// One build in ten.
    FailedBuild,
    /// The writer stores the value after its commit.
    WriteThrough,
    /// Each read takes one of the others.
    Mix,
}

pub struct Library {
    pub cache: Cache,
    habit: Habit,
    /// How long a dated value counts as fresh.
    life: Duration,
    lock: tokio::sync::Mutex<()>,
    builds: Rc<Cell<u32>>,
}

impl Library {
    pub fn new(cache: Cache, habit: Habit, life: Duration, builds: &Rc<Cell<u32>>) -> Rc<Self> {
        Rc::new(Self { cache, habit, life, lock: Default::default(), builds: builds.clone() })
    }

    /// `on_hit` is given the version that the cache had.
    pub async fn read(&self, on_hit: impl FnOnce(u64)) {
        let is_mixed = |it: &&Habit| !matches!(it, Habit::Mix | Habit::DatedWriteBack);
        let others: Vec<_> = Habit::VARIANTS.iter().filter(is_mixed).collect();
        let habit =
            if self.habit == Habit::Mix { *fastrand::choice(others).unwrap() } else { self.habit };
        let (cache, mut _lock) = (&self.cache, None);
        if habit == Habit::AskFirst {
            cache.read(Read::Exists).await;
        }
        let mut found =
            cache.read(if habit == Habit::Getex { Read::Getex } else { Read::Get }).await;
        if found.is_none() && habit == Habit::AskAfter && cache.read(Read::Exists).await.is_some() {
            found = cache.read(Read::Get).await;
        }
        if found.is_none() && matches!(habit, Habit::LockAndLookAgain | Habit::LookTwice) {
            if habit == Habit::LockAndLookAgain {
                _lock = Some(self.lock.lock().await);
            }
            found = cache.read(Read::Get).await;
        }
        let Some(value) = found else { return self.build(habit).await };
        on_hit(version_of(&value[..8]));
        self.use_hit(habit, &value).await;
    }

    /// What follows a hit on `value`.
    async fn use_hit(&self, habit: Habit, value: &Bytes) {
        let (cache, version) = (&self.cache, version_of(&value[..8]));
        let is_due = value.len() > 8
            && self.age() - Duration::from_nanos(version_of(&value[8..])) > self.life;
        match habit {
            Habit::WriteBack | Habit::DatedWriteBack => {
                sleep(milliseconds(0..200)).await;
                cache
                    .set(
                        if habit == Habit::WriteBack {
                            value.clone()
                        } else {
                            self.encode(version)
                        },
                        Store::Set,
                    )
                    .await;
            }
            Habit::RefreshAtLowTtl
                if cache.ttl().await.is_some_and(|it| it < Duration::from_secs(60)) =>
            {
                self.build(habit).await
            }
            Habit::RebuildFromHit if is_due => {
                cache.set(self.encode(version), Store::Set).await;
                self.build(habit).await;
            }
            Habit::CompanionKey if is_due && let Ok(_lock) = self.lock.try_lock() => {
                self.build(habit).await
            }
            _ => {}
        }
    }

    async fn build(&self, habit: Habit) {
        self.builds.update(|count| count + 1);
        let version = self.cache.sidecar.postgres(|postgres| postgres.rows[0].version).await;
        sleep(milliseconds(if fastrand::u8(..30) == 0 { 100..400 } else { 5..25 })).await;
        let how = match habit {
            Habit::FailedBuild if fastrand::u8(..10) == 0 => return,
            Habit::AddAndReread => Store::Add,
            Habit::UnseenFill | Habit::CompanionKey => Store::JudgedAfterwards,
            _ => Store::Set,
        };
        self.cache.set(self.encode(version), how).await;
        if habit == Habit::AddAndReread {
            self.cache.read(Read::Get).await;
        }
    }

    pub async fn after_commit(&self, version: u64) {
        if self.habit == Habit::WriteThrough || self.habit == Habit::Mix && fastrand::u8(..4) == 0 {
            sleep(milliseconds(5..if fastrand::u8(..10) == 0 { 300 } else { 20 })).await;
            self.cache.set(self.encode(version), Store::Set).await;
        }
    }

    fn encode(&self, version: u64) -> Bytes {
        let is_dated = matches!(
            self.habit,
            Habit::DatedWriteBack | Habit::RebuildFromHit | Habit::CompanionKey | Habit::Mix
        );
        let date = (self.age().as_nanos() as u64).to_be_bytes();
        [&version.to_be_bytes()[..], if is_dated { &date[..] } else { &[] }].concat().into()
    }

    fn age(&self) -> Duration {
        self.cache.sidecar.now() - self.cache.sidecar.world.clock.began
    }
}
