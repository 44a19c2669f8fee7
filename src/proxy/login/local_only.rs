//! What Redis allows only from its own machine. It sees snowshed's address and not the client's,
//! so snowshed refuses the same to a client from elsewhere.
//!
//! Invariant: where a Redis on this machine will not show a setting, that setting is taken to forbid.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::login_checker::LoginChecker;
use crate::redis::{Client, Failure};
use crate::resp::{self, Request};

const ANSWER_LASTS: Duration = Duration::from_secs(1);
const DENIED: &str = "Redis is in protected mode and has no password, so it accepts clients only from its own machine; \
    give its default user a password, or set protected-mode no and let snowshed see that with CONFIG GET";

pub struct LocalOnly {
    redis: Client,
    /// By setting, whether it forbids, and when Redis said so. While Redis is down, that stands.
    answers: RefCell<BTreeMap<&'static str, (bool, Instant)>>,
}

impl LocalOnly {
    pub fn new(redis: &Client) -> Self {
        Self { redis: redis.clone(), answers: RefCell::default() }
    }

    /// What a new client from elsewhere is told before it is closed, unless it may stay.
    pub async fn refusal(&self, logins: &LoginChecker) -> Option<Bytes> {
        let is_protected = async {
            let greeting = logins.try_as_new_connection(None, Request::new(&["PING"])).await?;
            Ok(!greeting.starts_with(b"-NOAUTH")
                && self.has_value("protected-mode", b"yes").await?)
        };
        match self.remembered("protected-mode", is_protected).await {
            Ok(is_protected) => is_protected.then(|| resp::error("DENIED", DENIED)),
            Err(failure) => Some(failure.reply()),
        }
    }

    /// A command that Redis does not know, in place of one that the setting forbids. Its refusal
    /// then has Redis's own order and effects, as in a transaction.
    pub async fn screen(&self, setting: &'static str, request: Request) -> Request {
        match self.remembered(setting, self.has_value(setting, b"local")).await {
            Ok(false) => request,
            _ => Request::new(&[format!(
                "(refused by snowshed: {setting} allows this only from Redis's own machine)"
            )]),
        }
    }

    async fn remembered(
        &self,
        setting: &'static str,
        asking: impl Future<Output = Result<bool, Failure>>,
    ) -> Result<bool, Failure> {
        let known = self.answers.borrow().get(setting).copied();
        if let Some((forbids, _)) = known.filter(|(_, at)| at.elapsed() < ANSWER_LASTS) {
            return Ok(forbids);
        }
        let forbids = asking.await.or_else(|failure| known.map(|it| it.0).ok_or(failure))?;
        self.answers.borrow_mut().insert(setting, (forbids, Instant::now()));
        Ok(forbids)
    }

    async fn has_value(&self, setting: &str, value: &[u8]) -> Result<bool, Failure> {
        let map = self.redis.topology.map();
        let node =
            map.nodes.iter().find(|it| it.check().is_ok()).map_or_else(|| map.node(None), Ok)?;
        match self.redis.call_node(node, &[b"CONFIG", b"GET", setting.as_bytes()]).await {
            Ok(found) => Ok(found.field(setting).text() == value),
            Err(failure) if failure.is_unavailable() => Err(failure),
            // A Redis elsewhere refuses snowshed itself.
            Err(_) => Ok(node.address.is_on_this_machine()),
        }
    }
}
