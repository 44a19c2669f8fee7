//! Who a connection is. Invariant: two connections with equal profiles answer alike.

use std::sync::Arc;

use bytes::Bytes;

use crate::config::{RedisLogin, Secret};
use crate::resp::{Protocol, Request};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Credentials {
    pub username: Option<Bytes>,
    pub password: Bytes,
    /// Where the password is kept up to date, if it is snowshed's own.
    password_file: Option<Arc<str>>,
}

impl Credentials {
    pub fn new(username: Option<&[u8]>, password: &[u8]) -> Self {
        Self {
            username: username.map(Bytes::copy_from_slice),
            password: Bytes::copy_from_slice(password),
            password_file: None,
        }
    }

    pub fn configured(username: Option<&str>, password: Option<&Secret>) -> Option<Self> {
        let password_file = password.and_then(Secret::file).cloned();
        let password = password.map(Secret::expose).or(username.and(Some(b"")))?;
        Some(Self { password_file, ..Self::new(username.map(str::as_bytes), password) })
    }

    pub fn of(login: &RedisLogin) -> Option<Self> {
        match login {
            RedisLogin::None => None,
            RedisLogin::Password { username, password } => {
                Self::configured(username.as_deref(), Some(password))
            }
            RedisLogin::Word(word) => Some(Self::new(None, word.expose())),
        }
    }

    /// Whether they were the same login when they were made.
    pub fn is_same_login(&self, other: &Self) -> bool {
        (&self.username, &self.password) == (&other.username, &other.password)
    }

    pub fn auth(&self) -> Request {
        let rotated = self.password_file.as_ref().and_then(|path| Secret::from_file(path).ok());
        let password = rotated.as_ref().map_or(&self.password[..], Secret::expose);
        match &self.username {
            Some(username) => Request::new(&[&b"AUTH"[..], username, password]),
            None => Request::new(&[&b"AUTH"[..], password]),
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
