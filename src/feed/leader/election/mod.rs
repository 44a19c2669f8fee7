//! Who leads: bids, campaigns and the wait for a slot.

pub mod bid;
pub mod candidate;
pub mod election;
pub mod slot_wait;
