//! Queries for misses: the queue, the budget, the breaker and the connections.

pub mod breaker;
pub mod budget;
pub mod load_cost;
pub mod loader;
pub mod queue;
pub mod scheduler;
