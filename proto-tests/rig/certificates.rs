//! Certificates and their keys, as `NAME.crt` and `NAME.key`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};

type Pair = (X509, PKey<Private>);

/// An authority, and one that it signed for each holder and host. With no host, a certificate has
/// X.509 version 1, as `openssl x509 -req` makes it.
pub fn authority(folder: &Path, name: &str, holders: &[(&str, &str)]) {
    let issuer = issue(folder, name, name, None);
    holders.iter().for_each(|(holder, host)| drop(issue(folder, holder, host, Some(&issuer))));
}

/// As `openssl req -x509` makes it, which marks it as an authority too.
pub fn self_signed(folder: &Path, name: &str, host: &str) {
    issue(folder, name, host, None);
}

fn issue(folder: &Path, name: &str, host: &str, issuer: Option<&Pair>) -> Pair {
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap();
    let key = PKey::from_ec_key(EcKey::generate(&curve).unwrap()).unwrap();
    let mut subject = X509Name::builder().unwrap();
    subject.append_entry_by_nid(Nid::COMMONNAME, name).unwrap();
    let (subject, mut builder) = (subject.build(), X509::builder().unwrap());
    builder
        .set_serial_number(
            &BigNum::from_u32(fastrand::u32(1..)).unwrap().to_asn1_integer().unwrap(),
        )
        .unwrap();
    builder.set_subject_name(&subject).unwrap();
    builder.set_issuer_name(issuer.map_or(&subject, |it| it.0.subject_name())).unwrap();
    builder.set_not_before(&Asn1Time::from_unix(0).unwrap()).unwrap();
    builder.set_not_after(&Asn1Time::days_from_now(1).unwrap()).unwrap();
    builder.set_pubkey(&key).unwrap();
    if !host.is_empty() {
        builder.set_version(2).unwrap();
        let mut names = SubjectAlternativeName::new();
        let names =
            if host.parse::<std::net::IpAddr>().is_ok() { names.ip(host) } else { names.dns(host) };
        builder
            .append_extension(names.build(&builder.x509v3_context(None, None)).unwrap())
            .unwrap();
    }
    if issuer.is_none() {
        builder.append_extension(BasicConstraints::new().critical().ca().build().unwrap()).unwrap();
    }
    builder.sign(issuer.map_or(&key, |it| &it.1), MessageDigest::sha256()).unwrap();
    let (certificate, path) = (builder.build(), folder.join(format!("{name}.key")));
    std::fs::write(folder.join(format!("{name}.crt")), certificate.to_pem().unwrap()).unwrap();
    std::fs::write(&path, key.private_key_to_pem_pkcs8().unwrap()).unwrap();
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600)).unwrap();
    (certificate, key)
}
