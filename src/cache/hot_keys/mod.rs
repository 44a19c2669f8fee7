//! Keys that are read often: counting them, copying them and refreshing them.

pub mod hit_counter;
pub mod read_sample;
pub mod refresher;
pub mod top_keys;
mod unfilled;
pub mod verifier;
