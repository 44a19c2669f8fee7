//! Reads the messages of a conversation between a client and Postgres that snowshed takes no part in.
//!
//! Invariant: of each message it keeps only a bounded start, and no input makes it panic.

use std::borrow::Cow;

use bytes::Buf;

const LONGEST_KEPT: usize = 160 * 1024;
const HEADER: usize = 5;

#[derive(Default)]
pub struct MessageScanner {
    /// The start of the message that is arriving.
    kept: Vec<u8>,
    /// Of its body.
    bytes_left: usize,
}

impl MessageScanner {
    /// Hands `visit` the tag and body of each message that ends in `bytes`. None if they are not messages.
    pub fn scan(&mut self, mut bytes: &[u8], mut visit: impl FnMut(u8, &[u8])) -> Option<()> {
        while !bytes.is_empty() {
            if self.kept.len() < HEADER {
                self.kept.extend(bytes.split_off(..bytes.len().min(HEADER - self.kept.len()))?);
                let Some(&[_, a, b, c, d]) = self.kept.first_chunk() else { break };
                self.bytes_left = (u32::from_be_bytes([a, b, c, d]) as usize).checked_sub(4)?;
            }
            let part = bytes.split_off(..bytes.len().min(self.bytes_left))?;
            self.bytes_left -= part.len();
            self.kept.extend(&part[..part.len().min(LONGEST_KEPT - self.kept.len())]);
            if self.bytes_left == 0 {
                visit(self.kept[0], &self.kept[HEADER..]);
                self.kept.clear();
                self.kept.shrink_to(1024);
            }
        }
        Some(())
    }

    pub fn held_bytes(&self) -> usize {
        self.kept.capacity()
    }
}

pub enum ClientMessage<'a> {
    Query(Cow<'a, str>),
    Parse {
        statement: &'a [u8],
        text: Cow<'a, str>,
    },
    Bind {
        portal: &'a [u8],
        statement: &'a [u8],
        parameters: Vec<Option<String>>,
    },
    Execute {
        portal: &'a [u8],
    },
    CloseStatement(&'a [u8]),
    EndOfCopy,
    /// Or a function call, which is answered in the same way.
    Sync,
}

pub enum ServerMessage<'a> {
    /// Its cells that are not NULL.
    Row(Vec<&'a [u8]>),
    EndOfResult,
    Ready {
        is_in_transaction: bool,
    },
}

impl<'a> ClientMessage<'a> {
    /// None for those that say nothing of statements.
    pub fn parse(tag: u8, mut body: &'a [u8]) -> Option<Self> {
        Some(match tag {
            b'Q' => Self::Query(String::from_utf8_lossy(name(&mut body))),
            b'P' => Self::Parse {
                statement: name(&mut body),
                text: String::from_utf8_lossy(name(&mut body)),
            },
            b'B' => {
                let (portal, statement) = (name(&mut body), name(&mut body));
                let formats = usize::from(body.try_get_u16().ok()?);
                let formats = body.split_off(..formats * 2)?;
                let is_binary = |at: usize| formats.get(at * 2 + 1).or(formats.get(1)) == Some(&1);
                let text = |(at, cell): (usize, Option<&[u8]>)| match is_binary(at) {
                    true => text_of_cell(cell?),
                    false => String::from_utf8(cell?.to_vec()).ok(),
                };
                Self::Bind {
                    portal,
                    statement,
                    parameters: cells(body).enumerate().map(text).collect(),
                }
            }
            b'E' => Self::Execute { portal: name(&mut body) },
            b'C' => Self::CloseStatement(name(&mut body.strip_prefix(b"S")?)),
            b'c' | b'f' => Self::EndOfCopy,
            b'S' | b'F' => Self::Sync,
            _ => return None,
        })
    }
}

impl<'a> ServerMessage<'a> {
    pub fn parse(tag: u8, body: &'a [u8]) -> Option<Self> {
        match tag {
            b'D' => Some(Self::Row(cells(body).flatten().collect())),
            b'C' | b'I' | b's' => Some(Self::EndOfResult),
            b'Z' => Some(Self::Ready { is_in_transaction: body != b"I" }),
            _ => None,
        }
    }
}

/// Takes a NUL-terminated string off the front.
fn name<'a>(body: &mut &'a [u8]) -> &'a [u8] {
    let (name, rest) = body.split_at(memchr::memchr(0, body).unwrap_or(body.len()));
    *body = rest.get(1..).unwrap_or_default();
    name
}

/// The last may be cut short.
fn cells(mut body: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    (0..body.try_get_u16().unwrap_or(0)).map_while(move |_| {
        let length = usize::try_from(body.try_get_i32().ok()?).ok();
        Some(length.and_then(|it| body.split_off(..it.min(body.len()))))
    })
}

/// A cell as a key would spell it. The type of a binary one is often not sent, so its length stands for that.
pub fn text_of_cell(cell: &[u8]) -> Option<String> {
    if let Some(text) = str::from_utf8(cell).ok().filter(|it| !it.contains(char::is_control)) {
        return Some(text.into());
    }
    match cell.len() {
        2 | 4 | 8 => Some({ cell }.get_int(cell.len()).to_string()),
        _ => Some(uuid::Uuid::from_slice(cell).ok()?.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_found_however_they_are_cut_and_no_bytes_cause_a_panic() {
        let bind = b"B\0\0\0\x21\0s\0\0\x01\0\x01\0\x03\0\0\0\x04\0\0\x01\0\xff\xff\xff\xff\0\0\0\x02ab\0\0";
        let stream = [&bind[..], b"S\0\0\0\x04"].concat();
        for size in 1..stream.len() {
            let (mut scanner, mut heard) = (MessageScanner::default(), Vec::new());
            for piece in stream.chunks(size) {
                scanner.scan(piece, |tag, body| match ClientMessage::parse(tag, body) {
                    Some(ClientMessage::Bind { parameters, .. }) => heard.extend(parameters),
                    _ => heard.push(Some("sync".into())),
                });
            }
            assert_eq!(
                heard,
                [Some("256"), None, Some("ab"), Some("sync")].map(|it| it.map(String::from))
            );
        }
        let mut chance = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let body: Vec<_> =
                (0..chance.usize(..24)).filter_map(|_| chance.choice([0, 0, 1, 4, 255])).collect();
            for tag in *b"QPBECD" {
                drop((ClientMessage::parse(tag, &body), ServerMessage::parse(tag, &body)));
            }
            MessageScanner::default().scan(&body, |_, _| {});
        }
    }
}
