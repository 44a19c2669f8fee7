//! Shortens a large row in the replication stream as it arrives, by dropping its large columns.
//!
//! Invariant: a column that is dropped is never held, and leaves a `DROPPED` in its place.

use bytes::{Buf, BufMut, Bytes, BytesMut};

/// Beside `pgoutput`'s own kinds of column.
pub const DROPPED: u8 = b'x';
/// More than an index can hold, so no key that is looked up by one.
const LARGEST_KEPT: usize = 16 * 1024;
/// `XLogData`'s header, the kind of message and the relation.
const HEAD: usize = 25 + 1 + 4;

pub struct Oversized {
    kept: BytesMut,
    /// The bytes of the message that have yet to be taken, and how many of those to drop first.
    left: usize,
    dropping: usize,
    /// The columns left in the current tuple.
    columns: u16,
}

impl Oversized {
    pub fn new(length: usize) -> Self {
        Self { kept: BytesMut::new(), left: length, dropping: 0, columns: 0 }
    }

    /// Takes what it can from `input`, and gives the message once it has all passed.
    pub fn take(&mut self, input: &mut BytesMut) -> Option<Bytes> {
        loop {
            let dropped = self.dropping.min(self.left).min(input.len());
            input.advance(dropped);
            (self.dropping, self.left) = (self.dropping - dropped, self.left - dropped);
            if self.left == 0 {
                return Some(self.kept.split().freeze());
            }
            let (wanted, columns) = match (self.kept.get(25), self.columns, &input[..]) {
                _ if self.dropping > 0 => return None,
                (None, ..) => (HEAD, 0),
                (Some(kind), ..) if !b"IUD".contains(kind) => (self.left, 0),
                (_, 0, [_, high, low, ..]) => (3, u16::from_be_bytes([*high, *low])),
                (_, 1.., [b'n' | b'u', ..]) => (1, self.columns - 1),
                (_, 1.., [_, a, b, c, d, ..]) => {
                    match u32::from_be_bytes([*a, *b, *c, *d]) as usize {
                        length @ ..=LARGEST_KEPT => (5 + length, self.columns - 1),
                        length => {
                            self.kept.put_u8(DROPPED);
                            (self.dropping, self.columns) = (5 + length, self.columns - 1);
                            continue;
                        }
                    }
                }
                _ => return None,
            };
            let wanted = wanted.min(self.left);
            self.kept.put_slice(input.get(..wanted)?);
            input.advance(wanted);
            (self.left, self.columns) = (self.left - wanted, columns);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_columns_are_dropped_however_the_bytes_arrive() {
        let large = [&b"t\0\x01\0\0"[..], &[b'n'; 1 << 16]].concat();
        let row = |wide: &[u8]| {
            [&[b'w'; 25][..], b"U\0\0\0\x07O\0\x02", wide, b"t\0\0\0\x011N\0\x03u", wide, b"n"]
                .concat()
        };
        let sent = [row(&large), b"next".to_vec()].concat();
        for size in [1, 7, 5000, sent.len()] {
            let (mut oversized, mut input) = (Oversized::new(sent.len() - 4), BytesMut::new());
            let mut pieces = sent.chunks(size);
            let kept = pieces.find_map(|piece| {
                input.put_slice(piece);
                assert!(input.len() < size + HEAD);
                oversized.take(&mut input)
            });
            assert_eq!(kept.unwrap(), row(&[DROPPED]));
            assert_eq!([&input[..], &pieces.collect::<Vec<_>>().concat()].concat(), b"next");
        }
    }
}
