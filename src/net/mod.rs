//! Sockets, whatever is said over them: addresses, listening, dialling and TLS.

mod address;
mod certificate;
mod halves;
mod listener;
mod renewed_context;
mod socket;
mod tls;
mod tls_acceptor;
mod tls_socket;

pub use address::{Address, Keepalive, Stream};
pub use halves::{Reader, Writer};
pub use listener::{Accepted, Listener};
pub use tls::{Secured, Tls, TlsSettings, TlsVersions, Verify, wants_client_certificate};
pub use tls_acceptor::{TlsAcceptor, TlsFiles};
