//! A placeholder with an `encoding`.
//!
//! Invariant: whichever encoder made a text, it decodes to one value, which has one stored spelling.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

use super::{Encoding, Rule};

/// All but RFC 3986's unreserved characters.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

impl Rule {
    /// The value for which a key holds `text`.
    #[inline]
    pub(super) fn decoded<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        match self.encoding {
            None => text.into(),
            Some(Encoding::Url) => percent_decode(text).into(),
            Some(Encoding::Form) => {
                let spaced: Vec<_> =
                    text.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
                percent_decode(&spaced).collect::<Vec<_>>().into()
            }
        }
    }

    #[inline]
    pub(super) fn encoded<'a>(&self, value: &'a [u8]) -> Cow<'a, [u8]> {
        if self.encoding.is_some() {
            percent_encode(value, ESCAPED).to_string().into_bytes().into()
        } else {
            value.into()
        }
    }
}
