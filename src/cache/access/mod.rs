//! Which logins may read which routes, for answers that Redis does not see.

pub mod prober;
pub mod read_access;
