//! The names of what snowshed keeps in Postgres. Invariant: they are shared with other releases.

/// The namespace allows only characters that need no escaping in any of these.
#[derive(Clone)]
pub struct Names {
    pub publication: String,
    pub slot: String,
    pub trial_slot: String,
    pub outbox: String,
}

impl Names {
    pub fn new(namespace: &str) -> Self {
        Self {
            publication: namespace.to_owned(),
            slot: namespace.to_owned(),
            trial_slot: format!("{namespace}_trial"),
            outbox: format!("{namespace}_outbox"),
        }
    }
}
