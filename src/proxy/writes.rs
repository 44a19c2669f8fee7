//! Other commands that touch routed keys: they wait for the client's earlier loads, and a write
//! first takes the lease from any load that is under way.
//!
//! Invariant: the lease goes before the write, on snowshed's identity and connection, so nothing
//! is ever added to a client's transaction.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use smallvec::SmallVec;

use super::hazards::Hazards;
use super::jitter;
use super::replies::Replies;
use super::session::{Closed, Session};
use super::verb::Verb;
use super::worker::Worker;
use crate::cache::RoutedKey;
use crate::redis::{Failure, Key, Profile, Recipient, Reply, Spec};
use crate::resp::Request;

/// Past this, a transaction's keys are dealt with only as they are queued.
const MAX_TRANSACTION_KEYS: usize = 65_536;

/// Where one client's writes stand.
#[derive(Default)]
pub struct Writing {
    /// How many requests, the current one included, have been prepared for already.
    prepared: usize,
    /// The open transaction's routed writes, and whether it flushes.
    transaction: Touched,
    /// How many commands it has queued, and which of them are `SELECT`s, of what.
    pub queued: usize,
    pub selects: Vec<(usize, u32)>,
}

impl Writing {
    #[inline]
    pub fn advance(&mut self) {
        self.prepared = self.prepared.saturating_sub(1);
    }
}

#[derive(Clone, Default)]
struct Touched {
    written: Vec<RoutedKey>,
    deleted: Vec<RoutedKey>,
    flushes: bool,
}

impl Touched {
    fn absorb(&mut self, other: Self) {
        self.written.extend(other.written);
        self.deleted.extend(other.deleted);
        self.flushes |= other.flushes;
    }
}

/// Every word of an unknown command may be a key that it writes.
fn keys<'a>(spec: Option<&Spec>, request: &'a Request) -> SmallVec<[Key<'a>; 4]> {
    spec.map_or_else(
        || request.words().skip(1).map(|name| Key { name, written: true }).collect(),
        |spec| spec.keys(request),
    )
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
            self.hazards.holds.release();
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
            touched = if verb == Verb::Exec { queued } else { Touched::default() };
        } else if self.is_in_transaction()
            && self.writing.transaction.written.len() < MAX_TRANSACTION_KEYS
        {
            self.writing.transaction.absorb(touched);
            return Ok(Ok(self.replies.clone()));
        }
        if touched.written.is_empty() && !touched.flushes {
            return Ok(Ok(self.replies.clone()));
        }
        if (self.writing.prepared == 0 || verb == Verb::Exec)
            && let Err(failure) = self.prepare_with_those_behind(&touched).await
        {
            return Ok(Err(failure));
        }
        touched.written.iter().for_each(|it| self.hazards.holds.wrote(&it.key));
        self.hazards.writes.update(|count| count + 1);
        Ok(Ok(Rc::new(Write {
            worker: self.worker.clone(),
            replies: self.replies.clone(),
            hazards: self.hazards.clone(),
            touched,
        })))
    }

    fn touched(&self, verb: Verb, spec: Option<&Spec>, request: &Request) -> Touched {
        let routed = |key: &Key<'_>| {
            Some(RoutedKey {
                route: self.worker.cache.router.find(self.db(), key.name)?,
                key: Bytes::copy_from_slice(key.name),
            })
        };
        let written: Vec<_> =
            keys(spec, request).iter().filter(|key| key.written).filter_map(routed).collect();
        let deletes = ["del", "unlink", "getdel"]
            .iter()
            .any(|name| request.word(0).eq_ignore_ascii_case(name.as_bytes()));
        Touched {
            deleted: if deletes { written.clone() } else { Vec::new() },
            written,
            flushes: verb == Verb::Flush,
        }
    }

    /// One round trip serves a whole pipeline of writes.
    async fn prepare_with_those_behind(&mut self, own: &Touched) -> Result<(), Failure> {
        let is_ordinary = |request: &&Request| {
            matches!(Verb::of(request), Verb::Other | Verb::Get | Verb::Mget | Verb::Ping)
        };
        let behind: Vec<_> =
            self.intake.look_ahead().iter().take_while(is_ordinary).cloned().collect();
        let (commands, mut all) = (self.worker.commands(), own.clone());
        behind.iter().for_each(|request| {
            all.absorb(self.touched(Verb::Other, commands.find(request), request))
        });
        if self.prepare(all).await.is_ok() {
            self.writing.prepared = behind.len() + 1;
            return Ok(());
        }
        self.prepare(own.clone()).await
    }

    async fn prepare(
        &self,
        Touched { mut written, mut deleted, .. }: Touched,
    ) -> Result<(), Failure> {
        let Worker { cache, reader, announcer, .. } = &*self.worker;
        // A client-loaded key's lease stays until its value is there, or a second client would build it.
        written.retain(|it| cache.routes[it.route].config.has_sql());
        let respelt = |it: &RoutedKey| {
            Some(RoutedKey {
                route: it.route,
                key: cache.canonical_spelling(it.route, &it.key)?.into(),
            })
        };
        let aliased: Vec<_> = written.iter().filter_map(respelt).collect();
        deleted.extend(deleted.iter().filter_map(respelt).collect::<Vec<_>>());
        written.extend_from_slice(&aliased);
        written.iter().for_each(|it| cache.forget(it.route, &it.key));
        let (revoked, owed, announced) = tokio::join!(
            reader.revoke_leases(&written),
            announcer.deleted(&deleted),
            announcer.written(&written)
        );
        for failure in
            [&revoked, &owed, &announced].into_iter().filter_map(|outcome| outcome.as_ref().err())
        {
            reader.complain(failure);
        }
        // If Redis refuses us the leases, no load can have one either.
        [revoked, owed]
            .into_iter()
            .filter_map(Result::err)
            .find(Failure::is_outage)
            .map_or(Ok(()), Err)?;
        // Another spelling is answered from the canonical key, so a write to it must remove that.
        let unlink = async |it: &RoutedKey| {
            let profile = Profile { db: cache.routes[it.route].config.db, ..self.profile.clone() };
            self.worker
                .redis
                .with_profile(profile)
                .raw(Some(&it.key), Request::new(&[b"UNLINK", &it.key[..]]))
                .await
        };
        try_join_all(aliased.iter().map(unlink)).await.map(drop)
    }
}

/// Takes the reply to a routed write.
struct Write {
    worker: Rc<Worker>,
    replies: Rc<Replies>,
    hazards: Rc<Hazards>,
    touched: Touched,
}

impl Drop for Write {
    fn drop(&mut self) {
        self.hazards.writes.update(|count| count - 1);
    }
}

impl Recipient for Write {
    fn deliver(self: Rc<Self>, tag: u64, _: Request, reply: Reply) {
        let (cache, Touched { written, flushes, .. }) = (&self.worker.cache, &self.touched);
        // Again, because a reader may have copied the old value while the write was on its way.
        written.iter().for_each(|it| cache.forget(it.route, &it.key));
        if *flushes && !reply.as_ref().is_ok_and(|frame| crate::resp::is_error(frame)) {
            (0..cache.routes.len()).for_each(|route| cache.memory.forget_route(route));
        }
        let built: Vec<_> =
            written.iter().filter(|it| !cache.routes[it.route].config.has_sql()).cloned().collect();
        if !built.is_empty() {
            let reader = self.worker.reader.clone();
            tokio::task::spawn_local(async move { reader.revoke_leases(&built).await.ok() });
        }
        self.replies.settle(tag, reply);
    }

    fn flush(&self) {
        self.replies.flush();
    }
}
