//! Key templates: whether a key fits one, and what its placeholders mean.
//! Nothing here touches a socket or a clock.

mod param;
mod template;

pub use param::{Invalid, KeyCodec, Kind, Param, Rule};
pub use template::Template;
