//! libpq's connection parameters, and what snowshed does with each.
//!
//! Invariant: a parameter is honoured, has no effect in libpq either, or is refused with a reason.

enum Rule {
    Text,
    Integer,
    /// A list of them, one for each host.
    Ports,
    /// A list of them, with `!` before each or before none.
    AuthMethods,
    /// The values that work here, and why libpq's others do not.
    OneOf(&'static [&'static str], &'static str),
    Refused(&'static str),
}

pub struct Parameter {
    pub name: &'static str,
    /// The variable that gives its default, or "".
    pub variable: &'static str,
    rule: Rule,
}

const fn parameter(name: &'static str, variable: &'static str, rule: Rule) -> Parameter {
    Parameter { name, variable, rule }
}

const fn one_of(values: &'static [&'static str]) -> Rule {
    Rule::OneOf(values, "")
}

const NO_OAUTH: Rule = Rule::Refused("snowshed logs in with a password or a certificate");
const SSL_MODES: &[&str] = &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

#[rustfmt::skip]
pub const PARAMETERS: &[Parameter] = &[
    parameter("host", "PGHOST", Rule::Text),
    parameter("hostaddr", "PGHOSTADDR", Rule::Text),
    parameter("port", "PGPORT", Rule::Ports),
    parameter("dbname", "PGDATABASE", Rule::Text),
    parameter("user", "PGUSER", Rule::Text),
    parameter("password", "PGPASSWORD", Rule::Text),
    parameter("passfile", "PGPASSFILE", Rule::Text),
    parameter("service", "PGSERVICE", Rule::Text),
    parameter("options", "PGOPTIONS", Rule::Text),
    parameter("application_name", "PGAPPNAME", Rule::Text),
    parameter("fallback_application_name", "", Rule::Text),
    parameter("client_encoding", "", Rule::OneOf(&["utf8", "utf-8", "utf_8", "unicode", "auto"], "keys and values are UTF-8")),
    parameter("connect_timeout", "PGCONNECT_TIMEOUT", Rule::Integer),
    parameter("keepalives", "", Rule::Integer),
    parameter("keepalives_idle", "", Rule::Integer),
    parameter("keepalives_interval", "", Rule::Integer),
    parameter("keepalives_count", "", Rule::Integer),
    parameter("tcp_user_timeout", "", Rule::Integer),
    parameter("target_session_attrs", "PGTARGETSESSIONATTRS", Rule::OneOf(&["any", "read-write", "primary"], "a standby could refill old values")),
    parameter("load_balance_hosts", "", one_of(&["disable", "random"])),
    parameter("replication", "", Rule::OneOf(&["0", "false", "off", "no"], "snowshed opens its own replication connection")),
    parameter("min_protocol_version", "", Rule::OneOf(&["3.0"], "snowshed speaks version 3.0")),
    parameter("max_protocol_version", "", one_of(&["3.0", "3.2", "latest"])),
    parameter("require_auth", "PGREQUIREAUTH", Rule::AuthMethods),
    parameter("channel_binding", "PGCHANNELBINDING", one_of(&["disable", "prefer", "require"])),
    parameter("sslmode", "PGSSLMODE", one_of(SSL_MODES)),
    parameter("sslnegotiation", "PGSSLNEGOTIATION", one_of(&["postgres", "direct"])),
    parameter("sslrootcert", "PGSSLROOTCERT", Rule::Text),
    parameter("sslcrl", "PGSSLCRL", Rule::Text),
    parameter("sslcrldir", "PGSSLCRLDIR", Rule::Text),
    parameter("sslcert", "PGSSLCERT", Rule::Text),
    parameter("sslkey", "PGSSLKEY", Rule::Text),
    parameter("sslpassword", "", Rule::Text),
    parameter("sslcertmode", "PGSSLCERTMODE", Rule::OneOf(&["disable", "allow"], "snowshed cannot tell whether the server asked for a certificate")),
    parameter("sslsni", "PGSSLSNI", Rule::Text),
    parameter("sslcompression", "", Rule::Text),
    parameter("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", one_of(&["tlsv1", "tlsv1.1", "tlsv1.2", "tlsv1.3"])),
    parameter("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", Rule::OneOf(&["tlsv1.2", "tlsv1.3"], "older versions of TLS are unsafe")),
    parameter("sslkeylogfile", "", Rule::Refused("snowshed never writes out its session keys")),
    parameter("requirepeer", "PGREQUIREPEER", Rule::Refused("snowshed does not look up who owns a socket")),
    parameter("gssencmode", "PGGSSENCMODE", Rule::OneOf(&["disable", "prefer"], "snowshed has no GSSAPI; use sslmode")),
    parameter("krbsrvname", "", Rule::Text),
    parameter("gsslib", "", Rule::Text),
    parameter("gssdelegation", "", Rule::Text),
    parameter("scram_client_key", "", NO_OAUTH),
    parameter("scram_server_key", "", NO_OAUTH),
    parameter("oauth_issuer", "", NO_OAUTH),
    parameter("oauth_client_id", "", NO_OAUTH),
    parameter("oauth_client_secret", "", NO_OAUTH),
    parameter("oauth_scope", "", NO_OAUTH),
];

impl Parameter {
    /// The value in its one spelling. An error never quotes it.
    pub fn read(&self, value: &str) -> Result<String, String> {
        let name = self.name;
        match self.rule {
            Rule::Text => Ok(value.to_owned()),
            Rule::Integer => (value.trim().parse::<i32>().map(|number| number.to_string()))
                .map_err(|_| format!("{name} must be a whole number")),
            Rule::AuthMethods => {
                let methods = ["none", "password", "md5", "scram-sha-256", "gss", "sspi", "oauth"];
                let mark = if value.starts_with('!') { "!" } else { "" };
                let is_known =
                    |each: &str| each.strip_prefix(mark).is_some_and(|it| methods.contains(&it));
                (value.split(',').all(is_known).then(|| value.to_owned())).ok_or_else(|| {
                    format!(
                        "{name} must list some of {}, with ! before each or before none",
                        methods.join(", ")
                    )
                })
            }
            Rule::Ports => {
                let is_port =
                    |port: &str| port.is_empty() || port.parse().is_ok_and(|n: u16| n > 0);
                let ports = value.replace(' ', "");
                (ports.split(',').all(is_port).then_some(ports))
                    .ok_or_else(|| "a port must be a number from 1 to 65535".into())
            }
            Rule::OneOf(values, _) if values.iter().any(|it| it.eq_ignore_ascii_case(value)) => {
                Ok(value.to_ascii_lowercase())
            }
            Rule::OneOf(values, "") => Err(format!("{name} must be one of {}", values.join(", "))),
            Rule::OneOf(values, why) => {
                Err(format!("{name} must be {}, because {why}", values.join(" or ")))
            }
            Rule::Refused(why) => Err(format!("remove {name}, because {why}")),
        }
    }
}
