//! Decoded replies to snowshed's own commands, which always use RESP2. Forwarded traffic is
//! never decoded.

use bytes::Bytes;
use redis_protocol::resp2::decode::decode_bytes;
use redis_protocol::resp2::types::BytesFrame;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Nil,
    Integer(i64),
    Text(Bytes),
    Error(String),
    List(Vec<Value>),
}

impl Value {
    /// Decodes one whole frame.
    pub fn decode(frame: &Bytes) -> Self {
        match decode_bytes(frame) {
            Ok(Some((frame, _))) => Self::from(frame),
            _ => Self::Error("ERR the reply is not RESP2".into()),
        }
    }

    /// The same for a script's answer on a client's connection, which may use RESP3.
    pub fn of_script(frame: &Bytes) -> Self {
        match super::elements(frame) {
            _ if super::is_nil(frame) => Self::Nil,
            Some(items) => {
                Self::List(items.map(|item| Self::of_script(&frame.slice_ref(item))).collect())
            }
            None => Self::decode(frame),
        }
    }

    /// The items of a list; none for anything else.
    pub fn items(&self) -> &[Value] {
        if let Self::List(items) = self { items } else { &[] }
    }

    /// The bytes of a string; none for anything else.
    pub fn text(&self) -> &[u8] {
        if let Self::Text(text) = self { text } else { &[] }
    }

    pub fn integer(&self) -> Option<i64> {
        if let Self::Integer(number) = self { Some(*number) } else { super::integer(self.text()) }
    }

    /// Looks `name` up in a list of alternating names and values.
    pub fn field(&self, name: &str) -> &Value {
        let mut pairs = self.items().chunks_exact(2);
        pairs.find(|pair| pair[0].text() == name.as_bytes()).map_or(&Self::Nil, |pair| &pair[1])
    }

    /// Whether a list of flags holds `flag`.
    pub fn has(&self, flag: &str) -> bool {
        self.items().iter().any(|item| item.text().eq_ignore_ascii_case(flag.as_bytes()))
    }
}

impl From<BytesFrame> for Value {
    fn from(frame: BytesFrame) -> Self {
        match frame {
            BytesFrame::Null => Self::Nil,
            BytesFrame::Integer(number) => Self::Integer(number),
            BytesFrame::SimpleString(text) | BytesFrame::BulkString(text) => Self::Text(text),
            BytesFrame::Error(text) => Self::Error(text.to_string()),
            BytesFrame::Array(items) => Self::List(items.into_iter().map(Self::from).collect()),
        }
    }
}
