//! Reads a key's whole value from Redis. Invariant: it comes in the form that a load gives.

use bytes::Bytes;

use crate::config::ValueType;
use crate::redis::{Client, Failure};
use crate::resp::{self, Value};

pub async fn cached_value(
    redis: &Client,
    value_type: ValueType,
    key: &[u8],
) -> Result<Option<Bytes>, Failure> {
    Ok(match redis.call(&[value_type.read_command().as_bytes(), key]).await? {
        Value::Text(value) => Some(value),
        other => {
            let parts: Vec<_> = other.items().iter().map(Value::text).collect();
            (!parts.is_empty()).then(|| resp::command(&parts))
        }
    })
}

/// The names and contents of a hash's fields.
pub fn hash_fields(value: &[u8]) -> Vec<(&[u8], &[u8])> {
    let mut parts = resp::elements(value).into_iter().flatten().filter_map(resp::bulk_body);
    std::iter::from_fn(|| parts.next().zip(parts.next())).collect()
}

/// Redis keeps a large hash's fields in no order.
pub fn is_same_value(value_type: ValueType, one: &[u8], other: &[u8]) -> bool {
    let by_name =
        |value| hash_fields(value).into_iter().collect::<std::collections::BTreeMap<_, _>>();
    one == other || value_type == ValueType::Hash && by_name(one) == by_name(other)
}
