//! A miss, from the first look at this process's memory to the reply.

pub mod answer;
pub mod cached_value;
pub mod fill_policy;
pub mod filler;
pub mod precheck;
pub mod read_through;
pub mod singleflight;
pub mod slow_reads;
