//! The log, and the end of a process that has panicked.
//!
//! Invariant: logging never waits. Lines go through a bounded queue to a thread of their own, and
//! are dropped and counted while nobody reads them.

use std::io::{self, IsTerminal, Write, stderr};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::arguments::{Arguments, Command, LogFormat};
use crate::metrics::{Counter, Gauge};

const QUEUE: usize = 1024;
const LONGEST_FLUSH: Duration = Duration::from_secs(1);
/// `EX_SOFTWARE`.
const PANICKED: i32 = 70;

#[derive(Clone)]
pub struct Log {
    lines: SyncSender<Vec<u8>>,
    unwritten: Arc<Gauge>,
    pub dropped: Arc<Counter>,
}

impl Log {
    pub fn start(arguments: &Arguments) -> Result<Self> {
        let (lines, queue) = sync_channel(QUEUE);
        let log = Self { lines, unwritten: Arc::default(), dropped: Arc::default() };
        let (unwritten, writer, last) = (log.unwritten.clone(), log.clone(), log.clone());
        std::thread::Builder::new()
            .name("log".into())
            .spawn(move || write_out(queue, &unwritten))?;
        let usual = if matches!(arguments.command, Command::Run { .. }) {
            Level::INFO
        } else {
            Level::WARN
        };
        let ours = Targets::new().with_target("snowshed", arguments.log.unwrap_or(usual));
        let layer =
            tracing_subscriber::fmt::layer().with_writer(move || writer.clone()).with_target(false);
        let layer = match arguments.log_format {
            LogFormat::Text => layer.with_ansi(stderr().is_terminal()).boxed(),
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(layer.with_filter(ours)).try_init()?;
        // The runtime would go on without the task, and so without whatever it kept true.
        std::panic::set_hook(Box::new(move |panic| {
            tracing::error!(
                "snowshed {panic}; this is a bug, and the process ends so that it can be restarted"
            );
            last.drain();
            std::process::exit(PANICKED);
        }));
        Ok(log)
    }

    /// Waits briefly for what is queued to be written.
    pub fn drain(&self) {
        let began = Instant::now();
        while self.unwritten.get() > 0 && began.elapsed() < LONGEST_FLUSH {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Each write is one whole line.
impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.unwritten.raise();
        if self.lines.try_send(line.to_vec()).is_err() {
            self.unwritten.lower();
            self.dropped.add(1);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_out(queue: Receiver<Vec<u8>>, unwritten: &Gauge) {
    for line in queue {
        stderr().write_all(&line).ok();
        unwritten.lower();
    }
}
