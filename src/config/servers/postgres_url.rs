//! Postgres's URL or `name=value` string, as libpq reads it, and the defaults that libpq adds.
//!
//! Invariant: passwords are held only as `Secret`s, and no error quotes text that could be part of
//! one.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::libpq::PARAMETERS;
use crate::config::Secret;
use crate::net::Address;

const EXPECTED: &str = "expected a URL such as postgres://app@127.0.0.1/shop";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const ESCAPED_IN_QUERY: &AsciiSet = &ESCAPED.remove(b'/').remove(b',').remove(b':');

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PostgresUrl {
    parameters: BTreeMap<&'static str, String>,
    pub password: Option<Secret>,
    /// Of the client's private key.
    pub key_password: Option<Secret>,
}

impl PostgresUrl {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut url = Self::default();
        match text.split_once("://").filter(|(scheme, _)| !scheme.contains('=')) {
            Some((scheme, rest))
                if matches!(&*scheme.to_lowercase(), "postgres" | "postgresql") =>
            {
                url.read_url(rest)?
            }
            None if text.contains('=') => url.read_pairs(text)?,
            _ => return Err(EXPECTED.into()),
        }
        Ok(url)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    /// A password from a file or a variable comes before the URL's own.
    pub fn with_password(self, password: Option<&Secret>) -> Self {
        Self { password: password.cloned().or(self.password), ..self }
    }

    /// Fills in what is not given: from the service file, and then from the `PG` variables.
    pub fn with_defaults(&self) -> Result<Self, String> {
        let mut url = Self::default();
        for parameter in PARAMETERS.iter().filter(|parameter| !parameter.variable.is_empty()) {
            if let Some(value) = Secret::from_variable(parameter.variable)
                && (self.get(parameter.name).is_none() || parameter.name == "options")
            {
                url.set(parameter.name, value.expose())
                    .map_err(|why| format!("{}: {why}", parameter.variable))?;
            }
        }
        if let Some(service) = self.get("service").or(url.get("service")).map(str::to_owned) {
            url.read_service(&service)?;
        }
        let options = [url.get("options"), self.get("options")].into_iter().flatten();
        let options = options.collect::<Vec<_>>().join(" ");
        url.parameters.extend(self.parameters.clone());
        url.set("options", options.as_bytes())?;
        url.password = self.password.clone().or(url.password);
        url.key_password = self.key_password.clone().or(url.key_password);
        Ok(url)
    }

    fn read_url(&mut self, text: &str) -> Result<(), String> {
        let decoded = |text: &str| percent_decode_str(text).collect::<Vec<_>>();
        let is_query = |rest: &str| {
            let name = rest.split_once('=').unwrap_or_default().0;
            PARAMETERS.iter().any(|parameter| parameter.name == name)
        };
        // A password may hold `?` and `@`, but not `/`.
        let ends =
            |(at, each): &(usize, char)| *each == '/' || *each == '?' && is_query(&text[at + 1..]);
        let front = &text[..text.char_indices().find(ends).map_or(text.len(), |(at, _)| at)];
        let (user, rest) = front.rfind('@').map_or(("", text), |at| (&text[..at], &text[at + 1..]));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
        let stray = query.split('=').next().unwrap_or_default();
        if front.contains(':') && (database.contains('@') || stray.contains('@')) {
            return Err(
                "the URL is not valid; write / in a password as %2F and @ in a database's \
                        name as %40, or use `password_file`"
                    .into(),
            );
        }
        let (user, password) = user.split_once(':').unwrap_or((user, ""));
        let hosts = hosts.split(',').map(Address::split).collect::<Option<Vec<_>>>();
        let (hosts, ports): (Vec<_>, Vec<_>) = hosts.ok_or(EXPECTED)?.into_iter().unzip();
        let ports = if ports.concat().is_empty() { String::new() } else { ports.join(",") };
        let parts = [user, password, &hosts.join(","), &ports, database];
        for (name, value) in ["user", "password", "host", "port", "dbname"].into_iter().zip(parts) {
            self.set(name, &decoded(value))?;
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let value = decoded(value);
            match (&*percent_decode_str(name).decode_utf8_lossy(), &value[..]) {
                ("ssl", b"true") | ("requiressl", b"1") => self.set("sslmode", b"require")?,
                ("sslmode", b"") => return Err("sslmode has no value".into()),
                ("requiressl", b"0") => self.set("sslmode", b"prefer")?,
                (name, value) => self.set_named(name, value, query.contains("password"))?,
            }
        }
        Ok(())
    }

