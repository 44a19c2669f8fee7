//! Who a connection is. Invariant: two connections with equal profiles answer alike.

use bytes::Bytes;

use crate::config::Secret;
use crate::resp::{Protocol, Request};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Credentials {
    pub username: Option<Bytes>,
    pub password: Bytes,
}

impl Credentials {
    pub fn new(username: Option<&[u8]>, password: &[u8]) -> Self {
        Self {
            username: username.map(Bytes::copy_from_slice),
            password: Bytes::copy_from_slice(password),
        }
    }

    pub fn configured(username: Option<&str>, password: Option<&Secret>) -> Option<Self> {
        let password = password.map(Secret::expose).or(username.and(Some("")))?;
        Some(Self::new(username.map(str::as_bytes), password.as_bytes()))
    }

    pub fn auth(&self) -> Request {
        match &self.username {
            Some(username) => Request::new(&[&b"AUTH"[..], username, &self.password]),
            None => Request::new(&[&b"AUTH"[..], &self.password]),
        }
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Profile {
    pub credentials: Option<Credentials>,
    pub db: u32,
    pub protocol: Protocol,
}

impl Profile {
    /// What turns a new connection into one with this profile. A user who may not `SELECT` can
    /// still have logged in to a database that was chosen before.
    pub fn handshake(&self, selects_first: bool) -> Vec<Request> {
        let auth = self.credentials.as_ref().map(Credentials::auth);
        let hello = (self.protocol == Protocol::Resp3).then(|| Request::new(&["HELLO", "3"]));
        let select = (self.db != 0).then(|| Request::new(&["SELECT", &self.db.to_string()]));
        let steps = if selects_first {
            [Some(Request::new(&["RESET"])), select, auth, hello]
        } else {
            [auth, hello, select, None]
        };
        steps.into_iter().flatten().collect()
    }
}
