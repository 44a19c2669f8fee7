//! Spreads the TTLs that clients set. Invariant: a TTL only grows, and a request that Redis would
//! refuse, or that names a moment instead of a span, is left as it is.

use std::time::Duration;

use crate::config::Jitter;
use crate::proxy::verb::{NameBuffer, lowered};
use crate::resp::{self, Request};

/// Longer than this is as good as forever, and adding to it might overflow.
const LONGEST: i64 = 1 << 40;

pub fn add_jitter(request: &mut Request, jitter: Jitter) {
    let Some((at, unit)) = ttl_position(request) else { return };
    let Some(ttl) = resp::integer(request.word(at)).filter(|ttl| (1..LONGEST).contains(ttl)) else {
        return;
    };
    let extra = jitter.draw(Duration::from_millis(ttl as u64 * unit)).as_millis() as u64;
    let spread = (ttl as u64 + (extra + unit / 2) / unit).to_string();
    let words = request
        .words()
        .enumerate()
        .map(|(index, word)| if index == at { spread.as_bytes() } else { word });
    *request = Request::new(&words.collect::<Vec<_>>());
}

/// Which word is the TTL, and how many milliseconds are in its unit.
pub fn ttl_position(request: &Request) -> Option<(usize, u64)> {
    let first_option = match lowered(request.word(0), &mut NameBuffer::default()) {
        b"setex" | b"expire" => return Some((2, 1000)),
        b"psetex" | b"pexpire" => return Some((2, 1)),
        b"set" => 3,
        b"getex" => 2,
        _ => return None,
    };
    request.words().enumerate().skip(first_option).find_map(|(at, word)| {
        match lowered(word, &mut NameBuffer::default()) {
            b"ex" => Some((at + 1, 1000)),
            b"px" => Some((at + 1, 1)),
            _ => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_relative_ttl_is_spread() {
        let spread = |connect_order: &str| {
            let original = Request::new(&connect_order.split(' ').collect::<Vec<_>>());
            let mut request = original.clone();
            add_jitter(&mut request, Jitter::Fixed(Duration::from_secs(1 << 30)));
            request != original
        };
        assert_eq!(
            ["SET k v nx ex 5", "PSETEX k 5 v", "EXPIRE k 5", "GETEX k PX 5"].map(spread),
            [true; 4]
        );
        assert_eq!(
            ["SET k EX 5", "SET k v EXAT 5", "EXPIRE k 0", "SET k v EX"].map(spread),
            [false; 4]
        );
    }
}
