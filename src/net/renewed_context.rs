//! A TLS context that follows its files, so that certificates can rotate with no restart.
//!
//! Invariant: files that cannot be used, as in the middle of a rotation, leave the last good
//! context in place.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use openssl::ssl::SslContext;
use parking_lot::Mutex;

/// Each file's inode, size and time of change.
type Stamps = Vec<Option<(u64, u64, i64, i64)>>;

#[derive(Debug)]
pub struct RenewedContext {
    files: Vec<PathBuf>,
    latest: Mutex<(Stamps, SslContext)>,
}

impl RenewedContext {
    pub fn new(
        files: Vec<PathBuf>,
        build: impl FnOnce() -> Result<SslContext, String>,
    ) -> Result<Self, String> {
        Ok(Self { latest: Mutex::new((stamps(&files), build()?)), files })
    }

    pub fn get(&self, build: impl FnOnce() -> Result<SslContext, String>) -> SslContext {
        let (stamps, mut latest) = (stamps(&self.files), self.latest.lock());
        if stamps != latest.0 {
            latest.0 = stamps;
            match build() {
                Ok(context) => {
                    latest.1 = context;
                    tracing::info!(files = ?self.files, "read the changed TLS files");
                }
                Err(why) => tracing::warn!("keeping the earlier TLS certificates, because {why}"),
            }
        }
        latest.1.clone()
    }
}

fn stamps(files: &[PathBuf]) -> Stamps {
    let stamp = |it: std::fs::Metadata| (it.ino(), it.len(), it.ctime(), it.ctime_nsec());
    files.iter().map(|path| path.metadata().ok().map(stamp)).collect()
}
