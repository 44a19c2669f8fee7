//! The real binary against real Redis and Postgres. Each test starts servers of its own, and
//! fails if it cannot. `REDIS_SERVER`, `PG_BIN` and `PGBOUNCER` choose the binaries.

mod rig;

mod access;
mod catalog;
mod changes;
mod client_loaded;
mod client_tls;
mod cluster;
mod commands;
mod connecting;
mod definitions;
mod failovers;
mod fills;
mod fills_and_outages;
mod fleet;
mod forwarding;
mod fuzz_samples;
mod hashes;
mod isolation;
mod key_shapes;
mod library;
mod limits;
mod local;
mod lookups;
mod manual;
mod memory;
mod neighbours;
mod observing;
mod outages;
mod previous_release;
mod purges;
mod read_through;
mod recipes;
mod recovery;
mod reloading;
mod remedies;
mod scripts_and_model;
mod secure;
mod sentinel;
mod slow_reads;
mod stalls;
mod torture;
