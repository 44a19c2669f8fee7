//! TLS to a server, through OpenSSL, so that a certificate counts here as it does for `psql` and
//! `redis-cli`. Invariant: less than full verification happens only where a setting asks for it.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::pin::Pin;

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

#[derive(Default)]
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

#[derive(Clone, Debug)]
pub struct Tls {
    context: SslContext,
    verify: Verify,
    server_name: Option<String>,
    omits_sni: bool,
    ca_remedy: &'static str,
    name_remedy: &'static str,
}

pub struct Secured {
    pub stream: Stream,
    /// The server's certificate, hashed for `tls-server-end-point` channel binding.
    pub end_point: Option<Vec<u8>>,
}

impl Tls {
    pub fn new(settings: TlsSettings) -> Result<Self, String> {
        let mut builder = builder(&settings).map_err(|error| reason(&error))?;
        if settings.verify != Verify::Nothing {
            trust(&mut builder, &settings)?;
        }
        match (&settings.cert_file, &settings.key_file) {
            (None, None) => {}
            (Some(cert), Some(key)) => identify(&mut builder, cert, key, &settings.key_password)?,
            _ => return Err("a client certificate and its key go together; name both".into()),
        }
        let TlsSettings { verify, server_name, omits_sni, ca_remedy, name_remedy, .. } = settings;
        let context = builder.build();
        Ok(Self { context, verify, server_name, omits_sni, ca_remedy, name_remedy })
    }

    /// A certificate that is refused gives an error of the kind `InvalidData`.
    pub async fn wrap(&self, host: &str, stream: Stream) -> io::Result<Secured> {
        let name = self.server_name.as_deref().unwrap_or(host);
        let mut ssl = Ssl::new(&self.context)?;
        if !self.omits_sni && name.parse::<IpAddr>().is_err() {
            ssl.set_hostname(name)?;
        }
        let mut stream = SslStream::new(ssl, stream)?;
        let refused = |why: &str, remedy: &str| {
            let text = format!("its certificate was refused ({why}); {remedy}");
            io::Error::new(io::ErrorKind::InvalidData, text)
        };
        if let Err(error) = Pin::new(&mut stream).connect().await {
            let verdict = stream.ssl().verify_result();
            if self.verify != Verify::Nothing && verdict != X509VerifyResult::OK {
                let why = verdict.error_string();
                let is_spent = why.contains("expired") || why.contains("revoked");
                return Err(refused(
                    why,
                    if is_spent { "have it renewed" } else { self.ca_remedy },
                ));
            }
            let why = error.ssl_error().map_or_else(|| error.to_string(), reason);
            return Err(io::Error::other(format!("the TLS handshake failed: {why}")));
        }
        let certificate = stream.ssl().peer_certificate();
        if self.verify == Verify::Full
            && !certificate.as_ref().is_some_and(|certificate| is_for_host(certificate, name))
        {
            return Err(refused(&format!("it is not for the name {name:?}"), self.name_remedy));
        }
        Ok(Secured {
            end_point: certificate.as_ref().and_then(end_point),
            stream: Box::new(stream),
        })
    }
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

fn trust(builder: &mut SslContextBuilder, settings: &TlsSettings) -> Result<(), String> {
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

fn identify(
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

fn reason(error: &ErrorStack) -> String {
    error.errors().iter().find_map(|error| error.reason()).unwrap_or("no reason given").to_owned()
}

/// RFC 5929: the hash that the certificate was signed with, but never MD5 or SHA-1.
fn end_point(certificate: &X509) -> Option<Vec<u8>> {
    let hash = match certificate.signature_algorithm().object().nid().signature_algorithms()?.digest
    {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    Some(certificate.digest(hash).ok()?.to_vec())
}
