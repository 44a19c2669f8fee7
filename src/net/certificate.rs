//! Whether a certificate is for a host, by libpq's rules.
//!
//! Invariant: the common name counts only if the certificate lists no name of the host's kind.

use std::net::IpAddr;

use openssl::nid::Nid;
use openssl::x509::{GeneralNameRef, X509};

pub fn is_for_host(certificate: &X509, host: &str) -> bool {
    let octets = host.parse().ok().map(|ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    });
    let stack = certificate.subject_alt_names();
    let names = || stack.iter().flatten();
    let fits = |name: &GeneralNameRef| {
        name.dnsname().is_some_and(|pattern| covers(pattern.as_bytes(), host))
            || octets.is_some() && name.ipaddress() == octets.as_deref()
    };
    let is_of_its_kind = |name: &GeneralNameRef| match octets {
        Some(_) => name.ipaddress().is_some(),
        None => name.dnsname().is_some(),
    };
    let common_name = certificate.subject_name().entries_by_nid(Nid::COMMONNAME).next();
    names().any(fits)
        || !names().any(is_of_its_kind)
            && common_name.is_some_and(|name| covers(name.data().as_slice(), host))
}

/// A leading `*.` stands for exactly one label.
fn covers(pattern: &[u8], host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    match (pattern.strip_prefix(b"*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && domain.eq_ignore_ascii_case(rest.as_bytes())
        }
        _ => pattern.eq_ignore_ascii_case(host.as_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use super::covers;

    #[test]
    fn a_wildcard_covers_one_label() {
        let hosts = ["a.db.test", "A.DB.test.", "db.test", ".db.test", "a.b.db.test", "a.db.tests"];
        assert_eq!(
            hosts.map(|host| covers(b"*.db.test", host)),
            [true, true, false, false, false, false]
        );
        assert!(!covers(b"db.test\0.other", "db.test"));
    }
}
