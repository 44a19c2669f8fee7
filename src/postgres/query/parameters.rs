//! Replaces `$1`, `$2` in a user's SQL. Invariant: strings, names and comments stay as they are.

use regex::{Captures, Regex};

const TOKENS: &str = r#"(?xs)
      --[^\n]* | /\*.*?\*/
    | [eE]'(?:[^'\\]|\\.|'')*' | '[^']*' | "[^"]*"
    | \$\$.*?\$\$ | \$[^\W\d]\w*\$.*?\$[^\W\d]\w*\$
    | [^\W\d][\w$]*
    | \$(?<number>\d+)"#;

/// `replacement` is given each parameter's position, from 0, and may leave it alone.
pub fn replace_parameters(sql: &str, replacement: impl Fn(usize) -> Option<String>) -> String {
    replace_parameters_bare(sql, |at| replacement(at).map(|it| format!("({it})")))
}

/// The same, with no brackets around what replaces one.
pub fn replace_parameters_bare(sql: &str, replacement: impl Fn(usize) -> Option<String>) -> String {
    let tokens = Regex::new(TOKENS).expect("a constant pattern");
    let replace = |token: &Captures<'_>| {
        let number = token.name("number").and_then(|it| it.as_str().parse::<usize>().ok());
        let replaced = number.and_then(|number| replacement(number.checked_sub(1)?));
        replaced.unwrap_or_else(|| token[0].to_owned())
    };
    tokens.replace_all(sql, replace).into_owned()
}

#[cfg(test)]
mod tests {
    use super::replace_parameters;

    #[test]
    fn only_parameters_are_replaced() {
        let kept = r#"'$1' E'\'$1' "$1" a$1 $$ $1 $$ $t$ $1 $t$ /* $1 */ $2 $10 -- it's $1"#;
        let replaced = replace_parameters(&format!("$1,{kept}\n=$1::int"), |at| {
            (at == 0).then(|| "x".to_owned())
        });
        assert_eq!(replaced, format!("(x),{kept}\n=(x)::int"));
    }
}
