//! Overhears one connection to Redis: its reads with their replies, and its writes.
//!
//! Invariant: a reply is paired with its own request, or the tap stops.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use bytes::{Buf, BytesMut};

use super::pump::{Speaker, Stop, Tap};
use crate::cache::Effect;
use crate::learning::watching::timeline::ConnectionId;
use crate::learning::watching::watcher::{Fill, Touch, Watcher};
use crate::proxy::{Command, LoginCommand, ReadOp, local_only_setting};
use crate::redis::Commands;
use crate::resp::{self, ReplyScanner, Request, RequestLimits, RequestScanner};

const LIMITS: RequestLimits = RequestLimits { max_bytes: 16 << 20, authenticated: true };

/// What a reply is awaited for.
enum Awaited {
    Read(ReadOp, u32, Request),
    /// Those of the commands that it runs.
    Exec(Vec<Awaited>),
    Nothing,
}

pub struct RedisTap {
    id: ConnectionId,
    watcher: Rc<RefCell<Watcher>>,
    commands: Rc<Commands>,
    is_from_elsewhere: bool,
    db: u32,
    requests: (BytesMut, RequestScanner),
    replies: (BytesMut, ReplyScanner),
    /// None once replies no longer answer requests one for one, as for a subscriber.
    awaited: Option<VecDeque<Awaited>>,
    transaction: Option<Vec<Awaited>>,
    awaited_bytes: usize,
}

impl RedisTap {
    pub fn new(
        id: ConnectionId,
        watcher: Rc<RefCell<Watcher>>,
        commands: Rc<Commands>,
        is_from_elsewhere: bool,
    ) -> Self {
        let (db, requests, replies, transaction, awaited_bytes) = Default::default();
        Self {
            id,
            watcher,
            commands,
            is_from_elsewhere,
            db,
            requests,
            replies,
            awaited: Some(VecDeque::new()),
            transaction,
            awaited_bytes,
        }
    }

    fn hear_request(&mut self, request: Request) {
        let (command, mut awaited) = (Command::parse(&request), Awaited::Nothing);
        self.awaited_bytes += size_of::<Awaited>();
        match command {
            Command::Read(op) if op != ReadOp::Exists || request.word_count() == 2 => {
                self.awaited_bytes += request.frame().len();
                // A copy, so that the buffer which it came in can go.
                awaited =
                    Awaited::Read(op, self.db, Request::new(&Vec::from_iter(request.words())));
            }
            Command::Login(LoginCommand::Select) => {
                self.db = resp::integer(request.word(1))
                    .and_then(|it| it.try_into().ok())
                    .unwrap_or(self.db)
            }
            Command::Login(LoginCommand::Reset) => (self.db, self.transaction) = (0, None),
            Command::Exec => awaited = Awaited::Exec(self.transaction.take().unwrap_or_default()),
            Command::Discard => self.transaction = None,
            Command::Subscription { .. }
            | Command::Monitor
            | Command::Tunnel
            | Command::Login(LoginCommand::Reply) => self.awaited = None,
            _ => self.hear_write(command, &request),
        }
        match &mut self.transaction {
            Some(queued) if command.is_queued() => {
                queued.push(std::mem::replace(&mut awaited, Awaited::Nothing))
            }
            None if command == Command::Multi => self.transaction = Some(Vec::new()),
            _ => {}
        }
        self.awaited.iter_mut().zip([awaited]).for_each(|(all, awaited)| all.push_back(awaited));
    }

    fn hear_write(&mut self, command: Command, request: &Request) {
        let (mut watcher, op) = (self.watcher.borrow_mut(), command.write(request));
        if let Some(op) = op.filter(|it| it.effect.is_fill() && it.is_fill(request)) {
            for write in op.writes(request) {
                let fields = op.field_write().map(|_| write.words[2..].join(&b"\0"[..]));
                let value =
                    fields.as_deref().or(op.value(&write).map(|it| &it[..])).unwrap_or_default();
                let (is_hash, has_ttl) = (fields.is_some(), op.span(request).is_some());
                watcher.note_fill(
                    self.id,
                    self.db,
                    Fill {
                        key: &write.words[1],
                        value,
                        is_hash,
                        has_ttl,
                        only_adds: op.effect == Effect::Add,
                    },
                    Instant::now(),
                );
            }
            return;
        }
        let touch = match op.map(|it| it.effect) {
            Some(Effect::Delete) => Touch::Delete,
            Some(Effect::Expire) => Touch::Expire,
            _ => Touch::ChangeInPlace,
        };
        let keys = self.commands.find(request).map(|it| it.keys(request)).unwrap_or_default();
        keys.iter()
            .filter(|it| it.written)
            .for_each(|key| watcher.note_touch(self.db, key.name, touch));
    }

    fn hear_reply(&self, awaited: Awaited, frame: &[u8]) {
        match awaited {
            Awaited::Read(op, db, request) if !resp::is_error(frame) => {
                let parts: Vec<_> = if op == ReadOp::Exists {
                    vec![frame]
                } else {
                    op.split(frame).into_iter().flatten().collect()
                };
                let found = op.keys(&request).zip(parts).map(|(key, part)| {
                    (key, op.is_hit(part).then(|| resp::bulk_body(part).unwrap_or(part)))
                });
                // `EXISTS` shows no value, so only its misses count.
                let found: Vec<_> =
                    found.filter(|(_, value)| op != ReadOp::Exists || value.is_none()).collect();
                let mut watcher = self.watcher.borrow_mut();
                watcher.note_reads(self.id, db, &found, Instant::now());
                if op == ReadOp::Getex && request.word_count() > 2 {
                    watcher.note_touch(db, request.word(1), Touch::Expire);
                }
            }
            Awaited::Exec(queued) => queued
                .into_iter()
                .zip(resp::elements(frame).into_iter().flatten())
                .for_each(|(it, part)| self.hear_reply(it, part)),
            _ => {}
        }
    }
}

impl Tap for RedisTap {
    fn hear(&mut self, speaker: Speaker, bytes: &[u8]) -> Result<(), Stop> {
        if speaker == Speaker::Client {
            self.requests.0.extend_from_slice(bytes);
            while let Some(request) =
                self.requests.1.next(&mut self.requests.0, LIMITS).map_err(|_| Stop::Unreadable)?
            {
                if self.is_from_elsewhere && local_only_setting(&request).is_some() {
                    return Err(Stop::Forbidden);
                }
                self.hear_request(request);
            }
        } else if self.awaited.is_some() {
            self.replies.0.extend_from_slice(bytes);
            while let Some(length) =
                self.replies.1.scan(&self.replies.0).map_err(|_| Stop::Unreadable)?
            {
                let is_push = self.replies.0.starts_with(b">");
                if let Some(awaited) =
                    self.awaited.as_mut().filter(|_| !is_push).and_then(VecDeque::pop_front)
                {
                    self.hear_reply(awaited, &self.replies.0[..length]);
                }
                self.replies.0.advance(length);
            }
        }
        if self.transaction.is_none() && self.awaited.as_mut().is_none_or(|it| it.is_empty()) {
            self.awaited_bytes = 0;
            self.awaited.iter_mut().for_each(|it| it.shrink_to(8));
        }
        for buffer in
            [&mut self.requests.0, &mut self.replies.0].into_iter().filter(|it| it.is_empty())
        {
            *buffer = BytesMut::new();
        }
        Ok(())
    }

    fn held_bytes(&self) -> usize {
        self.requests.0.capacity() + self.replies.0.capacity() + self.awaited_bytes
    }

    fn screens(&self) -> bool {
        self.is_from_elsewhere
    }
}
