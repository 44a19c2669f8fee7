//! Readers for the kinds of value that settings hold. Each error says what to write instead.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use toml::de::DeValue;

/// Keeps every deadline and TTL far from overflow.
const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

type Read<T> = Result<T, String>;

pub fn text(value: &DeValue<'_>) -> Read<String> {
    value.as_str().map(str::to_owned).ok_or_else(|| "expected text in quotes".into())
}

/// A value as Redis is to send it: text, or `{ hex = "..." }`.
pub fn bytes(value: &DeValue<'_>) -> Read<Bytes> {
    let Some(table) = value.as_table() else {
        return text(value).map(Bytes::from).map_err(|why| why + ", or { hex = \"80054e2e\" }");
    };
    let digits = table.get("hex").and_then(|it| it.get_ref().as_str()).filter(|_| table.len() == 1);
    let digits = digits.ok_or("expected { hex = \"80054e2e\" }, or text in quotes")?;
    hex::decode(digits.replace(char::is_whitespace, ""))
        .map(Bytes::from)
        .map_err(|_| "expected pairs of hex digits, such as \"80054e2e\"".into())
}

/// Text that is then parsed, without the space around it.
pub fn parsed<T>(parse: impl FnOnce(&str) -> Read<T>) -> impl FnOnce(&DeValue<'_>) -> Read<T> {
    move |value| parse(text(value)?.trim())
}

pub fn sql(text: &str) -> Read<String> {
    match text.trim_end_matches(';') {
        "" => Err("it is empty; fill it in or remove it".into()),
        text if text.contains('\0') => Err("SQL cannot hold a NUL; remove it".into()),
        text => Ok(text.to_owned()),
    }
}

pub fn names(value: &DeValue<'_>) -> Read<Vec<String>> {
    let name = |item: &toml::Spanned<DeValue<'_>>| Some(item.get_ref().as_str()?.trim().to_owned());
    let names = value.as_array().and_then(|items| items.iter().map(name).collect());
    names.ok_or_else(|| "expected a list of names in quotes, such as [\"id\"]".into())
}

pub fn boolean(value: &DeValue<'_>) -> Read<bool> {
    value.as_bool().ok_or_else(|| "expected true or false, without quotes".into())
}

pub fn integer<T: TryFrom<i64>>(range: RangeInclusive<i64>) -> impl Fn(&DeValue<'_>) -> Read<T> {
    move |value| {
        let number =
            value.as_integer().and_then(|n| i64::from_str_radix(n.as_str(), n.radix()).ok());
        number.filter(|n| range.contains(n)).and_then(|n| T::try_from(n).ok()).ok_or_else(|| {
            let (low, high) = (range.start(), range.end());
            format!("expected a whole number from {low} to {high}, without quotes")
        })
    }
}

pub fn rate(value: &DeValue<'_>) -> Read<f64> {
    let rate = value.as_float().and_then(|rate| rate.as_str().parse().ok());
    rate.filter(|rate| (1e-9..=0.5).contains(rate))
        .ok_or_else(|| "expected a fraction from 0.000000001 to 0.5, without quotes".into())
}

pub fn duration(value: &DeValue<'_>) -> Read<Duration> {
    // "1M" would be a month to humantime, and a minute to most people.
    let text = value.as_str().unwrap_or_default().trim().to_lowercase();
    let duration = humantime::parse_duration(&text).ok().filter(|duration| *duration <= LONGEST);
    duration.ok_or_else(|| {
        "expected a time with its unit, such as \"500ms\", \"30s\" or \"10m\", up to ten years"
            .into()
    })
}

pub fn nonzero_duration(value: &DeValue<'_>) -> Read<Duration> {
    let too_short = || "must be at least \"1ms\"".to_owned();
    Some(duration(value)?).filter(|duration| duration.as_millis() > 0).ok_or_else(too_short)
}

pub fn size(value: &DeValue<'_>) -> Read<usize> {
    let size = value.as_str().and_then(|text| text.trim().parse::<bytesize::ByteSize>().ok());
    let bytes = size.and_then(|size| usize::try_from(size.as_u64()).ok());
    bytes.filter(|bytes| (1_000_000..=1 << 40).contains(bytes)).ok_or_else(|| {
        "expected a size with its unit, such as \"64MiB\", from \"1MB\" to \"1TiB\"".into()
    })
}

pub fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&DeValue<'_>) -> Read<T> {
    move |value| {
        let text = value.as_str().unwrap_or_default().trim();
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        chosen.map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| format!("\"{name}\"")).collect();
            format!("expected {}", names.join(" or "))
        })
    }
}
