//! Strict reads: waiting until every earlier commit has been applied.

pub mod barrier;
pub mod position_prober;
pub mod probe_waiter;
pub mod strict_reads;
