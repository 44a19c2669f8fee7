//! snowshed: a Redis sidecar that reads through to Postgres. `docs/architecture.md` is the map.

mod admin;
mod cache;
mod cli;
mod config;
mod feed;
mod metrics;
mod net;
mod postgres;
mod problems;
mod proxy;
mod redis;
mod resp;
mod route;

fn main() -> std::process::ExitCode {
    cli::main()
}
