//! What `snowshed check` has found. Invariant: each finding is printed as it is made.

use std::fmt::Display;

use crate::cli::terminal::say;

#[derive(Default)]
pub struct Report {
    pub faults: usize,
    pub warnings: usize,
}

impl Report {
    pub fn fine(&self, text: impl Display) {
        say(format_args!("ok       {text}"));
    }

    /// Something that works, at a risk.
    pub fn warning(&mut self, text: impl Display) {
        self.warnings += 1;
        say(format_args!("warning  {text}"));
    }

    pub fn fault(&mut self, text: impl Display) {
        self.faults += 1;
        say(format_args!("FAULT    {text}"));
    }
}
