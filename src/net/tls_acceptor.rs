//! TLS from clients. Invariant: nothing is read from a client until its handshake, and any
//! certificate that is demanded, has been accepted.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use openssl::ssl::{
    Ssl, SslAcceptor, SslContext, SslMethod, SslMode, SslOptions, SslSessionCacheMode,
    SslVerifyMode,
};

use super::halves::{Reader, Writer};
use super::renewed_context::RenewedContext;
use super::socket::Socket;
use super::tls::{TlsSettings, identify, reason, trust};
use super::tls_socket::TlsSocket;

const LONGEST_HANDSHAKE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct TlsAcceptor(Arc<(TlsFiles, RenewedContext)>);

impl PartialEq for TlsAcceptor {
    fn eq(&self, other: &Self) -> bool {
        self.0.0 == other.0.0
    }
}

impl TlsAcceptor {
    pub fn new(files: TlsFiles) -> Result<Self, String> {
        let paths =
            [&files.cert, &files.key].into_iter().chain(&files.client_ca).cloned().collect();
        let context = RenewedContext::new(paths, || context(&files))?;
        Ok(Self(Arc::new((files, context))))
    }

    pub async fn accept(&self, socket: Socket) -> io::Result<(Reader, Writer)> {
        let (files, renewed) = &*self.0;
        let socket = TlsSocket::new(Ssl::new(&renewed.get(|| context(files)))?, socket)?;
        tokio::time::timeout(LONGEST_HANDSHAKE, socket.handshake()).await??;
        Ok((Box::new(socket.clone()), Writer::Tls(socket)))
    }
}

fn context(files: &TlsFiles) -> Result<SslContext, String> {
    let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())
        .map_err(|error| reason(&error))?;
    // An idle client then holds no buffers of OpenSSL's.
    builder.set_mode(
        SslMode::RELEASE_BUFFERS
            | SslMode::ACCEPT_MOVING_WRITE_BUFFER
            | SslMode::ENABLE_PARTIAL_WRITE,
    );
    builder.set_read_ahead(true);
    // A resumed session would outlive its certificate.
    builder.set_options(SslOptions::NO_TICKET | SslOptions::NO_RENEGOTIATION);
    builder.set_session_cache_mode(SslSessionCacheMode::OFF);
    builder.set_num_tickets(0).map_err(|error| reason(&error))?;
    identify(&mut builder, &files.cert, &files.key, b"")?;
    if files.client_ca.is_some() {
        trust(
            &mut builder,
            &TlsSettings { ca_file: files.client_ca.clone(), ..TlsSettings::default() },
        )?;
        builder.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
    }
    Ok(builder.build().into_context())
}
