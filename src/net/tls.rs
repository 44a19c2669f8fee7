//! TLS to a server. Invariant: less than full verification happens only where the user's
//! `sslmode` asks for it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::Stream;

#[derive(Default)]
pub struct TlsFiles {
    /// The system's authorities are used without one.
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verify {
    Nothing,
    Authority,
    Full,
}

#[derive(Clone, Debug)]
pub struct Tls {
    config: Arc<ClientConfig>,
    /// The name to expect in place of the host that was dialled.
    server_name: Option<String>,
}

impl Tls {
    pub fn new(
        files: &TlsFiles,
        verify: Verify,
        server_name: Option<String>,
    ) -> Result<Self, String> {
        #[allow(
            deprecated,
            reason = "the Postgres driver uses ring too, and it builds with only a C compiler"
        )]
        let provider = Arc::new(crypto::ring::default_provider());
        let chain = (verify != Verify::Nothing).then(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(match &files.ca {
                Some(path) => certificates(path)?,
                None => rustls_native_certs::load_native_certs().certs,
            });
            let verifier =
                WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
            verifier
                .build()
                .map_err(|_| "no certificate authority was found; name a CA file".to_owned())
        });
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Verifier { chain: chain.transpose()?, verify, algorithms };
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| error.to_string())?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let config = match (&files.cert, &files.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(cert), Some(key)) => {
                let key = PrivateKeyDer::from_pem_file(key).map_err(|error| {
                    format!("cannot read a PEM private key from {key:?}: {error}")
                })?;
                (builder.with_client_auth_cert(certificates(cert)?, key)).map_err(|error| {
                    format!("the client certificate cannot be used with its key: {error}")
                })?
            }
            _ => return Err("a client certificate and its key go together; name both".into()),
        };
        Ok(Self { config: Arc::new(config), server_name })
    }

    pub async fn wrap(&self, host: &str, stream: Stream) -> io::Result<Stream> {
        let name = self.server_name.as_deref().unwrap_or(host).to_owned();
        let name = ServerName::try_from(name).map_err(io::Error::other)?;
        Ok(Box::new(TlsConnector::from(self.config.clone()).connect(name, stream).await?))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if !found.is_empty() => Ok(found),
        Ok(_) => Err(format!("{path:?} holds no PEM certificate")),
        Err(error) => Err(format!("cannot read {path:?}: {error}")),
    }
}

#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    verify: Verify,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        match chain.verify_server_cert(leaf, rest, name, ocsp, now) {
            Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if self.verify == Verify::Authority =>
            {
                Ok(ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, cert, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, cert, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
