//! `snowshed top`: fetches `/status` each second. Invariant: the terminal is restored on every
//! exit.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::style::Stylize;
use ratatui::text::Line;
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
        let (mut due, mut first_line, mut page) = (Instant::now() + INTERVAL / 4, 0_usize, 0);
        loop {
            terminal.draw(|frame| {
                let area = frame.area();
                page = usize::from(area.height).saturating_sub(1);
                let lines =
                    scrolled(view.lines(area.width.into()), &mut first_line, area.height.into());
                frame.render_widget(Paragraph::new(lines), area)
            })?;
            if !event::poll(due.saturating_duration_since(Instant::now()))? {
                view.update(fetch_status(config).await.map_err(|error| error.to_string()));
                due = Instant::now() + INTERVAL;
            } else if let Event::Key(key) = event::read()? {
                first_line = match key.code {
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                    KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                    KeyCode::Down | KeyCode::Char('j') => first_line + 1,
                    KeyCode::Up | KeyCode::Char('k') => first_line.saturating_sub(1),
                    KeyCode::PageDown | KeyCode::Char(' ') => first_line + page,
                    KeyCode::PageUp => first_line.saturating_sub(page),
                    KeyCode::Home => 0,
                    KeyCode::End => usize::MAX,
                    _ => first_line,
                };
            }
        }
    };
    let outcome = watching.await;
    ratatui::restore();
    outcome
}

/// If they do not all fit, the last line says how to see the rest.
fn scrolled(mut lines: Vec<Line<'static>>, first: &mut usize, height: usize) -> Vec<Line<'static>> {
    let (all, room) =
        (lines.len(), if lines.len() > height { height.saturating_sub(1) } else { lines.len() });
    *first = (*first).min(all - room);
    lines.drain(..*first);
    lines.truncate(room);
    if room < all {
        lines.push(
            Line::from(format!(
                "lines {} to {} of {all}; arrows and PgDn scroll, q quits",
                *first + 1,
                *first + room
            ))
            .reversed(),
        );
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::{ProblemStatus, Status};

    #[test]
    fn at_80_by_24_every_word_of_every_warning_can_be_reached() {
        let problem = |n| ProblemStatus {
            kind: "feed".into(),
            message: format!("{} end{n}", "word ".repeat(60)),
        };
        let view = View::new(
            "here".into(),
            Status { problems: (0..9).map(problem).collect(), ..Status::default() },
        );
        let mut seen = String::new();
        for mut first in [0, 23, usize::MAX] {
            let lines = scrolled(view.lines(80), &mut first, 24);
            assert!(lines.len() == 24 && lines.iter().all(|it| it.width() <= 80));
            seen.extend(lines.iter().map(|it| format!("{it}\n")));
        }
        assert!((0..9).all(|n| seen.contains(&format!("end{n}"))), "{seen}");
    }
}
