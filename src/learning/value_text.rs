//! Finds a column's text in a cached value. Pickle, Marshal, PHP, JSON and HTML all keep it as it is.
//!
//! Invariant: it looks at a bounded part of a value, however far that inflates.

use std::io::Read;
use std::sync::LazyLock;

use memchr::memmem;
use regex::bytes::Regex;

const LONGEST_VALUE: usize = 512 << 10;
/// A library's own header can stand before the compressed stream.
const LONGEST_HEADER: usize = 128;
const MOST_STREAMS: usize = 4;
const ZSTD_WINDOW_LOG: u32 = 23;
const SHORTEST_MARK: usize = 3;
const LONGEST_MARK: usize = 48;
/// Text this long is not in a value by chance.
pub const TELLING: usize = 8;
const MOST_PLACES: usize = 64;
/// A longer value with a token in it is more likely a page with a form.
const LONGEST_SESSION: usize = 2048;

pub const HOLDS_SECRET: &str = "they hold a token that no row has, so they may be the only copy";

pub struct ValueText {
    bytes: Vec<u8>,
    /// A bit for each three bytes in a row that it has, so that most searches end at once.
    trigrams: Vec<u64>,
}

/// Which bytes of a value have been accounted for.
pub struct Explained(Vec<bool>);

impl ValueText {
    pub fn new(value: &[u8]) -> Self {
        let bytes =
            inflated(value).unwrap_or_else(|| value[..value.len().min(LONGEST_VALUE)].to_vec());
        let mut trigrams = vec![0; (bytes.len() / 4).clamp(16, 1 << 14)];
        for window in bytes.windows(3) {
            let (word, bit) = trigram(window, trigrams.len());
            trigrams[word] |= bit;
        }
        Self { bytes, trigrams }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn holds(&self, mark: &[u8]) -> bool {
        self.places(mark).next().is_some()
    }

    /// A short mark counts only as a whole word.
    fn places<'a>(&'a self, mark: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
        let may_hold = mark.windows(3).all(|it| {
            let (word, bit) = trigram(it, self.trigrams.len());
            self.trigrams[word] & bit != 0
        });
        let is_letter = |at: usize| self.bytes.get(at).is_some_and(u8::is_ascii_alphanumeric);
        let found = may_hold.then(|| memmem::find_iter(&self.bytes, mark)).into_iter().flatten();
        found.take(MOST_PLACES).filter(move |at| {
            mark.len() >= TELLING || !is_letter(at.wrapping_sub(1)) && !is_letter(at + mark.len())
        })
    }

    pub fn unexplained(&self) -> Explained {
        Explained(vec![false; self.bytes.len()])
    }

    /// Gives the length of the marks that account for a place which nothing else has.
    pub fn explain<M: AsRef<[u8]>>(
        &self,
        marks: &[M],
        Explained(explained): &mut Explained,
    ) -> usize {
        let mut explain = |mark: &[u8]| {
            let mut is_new = false;
            for at in self.places(mark) {
                let place = &mut explained[at..at + mark.len()];
                is_new |= place.iter().filter(|it| !**it).count() * 2 > place.len();
                place.fill(true);
            }
            if is_new { mark.len() } else { 0 }
        };
        marks.iter().map(|it| explain(it.as_ref())).sum()
    }

    /// Whether a field that is named like a secret has text which came from neither rows nor the key.
    pub fn has_own_secret(&self, key: &str, Explained(explained): &Explained) -> bool {
        static SECRET: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(
                r"(?is-u)(?:token|csrf|secret|nonce|verifier)[^a-z].{0,10}?([a-z0-9_-]{16,})",
            )
            .expect("the pattern is valid")
        });
        self.len() <= LONGEST_SESSION
            && SECRET.captures_iter(&self.bytes).filter_map(|it| it.get(1)).any(|it| {
                // A field's name can be as long, but has neither digits nor so many capitals.
                let odd = it
                    .as_bytes()
                    .iter()
                    .filter(|it| it.is_ascii_uppercase() || it.is_ascii_digit());
                odd.count() * 4 >= it.len()
                    && !explained[it.range()].contains(&true)
                    && memmem::find(key.as_bytes(), it.as_bytes()).is_none()
            })
    }
}

