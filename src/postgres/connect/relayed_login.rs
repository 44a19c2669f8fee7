//! Passes an application's own login on to Postgres, for `snowshed learn`.
//!
//! Invariant: no password of snowshed's is sent, and nothing is read past the end of the login.

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::database::Database;
use super::login::open_stream;
use super::target::SslMode;
use crate::net::Stream;
use crate::postgres::error::Error;

const CANCEL: u32 = 80_877_102;
const ASKS_FOR_ENCRYPTION: [u32; 2] = [80_877_103, 80_877_104];
const LONGEST_MESSAGE: u32 = 64 * 1024;
const LOGGED_IN: u32 = 0;
const SASL: u32 = 10;
const SASL_FINAL: u32 = 12;
const NO_PASSWORD: &str = "Postgres asked for no password, as it takes the relay for the client; \
    from another machine, snowshed learn lets in only a role that has to give one";

/// Gives the connection to the server once the client has logged in. None if it has been refused, or only cancels a query.
pub async fn pass_login_on(
    client: &mut Stream,
    database: &Database,
    needs_password: bool,
) -> Result<Option<Stream>, Error> {
    let Ok(mut startup) = body(client).await else { return Ok(None) };
    for _ in ASKS_FOR_ENCRYPTION {
        if ASKS_FOR_ENCRYPTION.contains(&number(&startup)) {
            client.write_all(b"N").await?;
            let Ok(next) = body(client).await else { return Ok(None) };
            startup = next;
        }
    }
    let (target, host) = (&database.direct, database.direct_host());
    let asks_for_tls = matches!(host.ssl_mode, SslMode::Prefer | SslMode::Require(_));
    let mut server = match open_stream(target, host, asks_for_tls, &mut false).await {
        Ok((server, _)) => server,
        Err(error) => return refuse(client, "08001", &error.to_string()).await.and(Err(error)),
    };
    send(&mut server, None, &startup).await?;
    if number(&startup) == CANCEL {
        // The client takes the end of the connection for a receipt.
        return Ok(server.read_u8().await.ok().and(None));
    }
    let mut was_asked = false;
    loop {
        let (tag, mut message) = (server.read_u8().await?, body(&mut server).await?);
        let request = (tag == b'R').then(|| number(&message));
        if request == Some(LOGGED_IN) && needs_password && !was_asked {
            return refuse(client, "28000", NO_PASSWORD).await.map(|()| None);
        }
        // A client refuses channel binding that is offered with no TLS.
        if request == Some(SASL) {
            let mechanisms = message.split_off(4.min(message.len()));
            message.extend(
                mechanisms
                    .split_inclusive(|it| *it == 0)
                    .filter(|it| !it.ends_with(b"-PLUS\0"))
                    .flatten(),
            );
        }
        send(client, Some(tag), &message).await?;
        match request {
            Some(LOGGED_IN) => return Ok(Some(server)),
            None if tag == b'E' => return Ok(None),
            None | Some(SASL_FINAL) => {}
            Some(_) => {
                // psql hangs up here, to ask its user.
                let Ok(tag) = client.read_u8().await else { return Ok(None) };
                send(&mut server, Some(tag), &body(client).await?).await?;
                was_asked = true;
            }
        }
    }
}

fn number(body: &[u8]) -> u32 {
    body.first_chunk().map_or(u32::MAX, |it| u32::from_be_bytes(*it))
}

async fn body(stream: &mut Stream) -> Result<Vec<u8>, Error> {
    let length = stream.read_u32().await?.checked_sub(4).filter(|it| *it <= LONGEST_MESSAGE);
    let mut body = vec![
        0;
        length.ok_or_else(|| Error::unfit("a message of the login is not Postgres's"))?
            as usize
    ];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

async fn send(stream: &mut Stream, tag: Option<u8>, body: &[u8]) -> Result<(), Error> {
    let mut message = Vec::from_iter(tag);
    message.put_u32(body.len() as u32 + 4);
    message.put_slice(body);
    stream.write_all(&message).await?;
    Ok(stream.flush().await?)
}

async fn refuse(client: &mut Stream, code: &str, text: &str) -> Result<(), Error> {
    send(client, Some(b'E'), format!("SFATAL\0VFATAL\0C{code}\0M{text}\0\0").as_bytes()).await
}
