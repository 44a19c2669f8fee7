//! What a sidecar needs to stand for the lead, and to hold it.
//!
//! Invariant: a place in the log where the stream keeps breaking off is skipped in the end.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch;

use super::marks::Marks;
use crate::cache::{Invalidator, RouteTable};
use crate::feed::feed::Feed;
use crate::feed::stream::announcer::Announcer;
use crate::feed::stream::change_stream::ChangeStream;
use crate::postgres::{ChangeSource, Connection, Database, Error, Method, Survey};
use crate::redis::Client;

/// A stream that breaks off this often at one place is taken to be broken by what comes next.
const BREAKS_TO_SKIP: u32 = 3;

pub struct Candidate {
    pub feed: Arc<Feed>,
    pub database: Arc<Database>,
    pub method: Method,
    pub stream: ChangeStream,
    pub marks: Marks,
    pub invalidator: Invalidator,
    pub announcer: Rc<Announcer>,
    pub stop: watch::Receiver<bool>,
    /// Where the stream last broke off, and how often it has there.
    breaks: Cell<(u64, u32)>,
}

/// What winning the election gives.
pub struct Leadership {
    pub source: ChangeSource,
    pub control: Connection,
    /// The routes that it leads for, until it resigns.
    pub routes: Arc<RouteTable>,
    pub survey: Survey,
}

impl Candidate {
    pub fn new(
        feed: &Arc<Feed>,
        database: Arc<Database>,
        method: Method,
        redis: &Client,
        stop: watch::Receiver<bool>,
    ) -> Self {
        Self {
            feed: feed.clone(),
            database,
            method,
            stream: ChangeStream::new(&feed.cache, redis),
            marks: Marks::new(&feed.cache, redis),
            invalidator: Invalidator::new(&feed.cache, redis),
            announcer: Announcer::new(&feed.cache, redis),
            stop,
            breaks: Cell::default(),
        }
    }

    /// Nothing, if another sidecar holds it.
    pub async fn claim_source(
        &self,
        control: &mut Connection,
    ) -> Result<Option<ChangeSource>, Error> {
        let (position, count) = self.breaks.get();
        let stuck_at = (count >= BREAKS_TO_SKIP).then_some(position);
        let source = ChangeSource::claim(&self.database, self.method, control, stuck_at).await?;
        if source.is_some() && stuck_at.is_some() {
            self.breaks.take();
        }
        Ok(source)
    }

    /// What Postgres refuses to send it will refuse again, and a commit can also crash its sender.
    pub fn note_breakage(&self, source: &ChangeSource) {
        let (last, count) = self.breaks.get();
        match source.breakage() {
            Some((position, Error::Said { .. })) => self.breaks.set((position, BREAKS_TO_SKIP)),
            Some((position, _)) if position < source.start.end => {
                self.breaks.set((position, if position == last { count + 1 } else { 1 }))
            }
            _ => {}
        }
    }
}
