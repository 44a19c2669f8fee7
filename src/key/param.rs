//! The types of a placeholder, and how each is read from text.
//!
//! Invariant: texts that Postgres takes for equal give the same `Param`, or none.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Its names are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Int2,
    Int4,
    Int8,
    Numeric,
    Uuid,
    Date,
    Text,
    /// `char(n)`, whose trailing spaces do not count.
    Char,
    Citext,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Param {
    Integer(i64),
    Uuid(Uuid),
    Text(String),
}

impl Param {
    /// The value as a key spells it.
    pub fn text(&self) -> String {
        match self {
            Self::Integer(number) => number.to_string(),
            Self::Uuid(id) => id.to_string(),
            Self::Text(text) => text.clone(),
        }
    }
}

impl Kind {
    pub fn is_integer(self) -> bool {
        matches!(self, Self::Int2 | Self::Int4 | Self::Int8)
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Text | Self::Char | Self::Citext)
    }

    /// Whether Postgres always prints a value as a key spells it.
    pub fn is_printed_as_stored(self) -> bool {
        self.is_integer() || matches!(self, Self::Uuid | Self::Text)
    }

    /// Letter case is left to the caller.
    pub fn parse(self, text: &str) -> Result<Param, &'static str> {
        let integer = |number: Result<i64, _>| {
            number.map(Param::Integer).map_err(|_| "is not an integer that its column can hold")
        };
        match self {
            Self::Int2 => integer(text.parse::<i16>().map(i64::from)),
            Self::Int4 => integer(text.parse::<i32>().map(i64::from)),
            Self::Int8 => integer(text.parse::<i64>()),
            Self::Numeric => decimal(text).map(Param::Text).ok_or("is not a number"),
            Self::Uuid => Uuid::try_parse(text).map(Param::Uuid).map_err(|_| "is not a UUID"),
            Self::Date => iso_date(text).map(Param::Text).ok_or("is not a date such as 2031-04-05"),
            Self::Text | Self::Citext => Ok(Param::Text(text.to_owned())),
            Self::Char => Ok(Param::Text(text.trim_end_matches(' ').to_owned())),
        }
    }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Without the zeros and the sign that change nothing.
fn decimal(text: &str) -> Option<String> {
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, "0"));
    if !is_digits(whole) || !is_digits(fraction) {
        return None;
    }
    let sign = if text.starts_with('-') { "-" } else { "" };
    Some(match (whole.trim_start_matches('0'), fraction.trim_end_matches('0')) {
        ("", "") => "0".into(),
        (whole, "") => format!("{sign}{whole}"),
        (whole, fraction) => format!("{sign}{whole:0>1}.{fraction}"),
    })
}

/// Only a date that starts with its year means the same under every `DateStyle`.
fn iso_date(text: &str) -> Option<String> {
    let parts = match text.split('-').collect::<Vec<_>>()[..] {
        [year, month, day] if year.len() == 4 && month.len() <= 2 && day.len() <= 2 => {
            [year, month, day]
        }
        [all] if all.len() == 8 && is_digits(all) => [&all[..4], &all[4..6], &all[6..]],
        _ => return None,
    };
    let numbers = parts.map(|part| part.parse::<u32>().ok().filter(|_| is_digits(part)));
    let [Some(year @ 1..), Some(month @ 1..=12), Some(day @ 1..)] = numbers else { return None };
    let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    let days = match month {
        2 => 28 + u32::from(is_leap),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    };
    (day <= days).then(|| format!("{year:04}-{month:02}-{day:02}"))
}
