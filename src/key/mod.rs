//! Key templates: whether a key fits one, and what its placeholders mean.
//! Nothing here touches a socket or a clock.

mod case_fold;
mod codec;
mod except;
mod glob;
mod key_groups;
mod param;
mod partial_key;
mod rule;
mod shape;
mod template;
mod url_encoding;

pub use case_fold::CaseFold;
pub use codec::{Invalid, KeyCodec, Unreadable};
pub use except::Except;
pub use glob::{glob_escaped, glob_matcher, glob_of_any};
pub use key_groups::{KeyGroup, SeenKey, group_keys};
pub use param::{Kind, Param};
pub use partial_key::PartialKey;
pub use rule::{Encoding, MOST_KEYS_PER_ROW, Pattern, Rule};
pub use shape::{Shape, is_uuid, places_of, variable_parts};
pub use template::{Placeholder, Template};
