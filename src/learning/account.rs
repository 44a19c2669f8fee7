//! What was made of one shape of key. Invariant: every shape that was seen is printed, with its reason.

use super::proposal::Proposal;
use crate::key::Shape;

const SAMPLES: usize = 50;
/// Of each kind but routes. The rest are counted.
const MOST_LISTED: usize = 500;

pub struct Account {
    pub db: u32,
    pub shape: Shape,
    pub key_count: usize,
    /// Some of its keys. They are never printed.
    pub samples: Vec<String>,
    pub verdict: Verdict,
}

pub enum Verdict {
    Route(Proposal),
    /// It is printed as a comment, with this reason.
    Doubtful(Proposal, String),
    /// They hang off these version keys, which have the routes.
    Versioned(String),
    NotACache(String),
    Unknown(String),
}

impl Account {
    pub fn new<'a>(
        db: u32,
        shape: Shape,
        keys: impl IntoIterator<Item = &'a str>,
        verdict: Verdict,
    ) -> Self {
        let keys = Vec::from_iter(keys);
        let samples =
            keys.iter().step_by(keys.len().div_ceil(SAMPLES).max(1)).map(|it| (*it).into());
        Self { db, shape, key_count: keys.len(), samples: samples.collect(), verdict }
    }

    pub fn proposal(&self) -> Option<&Proposal> {
        if let Verdict::Route(proposal) = &self.verdict { Some(proposal) } else { None }
    }

    fn line(&self, why: &str) -> String {
        let db = if self.db == 0 { String::new() } else { format!(" in database {}", self.db) };
        let keys = if self.key_count == 1 { "key" } else { "keys" };
        format!("#   {}{db} ({} {keys}): {why}", self.shape, self.key_count)
            .replace(char::is_control, " ")
            + "\n"
    }
}

/// The routes, and then the other shapes as comments.
pub fn print_accounts(accounts: &[Account]) -> String {
    let mut routes: Vec<_> = accounts.iter().filter_map(|it| Some((it, it.proposal()?))).collect();
    // The first route that matches takes a key, so a narrow one goes above a broad one.
    routes.sort_by_key(|(it, _)| {
        (it.shape.0.len() > 1, std::cmp::Reverse(it.shape.0.concat().len()))
    });
    let mut text: String =
        routes.iter().map(|(it, proposal)| format!("\n{}", proposal.text(it.db))).collect();
    let (mut versioned, mut not_caches, mut unknown) = (Vec::new(), Vec::new(), Vec::new());
    for account in accounts {
        match &account.verdict {
            Verdict::Route(_) => {}
            Verdict::Doubtful(proposal, why) => {
                text += &format!("\n# Left out, because {}:\n", why.replace(char::is_control, " "));
                let lines = proposal.text(account.db);
                text.extend(
                    lines.lines().filter(|it| !it.starts_with("# ")).map(|it| format!("# {it}\n")),
                );
            }
            Verdict::Versioned(keys) => {
                versioned.push(account.line(&format!("they hang off {keys}")))
            }
            Verdict::NotACache(why) => not_caches.push(account.line(why)),
            Verdict::Unknown(why) => unknown.push(account.line(why)),
        }
    }
    for (title, lines) in [
        ("Dropped with their version keys, so they need no route", versioned),
        ("Not a cache, and only forwarded", not_caches),
        ("Unknown, and only forwarded", unknown),
    ] {
        if !lines.is_empty() {
            text += &format!("\n# {title}:\n{}", lines[..lines.len().min(MOST_LISTED)].concat());
        }
        if lines.len() > MOST_LISTED {
            text +=
                &format!("#   and {} more shapes, with fewer keys\n", lines.len() - MOST_LISTED);
        }
    }
    text
}
