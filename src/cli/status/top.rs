//! `snowshed top`: fetches `/status` each second. Invariant: the terminal is restored on every
//! exit.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::widgets::Paragraph;

use super::client::fetch_status;
use super::top_view::View;
use crate::cli::terminal::say;
use crate::config::Config;

const INTERVAL: Duration = Duration::from_secs(1);
const PRINTED_WIDTH: usize = 200;

pub async fn top(config: &Config, once: bool) -> Result<()> {
    let mut view = View::new(config.admin.to_string(), fetch_status(config).await?);
    if once || !std::io::stdout().is_terminal() {
        tokio::time::sleep(INTERVAL).await;
        view.update(Ok(fetch_status(config).await?));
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
                view.update(fetch_status(config).await.map_err(|error| error.to_string()));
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
