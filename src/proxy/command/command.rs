//! Every command that snowshed knows by name. Redis's `COMMAND` reply gives the keys of the rest.
//!
//! Invariant: a command that is `is_stateless` behaves the same on any connection with the same
//! profile.

use super::hash_read::HashRead;
use super::read_op::ReadOp;
use super::words::{NameBuffer, has_option, is_option, lowered};
use super::write_op::{Destination, FieldWrite, WriteOp};
use crate::resp::Request;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    /// Is read through, if its keys have routes.
    Read(ReadOp),
    /// Reads a part of a string, or a fact about it. Only Redis can answer it.
    Peek,
    /// Gives a key's TTL or its end. This is its name.
    Ttl(TtlName),
    /// A write that does more to a routed key than to end its load.
    Write(WriteOp),
    Ping,
    /// Sets or reads something that snowshed can keep for the client.
    Login(LoginCommand),
    Quit,
    /// The start of an HTTP request, on which Redis hangs up.
    Http,
    Multi,
    Exec,
    Discard,
    Watch,
    Unwatch,
    Subscription {
        kind: Channels,
        subscribe: bool,
    },
    Monitor,
    Wait,
    /// Empties or swaps whole databases.
    Flush {
        swaps: bool,
    },
    /// Redis flags it as blocking either way.
    StreamRead {
        blocks: bool,
    },
    Track(TrackingMode),
    /// Loads or runs a script.
    Script,
    /// Meant for a Redis that is stuck in a script.
    Interrupt,
    /// Must not queue among others' commands, or speaks of its own connection.
    Unshared,
    /// Leaves state on its connection that cannot be replayed.
    Stateful,
    /// After it, what Redis sends is not one reply for each request.
    Tunnel,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoginCommand {
    Auth,
    Hello,
    Reset,
    Select,
    SetName,
    GetName,
    SetInfo,
    Maintenance,
    Reply,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum TtlName {
    Ttl,
    Pttl,
    Expiretime,
    Pexpiretime,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channels {
    Plain,
    Pattern,
    Shard,
}

/// How Redis tells a client that a key which it has read has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TrackingMode {
    #[default]
    Off,
    Pushed,
    /// On another connection.
    Redirected,
}

impl Command {
    #[inline]
    pub fn parse(request: &Request) -> Self {
        let field = |kind| Self::Write(WriteOp::field(kind));
        let subscription = |kind, subscribe| Self::Subscription { kind, subscribe };
        match (lowered(request.word(0), &mut NameBuffer::default()), request.word_count()) {
            (b"get", 2) => Self::Read(ReadOp::Get),
            (b"set", 3..) => Self::Write(WriteOp::set(request)),
            (b"mget", 2..) => Self::Read(ReadOp::Mget),
            (b"exists", 2..) => Self::Read(ReadOp::Exists),
            (b"getex", 2..) => Self::Read(ReadOp::Getex),
            (b"strlen" | b"getrange" | b"substr" | b"getbit" | b"digest", 2..) => Self::Peek,
            (b"ttl", 2) => Self::Ttl(TtlName::Ttl),
            (b"pttl", 2) => Self::Ttl(TtlName::Pttl),
            (b"expiretime", 2) => Self::Ttl(TtlName::Expiretime),
            (b"pexpiretime", 2) => Self::Ttl(TtlName::Pexpiretime),
            (b"getdel", 2) => Self::Write(WriteOp::GETDEL),
            (b"setex", 4) => Self::Write(WriteOp::setex(1000)),
            (b"psetex", 4) => Self::Write(WriteOp::setex(1)),
            (b"setnx", 3) => Self::Write(WriteOp::SETNX),
            (b"mset", count @ 3..) if count % 2 == 1 => Self::Write(WriteOp::MSET),
            (b"msetex", 4..) => WriteOp::msetex(request).map_or(Self::Other, Self::Write),
            (b"expire", 3..) => Self::Write(WriteOp::expire(request, Some(1000))),
            (b"pexpire", 3..) => Self::Write(WriteOp::expire(request, Some(1))),
            (b"expireat" | b"pexpireat", 3..) | (b"persist", 2) => {
                Self::Write(WriteOp::expire(request, None))
            }
            (b"del" | b"unlink" | b"delex" | b"delifeq", 2..) => Self::Write(WriteOp::DELETE),
            (b"hset" | b"hmset" | b"hsetnx", _) => Self::Write(WriteOp::HSET),
            (b"hincrbyfloat" | b"hgetdel", _) => field(FieldWrite::Plain),
            (b"hincrby", _) => field(FieldWrite::Sum),
            (
                b"hsetex" | b"hgetex" | b"hexpire" | b"hpexpire" | b"hexpireat" | b"hpexpireat",
                _,
            ) => field(FieldWrite::Expiring),
            (b"sort", _) => Self::Write(WriteOp::to(Destination::Store)),
            (b"move", _) => Self::Write(WriteOp::to(Destination::Moved)),
            (b"copy", _) => Self::Write(WriteOp::to(Destination::Copied)),
            (b"ping", _) => Self::Ping,
            (b"auth", _) => Self::Login(LoginCommand::Auth),
            (b"hello", _) => Self::Login(LoginCommand::Hello),
            (b"reset", 1) => Self::Login(LoginCommand::Reset),
            (b"select", _) => Self::Login(LoginCommand::Select),
            (b"quit", _) => Self::Quit,
            (b"post" | b"host:", _) => Self::Http,
            (b"multi", 1) => Self::Multi,
            (b"exec", _) => Self::Exec,
            (b"discard", 1) => Self::Discard,
            (b"watch", 2..) => Self::Watch,
            (b"unwatch", 1) => Self::Unwatch,
            (b"subscribe", _) => subscription(Channels::Plain, true),
            (b"psubscribe", _) => subscription(Channels::Pattern, true),
            (b"ssubscribe", _) => subscription(Channels::Shard, true),
            (b"unsubscribe", _) => subscription(Channels::Plain, false),
            (b"punsubscribe", _) => subscription(Channels::Pattern, false),
            (b"sunsubscribe", _) => subscription(Channels::Shard, false),
            (b"monitor", _) => Self::Monitor,
            (b"wait" | b"waitaof", _) => Self::Wait,
            (b"flushall" | b"flushdb", _) => Self::Flush { swaps: false },
            (b"swapdb", _) => Self::Flush { swaps: true },
            (b"xread", _) => {
                let mut options = request.words().take_while(|word| !is_option(word, b"streams"));
                Self::StreamRead { blocks: options.any(|word| is_option(word, b"block")) }
            }
            // A group or consumer may be named "streams" too.
            (b"xreadgroup", _) => Self::StreamRead { blocks: true },
            (b"eval" | b"evalsha" | b"fcall" | b"eval_ro" | b"evalsha_ro" | b"fcall_ro", _) => {
                Self::Script
            }
            (b"shutdown", _) => Self::Interrupt,
            (b"debug" | b"save" | b"failover" | b"migrate", _) => Self::Unshared,
            (b"readonly" | b"readwrite" | b"asking", _) => Self::Stateful,
            (b"sync" | b"psync" | b"replconf", _) => Self::Tunnel,
            (b"client", _) => Self::of_client(request),
            (b"script" | b"function", _) => {
                match lowered(request.word(1), &mut NameBuffer::default()) {
                    b"load" => Self::Script,
                    b"kill" | b"stats" => Self::Interrupt,
                    b"debug" => Self::Tunnel,
                    _ => Self::Other,
                }
            }
            (name, _) => HashRead::of(name, request)
                .map_or(Self::Other, |read| Self::Read(ReadOp::Hash(read))),
        }
    }

    fn of_client(request: &Request) -> Self {
        match lowered(request.word(1), &mut NameBuffer::default()) {
            b"setname" => Self::Login(LoginCommand::SetName),
            b"getname" => Self::Login(LoginCommand::GetName),
            b"setinfo" => Self::Login(LoginCommand::SetInfo),
            b"maint_notifications" | b"capa" => Self::Login(LoginCommand::Maintenance),
            b"reply" => Self::Login(LoginCommand::Reply),
            b"list" | b"info" | b"kill" | b"pause" | b"unpause" | b"unblock" | b"help" | b"" => {
                Self::Unshared
            }
            b"tracking" if is_option(request.word(2), b"off") => Self::Track(TrackingMode::Off),
            b"tracking" if has_option(request, b"redirect") => {
                Self::Track(TrackingMode::Redirected)
            }
            b"tracking" => Self::Track(TrackingMode::Pushed),
            _ => Self::Stateful,
        }
    }

    #[inline]
    pub fn is_stateless(self) -> bool {
        matches!(
            self,
            Self::Read(_)
                | Self::Peek
                | Self::Ttl(_)
                | Self::Write(_)
                | Self::Other
                | Self::Ping
                | Self::Script
        )
    }

    /// Whether its reply depends on a string that must be in Redis first.
    pub fn needs_stored_string(self) -> bool {
        self == Self::Peek || self == Self::Write(WriteOp::GETDEL)
    }

    /// Whether Redis would queue it inside a transaction.
    pub fn is_queued(self) -> bool {
        !matches!(self, Self::Multi | Self::Watch | Self::Exec | Self::Discard)
    }

    /// What it does to the keys that it writes, if that is known.
    #[inline]
    pub fn write(self, request: &Request) -> Option<WriteOp> {
        match self {
            Self::Write(op) => Some(op),
            Self::Read(ReadOp::Getex) => Some(WriteOp::getex(request)),
            _ => None,
        }
    }

    /// Such a request must be sent with no reply owed. Redis 7.2 and later do not answer a failed
    /// login while other replies wait to be sent, and the next reply would pass for its answer.
    pub fn may_log_in(self) -> bool {
        matches!(self, Self::Login(LoginCommand::Auth | LoginCommand::Hello))
    }

    /// Whether Redis takes it from a client that has not logged in.
    pub fn needs_no_login(self) -> bool {
        matches!(
            self,
            Self::Login(LoginCommand::Auth | LoginCommand::Hello | LoginCommand::Reset)
                | Self::Quit
                | Self::Http
        )
    }
}

/// The setting that may keep this command for Redis's own machine.
pub fn local_only_setting(request: &Request) -> Option<&'static str> {
    let is_protected = |name| is_option(name, b"dir") || is_option(name, b"dbfilename");
    let (mut name, mut subcommand) = Default::default();
    match (lowered(request.word(0), &mut name), lowered(request.word(1), &mut subcommand)) {
        (b"debug", _) => Some("enable-debug-command"),
        (b"module", b"list" | b"help") => None,
        (b"module", _) => Some("enable-module-command"),
        (b"config", b"set") => request
            .words()
            .skip(2)
            .step_by(2)
            .any(is_protected)
            .then_some("enable-protected-configs"),
        _ => None,
    }
}
