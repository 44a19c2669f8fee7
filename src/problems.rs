//! What keeps snowshed from keeping a promise just now, for the log, `/status` and `/metrics`.
//!
//! Invariant: each problem says its cause and what to do. Its subject comes from the
//! configuration or the catalog, never from traffic, so there are only so many.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long a failure counts when nothing will say that it is over.
const LINGER: Duration = Duration::from_secs(60);
const LOG_EVERY: Duration = Duration::from_secs(10);

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum Problem {
    /// It cannot be reached, or a route does not fit it.
    Postgres,
    /// The leader cannot watch the schema.
    Catalog,
    Loads,
    /// Redis refuses one of snowshed's own commands.
    Redis,
    /// The feed does not vouch for a route that it should.
    Feed,
    /// Some of a route's changes cannot be followed.
    Unfollowed,
    Filter,
    /// The leader runs another config.
    Rollout,
    /// A client's fills cannot be guarded as they should.
    Fills,
    /// One has failed, so its route was purged.
    Lookup,
    /// The file is not the one in force.
    Config,
    /// Some keys may be a route's or the application's own, and are left alone.
    Keys,
    /// One cannot be used, so its loads go elsewhere.
    Replica,
}

impl Problem {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Debug)]
struct Entry {
    text: String,
    logged_at: Instant,
    until: Option<Instant>,
}

#[derive(Debug, Default)]
pub struct Problems(Mutex<BTreeMap<(Problem, String), Entry>>);

impl Problems {
    /// It stands until it is cleared, and is logged when its text changes.
    pub fn raise(&self, kind: Problem, subject: &str, text: String) {
        self.enter(kind, subject, text, None);
    }

    /// For one failure among successes: it stands for a minute.
    pub fn raise_briefly(&self, kind: Problem, subject: &str, text: String) {
        self.enter(kind, subject, text, Some(Instant::now() + LINGER));
    }

    pub fn clear(&self, kind: Problem, subject: &str) {
        self.0.lock().remove(&(kind, subject.to_owned()));
    }

    /// Makes `texts` the only problems of their kind.
    pub fn replace(&self, kind: Problem, texts: &[String]) {
        self.0.lock().retain(|(each, subject), _| *each != kind || texts.contains(subject));
        texts.iter().for_each(|text| self.raise(kind, text, text.clone()));
    }

    pub fn list(&self) -> Vec<(Problem, String)> {
        let (mut all, now) = (self.0.lock(), Instant::now());
        all.retain(|_, entry| entry.until.is_none_or(|until| until > now));
        let text = |entry: &Entry| match entry.until.map(|until| LINGER.saturating_sub(until - now))
        {
            Some(age) if age > LOG_EVERY => {
                format!("{} (last seen {} s ago)", entry.text, age.as_secs())
            }
            _ => entry.text.clone(),
        };
        all.iter().map(|((kind, _), entry)| (*kind, text(entry))).collect()
    }

    fn enter(&self, kind: Problem, subject: &str, text: String, until: Option<Instant>) {
        let (mut all, key) = (self.0.lock(), (kind, subject.to_owned()));
        let stands = |known: &&Entry| match until {
            None => known.text == text,
            Some(_) => {
                known.logged_at.elapsed() < if known.text == text { LINGER } else { LOG_EVERY }
            }
        };
        let logged_at = all.get(&key).filter(stands).map(|known| known.logged_at);
        if logged_at.is_none() {
            tracing::warn!("{}", text.replace(char::is_control, " "));
        }
        all.insert(key, Entry { text, logged_at: logged_at.unwrap_or_else(Instant::now), until });
    }
}
