//! What a query, or a function's body, says: which names it calls, reads and selects.
//!
//! Invariant: comments never count, and strings only where they may be run as SQL.

use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::tokenizer::{Token, Tokenizer};

const CLOCK_FUNCTIONS: [&str; 16] = [
    "now",
    "timeofday",
    "clock_timestamp",
    "statement_timestamp",
    "transaction_timestamp",
    "lo_get",
    "random",
    "random_normal",
    "gen_random_uuid",
    "gen_random_bytes",
    "gen_salt",
    "uuidv4",
    "uuidv7",
    "uuid_generate_v1",
    "uuid_generate_v1mc",
    "uuid_generate_v4",
];
const CLOCK_KEYWORDS: [&str; 5] =
    ["current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"];
const CLOCK_LITERALS: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];
const TIME_TYPES: [&str; 5] = ["date", "time", "timetz", "timestamp", "timestamptz"];
const RUN_STRINGS: [&str; 5] = ["execute", "query_to_xml", "table_to_xml", "crosstab", "ts_stat"];
const ROW_TO_TEXT: [&str; 7] =
    ["to_json", "to_jsonb", "row_to_json", "json_agg", "jsonb_agg", "array_agg", "hstore"];

pub struct SqlText(Vec<Piece>);

struct Piece {
    /// A name in lower case, a string's content, or punctuation.
    text: String,
    is_string: bool,
    clause: Clause,
    /// How many brackets are open after it.
    depth: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Clause {
    Select,
    From,
    Other,
}

impl SqlText {
    pub fn new(sql: &str) -> Self {
        let Ok(tokens) = Tokenizer::new(&PostgreSqlDialect {}, sql).tokenize() else {
            return Self::of_another_language(sql);
        };
        let (mut this, mut clause, mut outer) = (Self(Vec::new()), Clause::Select, Vec::new());
        for token in tokens {
            let (text, is_string, is_quoted) = match token {
                Token::Whitespace(_) => continue,
                Token::Word(word) => (word.value.to_lowercase(), false, word.quote_style.is_some()),
                Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => {
                    (text, true, true)
                }
                Token::DollarQuotedString(text) => (text.value, true, true),
                other => (other.to_string(), false, false),
            };
            let before = this.word(this.0.len().wrapping_sub(1));
            let is_in_function = |name: &str| {
                outer
                    .last()
                    .is_some_and(|(_, at): &(_, usize)| this.word(at.wrapping_sub(1)) == name)
            };
            clause = match &*text {
                _ if is_quoted => clause,
                "(" => {
                    outer.push((clause, this.0.len()));
                    let may_hold_tables = ["from", "join", "only", "(", ","].contains(&before);
                    if clause == Clause::From && !may_hold_tables { Clause::Other } else { clause }
                }
                ")" => outer.pop().map_or(clause, |(clause, _)| clause),
                "from"
                    if before == "distinct"
                        || ["extract", "substring", "trim", "overlay"]
                            .into_iter()
                            .any(is_in_function) =>
                {
                    clause
                }
                "select" | "return" | "returning" => Clause::Select,
                "from" | "join" | "table" | "update" => Clause::From,
                "where" | "group" | "having" | "order" | "limit" | "set" | "loop" | ";" => {
                    Clause::Other
                }
                _ => clause,
            };
            this.0.push(Piece { text, is_string, clause, depth: outer.len() });
        }
        this
    }

    /// Any word of it may be SQL.
    pub fn of_another_language(source: &str) -> Self {
        let piece = |text: &str, is_string| Piece {
            text: text.into(),
            is_string,
            clause: Clause::Other,
            depth: 0,
        };
        Self(vec![piece("execute", false), piece(source, true)])
    }

    /// Whether it makes SQL out of strings.
    pub fn is_dynamic(&self) -> bool {
        self.places().any(|at| RUN_STRINGS.contains(&self.word(at)))
    }

    /// The functions that it calls, and the tables and views that it reads.
    pub fn names(&self) -> [Vec<String>; 2] {
        let is_read = |at: &usize| {
            let start =
                if self.word(at.wrapping_sub(1)) == "." { at.saturating_sub(2) } else { *at };
            self.0[*at].clause == Clause::From
                && ["from", "join", "table", "update", "only", ",", "("]
                    .contains(&self.word(start.wrapping_sub(1)))
                && !["(", "."].contains(&self.word(at + 1))
        };
        let is_dynamic = self.is_dynamic();
        let in_strings =
            || self.0.iter().filter(|it| it.is_string && is_dynamic).flat_map(|it| words(&it.text));
        let name = |at| self.word(at).to_owned();
        [
            self.places()
                .filter(|at| self.word(at + 1) == "(")
                .map(name)
                .chain(in_strings())
                .collect(),
            self.places().filter(is_read).map(name).chain(in_strings()).collect(),
        ]
    }

    pub fn has_in_string(&self, name: &str) -> bool {
        self.0.iter().filter(|it| it.is_string).any(|it| words(&it.text).any(|word| word == name))
    }

    /// Whether it has `something.name`, which is also how a function of a row can be called.
    pub fn has_attribute(&self, name: &str) -> bool {
        self.places().any(|at| self.word(at) == "." && self.word(at + 1) == name)
    }

