//! An application's SQL, with a slot in the place of each literal and parameter.
//!
//! Invariant: a `Statement` holds no value and no comment, so it can be printed.

use std::collections::BTreeMap;
use std::rc::Rc;

use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, Tokenizer};

/// The rest of a longer text is left out, so that Postgres refuses it, and its tables count as wholes.
const LONGEST: usize = 128 << 10;
const TYPES_WITH_SIZES: [&str; 9] = [
    "varchar",
    "varying",
    "char",
    "character",
    "numeric",
    "decimal",
    "timestamp",
    "timestamptz",
    "bit",
];
const TYPES_BEFORE_LITERALS: [&str; 7] =
    ["interval", "date", "time", "timestamp", "timestamptz", "json", "jsonb"];

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Statement {
    /// The text before each slot, with what stands in for its value.
    slots: Vec<(String, &'static str)>,
    end: String,
}

/// What was in one slot.
#[derive(Clone, Debug, PartialEq)]
pub enum Given {
    Literal(String),
    /// Its position, from 0.
    Parameter(usize),
    /// Several values, or a `LIMIT`.
    NoKey,
}

pub enum Sql {
    Read(Rc<Statement>, Vec<Given>),
    Write(Vec<Given>),
}

/// The reads and writes in a text, which may have several statements.
pub fn parse(text: &str) -> Vec<Sql> {
    let text = &text[..text.floor_char_boundary(LONGEST)];
    let mut tokens = tokenize(text);
    // The tokenizer takes the start of a comment for part of an operator that it touches.
    let swallows = |it: &Token| matches!(it, Token::CustomBinaryOperator(it) if it.contains("/*") || it.contains("--"));
    if tokens.iter().any(swallows) {
        tokens = tokenize(&text.replace("/*", " /*").replace("--", " --"));
    }
    tokens.split(|it| *it == Token::SemiColon).filter_map(parse_one).collect()
}

/// As far as it can.
fn tokenize(text: &str) -> Vec<Token> {
    let (mut tokens, dialect) = (Vec::new(), PostgreSqlDialect {});
    let mut tokenizer = Tokenizer::new(&dialect, text).with_unescape(false);
    tokenizer.tokenize_with_location_into_buf(&mut tokens).ok();
    tokens.into_iter().map(|it| it.token).collect()
}

fn parse_one(tokens: &[Token]) -> Option<Sql> {
    use Keyword::{DECLARE, DELETE, FOR, INSERT, KEY, MERGE, SELECT, TABLE, UPDATE, WITH};
    let keywords: Vec<_> = tokens.iter().filter_map(keyword).collect();
    let is_write = |pair: &[Keyword]| {
        [INSERT, UPDATE, DELETE].contains(&pair[1]) && ![FOR, KEY].contains(&pair[0])
    };
    let (from, writes) = match keywords.first()? {
        SELECT | TABLE => (0, false),
        WITH => (0, keywords.windows(2).any(is_write)),
        DECLARE => (tokens.iter().position(|it| keyword(it) == Some(FOR))? + 1, false),
        INSERT | UPDATE | DELETE | MERGE => (0, true),
        _ => return None,
    };
    let mut writer = Writer::default();
    tokens[from..].iter().for_each(|token| writer.add(token));
    let Writer { slots, text, given, .. } = writer;
    Some(match writes {
        true => Sql::Write(given),
        false => Sql::Read(Rc::new(Statement { slots, end: text.trim_end().into() }), given),
    })
}

fn keyword(token: &Token) -> Option<Keyword> {
    if let Token::Word(word) = token { Some(word.keyword) } else { None }
}

#[derive(Default)]
struct Writer<'a> {
    slots: Vec<(String, &'static str)>,
    given: Vec<Given>,
    text: String,
    /// The last token that is not a space.
    last: Option<&'a Token>,
    bracket: Bracket,
    outer_brackets: Vec<Bracket>,
}

#[derive(Default)]
struct Bracket {
    /// In `ORDER BY`, `GROUP BY` or a type's size, a number is no value.
    has_positions: bool,
    /// Where its slots begin, while it may be a plain list for `IN` or `ARRAY`.
    list_from: Option<usize>,
}

impl<'a> Writer<'a> {
    fn add(&mut self, token: &'a Token) {
        let last_word =
            self.last.filter(|it| keyword(it).is_some()).map(|it| it.to_string().to_lowercase());
        let follows = |words: &[&str]| last_word.as_deref().is_some_and(|it| words.contains(&it));
        let opens_item =
            follows(&["by"]) || matches!(self.last, Some(Token::Comma | Token::LParen));
        let is_compared = matches!(
            self.last,
            Some(Token::Eq | Token::Neq | Token::Lt | Token::Gt | Token::LtEq | Token::GtEq)
        ) || self.bracket.list_from.is_some() && self.last != Some(&Token::Minus);
        match token {
            Token::Whitespace(_) if self.last.is_none() || self.text.ends_with(' ') => return,
            Token::Whitespace(_) => return self.text.push(' '),
            Token::Number(number, _) if opens_item && self.bracket.has_positions => {
                self.text += number
            }
            Token::Number(..) | Token::Placeholder(_)
                if follows(&["limit", "offset", "first", "next"]) =>
            {
                self.add_slot("NULL", Given::NoKey)
            }
            // Postgres cannot tell the type of a sum of NULLs.
            Token::Number(number, _) => self
                .add_slot(if is_compared { "NULL" } else { "0" }, Given::Literal(number.clone())),
            Token::Placeholder(name)
                if let Some(number) =
                    name.strip_prefix('$').and_then(|it| it.parse::<usize>().ok()) =>
            {
                self.add_slot("NULL", Given::Parameter(number.wrapping_sub(1)))
            }
            _ if let Some(literal) = string_in(token) => match last_word.as_deref() {
                Some("interval") => self.add_slot("'0'", Given::NoKey),
                Some("zone") if !self.text.to_lowercase().trim_end().ends_with("at time zone") => {
                    self.add_slot("'epoch'", Given::NoKey)
                }
                Some(name) if TYPES_BEFORE_LITERALS.contains(&name) => {
                    self.text.truncate(self.text.trim_end().len().saturating_sub(name.len()));
                    self.add_slot("NULL", Given::Literal(literal));
                    self.text += &format!("::{name}");
                }
                _ => self.add_slot("NULL", Given::Literal(literal)),
            },
            Token::LParen | Token::LBracket => {
                self.text += &token.to_string();
                let list_from = follows(&["in", "array"]).then_some(self.slots.len());
                let inner = Bracket { has_positions: follows(&TYPES_WITH_SIZES), list_from };
                self.bracket.list_from = None;
                self.outer_brackets.push(std::mem::replace(&mut self.bracket, inner));
            }
            Token::RParen | Token::RBracket => {
                let inner = std::mem::replace(
                    &mut self.bracket,
                    self.outer_brackets.pop().unwrap_or_default(),
                );
                // Lists of any length are one statement.
                if let Some(from) = inner.list_from.filter(|from| self.slots.len() > from + 1) {
                    self.slots.truncate(from + 1);
                    self.given.truncate(from);
                    self.given.push(Given::NoKey);
                }
                self.text += &token.to_string();
            }
            Token::Word(word) => {
                use Keyword::{BY, EXCEPT, FETCH, HAVING, INTERSECT, LIMIT, SELECT, UNION, WINDOW};
                let ends_positions =
                    [EXCEPT, FETCH, HAVING, INTERSECT, LIMIT, SELECT, UNION, WINDOW]
                        .contains(&word.keyword);
                self.bracket.has_positions =
                    word.keyword == BY || self.bracket.has_positions && !ends_positions;
                self.bracket.list_from.take_if(|_| self.last != Some(&Token::DoubleColon));
                self.text += &word.to_string();
            }
            _ => self.text += &token.to_string(),
        }
        self.last = Some(token);
    }

    fn add_slot(&mut self, stand_in: &'static str, given: Given) {
        self.slots.push((std::mem::take(&mut self.text), stand_in));
        self.given.push(given);
    }
}

fn string_in(token: &Token) -> Option<String> {
    match token {
        Token::SingleQuotedString(text) | Token::NationalStringLiteral(text) => {
            Some(text.replace("''", "'"))
        }
        Token::EscapedStringLiteral(text)
        | Token::UnicodeStringLiteral(text)
        | Token::HexStringLiteral(text)
        | Token::SingleQuotedByteStringLiteral(text) => Some(text.clone()),
        Token::DollarQuotedString(text) => Some(text.value.clone()),
        _ => None,
    }
}

impl Statement {
    /// For SQL that is one read, whose parameters are placeholders. Gives the placeholder in each such slot.
    pub fn of_read(sql: &str) -> Option<(Rc<Self>, BTreeMap<usize, usize>)> {
        let Sql::Read(statement, given) = parse(sql).pop()? else { return None };
        let placeholder =
            |(slot, given)| if let Given::Parameter(at) = given { Some((slot, at)) } else { None };
        Some((statement, given.into_iter().enumerate().filter_map(placeholder).collect()))
    }

    /// `ties` has the placeholder that stands in each of some slots.
    pub fn sql(&self, ties: &BTreeMap<usize, usize>) -> String {
        let slot = |(slot, (before, stand_in)): (usize, &(String, &str))| match ties.get(&slot) {
            Some(placeholder) => format!("{before}${}", placeholder + 1),
            None => format!("{before}{stand_in}"),
        };
        self.slots.iter().enumerate().map(slot).collect::<String>() + &self.end
    }

    /// The name that is compared with a slot, or nothing.
    pub fn column_before(&self, slot: usize) -> String {
        let before = self.slots[slot]
            .0
            .trim_end()
            .strip_suffix('=')
            .unwrap_or_default()
            .trim_end()
            .trim_end_matches('"');
        before
            .rsplit(|it: char| !it.is_alphanumeric() && it != '_')
            .next()
            .unwrap_or_default()
            .into()
    }

    /// Whether its results may have the column that is compared with a slot.
    pub fn may_return(&self, slot: usize) -> bool {
        let (sql, column) = (self.sql(&BTreeMap::new()).to_lowercase(), self.column_before(slot));
        let list = sql.split(" from ").next().unwrap_or_default().replace("(*)", "");
        let mut names = list.split(|it: char| !it.is_alphanumeric() && it != '_');
        column.is_empty() || list.contains('*') || names.any(|it| it.eq_ignore_ascii_case(&column))
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        self.slots.iter().map(|(before, _)| before.capacity() + 64).sum::<usize>()
            + self.end.len()
            + 128
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(text: &str) -> Vec<String> {
        let print = |sql| match sql {
            Sql::Read(statement, _) => statement.sql(&BTreeMap::new()),
            Sql::Write(_) => "write".into(),
        };
        parse(text).into_iter().map(print).collect()
    }

    #[test]
    fn no_value_or_comment_is_left() {
        for (text, expected) in [
            (
                "/* user:ann */ SELECT 1 AS \"a\"\n FROM t WHERE x = 'it''s' AND y > $2 LIMIT 21 -- ann",
                "SELECT 0 AS \"a\" FROM t WHERE x = NULL AND y > NULL LIMIT NULL",
            ),
            (
                "select a::varchar(10), e'x', $q$x$q$, x'1f' from t order by 1, 2 offset 5",
                "select a::varchar(10), NULL, NULL, NULL from t order by 1, 2 offset NULL",
            ),
            (
                "select a from t where id in ('a'::uuid, 'b'::uuid) and b in (select 7, 8)",
                "select a from t where id in (NULL::uuid) and b in (select 0, 0)",
            ),
            (
                "select a from t where at > date '2031-04-05' - interval '3 days'",
                "select a from t where at > NULL::date - interval '0'",
            ),
            (
                "declare c no scroll cursor with hold for select a from t for update",
                "select a from t for update",
            ),
            (
                "select a from t where b<>/*ann*/c and d~~--ann\ne",
                "select a from t where b<> c and d~~ e",
            ),
            (
                "select timestamp with time zone '2031-04-05'",
                "select timestamp with time zone 'epoch'",
            ),
            ("select a from t where b = 'cut short", "select a from t where b ="),
        ] {
            assert_eq!(printed(text), [expected]);
        }
    }

    #[test]
    fn each_statement_is_a_read_a_write_or_neither() {
        let text = "begin; update t set a = 1; with d as (delete from t returning a) table d; table t; commit";
        assert_eq!(printed(text), ["write", "write", "table t"]);
    }
}
