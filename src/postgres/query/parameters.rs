//! Finds and replaces `$1`, `$2` in a user's SQL. Invariant: strings, names and comments stay as they are.

use regex::{Captures, Regex};

const TOKENS: &str = r#"(?xs)
      --[^\n]* | /\*.*?\*/
    | [eE]'(?:[^'\\]|\\.|'')*' | '[^']*' | "[^"]*"
    | \$\$.*?\$\$ | \$[^\W\d]\w*\$.*?\$[^\W\d]\w*\$
    | [^\W\d][\w$]*
    | \$(?<number>\d+)"#;

/// `replacement` is given each parameter's position, from 0, and may leave it alone.
pub fn replace_parameters(sql: &str, replacement: impl Fn(usize) -> Option<String>) -> String {
    let tokens = Regex::new(TOKENS).expect("a constant pattern");
    let replace = |token: &Captures<'_>| {
        let number = token.name("number").and_then(|it| it.as_str().parse::<usize>().ok());
        let replaced = number.and_then(|number| replacement(number.checked_sub(1)?));
        replaced.map_or_else(|| token[0].to_owned(), |it| format!("({it})"))
    };
    tokens.replace_all(sql, replace).into_owned()
}

/// Whether every use of the parameter, counted from 1, is as in `$1::text::numeric`.
pub fn is_cast_from_text(sql: &str, number: usize) -> bool {
    let [tokens, casts] = [TOKENS, r#"(?i)^\s*::\s*(?:text|varchar)\s*::\s*"?(\w+)"#]
        .map(|pattern| Regex::new(pattern).expect("a constant pattern"));
    let is_text = |name: &str| ["text", "varchar"].iter().any(|it| name.eq_ignore_ascii_case(it));
    let mut uses = tokens.find_iter(sql).filter(|token| token.as_str() == format!("${number}"));
    uses.all(|token| casts.captures(&sql[token.end()..]).is_some_and(|cast| !is_text(&cast[1])))
}

#[cfg(test)]
mod tests {
    use super::{is_cast_from_text, replace_parameters};

    #[test]
    fn a_parameter_is_cast_only_if_each_use_is() {
        assert!(is_cast_from_text("a = $1::text::citext and b = $10 -- $1", 1));
        for sql in ["$1", "$1::text", "$1::text::varchar", "$1::text::numeric or b = $1"] {
            assert!(!is_cast_from_text(sql, 1), "{sql}");
        }
    }

    #[test]
    fn only_parameters_are_replaced() {
        let kept = r#"'$1' E'\'$1' "$1" a$1 $$ $1 $$ $t$ $1 $t$ /* $1 */ $2 $10 -- it's $1"#;
        let replaced = replace_parameters(&format!("$1,{kept}\n=$1::int"), |at| {
            (at == 0).then(|| "x".to_owned())
        });
        assert_eq!(replaced, format!("(x),{kept}\n=(x)::int"));
    }
}
