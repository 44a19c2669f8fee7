//! Writes an application's routes, from a sample of its keys or from watching it work.
//!
//! Invariant: it changes nothing in Redis or Postgres, prints no value, and proposes only routes that observe.

mod account;
mod encoding;
mod libraries;
mod proposal;
mod relay;
mod review;
mod sampling;
mod state_words;
mod statement;
mod value_text;
mod watching;

pub use account::{Account, print_accounts};
pub use encoding::Encoding;
pub use libraries::Libraries;
pub use relay::relays::Relays;
pub use review::review;
pub use sampling::sampler::sample_database;
pub use watching::conclusion::conclude;
pub use watching::watcher::Watcher;
