//! Finds where each of Redis's replies ends, and peeks into whole ones without decoding them.
//!
//! Invariant: the scanner neither recurses nor allocates, and reads no byte twice. Nesting needs
//! no stack because an aggregate only adds to the number of values still owed.

use super::{find, integer};

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("Redis sent something that is not RESP")]
pub struct Garbled;

#[derive(Default)]
pub struct ReplyScanner {
    /// Where the next value starts. It lies past the input while a bulk's body is arriving.
    at: usize,
    /// How much of the current line is known to hold no line end.
    searched: usize,
    /// Values still owed. Zero with `at` at zero means that no frame has begun.
    owed: u64,
}

impl ReplyScanner {
    /// The length of the frame at the front of `input`, once all of it is there. The caller then
    /// removes that frame; until then it only appends.
    #[inline]
    pub fn scan(&mut self, input: &[u8]) -> Result<Option<usize>, Garbled> {
        if self.at == 0 {
            self.owed = 1;
        }
        while self.owed > 0 {
            let Some(rest) = input.get(self.at..) else { return Ok(None) };
            let Some(offset) = find(b'\n', &rest[self.searched..]) else {
                self.searched = rest.len();
                return Ok(None);
            };
            let line = &rest[..=std::mem::take(&mut self.searched) + offset];
            let [kind, text @ .., b'\r', b'\n'] = line else { return Err(Garbled) };
            let size = || integer(text).and_then(|n| u32::try_from(n).ok()).ok_or(Garbled);
            self.at += line.len();
            self.owed -= 1;
            let nested = match kind {
                b'$' | b'*' if text == b"-1" => 0,
                b'$' | b'=' | b'!' => {
                    self.at += size()? as usize + 2;
                    0
                }
                b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => 0,
                b'*' | b'~' | b'>' => u64::from(size()?),
                b'%' => u64::from(size()?) * 2,
                // An attribute belongs to the value after it.
                b'|' => u64::from(size()?) * 2 + 1,
                _ => return Err(Garbled),
            };
            self.owed = self.owed.checked_add(nested).ok_or(Garbled)?;
        }
        Ok((self.at <= input.len()).then(|| std::mem::take(&mut self.at)))
    }

    /// The least that the unfinished frame will come to.
    pub fn known_length(&self) -> usize {
        self.at + self.searched
    }
}

pub fn is_nil(frame: &[u8]) -> bool {
    matches!(frame, b"$-1\r\n" | b"_\r\n")
}

pub fn is_error(frame: &[u8]) -> bool {
    matches!(frame.first(), Some(b'-' | b'!'))
}

pub fn error_text(frame: &[u8]) -> String {
    String::from_utf8_lossy(frame.get(1..).unwrap_or_default()).trim_end().to_owned()
}

pub fn bulk_body(frame: &[u8]) -> Option<&[u8]> {
    let header = find(b'\n', frame).filter(|_| frame.starts_with(b"$"))?;
    frame[header + 1..].strip_suffix(b"\r\n")
}

/// The frames inside a whole array or push, or `None` for any other frame.
pub fn elements(frame: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
    let is_list = matches!(frame, [b'*' | b'>', b'0'..=b'9', ..]);
    let mut rest = &frame[find(b'\n', frame).filter(|_| is_list)? + 1..];
    Some(std::iter::from_fn(move || {
        let length = ReplyScanner::default().scan(rest).ok()??;
        rest.split_off(..length)
    }))
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use redis_protocol::resp3::decode::complete::decode;
    use redis_protocol::resp3::encode::complete::extend_encode;
    use redis_protocol::resp3::types::{BytesFrame, VerbatimStringFormat};

    use super::*;

    fn frame() -> impl Strategy<Value = BytesFrame> {
        let blob = || vec(any::<u8>(), 0..20).prop_map(bytes::Bytes::from);
        let attributes = || None;
        let leaf = prop_oneof![
            Just(BytesFrame::Null),
            blob().prop_map(move |data| BytesFrame::BlobString { data, attributes: attributes() }),
            blob().prop_map(|data| BytesFrame::BlobError { data, attributes: None }),
            blob().prop_map(|data| BytesFrame::VerbatimString {
                data,
                format: VerbatimStringFormat::Text,
                attributes: None
            }),
            any::<i64>().prop_map(|data| BytesFrame::Number { data, attributes: None }),
            any::<bool>().prop_map(|data| BytesFrame::Boolean { data, attributes: None }),
            any::<i16>().prop_map(|n| BytesFrame::Double { data: n.into(), attributes: None }),
            any::<u64>().prop_map(|n| BytesFrame::SimpleString {
                data: n.to_string().into(),
                attributes: None
            }),
        ];
        leaf.prop_recursive(4, 24, 4, |inner| {
            prop_oneof![
                vec(inner.clone(), 0..4)
                    .prop_map(|data| BytesFrame::Array { data, attributes: None }),
                vec(inner, 0..4).prop_map(|values| BytesFrame::Map {
                    data: (0..)
                        .map(|data| BytesFrame::Number { data, attributes: None })
                        .zip(values)
                        .collect(),
                    attributes: None
                }),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::resp::seeded(500))]

        #[test]
        fn boundaries_agree_with_redis_protocol_at_every_split(frame in frame()) {
            let mut stream = BytesMut::new();
            extend_encode(&mut stream, &frame, false).unwrap();
            stream.extend_from_slice(b"+next\r\n");
            let (_, length) = decode(&stream).unwrap().unwrap();
            let mut bytewise = ReplyScanner::default();
            for split in 0..length {
                prop_assert_eq!(bytewise.scan(&stream[..split]), Ok(None));
                let mut scanner = ReplyScanner::default();
                prop_assert_eq!(scanner.scan(&stream[..split]), Ok(None));
                prop_assert_eq!(scanner.scan(&stream), Ok(Some(length)));
            }
            prop_assert_eq!(bytewise.scan(&stream[..length]), Ok(Some(length)));
            prop_assert_eq!(bytewise.scan(&stream[length..]), Ok(Some(7)));
        }

        #[test]
        fn noise_never_panics(noise in vec(prop::sample::select(&b"*$%|>-12\r\n\r\n"[..]), 0..30)) {
            if let Ok(Some(length)) = ReplyScanner::default().scan(&noise) {
                prop_assert!(length <= noise.len());
            }
        }
    }

    #[test]
    fn nulls_attributes_and_deep_nesting() {
        let deep = [b"*1\r\n".repeat(1_000_000), b":1\r\n".to_vec()].concat();
        for frame in [&b"*-1\r\n"[..], b"$-1\r\n", b"|1\r\n+a\r\n+b\r\n:1\r\n", &deep] {
            assert_eq!(ReplyScanner::default().scan(frame), Ok(Some(frame.len())));
        }
    }

    #[test]
    fn peeking() {
        let parts: Vec<_> = elements(b"*3\r\n$1\r\na\r\n$-1\r\n*1\r\n:1\r\n").unwrap().collect();
        assert_eq!(
            parts.iter().map(|p| bulk_body(p)).collect::<Vec<_>>(),
            [Some(&b"a"[..]), None, None]
        );
        assert!(elements(b"*-1\r\n").is_none());
    }
}
