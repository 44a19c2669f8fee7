//! `snowshed top`: fetches `/status` each second. Invariant: the terminal is restored on every
//! exit.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::widgets::Paragraph;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::terminal::say;
use super::top_view::View;
use crate::admin::Status;
use crate::net::Address;

const INTERVAL: Duration = Duration::from_secs(1);
const LARGEST_STATUS: u64 = 16 << 20;
const PRINTED_WIDTH: usize = 200;

pub async fn top(admin: &Address, once: bool) -> Result<()> {
    let mut view = View::new(admin.to_string(), fetch(admin).await?);
    if once || !std::io::stdout().is_terminal() {
        tokio::time::sleep(INTERVAL).await;
        view.update(Ok(fetch(admin).await?));
        view.lines(PRINTED_WIDTH).iter().for_each(say);
        return Ok(());
    }
    let mut terminal = ratatui::try_init()?;
    let watching = async {
        let mut due = Instant::now() + INTERVAL / 4;
        loop {
            terminal.draw(|frame| {
                frame.render_widget(
                    Paragraph::new(view.lines(frame.area().width.into())),
                    frame.area(),
                )
            })?;
            if !event::poll(due.saturating_duration_since(Instant::now()))? {
                view.update(fetch(admin).await.map_err(|error| error.to_string()));
                due = Instant::now() + INTERVAL;
            } else if let Event::Key(key) = event::read()?
                && (matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
                    || key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL)
            {
                return Ok(());
            }
        }
    };
    let outcome = watching.await;
    ratatui::restore();
    outcome
}

async fn fetch(admin: &Address) -> Result<Status> {
    let fetching = async {
        let (mut stream, mut response) = (admin.dial().await?, String::new());
        stream.write_all(b"GET /status HTTP/1.0\r\n\r\n").await?;
        stream.take(LARGEST_STATUS).read_to_string(&mut response).await?;
        let (_, body) = response.split_once("\r\n\r\n").context("it does not speak HTTP")?;
        anyhow::Ok(serde_json::from_str(body)?)
    };
    let outcome = tokio::time::timeout(INTERVAL * 2, fetching)
        .await
        .unwrap_or_else(|_| Err(anyhow!("it did not answer")));
    outcome.map_err(|error| {
        anyhow!("no sidecar's admin port at {admin}: {error}; name it with --admin or --config")
    })
}
