//! What reaches the terminal. Invariant: no control character from a key, a value or a server
//! does, and a closed pipe is no crash.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr, stdout};

use anyhow::Result;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::arguments::{Arguments, Command, LogFormat};

const PREVIEW: usize = 200;

pub fn say(line: impl Display) {
    writeln!(stdout(), "{}", harmless(&line.to_string())).ok();
}

pub fn complain(line: impl Display) {
    writeln!(stderr(), "{}", harmless(&line.to_string())).ok();
}

pub fn harmless(text: &str) -> String {
    let shown = |each: char| {
        if each.is_control() && each != '\t' {
            each.escape_default().to_string()
        } else {
            each.to_string()
        }
    };
    text.chars().map(shown).collect()
}

/// The start of a key or value.
pub fn preview(bytes: &[u8]) -> String {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(PREVIEW)]);
    if bytes.len() > PREVIEW {
        format!("{start}... ({} bytes)", bytes.len())
    } else {
        start.into_owned()
    }
}

pub fn start_logging(arguments: &Arguments) -> Result<()> {
    let usual =
        if matches!(arguments.command, Command::Run { .. }) { Level::INFO } else { Level::WARN };
    let ours = Targets::new().with_target("snowshed", arguments.log.unwrap_or(usual));
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    let lines = match arguments.log_format {
        LogFormat::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    Ok(tracing_subscriber::registry().with(lines.with_filter(ours)).try_init()?)
}
