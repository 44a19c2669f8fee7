//! Opens every connection to Postgres: TLS, the startup message and the password.
//!
//! Invariant: a password is sent only by a method that the URL allows, and a server that begins
//! SCRAM is believed only once it has finished.

use bytes::{Buf, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::SCRAM_SHA_256_PLUS;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::pgpass::pgpass_password;
use super::scram::{ChannelBinding, Scram};
use super::target::{Host, SslMode, Target};
use super::wire::Wire;
use crate::config::Secret;
use crate::net::{Secured, Stream};
use crate::postgres::error::Error;

/// Gives the connection once it is ready for a query.
pub async fn log_in(target: &Target, host: &Host, startup: &[(&str, &str)]) -> Result<Wire, Error> {
    let password = target.url.password.as_ref().map(Secret::current);
    let password = password.as_ref();
    let asks_for_tls = matches!(host.ssl_mode, SslMode::Prefer | SslMode::Require(_));
    let mut could_differ = !asks_for_tls;
    let first = attempt(target, host, startup, password, asks_for_tls, &mut could_differ).await;
    let Err(error) = &first else { return first };
    host.forget_tls();
    // pg_hba.conf may admit only the other kind of connection.
    let may_be_its_kind =
        error.is(&["28000"]) || asks_for_tls && matches!(error, Error::Unreachable(_));
    if could_differ && may_be_its_kind && matches!(host.ssl_mode, SslMode::Allow | SslMode::Prefer)
    {
        return attempt(target, host, startup, password, !asks_for_tls, &mut false).await.or(first);
    }
    first
}

async fn attempt(
    target: &Target,
    host: &Host,
    startup: &[(&str, &str)],
    password: Option<&Secret>,
    asks_for_tls: bool,
    has_tried_tls: &mut bool,
) -> Result<Wire, Error> {
    let (stream, end_point) = open_stream(target, host, asks_for_tls, has_tried_tls).await?;
    let mut wire = Wire::new(stream);
    let identity = [
        ("user", &*target.user),
        ("database", target.database()),
        ("application_name", target.application()),
    ];
    frontend::startup_message(identity.iter().chain(startup).copied(), &mut wire.output)?;
    let outcome = async {
        authenticate(&mut wire, target, host, password, end_point).await?;
        while wire.receive().await?.0 != b'Z' {}
        Ok(())
    };
    match outcome.await {
        Err(error @ (Error::Said { .. } | Error::Unreachable(_)))
            if wire.has_refused && startup.iter().any(|(name, _)| *name == "options") =>
        {
            Err(Error::OptionsRefused(Box::new(error)))
        }
        outcome => outcome.map(|()| wire),
    }
}

/// Also gives what channel binding needs, if there is TLS.
pub(super) async fn open_stream(
    target: &Target,
    host: &Host,
    asks_for_tls: bool,
    has_tried_tls: &mut bool,
) -> Result<(Stream, Option<Vec<u8>>), Error> {
    let mut stream = host.address.dial_with(target.keepalive()).await?;
    if !asks_for_tls || !target.starts_with_tls() && !offers_tls(&mut stream, host).await? {
        return Ok((stream, None));
    }
    *has_tried_tls = true;
    let Secured { stream, end_point } = target.tls(host)?.wrap(&host.name, stream).await?;
    Ok((stream, end_point))
}

/// Reads one byte and no more, so that nothing sent in the clear can pass for encrypted.
async fn offers_tls(stream: &mut Stream, host: &Host) -> Result<bool, Error> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    stream.write_all(&request).await?;
    match (stream.read_u8().await?, host.ssl_mode) {
        (b'S', _) => Ok(true),
        (b'N', SslMode::Require(_)) => Err(Error::unfit(
            "Postgres offers no TLS; turn it on, or add sslmode=disable to the URL",
        )),
        (b'N', _) => Ok(false),
        _ => Err(Error::Unreachable("it turned the connection away, or is not Postgres".into())),
    }
}

/// The number and the rest of the server's next request.
async fn request(wire: &mut Wire) -> Result<(u32, bytes::Bytes), Error> {
    wire.flush().await?;
    match wire.receive().await? {
        (b'R', mut body) => Ok((body.try_get_u32()?, body)),
        _ => Err(Error::Unreachable("what answers does not speak Postgres's protocol".into())),
    }
}

async fn authenticate(
    wire: &mut Wire,
    target: &Target,
    host: &Host,
    password: Option<&Secret>,
    end_point: Option<Vec<u8>>,
) -> Result<(), Error> {
    let (number, mut body) = request(wire).await?;
    let method = match number {
        0 => "none",
        3 => "password",
        5 => "md5",
        10 => "scram-sha-256",
        _ => {
            return Err(Error::unfit(
                "Postgres asks for a way of logging in that snowshed lacks; allow scram-sha-256 in pg_hba.conf",
            ));
        }
    };
    if !target.url.get("require_auth").is_none_or(|rule| allows(rule, method)) {
        return Err(Error::unfit(format!(
            "Postgres logs this role in by the method {method}, which require_auth in the URL rules out"
        )));
    }
    // Binding is not the default, since it fails behind a proxy that ends TLS.
    let binding = target.url.get("channel_binding").unwrap_or("disable");
    let offers_binding =
        body.split(|byte| *byte == 0).any(|it| it == SCRAM_SHA_256_PLUS.as_bytes());
    let end_point = end_point.filter(|_| binding != "disable");
    if binding == "require" && !(number == 10 && offers_binding && end_point.is_some()) {
        return Err(Error::unfit(
            "channel_binding=require needs TLS and scram-sha-256, and Postgres did not offer both",
        ));
    }
    if number == 0 {
        return Ok(());
    }
    let given = password.map(|password| password.expose().to_vec());
    let Some(password) = given.or_else(|| pgpass_password(target, host)) else {
        return Err(Error::said(
            "28P01",
            "password authentication failed, as there is no password",
        ));
    };
    match number {
        3 => frontend::password_message(&password, &mut wire.output)?,
        5 => {
            let hash =
                md5_hash(target.user.as_bytes(), &password, body.try_get_u32()?.to_be_bytes());
            frontend::password_message(hash.as_bytes(), &mut wire.output)?;
        }
        _ => {
            let scram = Scram::new(match end_point {
                Some(hash) if offers_binding => ChannelBinding::EndPoint(hash),
                Some(_) => ChannelBinding::Unoffered,
                None => ChannelBinding::Unsupported,
            })?;
            frontend::sasl_initial_response(
                scram.mechanism(),
                scram.first_message().as_bytes(),
                &mut wire.output,
            )?;
            let (answer, proof) = scram.answer(&expect(wire, 11).await?, &password).await?;
            frontend::sasl_response(answer.as_bytes(), &mut wire.output)?;
            if expect(wire, 12).await? != proof {
                return Err(Error::unfit(
                    "the server has not proved that it knows the password; check where `url` leads",
                ));
            }
        }
    }
    expect(wire, 0).await.map(drop)
}

async fn expect(wire: &mut Wire, wanted: u32) -> Result<bytes::Bytes, Error> {
    match request(wire).await? {
        (number, body) if number == wanted => Ok(body),
        _ => Err(Error::unfit("the server left the exchange of passwords unfinished")),
    }
}

/// `rule` lists the methods that are allowed, or with `!` before each, those that are not.
fn allows(rule: &str, method: &str) -> bool {
    rule.split(',').any(|each| each.trim_start_matches('!') == method) != rule.starts_with('!')
}
