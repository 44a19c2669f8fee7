//! Parses SQL within limits, and spells names as Postgres does.
//!
//! Invariant: a tree that it gives is shallow enough to walk on the stack of `on_large_stack`.

use std::ops::ControlFlow;

use sqlparser::ast::{Expr, Ident, ObjectName, Query, Statement, Visit, Visitor};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, Tokenizer, Word};

use super::catalog::quoted;

const MOST_BYTES: usize = 1 << 20;
const MOST_TOKENS: usize = 50_000;
/// Of expressions and queries. A chain of `AND`s or `UNION`s is as deep as it is long.
pub const DEEPEST: usize = 1000;
const DEEPEST_BRACKETS: usize = 200;
const STACK: usize = 64 << 20;
const LONGEST_NAME: usize = 63;

/// Why some SQL was not analysed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("it is too large, or too deeply nested")]
    TooLarge,
    #[error("snowshed cannot parse it ({0})")]
    Syntax(String),
    #[error("it has {0}")]
    Unsupported(&'static str),
}

pub fn on_large_stack<T: Send>(
    work: impl FnOnce() -> Result<T, Unreadable> + Send,
) -> Result<T, Unreadable> {
    std::thread::scope(|threads| {
        let thread = std::thread::Builder::new().stack_size(STACK).spawn_scoped(threads, work);
        thread.ok().and_then(|it| it.join().ok()).unwrap_or(Err(Unreadable::TooLarge))
    })
}

pub fn parse(sql: &str) -> Result<Box<Query>, Unreadable> {
    if sql.len() > MOST_BYTES {
        return Err(Unreadable::TooLarge);
    }
    let dialect = PostgreSqlDialect {};
    let mut tokens = (Tokenizer::new(&dialect, sql).tokenize_with_location())
        .map_err(|error| Unreadable::Syntax(error.to_string()))?;
    // The parser does not know these words, and they tie nothing.
    let is_needless = |word: &Word| {
        word.quote_style.is_none()
            && ["variadic", "symmetric"].iter().any(|it| word.value.eq_ignore_ascii_case(it))
    };
    tokens.retain(|it| match &it.token {
        Token::Word(word) => !is_needless(word),
        other => !matches!(other, Token::Whitespace(_)),
    });
    let set_operators = [Keyword::UNION, Keyword::EXCEPT, Keyword::INTERSECT];
    let arms = tokens.iter().filter(
        |it| matches!(&it.token, Token::Word(word) if set_operators.contains(&word.keyword)),
    );
    if tokens.len() > MOST_TOKENS || arms.count() > DEEPEST {
        return Err(Unreadable::TooLarge);
    }
    let parser = Parser::new(&dialect).with_recursion_limit(DEEPEST_BRACKETS);
    let mut statements = (parser.with_tokens_with_locations(tokens).parse_statements())
        .map_err(|error| Unreadable::Syntax(error.to_string().replace("sql parser error: ", "")))?;
    match (statements.pop(), statements.is_empty()) {
        (Some(Statement::Query(query)), true) if query.visit(&mut Depth(0)).is_continue() => {
            Ok(query)
        }
        (Some(Statement::Query(_)), true) => Err(Unreadable::TooLarge),
        _ => Err(Unreadable::Unsupported("something other than one SELECT")),
    }
}

struct Depth(usize);

impl Visitor for Depth {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0 += 1;
        if self.0 > DEEPEST { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0 -= 1;
        ControlFlow::Continue(())
    }
}

pub fn name(ident: &Ident) -> String {
    let text = &ident.value[..ident.value.floor_char_boundary(LONGEST_NAME)];
    if ident.quote_style.is_some() { text.to_owned() } else { text.to_ascii_lowercase() }
}

pub fn name_parts(object: &ObjectName) -> Vec<String> {
    object.0.iter().filter_map(|part| part.as_ident().map(name)).collect()
}

/// As `Catalog::relations` has it.
pub fn relation_name(object: &ObjectName) -> String {
    name_parts(object).iter().map(|part| quoted(part)).collect::<Vec<_>>().join(".")
}

/// Whether it stands for all the columns of something.
pub fn is_star(expr: &Expr) -> bool {
    match expr {
        Expr::Nested(inside) => is_star(inside),
        other => matches!(other, Expr::QualifiedWildcard(..) | Expr::Wildcard(_)),
    }
}

pub enum Child<'a> {
    Expr(&'a Expr),
    Query(&'a Query),
}

/// Hands `visit` the outermost expressions and queries in `node`, below the `skipped` outer levels.
pub fn visit_children(
    node: &impl Visit,
    skipped: usize,
    mut visit: impl FnMut(Child<'_>) -> Result<(), Unreadable>,
) -> Result<(), Unreadable> {
    node.visit(&mut Children { depth: 0, wanted: skipped + 1, visit: &mut visit })
        .break_value()
        .map_or(Ok(()), Err)
}

/// It is not generic, since each type of visitor gets its own copy of the walk over all of SQL.
struct Children<'a> {
    depth: usize,
    wanted: usize,
    visit: &'a mut dyn FnMut(Child<'_>) -> Result<(), Unreadable>,
}

impl Children<'_> {
    fn enter(&mut self, child: Child<'_>) -> ControlFlow<Unreadable> {
        self.depth += 1;
        let outcome = if self.depth == self.wanted { (self.visit)(child) } else { Ok(()) };
        outcome.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn leave(&mut self) -> ControlFlow<Unreadable> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}

impl Visitor for Children<'_> {
    type Break = Unreadable;

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Unreadable> {
        self.enter(Child::Expr(expr))
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<Unreadable> {
        self.leave()
    }

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Unreadable> {
        self.enter(Child::Query(query))
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<Unreadable> {
        self.leave()
    }
}
