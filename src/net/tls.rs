//! TLS to a server, through OpenSSL, so that a certificate counts here as it does for `psql` and
//! `redis-cli`. Invariant: less than full verification happens only where a setting asks for it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::{fmt, io};

use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{
    Ssl, SslContext, SslContextBuilder, SslFiletype, SslMethod, SslMode, SslVerifyMode, SslVersion,
};
use openssl::x509::store::X509Lookup;
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509, X509VerifyResult};
use tokio_openssl::SslStream;

use super::address::Stream;
use super::certificate::is_for_host;
use super::renewed_context::RenewedContext;

/// OpenSSL's `X509_V_ERR_` codes, which its crate does not name.
const CERT_HAS_EXPIRED: i32 = 10;
const CERT_REVOKED: i32 = 23;
/// The same for `SSL_R_TLSV13_`.
const ALERT_CERTIFICATE_REQUIRED: i32 = 1116;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Verify {
    Nothing,
    Authority,
    #[default]
    Full,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum TlsVersions {
    #[default]
    Both,
    Only12,
    Only13,
}

#[derive(Default, PartialEq)]
pub struct TlsSettings {
    pub verify: Verify,
    pub ca_file: Option<PathBuf>,
    pub trusts_system_cas: bool,
    pub crl_file: Option<PathBuf>,
    pub crl_folder: Option<String>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub key_password: Vec<u8>,
    /// The name to expect in place of the host that was dialled.
    pub server_name: Option<String>,
    pub omits_sni: bool,
    pub versions: TlsVersions,
    /// In ALPN's wire format.
    pub protocols: &'static [u8],
    /// What to tell the user about an unknown authority, and about a certificate for another name.
    pub ca_remedy: &'static str,
    pub name_remedy: &'static str,
}

#[derive(Clone)]
pub struct Tls {
    settings: Arc<TlsSettings>,
    context: Arc<RenewedContext>,
}

impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        self.settings == other.settings
    }
}

/// Its settings can hold a key's password.
impl fmt::Debug for Tls {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.context.fmt(out)
    }
}

pub struct Secured {
    pub stream: Stream,
    /// The server's certificate, hashed for `tls-server-end-point` channel binding.
    pub end_point: Option<Vec<u8>>,
}

impl Tls {
    pub fn new(settings: TlsSettings) -> Result<Self, String> {
        let files =
            [&settings.ca_file, &settings.crl_file, &settings.cert_file, &settings.key_file];
        let files = files.into_iter().flatten().cloned().collect();
        let context = Arc::new(RenewedContext::new(files, || context(&settings))?);
        Ok(Self { settings: Arc::new(settings), context })
    }

    /// A certificate that is refused gives an error of the kind `InvalidData`.
    pub async fn wrap(&self, host: &str, stream: Stream) -> io::Result<Secured> {
        let settings = &*self.settings;
        let name = settings.server_name.as_deref().unwrap_or(host);
        let mut ssl = Ssl::new(&self.context.get(|| context(settings)))?;
        if !settings.omits_sni && name.parse::<IpAddr>().is_err() {
            ssl.set_hostname(name)?;
        }
        let mut stream = SslStream::new(ssl, stream)?;
        let refused = |why: &str, remedy: &str| {
            let text = format!("its certificate was refused ({why}); {remedy}");
            io::Error::new(io::ErrorKind::InvalidData, text)
        };
        if let Err(error) = Pin::new(&mut stream).connect().await {
            let verdict = stream.ssl().verify_result();
            if settings.verify != Verify::Nothing && verdict != X509VerifyResult::OK {
                let why = verdict.error_string();
                let is_spent = [CERT_HAS_EXPIRED, CERT_REVOKED].contains(&verdict.as_raw());
                return Err(refused(
                    why,
                    if is_spent { "have it renewed" } else { settings.ca_remedy },
                ));
            }
            let why = error.ssl_error().map_or_else(|| error.to_string(), reason);
            return Err(io::Error::other(format!("the TLS handshake failed: {why}")));
        }
        let certificate = stream.ssl().peer_certificate();
        if settings.verify == Verify::Full
            && !certificate.as_ref().is_some_and(|certificate| is_for_host(certificate, name))
        {
            return Err(refused(&format!("it is not for the name {name:?}"), settings.name_remedy));
        }
        Ok(Secured {
            end_point: certificate.as_ref().and_then(end_point),
            stream: Box::new(stream),
        })
    }
}

fn context(settings: &TlsSettings) -> Result<SslContext, String> {
    let mut builder = builder(settings).map_err(|error| reason(&error))?;
    if settings.verify != Verify::Nothing {
        trust(&mut builder, settings)?;
    }
    match (&settings.cert_file, &settings.key_file) {
        (None, None) => {}
        (Some(cert), Some(key)) => identify(&mut builder, cert, key, &settings.key_password)?,
        _ => return Err("a client certificate and its key go together; name both".into()),
    }
    Ok(builder.build())
}

