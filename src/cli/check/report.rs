//! What `snowshed check` has found. Invariant: unless it is quiet, each finding is printed as it
//! is made.

use std::fmt::Display;

use crate::cli::terminal::say;

#[derive(Default)]
pub struct Report {
    pub is_quiet: bool,
    /// Those that will stand until someone changes a setting or the schema.
    pub faults: Vec<String>,
    /// How many may be of the server's present state alone, such as an outage or a lock.
    pub passing_faults: usize,
    pub warnings: usize,
}

impl Report {
    pub fn fine(&self, text: impl Display) {
        self.say("ok", text);
    }

    /// Something that works, at a cost.
    pub fn warning(&mut self, text: impl Display) {
        self.warnings += 1;
        self.say("warning", text);
    }

    pub fn fault(&mut self, text: impl Display) {
        self.say("FAULT", &text);
        self.faults.push(text.to_string());
    }

    /// It fails `check`, but does not keep `run` from starting.
    pub fn passing_fault(&mut self, text: impl Display) {
        self.passing_faults += 1;
        self.say("FAULT", text);
    }

    pub fn failures(&self) -> usize {
        self.faults.len() + self.passing_faults
    }

    fn say(&self, label: &str, text: impl Display) {
        if !self.is_quiet {
            say(format_args!("{label:<9}{text}"));
        }
    }
}