    fn read_pairs(&mut self, text: &str) -> Result<(), String> {
        let mut rest = text.trim_start();
        while !rest.is_empty() {
            let (name, tail) =
                rest.split_once('=').ok_or("expected NAME=VALUE, such as host=db")?;
            let tail = tail.trim_start();
            let (mut value, is_quoted) = (String::new(), tail.starts_with('\''));
            let mut letters = tail[usize::from(is_quoted)..].chars();
            loop {
                match letters.next() {
                    Some('\\') => value.extend(letters.next()),
                    Some('\'') if is_quoted => break,
                    Some(letter) if is_quoted || !letter.is_whitespace() => value.push(letter),
                    None if is_quoted => return Err("a quote has no partner".into()),
                    _ => break,
                }
            }
            self.set_named(name.trim(), value.as_bytes(), text.contains("password"))?;
            rest = letters.as_str().trim_start();
        }
        Ok(())
    }

    fn read_service(&mut self, service: &str) -> Result<(), String> {
        let variable = |name: &str| std::env::var_os(name).map(PathBuf::from);
        let files = [
            variable("PGSERVICEFILE")
                .or(std::env::home_dir().map(|it| it.join(".pg_service.conf"))),
            variable("PGSYSCONFDIR").map(|folder| folder.join("pg_service.conf")),
        ];
        let heading = format!("[{service}]");
        for path in files.into_iter().flatten() {
            let text = std::fs::read_to_string(&path).unwrap_or_default();
            let mut lines = text.lines().map(str::trim).zip(1..);
            if !lines.any(|(line, _)| line == heading) {
                continue;
            }
            let section = lines.take_while(|(line, _)| !line.starts_with('['));
            for (line, number) in section.filter(|(it, _)| !it.is_empty() && !it.starts_with('#')) {
                let (name, value) = line.split_once('=').unwrap_or((line, ""));
                self.set_named(name.trim(), value.as_bytes(), true)
                    .map_err(|why| format!("{}, line {number}: {why}", path.display()))?;
            }
            return Ok(());
        }
        Err(format!("there is no service {service:?} in PGSERVICEFILE or ~/.pg_service.conf"))
    }

    /// Beside a password, an unknown name may be the rest of it.
    fn set_named(&mut self, name: &str, value: &[u8], may_be_secret: bool) -> Result<(), String> {
        match PARAMETERS.iter().any(|parameter| parameter.name == name) {
            true => self.set(name, value),
            false if may_be_secret => Err("a parameter is not one that psql knows; remove it, \
                                           or if it is part of a password, use `password_file`"
                .into()),
            false => Err(format!("{name:?} is not a parameter that psql knows; remove it")),
        }
    }

    /// An empty value leaves the parameter as it was.
    fn set(&mut self, name: &str, value: &[u8]) -> Result<(), String> {
        let parameter = PARAMETERS.iter().find(|it| it.name == name).filter(|_| !value.is_empty());
        let Some(parameter) = parameter else { return Ok(()) };
        match (name, str::from_utf8(value)) {
            _ if value.contains(&0) => return Err(format!("{name} cannot hold a NUL")),
            ("password", _) => self.password = Some(value.to_vec().into()),
            ("sslpassword", _) => self.key_password = Some(value.to_vec().into()),
            (_, Ok(text)) => drop(self.parameters.insert(parameter.name, parameter.read(text)?)),
            (_, Err(_)) => return Err(format!("{name} must be UTF-8")),
        }
        Ok(())
    }
}

