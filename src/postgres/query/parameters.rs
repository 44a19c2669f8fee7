//! Replaces `$1`, `$2` in a user's SQL. Invariant: strings, names and comments stay as they are.

use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::tokenizer::{Location, Token, Tokenizer};

/// `replacement` is given each parameter's position, from 0, and may leave it alone.
pub fn replace_parameters(sql: &str, replacement: impl Fn(usize) -> Option<String>) -> String {
    replace_parameters_bare(sql, |at| replacement(at).map(|it| format!("({it})")))
}

/// The same, with no brackets around what replaces one.
pub fn replace_parameters_bare(sql: &str, replacement: impl Fn(usize) -> Option<String>) -> String {
    // What follows a fault stays as it is, for Postgres to refuse.
    let mut tokens = Vec::new();
    Tokenizer::new(&PostgreSqlDialect {}, sql)
        .with_unescape(false)
        .tokenize_with_location_into_buf(&mut tokens)
        .ok();
    let (mut letters, mut at, mut replaced) = (sql.chars(), Location::new(1, 1), String::new());
    for token in tokens {
        let Token::Placeholder(name) = &token.token else { continue };
        let number = name.strip_prefix('$').and_then(|it| it.parse::<usize>().ok()?.checked_sub(1));
        let Some(text) = number.and_then(&replacement) else { continue };
        while at < token.span.end
            && let Some(letter) = letters.next()
        {
            replaced.extend((at < token.span.start).then_some(letter));
            at = if letter == '\n' {
                Location::new(at.line + 1, 1)
            } else {
                Location::new(at.line, at.column + 1)
            };
        }
        replaced += &text;
    }
    replaced + letters.as_str()
}

#[cfg(test)]
mod tests {
    use super::replace_parameters;

    #[test]
    fn only_parameters_are_replaced() {
        let kept =
            "'é$1' E'\\'$1' \"$1\" a$1 $$ $1 $$ $t$ $u$ $1 $t$ /* /* */ $1 */\r\n$2 $10 -- it's $1";
        let replaced = replace_parameters(&format!("$1,{kept}\n=$1::int"), |at| {
            (at == 0).then(|| "x".to_owned())
        });
        assert_eq!(replaced, format!("(x),{kept}\n=(x)::int"));
    }
}
