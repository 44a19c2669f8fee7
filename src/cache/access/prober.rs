//! Asks Redis, under a client's login, whether that login may read each route, and write
//! those whose fills are guarded.
//!
//! Invariant: probes run in background tasks, and never delay a reply.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};

use super::read_access::ReadAccess;
use super::write_checker::WriteChecker;
use crate::cache::cache::Cache;
use crate::cache::routes::route::Route;
use crate::redis::{Client, Failure, Profile, is_unavailable};
use crate::resp::{self, Request};

const FOR_SHORTCUTS: Duration = Duration::from_secs(1);
const FOR_OUTAGES: Duration = Duration::from_secs(10);
/// Routes that a login does not read are rarely probed, since each refusal lands in `ACL LOG`.
const FOR_UNUSED: Duration = Duration::from_secs(60);

pub struct AccessProber {
    cache: Arc<Cache>,
    redis: Client,
    write_checker: Rc<WriteChecker>,
}

impl AccessProber {
    pub fn new(cache: &Arc<Cache>, redis: &Client, write_checker: &Rc<WriteChecker>) -> Self {
        Self { cache: cache.clone(), redis: redis.clone(), write_checker: write_checker.clone() }
    }

    #[inline]
    pub fn probe_if_due(self: &Rc<Self>, access: &Arc<ReadAccess>, now: Instant) {
        if !access.probe_at.is_after(now) && !self.cache.routes().is_empty() {
            let has_shortcuts =
                self.cache.routes().iter().any(|it| {
                    it.config.kind.serving().local || it.config.kind.loading().filter_first
                });
            access.probe_at.set(now + if has_shortcuts { FOR_SHORTCUTS } else { FOR_OUTAGES });
            tokio::task::spawn_local(self.clone().probe_all(access.clone(), now));
        }
    }

    async fn probe_all(self: Rc<Self>, access: Arc<ReadAccess>, now: Instant) {
        let everything = !access.probe_unused_at.is_after(now);
        let routes = self.cache.routes();
        access.keep_proofs(|id| routes.get(id).is_some());
        let due = routes.iter().filter(|route| access.proof(route.id).take_use() || everything);
        let answered = join_all(due.map(|route| self.probe(&access, route, now))).await;
        if answered.contains(&false) {
            access.probe_at.set(now + FOR_SHORTCUTS);
        } else if everything {
            access.probe_unused_at.set(now + FOR_UNUSED);
        }
    }

    /// Whether Redis answered. A pattern that admits both a lone `*` and a long random word is
    /// taken to admit any key.
    async fn probe(&self, access: &ReadAccess, route: &Route, now: Instant) -> bool {
        let profile = Profile {
            credentials: access.credentials.clone(),
            db: route.config.db,
            ..Profile::default()
        };
        let (client, proof) = (self.redis.with_profile(profile), access.proof(route.id));
        let word: String = std::iter::repeat_with(fastrand::alphanumeric).take(40).collect();
        let keys = ["*", &word].map(|filler| route.config.key.sample(filler));
        let read = route.config.value_type().read_command().as_bytes();
        for reply in
            join_all(keys.iter().map(|key| client.raw(Some(key), Request::new(&[read, &key[..]]))))
                .await
        {
            match reply {
                Ok(frame) if !resp::is_error(&frame) || frame.starts_with(b"-WRONGTYPE") => {
                    continue;
                }
                Ok(frame) if is_unavailable(&frame) => return false,
                Err(failure) if failure.is_outage() => return false,
                Err(Failure::Refused(_)) => self.cache.logins.reject(&access.credentials),
                _ => {}
            }
            proof.revoke();
            return true;
        }
        proof.grant(now);
        if route.config.kind.is_guarded() && !self.write_checker.is_own(&access.credentials) {
            let allows = |key| {
                let fill = Request::new(&[&b"SET"[..], key, b""]);
                self.write_checker.allows(client.profile(), key, fill)
            };
            match try_join_all(keys.iter().map(|key| allows(&key[..]))).await {
                Err(failure) if failure.is_unavailable() => return false,
                answers => proof.may_write.store(answers.is_ok_and(|it| it == [true; 2]), SeqCst),
            }
        }
        true
    }
}
