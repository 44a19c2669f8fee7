//! A password. Invariant: it never prints, and it is bytes, as the servers take it.

use std::fmt;
use std::sync::Arc;

#[derive(Clone)]
pub struct Secret {
    bytes: Vec<u8>,
    file: Option<Arc<str>>,
}

impl Secret {
    /// Reads a file as editors and secret stores write it, with or without a last line end.
    pub fn from_file(path: &str) -> Result<Self, String> {
        let stored = std::fs::read(path).map_err(|e| format!("cannot read {path:?}: {e}"))?;
        if stored.starts_with(b"\xff\xfe") || stored.starts_with(b"\xfe\xff") {
            return Err(format!("{path:?} is in UTF-16; save it as UTF-8"));
        }
        let bytes = stored.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&stored);
        Ok(Self { bytes: without_line_ends(bytes), file: Some(path.into()) })
    }

    pub fn from_variable(name: &str) -> Option<Self> {
        Some(without_line_ends(std::env::var_os(name)?.as_encoded_bytes()))
            .filter(|it| !it.is_empty())
            .map(Self::from)
    }

    pub fn expose(&self) -> &[u8] {
        &self.bytes
    }

    pub fn file(&self) -> Option<&Arc<str>> {
        self.file.as_ref()
    }

    /// What its file holds now, for a new connection.
    pub fn current(&self) -> Self {
        self.file().and_then(|path| Self::from_file(path).ok()).unwrap_or_else(|| self.clone())
    }
}

/// A file names the same secret, whatever it holds.
impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.file == other.file && (self.file.is_some() || self.bytes == other.bytes)
    }
}

impl From<Vec<u8>> for Secret {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, file: None }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("(secret)")
    }
}

fn without_line_ends(mut bytes: &[u8]) -> Vec<u8> {
    while let [rest @ .., b'\r' | b'\n'] = bytes {
        bytes = rest;
    }
    bytes.to_vec()
}
