//! Builds the frames that snowshed itself says. Every result is exactly one whole frame.

use std::fmt::Display;

use bytes::{Bytes, BytesMut};
use redis_protocol::resp2::encode::extend_encode_borrowed;
use redis_protocol::resp2::types::BorrowedFrame;
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Protocol {
    #[default]
    Resp2,
    Resp3,
}

impl Protocol {
    pub fn nil(self) -> Bytes {
        Bytes::from_static(match self {
            Self::Resp2 => b"$-1\r\n",
            Self::Resp3 => b"_\r\n",
        })
    }

    pub fn map(self, pairs: &[(&[u8], &[u8])]) -> Bytes {
        let header = match self {
            Self::Resp2 => format!("*{}\r\n", pairs.len() * 2),
            Self::Resp3 => format!("%{}\r\n", pairs.len()),
        };
        let mut out = BytesMut::from(header.as_bytes());
        pairs
            .iter()
            .flat_map(|(name, it)| [name, it])
            .for_each(|it| out.extend_from_slice(&bulk(it)));
        out.freeze()
    }
}

pub fn number(number: i64) -> Bytes {
    encode(&BorrowedFrame::Integer(number))
}

pub fn command<W: AsRef<[u8]>>(words: &[W]) -> Bytes {
    let words: SmallVec<[_; 8]> =
        words.iter().map(|word| BorrowedFrame::BulkString(word.as_ref())).collect();
    encode(&BorrowedFrame::Array(&words))
}

pub fn bulk(body: &[u8]) -> Bytes {
    encode(&BorrowedFrame::BulkString(body))
}

/// An error in snowshed's name. A cause may quote user text, so line ends are blanked.
pub fn error(code: &str, cause: impl Display) -> Bytes {
    encode(&BorrowedFrame::Error(
        &format!("{code} snowshed: {cause}").replace(char::is_control, " "),
    ))
}

/// An array of frames that are already encoded.
pub fn array<F: AsRef<[u8]>>(frames: &[F]) -> Bytes {
    let (mut digits, frames) = (itoa::Buffer::new(), frames.iter().map(AsRef::as_ref));
    let head: [&[u8]; 3] = [b"*", digits.format(frames.len()).as_bytes(), b"\r\n"];
    head.into_iter().chain(frames).collect::<SmallVec<[_; 16]>>().concat().into()
}

fn encode(frame: &BorrowedFrame<'_>) -> Bytes {
    let mut out = BytesMut::new();
    extend_encode_borrowed(&mut out, frame, false).expect("the buffer grows to fit the frame");
    out.freeze()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_text_cannot_start_a_second_frame() {
        assert_eq!(error("ERR", "a\r\n+OK"), "-ERR snowshed: a  +OK\r\n");
        assert_eq!(command(&["GET", ""]), "*2\r\n$3\r\nGET\r\n$0\r\n\r\n");
    }
}
