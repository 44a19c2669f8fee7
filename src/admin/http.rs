//! Answers HTTP. Invariant: the probes depend on this process alone, because failing them for
//! Redis or Postgres would take every pod out of service at once.

use std::cell::{Cell, OnceCell};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::header::{ALLOW, AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;
use tracing_appender::non_blocking::ErrorCounter;

use super::key_access::KeyAccess;
use super::key_status::KeyStatus;
use super::prometheus::render_metrics;
use super::read_status::ReadStatus;
use super::status::Status;
use crate::context::Context;
use crate::fleet::Membership;
use crate::net::Listener;
use crate::proxy::WorkerHeartbeats;

const MAX_CONNECTIONS: usize = 256;
/// A connection carries one request, and has this long for it.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST: usize = 16 * 1024;
const TEXT: &str = "text/plain; charset=utf-8";

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Starting,
    Serving,
    Draining,
}

pub struct Admin {
    pub context: Arc<Context>,
    pub membership: Rc<Membership>,
    pub key_access: KeyAccess,
    pub started_at: Instant,
    pub phase: Cell<Phase>,
    pub workers: OnceCell<WorkerHeartbeats>,
    pub dropped_log_lines: ErrorCounter,
}

impl Admin {
    pub async fn serve(self: Rc<Self>, mut listener: Listener) {
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let accepted = listener.accept().await;
            let (admin, is_local) = (self.clone(), accepted.is_from_this_machine());
            let Ok(stream) = accepted.into_stream() else { continue };
            tokio::task::spawn_local(async move {
                let service = service_fn(|request: hyper::Request<_>| {
                    let admin = admin.clone();
                    async move {
                        Ok::<_, Infallible>(admin.answer(&request.into_parts().0, is_local).await)
                    }
                });
                let connection = http1::Builder::new()
                    .keep_alive(false)
                    .max_buf_size(MAX_REQUEST)
                    .serve_connection(TokioIo::new(stream), service);
                tokio::time::timeout(TIMEOUT, connection).await.ok();
                drop(permit);
            });
        }
    }

    async fn answer(
        &self,
        Parts { method, uri, headers, .. }: &Parts,
        is_local: bool,
    ) -> Response<String> {
        let authorization = headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let shows_keys = is_local
            && matches!(uri.path(), "/status" | "/explain" | "/reads")
            && self.key_access.allows(authorization).await;
        let (status, kind, body) = match (uri.path(), self.phase.get()) {
            _ if method != Method::GET && method != Method::HEAD => {
                (StatusCode::METHOD_NOT_ALLOWED, TEXT, "read-only\n".into())
            }
            ("/livez" | "/readyz", Phase::Serving)
                if self.workers.get().is_some_and(WorkerHeartbeats::is_any_stuck) =>
            {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, "a worker is stuck\n".into())
            }
            ("/livez", _) | ("/readyz", Phase::Serving) => (StatusCode::OK, TEXT, "ok\n".into()),
            ("/readyz", Phase::Starting) => {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, "starting\n".into())
            }
            ("/readyz", Phase::Draining) => {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n".into())
            }
            ("/metrics", _) => (
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                render_metrics(
                    &self.context,
                    &self.membership,
                    self.dropped_log_lines.dropped_lines() as u64,
                ),
            ),
            ("/status", _) => {
                let fleet = self.membership.list().await;
                let json = serde_json::to_string_pretty(&Status::of(
                    &self.context,
                    fleet,
                    self.started_at.elapsed(),
                    shows_keys,
                ))
                .unwrap_or_default();
                (StatusCode::OK, "application/json", json + "\n")
            }
            ("/reads", _) => {
                let status = ReadStatus::of(&self.context.cache, shows_keys);
                (StatusCode::OK, "application/json", serde_json::json!(status).to_string() + "\n")
            }
            ("/explain", _) if shows_keys => {
                let status = KeyStatus::of(&self.context.cache, uri.query().unwrap_or_default());
                (StatusCode::OK, "application/json", serde_json::json!(status).to_string() + "\n")
            }
            _ => (StatusCode::NOT_FOUND, TEXT, "try /livez, /readyz, /status or /metrics\n".into()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        response
    }
}
