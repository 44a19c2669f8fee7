//! What a route's `params` say of one placeholder.
//!
//! Invariant: a rule sees a value and not its spelling, so all spellings stand or fall together.

use regex::Regex;

/// How many keys one row may have, over all the placeholders that no column holds.
pub const MOST_KEYS_PER_ROW: u64 = 1000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    pub min: Option<i64>,
    pub max: Option<i64>,
    pub pattern: Option<Pattern>,
    pub max_length: Option<usize>,
    pub values: Option<Vec<String>>,
    pub ignores_case: bool,
    pub encoding: Option<Encoding>,
}

/// How a key writes a column's text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Url,
    /// The same, where a plus stands for a space.
    Form,
}

#[derive(Clone, Debug)]
pub struct Pattern(pub Regex);

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl Rule {
    pub fn is_numeric(&self) -> bool {
        self.min.is_some() || self.max.is_some()
    }

    /// How many values it allows, if it says.
    pub fn count(&self) -> Option<u64> {
        match (&self.values, self.min.zip(self.max)) {
            (Some(values), _) => Some(values.len() as u64),
            (None, range) => range.map(|(min, max)| max.abs_diff(min).saturating_add(1)),
        }
    }

    /// Whether the values are few enough to go through for each row.
    pub fn is_enumerable(&self) -> bool {
        self.count().is_some_and(|count| count <= MOST_KEYS_PER_ROW)
    }

    /// Whether a row that gives these placeholders has few enough keys to name them all.
    pub fn can_list_others(rules: &[Self], given: &[usize]) -> bool {
        let open = rules.iter().enumerate().filter(|(at, _)| !given.contains(at));
        rules.is_empty()
            || !given.is_empty() && Self::keys_per_row(open.map(|(_, it)| ("", it))).is_ok()
    }

    /// How many keys a row has if it leaves these placeholders open, or why that is too many.
    pub fn keys_per_row<'a>(
        open: impl IntoIterator<Item = (&'a str, &'a Self)>,
    ) -> Result<u64, String> {
        let mut product = 1_u64;
        for (name, rule) in open {
            product = product.saturating_mul(rule.count().ok_or_else(|| {
                format!("no column gives {{{name}}}; name one, or list what it can be in params.{name}, with `values`, or `min` and `max`")
            })?);
        }
        if product > MOST_KEYS_PER_ROW {
            return Err(format!(
                "one row would have {product} keys, and {MOST_KEYS_PER_ROW} is the most; allow fewer values, or leave `columns` out, so that a change purges the route"
            ));
        }
        Ok(product)
    }
}
