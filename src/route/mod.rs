//! Key templates: which route a key belongs to, and what its placeholders mean.
//! Nothing here touches a socket or a clock.

mod param;
mod router;
mod template;

pub use param::{Invalid, KeyCodec, Kind, Param, Rule};
pub use router::{RouteId, Router};
pub use template::Template;
