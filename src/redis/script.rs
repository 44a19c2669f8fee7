//! A Lua script of snowshed's. Invariant: it needs no loading step, so a restart or a client's
//! `SCRIPT FLUSH` costs one extra round trip and nothing else.

use smallvec::SmallVec;

use crate::resp::Request;

pub struct Script {
    source: &'static str,
    hash: String,
}

impl Script {
    pub fn new(source: &'static str) -> Self {
        Self { source, hash: sha1_smol::Sha1::from(source).hexdigest() }
    }

    pub fn by_hash(&self, keys: &[&[u8]], arguments: &[&[u8]]) -> Request {
        request("EVALSHA", &self.hash, keys, arguments)
    }

    pub fn in_full(&self, keys: &[&[u8]], arguments: &[&[u8]]) -> Request {
        request("EVAL", self.source, keys, arguments)
    }
}

fn request(command: &str, script: &str, keys: &[&[u8]], arguments: &[&[u8]]) -> Request {
    let mut count = itoa::Buffer::new();
    let head = [command, script, count.format(keys.len())].map(str::as_bytes);
    Request::new(&head.iter().chain(keys).chain(arguments).collect::<SmallVec<[_; 12]>>())
}
