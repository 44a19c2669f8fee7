//! Key templates: whether a key fits one, and what its placeholders mean.
//! Nothing here touches a socket or a clock.

mod case_fold;
mod codec;
mod param;
mod rule;
mod template;

pub use case_fold::CaseFold;
pub use codec::{Invalid, KeyCodec, Unreadable};
pub use param::{Kind, Param};
pub use rule::{MOST_KEYS_PER_ROW, Pattern, Rule};
pub use template::Template;