/// A URL that means the same, less its passwords.
impl fmt::Display for PostgresUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.parameters.clone();
        let has_one_host =
            !["host", "port"].iter().any(|it| rest.get(it).is_some_and(|all| all.contains(',')));
        out.write_str("postgres://")?;
        let parts = [("user", "", "@"), ("host", "", ""), ("port", ":", ""), ("dbname", "/", "")];
        for (name, before, after) in parts {
            if (has_one_host || !matches!(name, "host" | "port"))
                && let Some(value) = rest.remove(name)
            {
                write!(out, "{before}{}{after}", utf8_percent_encode(&value, ESCAPED))?;
            }
        }
        for (at, (name, value)) in rest.iter().enumerate() {
            let value = utf8_percent_encode(value, ESCAPED_IN_QUERY);
            write!(out, "{}{name}={value}", if at == 0 { '?' } else { '&' })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> String {
        let url = PostgresUrl::parse(text).unwrap();
        let password =
            url.password.iter().map(|it| format!("password={}", it.expose().escape_ascii()));
        let pairs = url.parameters.iter().map(|(name, value)| format!("{name}={value}"));
        pairs.chain(password).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn what_libpq_reads_is_read_alike() {
        let cases = [
            ("postgresql://", ""),
            ("postgres://me:a?b#c+%E9@db/shop", r"dbname=shop|host=db|user=me|password=a?b#c+\xe9"),
            ("postgres://me:p@ss@db", "host=db|user=me|password=p@ss"),
            ("postgres://db?password=p@ss+&ssl=true", "host=db|sslmode=require|password=p@ss+"),
            ("postgres://a:1,[::1],c:3/", "host=a,::1,c|port=1,,3"),
            ("postgres://me@/shop?host=/run/pg", "dbname=shop|host=/run/pg|user=me"),
            ("postgres://%2Frun%2Fpg:5433/caf%C3%A9", "dbname=café|host=/run/pg|port=5433"),
            (
                "postgres://?options=-c%20a%3D1%20-c%20timezone%3DGMT+3",
                "options=-c a=1 -c timezone=GMT+3",
            ),
            (r"host = db  password='a \'b' user=m\ e", r"host=db|user=m e|password=a \'b"),
        ];
        cases.iter().for_each(|(text, expected)| assert_eq!(read(text), *expected));
    }

    #[test]
    fn a_refusal_says_why_and_quotes_no_password() {
        let cases = [
            ("postgres://me:12/sesame@db/shop", "%2F"),
            ("postgres://me:a@b/sesame@db/shop", "%2F"),
            ("postgres://me:sesame", "a port must be"),
            ("postgres://db/?password=a&sesame", "not one that psql knows"),
            ("password=a sesame=b", "not one that psql knows"),
            ("postgres://db/?pgbouncer=true", "\"pgbouncer\" is not a parameter"),
            ("postgres://db/?sslmode=sesame", "verify-full"),
            ("postgres://db/?target_session_attrs=standby", "could refill old values"),
            ("postgres://db/?connect_timeout=soon", "whole number"),
            ("postgres://me:%00sesame@db", "NUL"),
        ];
        for (text, expected) in cases {
            let fault = PostgresUrl::parse(text).unwrap_err();
            assert!(fault.contains(expected) && !fault.contains("sesame"), "{fault}");
        }
    }

    proptest! {
        #![proptest_config(crate::resp::seeded(4096))]
        #[test]
        fn a_url_is_printed_as_one_that_means_the_same(
            text in "postgres://([aé1:@/,?&=%+\\[\\]]|host=|port=|options=|%2F){0,12}"
        ) {
            if let Ok(url) = PostgresUrl::parse(&text) {
                prop_assert_eq!(PostgresUrl::parse(&url.to_string()).unwrap().parameters, url.parameters);
            }
        }
    }
}
