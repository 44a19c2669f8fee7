//! What can go wrong with Postgres, sorted by what the caller should do about it.

use std::sync::Arc;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// No usable connection. Another try may work.
    #[error("Postgres is unreachable: {0}")]
    Unreachable(Arc<str>),
    /// Postgres stopped the query itself, and the connection is sound.
    #[error("the query took too long")]
    TimedOut,
    #[error("Postgres said: {message}")]
    Said { code: Arc<str>, message: Arc<str> },
    /// The database and the settings do not fit; the text says how to mend it.
    #[error("{0}")]
    Unfit(Arc<str>),
}

impl Error {
    pub(super) fn said(code: &str, message: &str) -> Self {
        match code {
            "57014" => Self::TimedOut,
            "28P01" => Self::unfit(format!(
                "{message}; give it in SNOWSHED_POSTGRES_PASSWORD, or name a `password_file`"
            )),
            // Connection trouble, shutdown or start-up, and too many connections.
            code if code.starts_with("08") || code.starts_with("57P") || code == "53300" => {
                Self::Unreachable(message.into())
            }
            code => Self::Said { code: code.into(), message: message.into() },
        }
    }

    pub fn unfit(text: impl Into<Arc<str>>) -> Self {
        Self::Unfit(text.into())
    }

    /// Whether the SQLSTATE starts with any of `classes`.
    pub fn is(&self, classes: &[&str]) -> bool {
        matches!(self, Self::Said { code, .. } if classes.iter().any(|class| code.starts_with(class)))
    }

    /// Whether one row or key is at fault, and not the query or the server.
    pub fn is_about_data(&self) -> bool {
        self.is(&["21", "22", "P0"])
    }

    /// Whether trying again is pointless until someone changes the settings or the schema.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::Unfit(_)) || self.is(&["0A", "22", "25", "28", "3D", "3F", "42"])
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(said) => {
                Self::said(&said.code().unwrap_or_default(), said.message())
            }
            sqlx::Error::Io(error) => error.into(),
            sqlx::Error::Tls(why) => Self::unfit(format!(
                "no TLS to Postgres: {why}; mend that, or end the URL with ?sslmode=disable"
            )),
            other => Self::Unreachable(other.to_string().into()),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.to_string() {
            text if text.contains("invalid peer certificate") => Self::unfit(format!(
                "Postgres's certificate was refused ({text}); name its authority with ?sslrootcert=FILE in the URL"
            )),
            text => Self::Unreachable(text.into()),
        }
    }
}

impl From<tokio::time::error::Elapsed> for Error {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Unreachable("it did not answer in time".into())
    }
}
