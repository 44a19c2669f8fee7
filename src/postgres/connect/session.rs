//! The settings of each kind of connection.
//!
//! Invariant: a session that runs a user's SQL is read-only, sees every row or fails, and has the
//! same time zone on every connection. A pooler's sessions are shared, so they are never `SET`.

use std::time::Duration;

use super::connection::literal;
use crate::config::{self, TimeZone};

const CONTROL_TIMEOUT: Duration = Duration::from_secs(5);
/// The feed waits for a lookup, so a slow one is given up for a purge.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
const LONG_TIMEOUT: Duration = Duration::from_secs(30 * 60);
pub const HAS_TRANSACTION_TIMEOUT: u32 = 170_000;
pub const UTC: &str = "UTC";
/// SQL for whether the session's zone is one of UTC's names.
pub const IS_IN_UTC: &str =
    "(current_setting('timezone') ~* '^(etc/)?(utc|uct|gmt|universal|zulu)$')";
/// SQL for the names of the settings that shape a value.
pub const VALUE_SETTINGS: &str =
    "array['TimeZone', 'IntervalStyle', 'extra_float_digits', 'bytea_output', 'search_path',
    'lc_monetary', 'lc_numeric', 'lc_time', 'default_text_search_config', 'xmlbinary']";
pub const DATE_STYLE: &str = "ISO, MDY";

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Load,
    /// Finding the keys that join to changed rows.
    Lookup,
    /// Reading a whole table's keys.
    Scan,
    /// The catalog and the feed's bookkeeping.
    Control,
    /// Changes that may have to wait for open transactions.
    Setup,
}

pub struct SessionSettings {
    /// None leaves it to the database.
    pub time_zone: Option<String>,
    pub has_chosen_time_zone: bool,
    pub date_style: String,
    pub has_chosen_date_style: bool,
    load_timeout: Duration,
}

impl SessionSettings {
    /// `PGOPTIONS` does not count, as it may be set for other programs on one machine of a fleet.
    pub fn new(settings: &config::Postgres) -> Self {
        let in_url = |name| {
            [&settings.url]
                .into_iter()
                .chain(&settings.direct_url)
                .find_map(|it| option(it.get("options")?, name))
        };
        Self {
            time_zone: match &settings.time_zone {
                Some(TimeZone::Named(zone)) => Some(zone.clone()),
                Some(TimeZone::Database) => None,
                None => in_url("timezone"),
            },
            has_chosen_time_zone: settings.time_zone.is_some() || in_url("timezone").is_some(),
            date_style: in_url("datestyle").unwrap_or(DATE_STYLE.into()),
            has_chosen_date_style: in_url("datestyle").is_some(),
            load_timeout: settings.timeout,
        }
    }

    pub fn timeout(&self, purpose: Purpose) -> Duration {
        match purpose {
            Purpose::Load => self.load_timeout,
            Purpose::Lookup => LOOKUP_TIMEOUT,
            Purpose::Control => CONTROL_TIMEOUT,
            Purpose::Scan | Purpose::Setup => LONG_TIMEOUT,
        }
    }

    pub fn connect_timeout(&self, purpose: Purpose) -> Duration {
        self.timeout(purpose).min(CONTROL_TIMEOUT)
    }

    /// The startup parameters that poolers keep track of too.
    pub fn parameters(&self) -> Vec<(&str, &str)> {
        let zone = self.time_zone.as_deref().map(|zone| ("TimeZone", zone));
        [("client_encoding", "UTF8"), ("DateStyle", &self.date_style)]
            .into_iter()
            .chain(zone)
            .collect()
    }

    /// For the startup message. If the server lacks them afterwards, a pooler has dropped them.
    pub fn options(&self, purpose: Purpose) -> String {
        let timeout = self.timeout(purpose).as_millis();
        format!("-c statement_timeout={timeout} -c row_security=off")
    }

    /// For a session that is ours alone, whatever the role's defaults are.
    pub fn statements(&self, purpose: Purpose, version: u32) -> String {
        // The catalog's statistics are stale after a migration, and its indexes are always right.
        // Our own bookkeeping must not wait for a standby.
        let writes = "set synchronous_commit = local; set default_transaction_read_only = off; set default_transaction_isolation = 'read committed'; \
                      set enable_seqscan = off; set plan_cache_mode = force_generic_plan;";
        // A snapshot from before a table was rewritten would find it empty.
        let reads = "set default_transaction_read_only = on; set default_transaction_isolation = 'read committed';";
        // A lock on one route's table must not hold up the others' turns.
        let own = match purpose {
            Purpose::Load | Purpose::Lookup => reads.into(),
            Purpose::Scan => format!("set lock_timeout = '1s'; {reads}"),
            Purpose::Control => format!("set lock_timeout = '200ms'; {writes}"),
            Purpose::Setup => format!("set lock_timeout = 0; {writes}"),
        };
        let lasting =
            if version >= HAS_TRANSACTION_TIMEOUT { "set transaction_timeout = 0;" } else { "" };
        format!("set jit = off; set idle_session_timeout = 0; {lasting} {own}")
    }

    /// What opens each query's transaction, behind a pooler.
    pub fn begin(&self, purpose: Purpose) -> String {
        let timeout = self.timeout(purpose).as_millis();
        let zone = self
            .time_zone
            .as_deref()
            .map(|zone| format!("set local timezone = {};", literal(zone)));
        let lock =
            if purpose == Purpose::Control { "set local lock_timeout = '200ms';" } else { "" };
        format!(
            "begin isolation level read committed read only; set local statement_timeout = {timeout}; set local row_security = off; \
             set local jit = off; set local datestyle = {}; {lock} {}",
            literal(&self.date_style),
            zone.unwrap_or_default()
        )
    }
}

/// The last value that libpq's `options` gives a setting.
fn option(options: &str, name: &str) -> Option<String> {
    let (mut words, mut letters) = (vec![String::new()], options.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => words.last_mut()?.extend(letters.next()),
            space if space.is_whitespace() => words.push(String::new()),
            letter => words.last_mut()?.push(letter),
        }
    }
    words.iter().rev().find_map(|word| {
        let setting = word.strip_prefix("--").or(word.strip_prefix("-c")).unwrap_or(word);
        let (named, value) = setting.split_once('=')?;
        named.eq_ignore_ascii_case(name).then(|| value.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::option;

    #[test]
    fn options_are_read_in_each_of_their_spellings() {
        for options in
            ["-c TimeZone=a", "-ctimezone=b --timezone=a", "-c x=1  -c timezone=a -c y=2"]
        {
            assert_eq!(option(options, "timezone").as_deref(), Some("a"), "{options}");
        }
        assert_eq!(option(r"-c datestyle=ISO,\ DMY", "datestyle").as_deref(), Some("ISO, DMY"));
        assert_eq!(option("-c log_timezone=a", "timezone"), None);
    }
}
