//! Rewrites the replies that would give the cluster away.
//! Invariant: no reply sends a client to a node, and so around the sidecar.

use bytes::Bytes;
use memchr::memmem;

use crate::resp;

/// What a plain Redis says to cluster commands, and so what clients test for.
pub const NO_CLUSTER: Bytes =
    Bytes::from_static(b"-ERR This instance has cluster support disabled\r\n");

fn replaced(text: &[u8], from: &str, to: &str) -> Vec<u8> {
    match memmem::find(text, from.as_bytes()) {
        Some(at) => [&text[..at], to.as_bytes(), &text[at + from.len()..]].concat(),
        None => text.to_vec(),
    }
}

pub fn as_standalone_hello(reply: &[u8]) -> Bytes {
    replaced(reply, "$7\r\ncluster\r\n", "$10\r\nstandalone\r\n").into()
}

/// `INFO` is a bulk string in RESP2 and a verbatim one in RESP3.
pub fn as_standalone_info(reply: Bytes) -> Bytes {
    let (Some(&kind @ (b'$' | b'=')), Some(header)) =
        (reply.first(), memchr::memchr(b'\n', &reply))
    else {
        return reply;
    };
    let text = replaced(&reply[header + 1..], "cluster_enabled:1", "cluster_enabled:0");
    let text = replaced(&text, "_mode:cluster", "_mode:standalone");
    [format!("{}{}\r\n", char::from(kind), text.len().saturating_sub(2)).as_bytes(), &text]
        .concat()
        .into()
}

/// For a command that cannot follow a redirect.
pub fn without_redirect(reply: Bytes) -> Bytes {
    if reply.starts_with(b"-MOVED ") || reply.starts_with(b"-ASK ") {
        resp::error("TRYAGAIN", "the slot is moving")
    } else {
        reply
    }
}
