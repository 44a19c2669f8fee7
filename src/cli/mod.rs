//! The subcommands. Invariant: results go to stdout and everything else to stderr, and the exit
//! status is 0 for success, 1 for a fault found or a failure, and 2 for a misused flag.

mod arguments;
mod audit;
mod check;
mod dependency_text;
mod explain;
mod init;
mod learn;
mod log;
mod options;
mod purge;
mod run;
mod setup;
mod status;
mod teardown;
mod terminal;
mod warm;

use std::process::ExitCode;

use anyhow::Result;
use arguments::{Arguments, Subcommand};
use clap::{CommandFactory, Parser};
use log::Log;
use terminal::{complain, say};
use tokio::runtime::LocalRuntime;

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = LocalRuntime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let log = Log::start(&arguments)?;
        let outcome = runtime.block_on(dispatch(arguments.command, &log));
        runtime.shutdown_background();
        log.drain();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        format!("{error:#}").lines().for_each(|line| complain(format_args!("error: {line}")));
        ExitCode::FAILURE
    })
}

async fn dispatch(command: Subcommand, log: &Log) -> Result<ExitCode> {
    match command {
        Subcommand::Run { options } => run::command::run(&options, log).await?,
        Subcommand::Check { format, options } => {
            return check::command::check(&options, format).await;
        }
        Subcommand::Init { tables, children, from_redis, servers } => {
            init::command::init(&servers, &tables, children, from_redis).await?
        }
        Subcommand::Learn { addresses, servers } => learn::learn(&servers, &addresses).await?,
        Subcommand::Setup { choices, options } => setup::setup(&options.load()?, choices).await?,
        Subcommand::Teardown { options } => teardown::teardown(&options.load()?).await?,
        Subcommand::Warm { route, options } => {
            warm::warm(&options.load()?, route.as_deref()).await?
        }
        Subcommand::Purge { route, options } => purge::purge(&options.load()?, &route).await?,
        Subcommand::Audit { only, repair, options } => {
            return audit::audit(&options.load()?, only.as_deref(), repair).await;
        }
        Subcommand::Explain { key, db, options } => {
            let config = options.load()?;
            explain::explain(&config, key.as_encoded_bytes(), db.unwrap_or(config.redis.url.db))
                .await?
        }
        Subcommand::Top { once, options } => status::top::top(&options.load()?, once).await?,
        Subcommand::Report { options } => status::report::report(&options.load()?).await?,
        Subcommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "snowshed", &mut script);
            String::from_utf8_lossy(&script).lines().for_each(say);
        }
    }
    Ok(ExitCode::SUCCESS)
}