fn trigram(bytes: &[u8], words: usize) -> (usize, u64) {
    let hash = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], 0]).wrapping_mul(0x9e37_79b1) >> 8;
    ((hash >> 6) as usize % words, 1 << (hash & 63))
}

fn inflated(value: &[u8]) -> Option<Vec<u8>> {
    let stream = |at: usize| -> Option<Box<dyn Read + '_>> {
        match &value[at..] {
            rest @ [0x1f, 0x8b, 8, ..] => Some(Box::new(flate2::read::GzDecoder::new(rest))),
            rest @ [0x78, 1 | 0x5e | 0x9c | 0xda, ..] => {
                Some(Box::new(flate2::read::ZlibDecoder::new(rest)))
            }
            rest @ [0x28, 0xb5, 0x2f, 0xfd, ..] => {
                let mut decoder = zstd::Decoder::with_buffer(rest).ok()?.single_frame();
                decoder.window_log_max(ZSTD_WINDOW_LOG).ok()?;
                Some(Box::new(decoder))
            }
            _ => None,
        }
    };
    (0..value.len().min(LONGEST_HEADER)).filter_map(stream).take(MOST_STREAMS).find_map(|stream| {
        let mut bytes = Vec::new();
        stream
            .take(LONGEST_VALUE as u64)
            .read_to_end(&mut bytes)
            .ok()
            .filter(|it| *it > 0)
            .map(|_| bytes)
    })
}

/// The part of a cell that no encoding would escape. None for what many rows have alike: a flag, a small number or a time.
pub fn mark_of(cell: &[u8]) -> Option<&[u8]> {
    let cell = &cell[..cell.len().min(LONGEST_MARK * 8)];
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b" .,-_@:!?()".contains(byte);
    let is_time = matches!(cell, [b'0'..=b'9', _, _, _, b'-', _, _, b'-', ..]);
    let plain = cell.split(|it| !is_plain(it)).map(<[u8]>::trim_ascii).max_by_key(|it| it.len())?;
    let is_other_script =
        plain.len() < TELLING && cell.len() > 2 * plain.len().max(2) && !cell.is_ascii();
    let text = match cell.utf8_chunks().next() {
        Some(chunk) if is_other_script && !chunk.valid().contains(char::is_control) => {
            chunk.valid().as_bytes()
        }
        _ => plain,
    };
    let is_small_number =
        text.len() < 6 && text.iter().all(|it| it.is_ascii_digit() || b".-".contains(it));
    let is_flag = [&b"true"[..], b"false", b"null"].contains(&text);
    (text.len() >= SHORTEST_MARK && !is_time && !is_small_number && !is_flag)
        .then(|| &text[..text.len().min(LONGEST_MARK)])
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn text_is_found_behind_a_header_in_any_compression() {
        let value = [&b"Tom &amp; Jerry's big day"[..], &[b'x'; 1 << 20]].concat();
        let mut zlib = flate2::write::ZlibEncoder::new(b"\0\x11head".to_vec(), Default::default());
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        zlib.write_all(&value).and(gzip.write_all(&value)).unwrap();
        let zstd = zstd::encode_all(&value[..], 0).unwrap();
        for stored in [zlib.finish().unwrap(), gzip.finish().unwrap(), zstd, value] {
            let text = ValueText::new(&stored);
            assert!(text.holds(mark_of(b"Tom & Jerry's big day").unwrap()) && text.holds(b"Tom"));
            assert!(!text.holds(b"Jer") && text.bytes.len() == LONGEST_VALUE);
        }
    }

    #[test]
    fn only_telling_cells_have_marks() {
        let cells =
            ["t", "42", "2031-04-05 10:00:00", "false", "\0\0\0\u{7}", "雪の女王", "12345678"];
        assert_eq!(
            cells.map(|it| mark_of(it.as_bytes()).is_some()),
            [false, false, false, false, false, true, true]
        );
    }
}
