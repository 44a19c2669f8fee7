//! The `[tls]` table. Invariant: if it is there at all, no client is served without TLS.

use std::path::PathBuf;

use super::section::Section;
use super::value::parsed;
use crate::net::{TlsAcceptor, TlsFiles};

pub fn read_client_tls(root: &mut Section<'_>) -> Option<TlsAcceptor> {
    let (is_wanted, mut section) = (root.has("tls"), root.section("tls", "[tls]"));
    let [cert, key, client_ca] = ["cert_file", "key_file", "client_ca_file"]
        .map(|name| section.get(name, parsed(|text| Ok(PathBuf::from(text)))));
    if is_wanted && !(section.has("cert_file") && section.has("key_file")) {
        section.fault("cert_file", "[tls] needs both `cert_file` and `key_file`");
    }
    let files = TlsFiles { cert: cert?, key: key?, client_ca };
    TlsAcceptor::new(files).map_err(|why| section.fault("cert_file", why)).ok()
}
