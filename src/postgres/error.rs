//! What can go wrong with Postgres, sorted by what the caller should do about it.

use std::sync::Arc;

use sqlx::postgres::PgDatabaseError;

/// The application's own role must keep its policies.
pub const OWN_ROLE: &str = "if every client may read every row, give snowshed a role of its own: \
    CREATE ROLE snowshed LOGIN REPLICATION BYPASSRLS, with SELECT on the table, and put it in `url`";

/// Postgres has one SQLSTATE for this and for a missing grant, so a suffix tells them apart.
const HIDDEN_BY_POLICY: &str = "42501 rls";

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
    /// A login that had `options` was refused, as many poolers refuse any.
    #[error("{0}")]
    OptionsRefused(Box<Self>),
    /// The database and the settings do not fit; the text says how to mend it.
    #[error("{0}")]
    Unfit(Arc<str>),
}

impl Error {
    pub fn said(code: &str, message: &str) -> Self {
        match code {
            "57014" => Self::TimedOut,
            "28P01" => Self::unfit(format!(
                "{message}; give it in SNOWSHED_POSTGRES_PASSWORD, or name a `password_file`"
            )),
            "22023" if message.contains("TimeZone") => {
                Self::unfit(format!("{message}; give `time_zone` a name from pg_timezone_names"))
            }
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

    /// For a caller who has no other way to log in.
    pub(in crate::postgres) fn cause(self) -> Self {
        if let Self::OptionsRefused(cause) = self { *cause } else { self }
    }

    /// Whether the SQLSTATE starts with any of `classes`.
    pub(in crate::postgres) fn is(&self, classes: &[&str]) -> bool {
        matches!(self, Self::Said { code, .. } if classes.iter().any(|class| code.starts_with(class)))
    }

    /// For an error that `is_permission_denied`.
    pub fn with_privilege_remedy(&self) -> String {
        let remedy = if self.is(&[HIDDEN_BY_POLICY]) { OWN_ROLE } else { "GRANT that to the role" };
        format!("{self}; {remedy}")
    }

    pub fn is_permission_denied(&self) -> bool {
        self.is(&["42501"])
    }

    /// Whether a prepared statement is from before a schema change, which a new connection mends.
    pub fn is_outdated_statement(&self) -> bool {
        self.is(&["0A"])
    }

    /// Whether one row or key may be at fault, and not the query or the server.
    pub fn is_about_data(&self) -> bool {
        let of_all = ["0", "25", "28", "3D", "3F", "40", "42", "53", "55", "57", "58", "F0"];
        matches!(self, Self::Said { .. }) && !self.is(&of_all)
    }

    /// For an error from SQL that ran on real rows or keys, which Postgres's own words may quote.
    pub fn without_data(self) -> Self {
        // The text searches and the `reg` types raise these on a cell.
        let may_quote = self.is_about_data() || self.is(&["42601", "42602"]);
        let (Self::Said { code, .. }, true) = (&self, may_quote) else { return self };
        let name = match &**code {
            "21000" => "a subquery gave several rows",
            "22003" => "a number is out of range",
            "22007" | "22008" => "an invalid date or time",
            "22012" => "division by zero",
            "22021" | "22P05" => "a byte or letter that the encoding lacks",
            "22P02" => "invalid input syntax",
            "54000" => "a value is too large",
            "P0001" => "a function raised an exception",
            _ => "an error in a row's data",
        };
        Self::Said { message: format!("{name} (SQLSTATE {code})").into(), code: code.clone() }
    }

    pub(super) fn blamed_on_data(self) -> Self {
        if let Self::Said { message, .. } = self {
            Self::Said { code: "22000".into(), message }
        } else {
            self
        }
    }

    /// Whether the query may have been made for a schema that has since changed.
    pub fn is_about_schema(&self) -> bool {
        self.is(&["0A", "42"])
    }

    /// Whether trying again is pointless until someone changes the settings or the schema.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::Unfit(_)) || self.is(&["0A", "22", "25", "28", "3D", "3F", "42"])
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(said)
                if said.try_downcast_ref().and_then(PgDatabaseError::routine)
                    == Some("check_enable_rls") =>
            {
                Self::said(HIDDEN_BY_POLICY, said.message())
            }
            sqlx::Error::Database(said) => {
                Self::said(&said.code().unwrap_or_default(), said.message())
            }
            sqlx::Error::Io(error) => error.into(),
            other => Self::Unreachable(other.to_string().into()),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::InvalidData => Self::unfit(format!("no TLS to Postgres: {error}")),
            std::io::ErrorKind::UnexpectedEof => {
                Self::Unreachable("it closed the connection".into())
            }
            _ => Self::Unreachable(error.to_string().into()),
        }
    }
}

impl From<tokio::time::error::Elapsed> for Error {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Unreachable("it did not answer in time".into())
    }
}
