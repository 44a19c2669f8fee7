//! The subcommands. Invariant: results go to stdout and everything else to stderr, and the exit
//! status is 0 for success, 1 for a fault found or a failure, and 2 for a misused flag.

mod admission;
mod arguments;
mod audit;
mod check;
mod encoding;
mod explain;
mod init;
mod log;
mod options;
mod reload;
mod report;
mod run;
mod setup;
mod status_client;
mod teardown;
mod terminal;
mod top;
mod top_fleet;
mod top_view;
mod warm;
mod wiring;

use std::process::ExitCode;

use anyhow::Result;
use arguments::{Arguments, Command};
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

async fn dispatch(command: Command, log: &Log) -> Result<ExitCode> {
    match command {
        Command::Run { options } => run::run(&options, log).await?,
        Command::Check { options } => return check::command::check(&options).await,
        Command::Init { tables, children, from_redis, servers } => {
            init::command::init(&servers, &tables, children, from_redis).await?
        }
        Command::Setup { choices, options } => setup::setup(&options.load()?, choices).await?,
        Command::Teardown { options } => teardown::teardown(&options.load()?).await?,
        Command::Warm { route, options } => warm::warm(&options.load()?, route.as_deref()).await?,
        Command::Audit { only, repair, options } => {
            return audit::audit(&options.load()?, only.as_deref(), repair).await;
        }
        Command::Explain { key, db, options } => {
            let config = options.load()?;
            explain::explain(&config, key.as_encoded_bytes(), db.unwrap_or(config.redis.url.db))
                .await?
        }
        Command::Top { once, options } => top::top(&options.load()?, once).await?,
        Command::Report { options } => report::report(&options.load()?).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "snowshed", &mut script);
            String::from_utf8_lossy(&script).lines().for_each(say);
        }
    }
    Ok(ExitCode::SUCCESS)
}
