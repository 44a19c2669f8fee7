//! What reaches the terminal. Invariant: no control character from a key, a value or a server
//! does, and a closed pipe is no crash.

use std::borrow::Borrow;
use std::fmt::Display;
use std::io::{ErrorKind, Write, stderr, stdout};

const PREVIEW: usize = 200;

/// Ends the process if the line is lost, as on a full disk.
pub fn say(line: impl Display) {
    if let Err(error) = writeln!(stdout(), "{}", harmless(&line.to_string()))
        && error.kind() != ErrorKind::BrokenPipe
    {
        complain(format_args!("error: cannot write the output: {error}"));
        std::process::exit(1);
    }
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
    let chunks = bytes[..bytes.len().min(PREVIEW)].utf8_chunks();
    let start: String =
        chunks.map(|it| format!("{}{}", it.valid(), it.invalid().escape_ascii())).collect();
    if bytes.len() > PREVIEW { format!("{start}... ({} bytes)", bytes.len()) } else { start }
}

/// The first few names, and how many follow them.
pub fn short_list(names: &[impl Borrow<str>], most: usize) -> String {
    match names.split_at_checked(most) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
