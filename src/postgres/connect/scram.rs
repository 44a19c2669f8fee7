//! The client's half of SCRAM-SHA-256 (RFC 5802 and 7677). The protocol crate's own refuses more
//! than 100,000 iterations, which Postgres allows and password policies ask for.
//!
//! Invariant: the server is believed only once it has proved that it knows the password too.

use openssl::base64::{decode_block, encode_block};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sha::sha256;
use openssl::sign::Signer;

use crate::postgres::error::Error;

/// Some seconds of one core.
const MOST_ITERATIONS: usize = 10_000_000;

pub enum ChannelBinding {
    Unsupported,
    /// The server did not offer it.
    Unoffered,
    /// With the hash of the server's certificate.
    EndPoint(Vec<u8>),
}

pub struct Scram {
    binding: ChannelBinding,
    nonce: String,
}

impl Scram {
    pub fn new(binding: ChannelBinding) -> Result<Self, Error> {
        let mut nonce = [0; 18];
        openssl::rand::rand_bytes(&mut nonce)?;
        Ok(Self { binding, nonce: encode_block(&nonce) })
    }

    pub fn mechanism(&self) -> &'static str {
        if matches!(self.binding, ChannelBinding::EndPoint(_)) {
            "SCRAM-SHA-256-PLUS"
        } else {
            "SCRAM-SHA-256"
        }
    }

    pub fn first_message(&self) -> String {
        format!("{}n=,r={}", self.header().0, self.nonce)
    }

    /// Gives the answer to the server's challenge, and the last message that the server must send.
    pub async fn answer(
        &self,
        challenge: &[u8],
        password: &[u8],
    ) -> Result<(String, String), Error> {
        let challenge = String::from_utf8_lossy(challenge);
        let field = |name| challenge.split(',').find_map(|it| it.strip_prefix(name));
        let nonce = field("r=").filter(|it| it.starts_with(&self.nonce));
        let salt = field("s=").and_then(|it| decode_block(it).ok());
        let iterations = field("i=")
            .and_then(|it| it.parse().ok())
            .filter(|it| (1..=MOST_ITERATIONS).contains(it));
        let (Some(nonce), Some(salt), Some(iterations)) = (nonce, salt, iterations) else {
            return Err(Error::unfit(
                "Postgres's SCRAM challenge is malformed, or has over ten million iterations",
            ));
        };
        // As in libpq, a password that cannot be normalised is used as it is.
        let normalised = str::from_utf8(password).ok().and_then(|it| stringprep::saslprep(it).ok());
        let password = normalised.map_or(password.to_vec(), |it| it.as_bytes().to_vec());
        let salting = tokio::task::spawn_blocking(move || {
            let mut salted = [0; 32];
            openssl::pkcs5::pbkdf2_hmac(
                &password,
                &salt,
                iterations,
                MessageDigest::sha256(),
                &mut salted,
            )
            .map(|()| salted)
        });
        let salted = salting.await.map_err(std::io::Error::from)??;
        let (header, end_point) = self.header();
        let unproved =
            format!("c={},r={nonce}", encode_block(&[header.as_bytes(), end_point].concat()));
        let exchange = format!("n=,r={},{challenge},{unproved}", self.nonce);
        let client_key = hmac(&salted, "Client Key")?;
        let signature = hmac(&sha256(&client_key), &exchange)?;
        let proof: Vec<_> = client_key.iter().zip(signature).map(|(a, b)| a ^ b).collect();
        let servers_proof = hmac(&hmac(&salted, "Server Key")?, &exchange)?;
        Ok((
            format!("{unproved},p={}", encode_block(&proof)),
            format!("v={}", encode_block(&servers_proof)),
        ))
    }

    fn header(&self) -> (&'static str, &[u8]) {
        match &self.binding {
            ChannelBinding::Unsupported => ("n,,", &[]),
            ChannelBinding::Unoffered => ("y,,", &[]),
            ChannelBinding::EndPoint(hash) => ("p=tls-server-end-point,,", hash),
        }
    }
}

fn hmac(key: &[u8], text: &str) -> Result<Vec<u8>, ErrorStack> {
    Signer::new(MessageDigest::sha256(), &*PKey::hmac(key)?)?.sign_oneshot_to_vec(text.as_bytes())
}

impl From<ErrorStack> for Error {
    fn from(error: ErrorStack) -> Self {
        Self::unfit(format!("OpenSSL failed: {error}"))
    }
}
