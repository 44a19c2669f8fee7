//! What a request asks for. Nothing else in `proxy/` reads a command's name or options.

mod cluster_rule;
mod command;
mod fill;
mod hash_read;
mod profile_change;
mod read_op;
mod reply_mode;
mod words;
mod write_op;

pub use cluster_rule::ClusterRule;
pub use command::{Channels, Command, LoginCommand, TrackingMode, local_only_setting};
pub use profile_change::ProfileChange;
pub use read_op::ReadOp;
pub use reply_mode::ReplyMode;
pub use write_op::{FieldWrite, WriteOp};
