//! Compares a request's words as Redis does. Invariant: nothing is allocated.

use crate::resp::Request;

/// Room for the longest name that snowshed knows.
pub type NameBuffer = [u8; 20];

#[inline]
pub fn lowered<'a>(word: &[u8], buffer: &'a mut NameBuffer) -> &'a [u8] {
    let Some(lowered) = buffer.get_mut(..word.len()) else { return b"" };
    lowered.iter_mut().zip(word).for_each(|(to, from)| *to = from.to_ascii_lowercase());
    lowered
}

/// An option's name as Redis compares it: in any case, and only as far as the first NUL.
pub fn option<'a>(word: &[u8], buffer: &'a mut NameBuffer) -> &'a [u8] {
    let length = word.iter().take(buffer.len() + 1).take_while(|byte| **byte != 0).count();
    lowered(&word[..length], buffer)
}

pub fn is_option(word: &[u8], name: &[u8]) -> bool {
    option(word, &mut NameBuffer::default()) == name
}

pub fn has_option(request: &Request, name: &[u8]) -> bool {
    request.words().any(|word| is_option(word, name))
}
