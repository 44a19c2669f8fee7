//! A password. Invariant: it never prints, and it is bytes, as the servers take it.

use std::fmt;

#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Vec<u8>);

impl Secret {
    /// Reads a file as editors and secret stores write it, with or without a last line end.
    pub fn from_file(path: &str) -> Result<Self, String> {
        let stored = std::fs::read(path).map_err(|e| format!("cannot read {path:?}: {e}"))?;
        let mut bytes = stored.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&stored);
        while let [rest @ .., b'\r' | b'\n'] = bytes {
            bytes = rest;
        }
        Ok(Self(bytes.to_vec()))
    }

    pub fn from_variable(name: &str) -> Option<Self> {
        std::env::var_os(name).filter(|it| !it.is_empty()).map(|it| Self(it.into_encoded_bytes()))
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl From<Vec<u8>> for Secret {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("(secret)")
    }
}