fn builder(settings: &TlsSettings) -> Result<SslContextBuilder, ErrorStack> {
    let mut builder = SslContext::builder(SslMethod::tls_client())?;
    // A write that was put off is tried again from a buffer that may have grown or moved.
    builder.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE);
    builder.set_read_ahead(true);
    builder.set_cipher_list("DEFAULT:!aNULL:!eNULL")?;
    let (oldest, newest) = match settings.versions {
        TlsVersions::Both => (SslVersion::TLS1_2, None),
        TlsVersions::Only12 => (SslVersion::TLS1_2, Some(SslVersion::TLS1_2)),
        TlsVersions::Only13 => (SslVersion::TLS1_3, None),
    };
    builder.set_min_proto_version(Some(oldest))?;
    builder.set_max_proto_version(newest)?;
    if !settings.protocols.is_empty() {
        builder.set_alpn_protos(settings.protocols)?;
    }
    Ok(builder)
}

pub(super) fn trust(builder: &mut SslContextBuilder, settings: &TlsSettings) -> Result<(), String> {
    builder.set_verify(SslVerifyMode::PEER);
    // An intermediate CA may be named without its root.
    let mut flags = X509VerifyFlags::PARTIAL_CHAIN;
    if let Some(path) = &settings.ca_file {
        read(path)?;
        builder.set_ca_file(path).map_err(|_| format!("{path:?} holds no PEM certificate"))?;
    }
    let store = builder.cert_store_mut();
    if settings.trusts_system_cas {
        for der in rustls_native_certs::load_native_certs().certs {
            X509::from_der(&der).and_then(|certificate| store.add_cert(certificate)).ok();
        }
    }
    if let Some(path) = &settings.crl_file {
        read(path)?;
        (store.add_lookup(X509Lookup::file()))
            .and_then(|lookup| lookup.load_crl_file(path, SslFiletype::PEM))
            .map_err(|_| format!("{path:?} holds no PEM revocation list"))?;
    }
    if let Some(folder) = &settings.crl_folder {
        (store.add_lookup(X509Lookup::hash_dir()))
            .and_then(|lookup| lookup.add_dir(folder, SslFiletype::PEM))
            .map_err(|error| format!("cannot use {folder:?}: {}", reason(&error)))?;
    }
    if settings.crl_file.is_some() || settings.crl_folder.is_some() {
        flags |= X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL;
    }
    store.set_flags(flags).map_err(|error| reason(&error))
}

pub(super) fn identify(
    builder: &mut SslContextBuilder,
    cert: &Path,
    key: &Path,
    password: &[u8],
) -> Result<(), String> {
    read(cert)?;
    (builder.set_certificate_chain_file(cert))
        .map_err(|error| format!("cannot use the certificate {cert:?}: {}", reason(&error)))?;
    let stored = read(key)?;
    // With no callback, OpenSSL would ask for a password on the terminal.
    let give_password =
        |buffer: &mut [u8]| Ok(io::Read::read(&mut &*password, buffer).unwrap_or(0));
    let private = PKey::private_key_from_pem_callback(&stored, give_password)
        .or_else(|_| PKey::private_key_from_der(&stored))
        .map_err(|_| format!("{key:?} holds no private key, or needs another password"))?;
    (builder.set_private_key(&private).and_then(|()| builder.check_private_key()))
        .map_err(|_| format!("{key:?} is not the key of {cert:?}"))
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    std::fs::read(path).map_err(|error| format!("cannot read {path:?}: {error}"))
}

/// Under TLS 1.3 the server says so only after the handshake, so it is an error of the first read.
pub fn wants_client_certificate(error: &io::Error) -> bool {
    let cause =
        error.get_ref().and_then(|it| it.downcast_ref::<openssl::ssl::Error>()?.ssl_error());
    cause.is_some_and(|it| {
        it.errors().iter().any(|it| it.reason_code() == ALERT_CERTIFICATE_REQUIRED)
    })
}

pub(super) fn reason(error: &ErrorStack) -> String {
    error.errors().iter().find_map(|error| error.reason()).unwrap_or("no reason given").to_owned()
}

/// RFC 5929: the hash that the certificate was signed with, but never MD5 or SHA-1.
fn end_point(certificate: &X509) -> Option<Vec<u8>> {
    let digest = match certificate.signature_algorithm().object().nid() {
        // Its hash is among its parameters, which the crate shows only as text.
        Nid::RSASSAPSS => {
            let text = String::from_utf8(certificate.to_text().ok()?).ok()?;
            MessageDigest::from_name(
                text.rsplit_once("Hash Algorithm:")?.1.split_whitespace().next()?,
            )?
            .type_()
        }
        other => other.signature_algorithms()?.digest,
    };
    let hash = match digest {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    Some(certificate.digest(hash).ok()?.to_vec())
}
