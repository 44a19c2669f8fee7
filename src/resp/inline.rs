//! Splits an inline request into words, accepting exactly the quoting that Redis accepts.

/// `None` means that the quotes do not balance.
pub fn split(mut line: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut words = Vec::new();
    loop {
        while let [first, rest @ ..] = line
            && is_space(*first)
        {
            line = rest;
        }
        if line.is_empty() {
            return Some(words);
        }
        let mut word = Vec::new();
        line = loop {
            match line {
                [] | [b' ' | b'\t' | b'\r' | b'\n', ..] => break line,
                [quote @ (b'"' | b'\''), rest @ ..] => break quoted(*quote, rest, &mut word)?,
                [byte, rest @ ..] => {
                    word.push(*byte);
                    line = rest;
                }
            }
        };
        words.push(word);
    }
}

/// Reads up to the closing `quote` and returns what follows it.
fn quoted<'a>(quote: u8, mut text: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (byte, rest) = match (quote, text) {
            (b'"', [b'\\', b'x', high, low, rest @ ..]) if hex(*high, *low).is_some() => {
                (hex(*high, *low)?, rest)
            }
            (b'"', [b'\\', escaped, rest @ ..]) => (unescape(*escaped), rest),
            (b'\'', [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (_, [byte, rest @ ..]) if *byte == quote => {
                return rest.first().is_none_or(|next| is_space(*next)).then_some(rest);
            }
            (_, [byte, rest @ ..]) => (*byte, rest),
            (_, []) => return None,
        };
        word.push(byte);
        text = rest;
    }
}

fn hex(high: u8, low: u8) -> Option<u8> {
    u8::try_from(char::from(high).to_digit(16)? * 16 + char::from(low).to_digit(16)?).ok()
}

fn unescape(byte: u8) -> u8 {
    match byte {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'a' => 0x07,
        other => other,
    }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

#[cfg(test)]
mod tests {
    use super::split;

    #[test]
    fn quoting() {
        let words = split(br#" set  k"a b\x41\n\xZ" 'it\'s\n' "" "#).unwrap();
        assert_eq!(words, [&b"set"[..], b"ka bA\nxZ", b"it's\\n", b""]);
        for unbalanced in [&br#"a "b"#[..], br#""a"b"#, b"'a", br#""a\"#] {
            assert_eq!(split(unbalanced), None);
        }
    }
}
