//! Asks a running sidecar what it knows. Invariant: the answer is bounded in size and time.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::admin::{KeyStatus, ReadStatus, Status, authorization};
use crate::config::Config;

const TIMEOUT: Duration = Duration::from_secs(2);
const LARGEST_STATUS: u64 = 16 << 20;

pub async fn fetch_status(config: &Config) -> Result<Status> {
    fetch(config, "/status").await
}

pub async fn fetch_read_status(config: &Config) -> Result<ReadStatus> {
    fetch(config, "/reads").await
}

/// Nothing if it has no route for the key.
pub async fn fetch_key_status(config: &Config, db: u32, key: &[u8]) -> Result<Option<KeyStatus>> {
    fetch(config, &format!("/explain?db={db}&key={}", hex::encode(key))).await
}

async fn fetch<T: serde::de::DeserializeOwned>(config: &Config, path: &str) -> Result<T> {
    let admin = &config.admin;
    let header = authorization(&config.redis.url.login)
        .map(|it| format!("Authorization: {it}\r\n"))
        .unwrap_or_default();
    let fetching = async {
        let (mut stream, mut response) = (admin.dial().await?, String::new());
        stream.write_all(format!("GET {path} HTTP/1.0\r\n{header}\r\n").as_bytes()).await?;
        stream.take(LARGEST_STATUS).read_to_string(&mut response).await?;
        let (_, body) = response.split_once("\r\n\r\n").context("it does not speak HTTP")?;
        anyhow::Ok(serde_json::from_str(body)?)
    };
    let outcome = tokio::time::timeout(TIMEOUT, fetching)
        .await
        .unwrap_or_else(|_| Err(anyhow!("it did not answer")));
    outcome.map_err(|error| {
        anyhow!("no sidecar's admin port at {admin}: {error}; name it with --admin or --config")
    })
}
