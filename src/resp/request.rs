//! Cuts a client's byte stream into requests, resuming where the last call stopped.
//!
//! Invariant: a `Request` is a whole array of one or more bulk strings in canonical form, so it
//! is safe to put on a connection that other clients share.

use bytes::{Buf, Bytes, BytesMut};

use super::{command, find, inline, integer};

/// Redis's own limits on a header or inline request, and on a client that has yet to log in.
const MAX_LINE: usize = 64 * 1024;
const UNAUTHENTICATED_WORDS: i64 = 10;
const UNAUTHENTICATED_BULK: usize = 16 * 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    frame: Bytes,
    word_count: usize,
}

impl Request {
    pub fn new<W: AsRef<[u8]>>(words: &[W]) -> Self {
        Self { frame: command(words), word_count: words.len() }
    }

    pub fn frame(&self) -> &Bytes {
        &self.frame
    }

    /// How many words there are, the command's name included.
    pub fn word_count(&self) -> usize {
        self.word_count
    }

    #[inline]
    pub fn words(&self) -> impl Iterator<Item = &[u8]> + Clone {
        let header = find(b'\r', &self.frame).map_or(self.frame.len(), |at| at + 2);
        let mut rest = self.frame.get(header..).unwrap_or_default();
        std::iter::from_fn(move || {
            // The frame is canonical, so its lengths need no checking.
            let (mut length, mut at) = (0, 1);
            while let digit @ b'0'..=b'9' = *rest.get(at)? {
                (length, at) = (length * 10 + usize::from(digit - b'0'), at + 1);
            }
            let (word, tail) = rest.get(at + 2..)?.split_at_checked(length)?;
            rest = tail.get(2..)?;
            Some(word)
        })
    }

