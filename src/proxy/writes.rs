//! Other commands that touch routed keys: they wait for the client's earlier loads, and a write
//! first takes the lease from any load that is under way.
//!
//! Invariant: the lease goes before the write, on snowshed's identity and connection, so nothing
//! is ever added to a client's transaction.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use smallvec::SmallVec;

use super::jitter;
use super::session::{Closed, Session};
use super::verb::Verb;
use super::worker::Worker;
use super::written::{Touched, Written};
use crate::cache::RoutedKey;
use crate::redis::{CALLS_AT_ONCE, Failure, Key, Profile, Recipient, Spec};
use crate::resp::{self, Request};

/// The most that is remembered of one transaction's routed writes: about half a million keys.
const MAX_TRANSACTION_BYTES: usize = 64 << 20;
const KEY_OVERHEAD: usize = 112;

/// Where one client's writes stand.
#[derive(Default)]
pub struct Writing {
    /// How many requests, the current one included, have been prepared for already.
    prepared: usize,
    /// The open transaction's routed writes, and whether it flushes.
    transaction: Touched,
    transaction_bytes: usize,
    /// How many commands it has queued, and which of them are `SELECT`s, of what.
    pub queued: usize,
    pub selects: Vec<(usize, u32)>,
    /// The same for its last `CLIENT SETNAME`.
    pub name: Option<(usize, Bytes)>,
}

impl Writing {
    #[inline]
    pub fn advance(&mut self) {
        self.prepared = self.prepared.saturating_sub(1);
    }
}

/// Every word of an unknown command may be a key that it writes.
fn keys<'a>(spec: Option<&Spec>, request: &'a Request) -> SmallVec<[Key<'a>; 4]> {
    spec.map_or_else(
        || request.words().skip(1).map(|name| Key { name, written: true }).collect(),
        |spec| spec.keys(request),
    )
}

/// As against a refusal that may have passed by the time of the write, such as `BUSY`.
fn is_forbidden(failure: &Failure) -> bool {
    match failure {
        Failure::Error(said) => {
            ["NOPERM", "NOAUTH", "ERR "].iter().any(|code| said.starts_with(code))
        }
        _ => !failure.is_outage(),
    }
}

impl Session {
    /// The database that the current command will run in.
    fn db(&self) -> u32 {
        self.writing.selects.last().map_or(self.profile.db, |(_, db)| *db)
    }

    pub fn touches_routes(&self, verb: Verb, spec: Option<&Spec>, request: &Request) -> bool {
        let (keys, router) = (keys(spec, request), &self.worker.cache.router);
        let sees_everything = keys.is_empty() && self.hazards.has_reads();
        sees_everything
            || matches!(verb, Verb::Exec | Verb::Discard | Verb::Flush)
            || keys.iter().any(|key| router.find(self.db(), key.name).is_some())
    }

    /// Makes the command safe to send, and gives who is to take its reply.
    pub async fn prepare_routed(
        &mut self,
        verb: Verb,
        spec: Option<&Spec>,
        request: &mut Request,
    ) -> Result<Result<Rc<dyn Recipient>, Failure>, Closed> {
        let conflicts = |keys: &[Key<'_>]| {
            keys.is_empty() || keys.iter().any(|key| self.hazards.may_be_reading(key.name))
        };
        if self.hazards.has_reads() && conflicts(&keys(spec, request)) {
            let _hurry = self.hazards.holds.hurry();
            self.wait_until(|this| !this.hazards.has_reads()).await?;
        }
        let mut touched = self.touched(verb, spec, request);
        if let Some(jitter) = touched
            .written
            .first()
            .and_then(|it| self.worker.cache.routes[it.route].config.jitter_writes)
        {
            jitter::apply(request, jitter);
        }
        if verb == Verb::Exec || verb == Verb::Discard {
            // The application may have committed between queueing a delete and now.
            let queued = std::mem::take(&mut self.writing.transaction);
            self.writing.transaction_bytes = 0;
            touched = if verb == Verb::Exec { queued } else { Touched::default() };
        } else if self.is_in_transaction() {
            self.writing.transaction_bytes +=
                touched.written.iter().map(|it| it.key.len() + KEY_OVERHEAD).sum::<usize>();
            if self.writing.transaction_bytes > MAX_TRANSACTION_BYTES {
                return Ok(Err(Failure::Unfit(
                    "the transaction writes too many routed keys; split it".into(),
                )));
            }
            self.writing.transaction.absorb(touched);
            return Ok(Ok(self.replies.clone()));
        }
        if touched.written.is_empty() && !touched.flushes {
            return Ok(Ok(self.replies.clone()));
        }
        if !touched.respelt.is_empty() {
            self.drain().await?;
        }
        if (self.writing.prepared == 0 || verb == Verb::Exec)
            && let Err(failure) = self.prepare_with_those_behind(&touched).await
        {
            return Ok(Err(failure));
        }
        touched.written.iter().for_each(|it| self.hazards.holds.wrote(&it.key));
        Ok(Ok(Rc::new(Written::new(self, touched))))
    }

