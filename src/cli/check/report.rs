//! What `snowshed check` has found. Invariant: as text, each finding is printed as it is made.

use std::fmt::Display;

use serde_json::{Value, json};

use crate::analysis::{Dependency, Reach};
use crate::cli::dependency_text::describe;
use crate::cli::terminal::say;
use crate::config::RouteConfig;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Default)]
pub struct Report {
    /// With none, it prints nothing.
    format: Option<Format>,
    /// Those that will stand until someone changes a setting or the schema.
    pub faults: Vec<String>,
    /// How many may be of the server's present state alone, such as an outage or a lock.
    passing_faults: usize,
    warnings: usize,
    findings: Vec<Value>,
    routes: Vec<Value>,
}

impl Report {
    pub fn printed_as(format: Format) -> Self {
        Self { format: Some(format), ..Self::default() }
    }

    pub fn fine(&mut self, text: impl Display) {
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

    /// Those of a route that can be followed.
    pub fn dependencies(&mut self, route: &RouteConfig, dependencies: &[Dependency]) {
        let mut listed = Vec::new();
        for it in dependencies.iter().filter(|it| it.shapes_values) {
            if self.format == Some(Format::Text) {
                say(format_args!("{:<11}{}", "", describe(it, route, None)));
            }
            let deletes = match it.reach {
                Reach::EveryKey(_) => "every_key",
                _ if it.names_keys(&route.rules) => "its_keys",
                _ => "keys_with_its_parts",
            };
            listed.push(json!({ "table": it.table, "deletes": deletes, "columns": it.columns, "lookup": it.lookup(), "reads": it.read }));
        }
        self.routes.push(json!({ "route": route.name(), "dependencies": listed }));
    }

    pub fn failures(&self) -> usize {
        self.faults.len() + self.passing_faults
    }

    pub fn conclude(&self) {
        let (faults, Self { warnings, findings, routes, .. }) = (self.failures(), self);
        match self.format {
            Some(Format::Json) => say(
                json!({ "faults": faults, "warnings": warnings, "findings": findings, "routes": routes }),
            ),
            Some(Format::Text) => say(format_args!("faults: {faults}, warnings: {warnings}")),
            None => {}
        }
    }

    fn say(&mut self, label: &str, text: impl Display) {
        match self.format {
            Some(Format::Text) => say(format_args!("{label:<9}{text}")),
            Some(Format::Json) => self
                .findings
                .push(json!({ "level": label.to_lowercase(), "text": text.to_string() })),
            None => {}
        }
    }
}
