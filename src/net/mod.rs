//! Sockets, whatever is said over them: addresses, listening, dialling and TLS.

mod address;
mod certificate;
mod listener;
mod socket;
mod tls;

pub use address::{Address, Keepalive, Stream};
pub use listener::{Accepted, Listener};
pub use socket::{Reader, Writer};
pub use tls::{Secured, Tls, TlsSettings, TlsVersions, Verify};
