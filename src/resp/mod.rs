//! The Redis wire format. Nothing here touches a socket or a clock.

mod encode;
mod inline;
mod queue;
mod reply;
mod request;
mod value;
mod words;

pub use encode::{Protocol, array, bulk, command, error, number};
pub use queue::WriteQueue;
pub use reply::{ReplyScanner, bulk_body, elements, error_text, is_error, is_nil};
pub use request::{Request, RequestLimits, RequestScanner, Violation};
pub use value::Value;
pub use words::Words;

/// Parses a decimal as strictly as Redis does: no plus sign, padding or spaces.
pub fn integer(text: &[u8]) -> Option<i64> {
    let (negative, digits) = match text {
        [b'0'] => return Some(0),
        [b'-', digits @ ..] => (true, digits),
        digits => (false, digits),
    };
    if !matches!(digits.first(), Some(b'1'..=b'9')) {
        return None;
    }
    digits.iter().try_fold(0_i64, |sum, byte| {
        let digit = byte.is_ascii_digit().then(|| i64::from(byte - b'0'))?;
        sum.checked_mul(10)?.checked_add(if negative { -digit } else { digit })
    })
}

/// Finds `byte`. Headers are a few bytes long, where a plain loop beats `memchr`'s set-up.
#[inline]
fn find(byte: u8, haystack: &[u8]) -> Option<usize> {
    let (near, far) = haystack.split_at(haystack.len().min(12));
    near.iter()
        .position(|&each| each == byte)
        .or_else(|| memchr::memchr(byte, far).map(|at| at + near.len()))
}

#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(6380),
        failure_persistence: None,
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::integer;

    #[test]
    fn integers_have_one_spelling() {
        assert_eq!(integer(b"0"), Some(0));
        assert_eq!(integer(b"-9223372036854775808"), Some(i64::MIN));
        for bad in ["", "-", "-0", "+1", "01", " 1", "1 ", "9223372036854775808"] {
            assert_eq!(integer(bad.as_bytes()), None, "{bad:?}");
        }
    }
}