    fn touched(&self, verb: Verb, spec: Option<&Spec>, request: &Request) -> Touched {
        let (cache, mut touched) =
            (&self.worker.cache, Touched { flushes: verb == Verb::Flush, ..Touched::default() });
        if touched.flushes && request.word(0).eq_ignore_ascii_case(b"swapdb") {
            let databases = request.words().skip(1).take(2);
            touched
                .swapped
                .extend(databases.filter_map(|db| u32::try_from(resp::integer(db)?).ok()));
            touched.swapped.retain(|db| cache.routes.iter().any(|route| route.config.db == *db));
        }
        for key in keys(spec, request).iter().filter(|key| key.written) {
            let Some(route) = cache.router.find(self.db(), key.name) else { continue };
            touched.written.push(RoutedKey { route, key: Bytes::copy_from_slice(key.name) });
            if let Some(canonical) = cache.canonical_spelling(route, key.name) {
                touched.respelt.push(RoutedKey { route, key: canonical.into() });
            }
        }
        touched.written.extend_from_slice(&touched.respelt);
        if ["del", "unlink", "getdel"]
            .iter()
            .any(|name| request.word(0).eq_ignore_ascii_case(name.as_bytes()))
        {
            touched.deleted = touched.written.clone();
        }
        touched
    }

    /// One round trip serves a whole pipeline of writes.
    async fn prepare_with_those_behind(&mut self, own: &Touched) -> Result<(), Failure> {
        let is_ordinary = |request: &&Request| {
            matches!(
                Verb::of(request),
                Verb::Other | Verb::Get | Verb::Mget | Verb::Ping | Verb::Script
            )
        };
        let behind: Vec<_> =
            self.intake.look_ahead().iter().take_while(is_ordinary).cloned().collect();
        let (commands, mut all) = (self.worker.commands(), own.clone());
        // Preparing for another spelling deletes a key, which must wait its turn.
        let behind =
            behind.iter().map(|request| self.touched(Verb::Other, commands.find(request), request));
        let covered = behind
            .take_while(|touched| touched.respelt.is_empty())
            .map(|touched| all.absorb(touched))
            .count();
        match self.prepare(all).await {
            Ok(()) => self.writing.prepared = covered + 1,
            // On Cluster, the trouble may be with another write's shard.
            Err(_) if covered > 0 && self.cluster.is_some() => self.prepare(own.clone()).await?,
            Err(failure) => return Err(failure),
        }
        Ok(())
    }

    async fn prepare(&self, Touched { mut written, respelt, .. }: Touched) -> Result<(), Failure> {
        let Worker { cache, reader, redis, .. } = &*self.worker;
        // A client-loaded key keeps its lease until it has a value, or a second client would build it.
        written.retain(|it| cache.routes[it.route].config.has_sql());
        match redis.topology.outlasting_stalls(async || reader.revoke_leases(&written).await).await
        {
            // If Redis never lets us touch a lease, no load can have one either.
            Err(failure) if is_forbidden(&failure) => reader.complain(&failure),
            Err(failure) => return Err(failure),
            Ok(()) => {}
        }
        // Another spelling is answered from the canonical key, so a write to it must remove that.
        let unlink = async |it: &RoutedKey| {
            let profile = Profile { db: cache.routes[it.route].config.db, ..self.profile.clone() };
            redis
                .with_profile(profile)
                .raw(Some(&it.key), Request::new(&[b"UNLINK", &it.key[..]]))
                .await
        };
        for together in respelt.chunks(CALLS_AT_ONCE) {
            try_join_all(together.iter().map(unlink)).await?;
        }
        Ok(())
    }
}
