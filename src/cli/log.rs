//! The log, and the end of a process that has panicked.
//!
//! Invariant: logging never waits. Lines go through a bounded queue to a thread of their own, and
//! are dropped and counted while nobody reads them.

use std::io::{IsTerminal, stderr};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tracing::Level;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::arguments::{Arguments, LogFormat, Subcommand};

const QUEUE: usize = 1024;
/// `EX_SOFTWARE`.
const PANICKED: i32 = 70;

#[derive(Clone)]
pub struct Log {
    writer: Arc<Mutex<Option<WorkerGuard>>>,
    pub dropped: ErrorCounter,
}

impl Log {
    pub fn start(arguments: &Arguments) -> Result<Self> {
        let (lines, writer) = NonBlockingBuilder::default()
            .buffered_lines_limit(QUEUE)
            .thread_name("log")
            .finish(stderr());
        let log =
            Self { writer: Arc::new(Mutex::new(Some(writer))), dropped: lines.error_counter() };
        let usual = if matches!(arguments.command, Subcommand::Run { .. }) {
            Level::INFO
        } else {
            Level::WARN
        };
        let ours = Targets::new().with_target("snowshed", arguments.log.unwrap_or(usual));
        let layer = tracing_subscriber::fmt::layer().with_writer(lines).with_target(false);
        let layer = match arguments.log_format {
            LogFormat::Text => layer.with_ansi(stderr().is_terminal()).boxed(),
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(layer.with_filter(ours)).try_init()?;
        // The runtime would go on without the task, and so without whatever it kept true.
        let last = log.clone();
        std::panic::set_hook(Box::new(move |panic| {
            tracing::error!(
                "snowshed {panic}; this is a bug, and the process ends so that it can be restarted"
            );
            last.drain();
            std::process::exit(PANICKED);
        }));
        Ok(log)
    }

    /// Waits briefly for what is queued to be written. Nothing is after that.
    pub fn drain(&self) {
        self.writer.lock().take();
    }
}