    /// The word at `index`, or nothing if the request is shorter.
    #[inline]
    pub fn word(&self, index: usize) -> &[u8] {
        self.words().nth(index).unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub struct RequestLimits {
    pub max_bytes: usize,
    pub authenticated: bool,
}

/// Input that ends a connection, in Redis's words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Violation {
    Says(&'static str),
    ExpectedBulk(u8),
}

impl Violation {
    pub fn reply(self) -> Bytes {
        let detail = match self {
            Self::Says(text) => text.as_bytes().to_vec(),
            Self::ExpectedBulk(b'\r' | b'\n') => b"expected '$', got ' '".to_vec(),
            Self::ExpectedBulk(byte) => [b"expected '$', got '", &[byte, b'\''][..]].concat(),
        };
        [b"-ERR Protocol error: ", &detail[..], b"\r\n"].concat().into()
    }
}

#[derive(Default)]
pub struct RequestScanner {
    /// Where the next header starts. It lies past the input while a bulk's body is arriving.
    at: usize,
    /// How much of the current line is known to hold no line end.
    searched: usize,
    word_count: usize,
    words_left: usize,
    /// Redis skips a line end unread. Such a request is rewritten before anyone else sees it.
    sloppy: bool,
}

impl RequestScanner {
    /// Takes the next request off the front of `input`, if all of it is there.
    pub fn next(
        &mut self,
        input: &mut BytesMut,
        limits: RequestLimits,
    ) -> Result<Option<Request>, Violation> {
        while self.word_count == 0 {
            match input.first() {
                None => return Ok(None),
                Some(b'*') => {
                    let Some(end) = self.line_end(input, "too big mbulk count string")? else {
                        return Ok(None);
                    };
                    self.word_count = word_count(&input[1..end], limits)?;
                    self.words_left = self.word_count;
                    self.at = end + 2;
                    if self.word_count == 0 {
                        input.advance(std::mem::take(self).at);
                    }
                }
                Some(_) => match self.inline_words(input)? {
                    None => return Ok(None),
                    Some(words) if words.is_empty() => {}
                    Some(words) => return Ok(Some(Request::new(&words))),
                },
            }
        }
        loop {
            let Some(terminator) = input.get(self.at - 2..self.at) else { return Ok(None) };
            self.sloppy |= terminator != b"\r\n";
            if self.words_left == 0 {
                break;
            }
            let Some(end) = self.line_end(input, "too big bulk count string")? else {
                return Ok(None);
            };
            self.at = end + 4 + bulk_length(&input[self.at..=end], limits)?;
            self.words_left -= 1;
            if self.at > limits.max_bytes {
                return Err(Violation::Says("request is larger than snowshed's max_request_size"));
            }
        }
        let Self { at, word_count, sloppy, .. } = std::mem::take(self);
        let request = Request { frame: input.split_to(at).freeze(), word_count };
        Ok(Some(if sloppy { Request::new(&request.words().collect::<Vec<_>>()) } else { request }))
    }

    /// The position of the `\r` that ends the header at `self.at`.
    #[inline]
    fn line_end(&mut self, input: &[u8], big: &'static str) -> Result<Option<usize>, Violation> {
        let from = self.at + self.searched;
        let end = find(b'\r', &input[from..]).map_or(input.len(), |offset| from + offset);
        if end - self.at > MAX_LINE {
            return Err(Violation::Says(big));
        }
        let Some(&next) = input.get(end + 1) else {
            self.searched = end - self.at;
            return Ok(None);
        };
        self.searched = 0;
        self.sloppy |= next != b'\n';
        Ok(Some(end))
    }

    fn inline_words(&mut self, input: &mut BytesMut) -> Result<Option<Vec<Vec<u8>>>, Violation> {
        // As in Redis, a NUL hides every later line end.
        let rest = &input[self.searched..];
        self.searched += memchr::memchr2(b'\n', 0, rest).unwrap_or(rest.len());
        if input.get(self.searched) != Some(&b'\n') {
            let too_big = input.len() > MAX_LINE;
            return if too_big { Err(Violation::Says("too big inline request")) } else { Ok(None) };
        }
        let line = input.split_to(std::mem::take(self).searched + 1);
        let line = line.strip_suffix(b"\r\n").unwrap_or(&line[..line.len() - 1]);
        inline::split(line).map(Some).ok_or(Violation::Says("unbalanced quotes in request"))
    }
}

fn word_count(digits: &[u8], limits: RequestLimits) -> Result<usize, Violation> {
    match integer(digits).filter(|&count| count <= i64::from(i32::MAX)) {
        None => Err(Violation::Says("invalid multibulk length")),
        Some(count) if count > UNAUTHENTICATED_WORDS && !limits.authenticated => {
            Err(Violation::Says("unauthenticated multibulk length"))
        }
        Some(count) => Ok(usize::try_from(count).unwrap_or(0)),
    }
}

/// `header` includes its `\r`.
#[inline]
fn bulk_length(header: &[u8], limits: RequestLimits) -> Result<usize, Violation> {
    let [b'$', digits @ .., _] = header else { return Err(Violation::ExpectedBulk(header[0])) };
    match integer(digits).and_then(|length| usize::try_from(length).ok()) {
        Some(length) if length <= UNAUTHENTICATED_BULK => Ok(length),
        Some(length) if length <= limits.max_bytes && limits.authenticated => Ok(length),
        Some(length) if length <= limits.max_bytes => {
            Err(Violation::Says("unauthenticated bulk length"))
        }
        _ => Err(Violation::Says("invalid bulk length")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use redis_protocol::resp2::decode::decode;
    use redis_protocol::resp2::types::OwnedFrame;

    use super::*;

    const LIMITS: RequestLimits = RequestLimits { max_bytes: 1 << 20, authenticated: true };

    fn scan<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Request>, Option<Violation>) {
        let (mut scanner, mut input, mut found) =
            (RequestScanner::default(), BytesMut::new(), vec![]);
        for piece in pieces {
            input.extend_from_slice(piece);
            loop {
                match scanner.next(&mut input, LIMITS) {
                    Ok(Some(request)) => found.push(request),
                    Ok(None) => break,
                    Err(violation) => return (found, Some(violation)),
                }
            }
        }
        (found, None)
    }

    fn noise() -> impl Strategy<Value = Vec<u8>> {
        let pieces = ["*", "$", "0", "1", "2", "-", "\r\n", "\r", "\n", "a", "\"", " ", "\0"];
        let whole = ["*1\r\n", "*2\r\n", "$1\r\n", "$1\r\na\r\n"];
        vec(prop::sample::select([&pieces[..], &whole, &whole].concat()), 0..24)
            .prop_map(|pieces| pieces.concat().into_bytes())
    }

    proptest! {
        #![proptest_config(crate::resp::seeded(1000))]

        #[test]
        fn requests_survive_every_split(sent in vec(vec(vec(any::<u8>(), 0..14), 1..4), 1..3)) {
            let expected: Vec<_> = sent.iter().map(|words| Request::new(words)).collect();
            let stream: Vec<u8> = expected.iter().flat_map(|r| r.frame().to_vec()).collect();
            for split in 0..=stream.len() {
                let (head, tail) = stream.split_at(split);
                prop_assert_eq!(scan([head, tail]), (expected.clone(), None));
            }
            for (request, words) in expected.iter().zip(&sent) {
                prop_assert_eq!(&request.words().collect::<Vec<_>>(), words);
            }
        }

        #[test]
        fn whatever_is_accepted_is_canonical(stream in noise()) {
            let whole = scan([&stream[..]]);
            prop_assert_eq!(&scan(stream.chunks(1)), &whole);
            for request in whole.0 {
                let words = request.words().map(|w| OwnedFrame::BulkString(w.to_vec())).collect();
                let expected = Some((OwnedFrame::Array(words), request.frame().len()));
                prop_assert_eq!(decode(request.frame()).unwrap(), expected);
            }
        }
    }

    #[test]
    fn a_sloppy_line_end_is_rewritten() {
        assert_eq!(scan([&b"*1\rx$4\r\nPINGxx"[..]]).0, [Request::new(&["PING"])]);
    }

    #[test]
    fn many_small_words_count_against_the_size_limit() {
        let stream = [&b"*999999\r\n"[..], &b"$1\r\na\r\n".repeat(200_000)].concat();
        assert!(
            matches!(scan([&stream[..]]).1, Some(Violation::Says(text)) if text.contains("max_"))
        );
    }
}