    /// A function or literal in it whose value changes by itself.
    pub fn clock(&self) -> Option<String> {
        let is_clock = |at: &usize| {
            let (word, is_call) = (self.word(*at), self.word(at + 1) == "(");
            let mut ahead = (at + 1..)
                .map(|at| self.word(at))
                .skip_while(|it| ["::", "as", "text", ")"].contains(it));
            is_call
                && (CLOCK_FUNCTIONS.contains(&word) || word == "age" && self.has_one_argument(*at))
                || CLOCK_KEYWORDS.contains(&word)
                || self.is_clock_literal(*at)
                    && (TIME_TYPES.contains(&self.word(at.wrapping_sub(1)))
                        || ["<", "<=", ">", ">=", "between"]
                            .contains(&self.word(at.wrapping_sub(1)))
                        || ["::", "as"].contains(&self.word(at + 1))
                            && ahead.next().is_some_and(|it| TIME_TYPES.contains(&it)))
        };
        let Piece { text, is_string, .. } = &self.0[self.places().find(is_clock)?];
        Some(if *is_string { format!("'{text}'") } else { text.clone() })
    }

    /// Those such as `'today'`, which are the clock if Postgres takes them for times.
    pub fn clock_literals(&self) -> impl Iterator<Item = String> {
        self.places()
            .filter(|at| self.is_clock_literal(*at))
            .map(|at| format!("'{}'", self.0[at].text))
    }

    /// Whether a select list names the column, to give it or to take it out.
    pub fn selects(&self, column: &str) -> bool {
        let column = column.to_lowercase();
        let mut selected = self.0.iter().filter(|it| it.clause == Clause::Select);
        selected.any(|it| {
            it.text == column || it.is_string && words(&it.text).any(|word| word == column)
        })
    }

    /// Whether it has `select *` or `alias.*`.
    pub fn has_star(&self) -> bool {
        self.places()
            .any(|at| self.word(at + 1) == "*" && ["select", ",", "."].contains(&self.word(at)))
    }

    /// Whether it turns a whole row into one value: one of this table, or with None of anything.
    pub fn serializes_row(&self, table: Option<&str>) -> bool {
        let is_alias = |name: &str| {
            let after = |at: usize| self.word(at + 1 + usize::from(self.word(at + 1) == "as"));
            table.is_none_or(|table| {
                name == table || self.places().any(|at| self.word(at) == table && after(at) == name)
            })
        };
        self.places().any(|at| {
            ROW_TO_TEXT.contains(&self.word(at))
                && ([")", "order"].contains(&self.word(at + 3)) || self.word(at + 4) == "*")
                && is_alias(self.word(at + 2))
        })
    }

    fn places(&self) -> std::ops::Range<usize> {
        0..self.0.len()
    }

    /// Empty for a string, and past either end.
    fn word(&self, at: usize) -> &str {
        self.0.get(at).filter(|it| !it.is_string).map_or("", |it| &it.text)
    }

    fn is_clock_literal(&self, at: usize) -> bool {
        self.0[at].is_string && CLOCK_LITERALS.contains(&&*self.0[at].text.trim().to_lowercase())
    }

    fn has_one_argument(&self, call: usize) -> bool {
        let depth = self.0[call + 1].depth;
        let mut inside = (call + 2..self.0.len()).take_while(|at| self.0[*at].depth >= depth);
        !inside.any(|at| self.word(at) == "," && self.0[at].depth == depth)
    }
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').map(str::to_lowercase)
}

#[cfg(test)]
mod tests {
    use super::SqlText;

    #[test]
    fn the_clock_is_told_from_words_that_look_like_it() {
        for sql in [
            "NOW ()",
            "at < current_date",
            "cast('now' as timestamptz)",
            "('now'::text)::date",
            "date 'Today'",
            "age(f(g(a, b), c))",
            "at between 'yesterday' and b",
        ] {
            assert!(SqlText::new(sql).clock().is_some(), "{sql}");
        }
        for sql in [
            "'Buy now (cheap)' || now",
            "a -- not now()\n/* /* now() */ now() */",
            "age(a, b) + age",
            "f('localtime', 'today')",
            "'now'::text",
            ")(age",
        ] {
            assert_eq!(SqlText::new(sql).clock(), None, "{sql}");
        }
    }

    #[test]
    fn a_table_is_read_only_where_one_can_stand() {
        let reads = |sql: &str| SqlText::new(sql).names()[1].contains(&"tax".to_owned());
        for sql in [
            "select 1 from a, s.\"tax\" t",
            "select 1 from (a join only tax on true)",
            "begin x := (table tax); end",
            "execute format('select 1 from %I', 'tax')",
        ] {
            assert!(reads(sql), "{sql}");
        }
        for sql in [
            "declare tax int := 2; begin return a * tax; end",
            "select a, tax, 'from tax', extract(day from tax) from b join c using (tax) where d is distinct from tax",
            "select 1 from a join b on a.tax = b.tax, f(1, tax)",
        ] {
            assert!(!reads(sql), "{sql}");
        }
    }

    #[test]
    fn a_column_is_selected_only_by_its_whole_name_in_a_select_list() {
        let selects = |sql: &str| SqlText::new(sql).selects("token");
        assert!(
            selects("select t.token from t")
                && selects("select to_jsonb(t) - '{a,token}'::text[] from t")
        );
        assert!(!selects("select to_json(api_tokens) from api_tokens where token is not null"));
    }
}
