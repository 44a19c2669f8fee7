//! Which logins may read and write which routes, where Redis does not see their commands.

pub mod prober;
pub mod read_access;
pub mod write_checker;
