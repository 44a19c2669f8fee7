//! The command line and its help. Invariant: every subcommand's help has an example.

use std::ffi::OsString;

use clap::{Parser, ValueEnum};

use super::check::report::Format;
use super::options::{Options, RelayAddresses, Servers};
use super::setup::SetupChoices;

/// A Redis sidecar that answers missed GETs from Postgres, and shields Postgres from the cache's failures.
#[derive(Parser)]
#[command(
    version,
    max_term_width = 100,
    after_help = "Example:
  snowshed learn --postgres postgres://app@127.0.0.1/shop > snowshed.toml
  snowshed check --config snowshed.toml
  snowshed run --config snowshed.toml"
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Subcommand,
    /// error, warn, info or debug [default: info for run, otherwise warn]
    #[arg(
        long,
        global = true,
        env = "SNOWSHED_LOG",
        value_name = "LEVEL",
        help_heading = "Logging"
    )]
    pub log: Option<tracing::Level>,
    /// How log lines are written, to stderr
    #[arg(
        long,
        global = true,
        env = "SNOWSHED_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true,
        help_heading = "Logging"
    )]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Serve Redis clients
    #[command(after_help = "Example:
  snowshed run --config snowshed.toml
  snowshed run --postgres postgres://app@127.0.0.1/shop --route 'product:{id}=products'")]
    Run {
        #[command(flatten)]
        options: Options,
    },
    /// Check the settings, Redis and Postgres, and say how to mend each fault. Changes nothing
    #[command(after_help = "Example:\n  snowshed check --config snowshed.toml")]
    Check {
        /// How to print the findings
        #[arg(long, value_enum, default_value_t, ignore_case = true)]
        format: Format,
        #[command(flatten)]
        options: Options,
    },
    /// Print a commented config for some of a database's tables, or for the keys in Redis
    #[command(
        after_help = "Example:\n  snowshed init --postgres postgres://app@127.0.0.1/shop products orders > snowshed.toml
  snowshed init --from-redis --postgres postgres://app@127.0.0.1/shop > snowshed.toml"
    )]
    Init {
        /// Tables, written as in SQL. With none, the choices are listed
        tables: Vec<String>,
        /// Put each row's children in its value, and the rows that those refer to, by foreign keys
        #[arg(long, requires = "tables")]
        children: bool,
        /// Propose routes that observe the application's own keys, from a sample of Redis
        #[arg(long, conflicts_with = "tables")]
        from_redis: bool,
        #[command(flatten)]
        servers: Servers,
    },
    /// Relay Redis and Postgres for an application, and on Ctrl-C print routes for the values that it built
    #[command(after_help = "Example:
  snowshed learn --redis redis://127.0.0.1:6379 --postgres postgres://app@127.0.0.1/shop > snowshed.toml")]
    Learn {
        #[command(flatten)]
        servers: Servers,
        #[command(flatten)]
        addresses: RelayAddresses,
    },
    /// Create the publication and a durable replication slot, or the outbox
    #[command(after_help = "Example:
  snowshed setup --config snowshed.toml
  snowshed setup --config snowshed.toml --print > for-the-dba.sql")]
    Setup {
        #[command(flatten)]
        choices: SetupChoices,
        #[command(flatten)]
        options: Options,
    },
    /// Remove the replication slot, the publication and the outbox
    #[command(after_help = "Example:\n  snowshed teardown --config snowshed.toml")]
    Teardown {
        #[command(flatten)]
        options: Options,
    },
    /// Fill Redis from Postgres, inside the query budget
    #[command(after_help = "Example:\n  snowshed warm --config snowshed.toml 'product:{id}'")]
    Warm {
        /// A route's key template [default: every route that can list its keys]
        #[arg(id = "only", value_name = "ROUTE")]
        route: Option<String>,
        #[command(flatten)]
        options: Options,
    },
    /// Delete all of a route's keys, in Redis and in every sidecar
    #[command(after_help = "Example:\n  snowshed purge --config snowshed.toml 'product:{id}'")]
    Purge {
        /// The route's key template
        #[arg(id = "only", value_name = "ROUTE")]
        route: String,
        #[command(flatten)]
        options: Options,
    },
    /// Compare Redis with Postgres and list stale keys. Exits with 1 if any remain
    #[command(
        after_help = "Example:\n  snowshed audit --config snowshed.toml --repair 'product:{id}'"
    )]
    Audit {
        /// A route's key template [default: every route]
        #[arg(value_name = "ROUTE")]
        only: Option<String>,
        /// Delete the stale keys
        #[arg(long)]
        repair: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Show a key's route and SQL, what Redis holds and what Postgres says
    #[command(after_help = "Example:\n  snowshed explain --config snowshed.toml product:42")]
    Explain {
        /// The key, as the application spells it
        key: OsString,
        /// The Redis database that the key is in [default: the Redis URL's, or 0]
        #[arg(long)]
        db: Option<u32>,
        #[command(flatten)]
        options: Options,
    },
    /// Watch a running sidecar, through its admin port
    #[command(after_help = "Example:\n  snowshed top --admin 127.0.0.1:9380")]
    Top {
        /// Print one second's view and exit, as when stdout is not a terminal
        #[arg(long)]
        once: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Say what a running sidecar has observed, route by route, and what to change
    #[command(after_help = "Example:\n  snowshed report --config snowshed.toml")]
    Report {
        #[command(flatten)]
        options: Options,
    },
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(snowshed completions bash)")]
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_help_has_an_example_of_its_own_command() {
        let command = super::Arguments::command();
        command.clone().debug_assert();
        for each in command.get_subcommands() {
            assert!(
                each.get_after_help()
                    .unwrap()
                    .to_string()
                    .contains(&format!("snowshed {}", each.get_name()))
            );
        }
    }
}
