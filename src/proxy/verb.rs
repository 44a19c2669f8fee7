//! The commands that depend on, or change, their connection. No flag of Redis's marks these.
//!
//! Invariant: a known command that is not listed here behaves the same on any connection with
//! the same profile.

use super::read_op::ReadOp;
use crate::resp::Request;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    /// Is read through, if its keys have routes.
    Read(ReadOp),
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
    Flush,
    /// Blocks only with a `BLOCK` option.
    StreamRead,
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channels {
    Plain,
    Pattern,
    Shard,
}

/// Room for the longest name below.
pub type NameBuffer = [u8; 20];

#[inline]
pub fn lowered<'a>(word: &[u8], buffer: &'a mut NameBuffer) -> &'a [u8] {
    let Some(lowered) = buffer.get_mut(..word.len()) else { return b"" };
    lowered.iter_mut().zip(word).for_each(|(to, from)| *to = from.to_ascii_lowercase());
    lowered
}

/// An option's name as Redis compares it: in any case, and only as far as the first NUL.
pub fn option<'a>(word: &[u8], buffer: &'a mut NameBuffer) -> &'a [u8] {
    let length = word.iter().take(buffer.len() + 1).take_while(|byte| **byte != 0).count();
    lowered(&word[..length], buffer)
}

impl Verb {
    #[inline]
    pub fn of(request: &Request) -> Self {
        let subscription = |kind, subscribe| Self::Subscription { kind, subscribe };
        match (lowered(request.word(0), &mut NameBuffer::default()), request.word_count()) {
            (b"get", 2) => Self::Read(ReadOp::Get),
            (b"mget", 2..) => Self::Read(ReadOp::Mget),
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
            (b"flushall" | b"flushdb" | b"swapdb", _) => Self::Flush,
            (b"xread" | b"xreadgroup", _) => Self::StreamRead,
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
            _ => Self::Other,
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
            _ => Self::Stateful,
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
