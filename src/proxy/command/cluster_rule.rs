//! The commands that Cluster needs more for than their keys and Redis's own tips.

use super::command::Command;
use super::words::lowered;
use crate::resp::Request;

#[derive(Clone, Copy, PartialEq)]
pub enum ClusterRule {
    /// It would give the cluster away.
    Hidden,
    /// It speaks of one node.
    OfOneNode,
    KeyspaceEvents,
    /// Split by slot, with the replies put in order.
    SplitAndList,
    SplitAndSum,
    /// Split by slot into keys with their values.
    SplitPairs,
    /// Valkey 9.1 does not refuse several slots itself, and would store keys on the wrong node.
    OneSlot,
    AnyNode,
    Info,
    RandomKey,
    /// Redis 7.0 gives no tip that it goes to every node.
    EveryNode,
    Scan,
}

impl ClusterRule {
    pub fn of(command: Command, request: &Request) -> Option<Self> {
        let (mut name, mut subcommand) = Default::default();
        Some(
            match (
                command,
                lowered(request.word(0), &mut name),
                lowered(request.word(1), &mut subcommand),
            ) {
                (Command::Subscription { subscribe: true, .. }, ..)
                    if request.words().any(|channel| channel.starts_with(b"__key")) =>
                {
                    Self::KeyspaceEvents
                }
                (_, b"cluster" | b"readonly" | b"readwrite" | b"asking", _) => Self::Hidden,
                (Command::Wait | Command::Monitor | Command::Tunnel | Command::Track(_), ..)
                | (_, b"client", b"caching" | b"no-touch")
                | (_, b"role", _) => Self::OfOneNode,
                (_, b"mget", _) => Self::SplitAndList,
                (_, b"del" | b"unlink" | b"exists" | b"touch", _) => Self::SplitAndSum,
                (Command::Write(_), b"mset", _) => Self::SplitPairs,
                (_, b"msetex", _) => Self::OneSlot,
                (Command::Ping, ..) => Self::AnyNode,
                (_, b"info", _) => Self::Info,
                (_, b"randomkey", _) => Self::RandomKey,
                (_, b"acl", b"setuser" | b"deluser") => Self::EveryNode,
                (_, b"scan", _) => Self::Scan,
                _ => return None,
            },
        )
    }
}
