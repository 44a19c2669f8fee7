//! Users' queries whose rows are keys: `keys`, and lookups.
//!
//! Invariant: a planned one gives a column of text for each placeholder, which is NULL exactly
//! where the placeholder is not given.

use smallvec::SmallVec;
use sqlx::Row as _;
use sqlx::postgres::PgRow;

use crate::config::RouteConfig;
use crate::key::{KeyCodec, Kind, Rule, Unreadable};
use crate::postgres::catalog::key_types::BaseType;
use crate::postgres::error::Error;

/// Which placeholders a query's columns are.
pub struct KeyColumns {
    /// For each placeholder, the type of its column, if it has one.
    pub types: Vec<Option<BaseType>>,
    pub keys_per_row: u64,
}

impl KeyColumns {
    /// A query may leave out the placeholders whose values the route lists.
    pub fn new(route: &RouteConfig, setting: &str, columns: &[BaseType]) -> Result<Self, Error> {
        let wanted = route.rules.len();
        let fewest = route.rules.iter().filter(|rule| !rule.is_enumerable()).count();
        let is_whole = columns.len() == wanted;
        if !is_whole && (columns.len() != fewest || fewest == 0) {
            let or_fewer = match fewest {
                0 => String::new(),
                _ if fewest == wanted => String::new(),
                _ => format!(", or {fewest}, without those whose values are listed"),
            };
            return Err(Error::unfit(format!(
                "`{setting}` must give {wanted} columns, one for each placeholder{or_fewer}"
            )));
        }
        let mut columns = columns.iter().cloned();
        let column = |rule: &Rule| (is_whole || !rule.is_enumerable()).then(|| columns.next())?;
        let types: Vec<_> = route.rules.iter().map(column).collect();
        let named = route.key.placeholders().iter().map(|it| &*it.name).zip(&route.rules);
        let open = named.zip(&types).filter(|(_, column)| column.is_none()).map(|(it, _)| it);
        Ok(Self { keys_per_row: Rule::keys_per_row(open).map_err(Error::unfit)?, types })
    }

    /// For a query that gives the placeholders at these positions, in order.
    pub fn giving(placeholders: usize, given: &[usize], columns: &[BaseType]) -> Self {
        let column = |at| columns.get(given.iter().position(|it| *it == at)?).cloned();
        Self { types: (0..placeholders).map(column).collect(), keys_per_row: 1 }
    }

    pub fn given(&self) -> Vec<usize> {
        (0..self.types.len()).filter(|at| self.types[*at].is_some()).collect()
    }

    pub fn kinds(&self) -> Vec<Option<Kind>> {
        self.types.iter().map(|it| it.as_ref()?.kind()).collect()
    }

    /// What follows `select`, to read `query` after `before` in a `from` clause.
    pub fn selection(&self, before: &str, query: &str) -> String {
        let (mut printed, mut names, mut conditions) =
            (Vec::new(), Vec::new(), vec!["true".into()]);
        for (column, n) in self.types.iter().zip(1..) {
            let name = format!("listed.key_{n}");
            printed.push(column.as_ref().map_or_else(|| "null::text".into(), |it| it.print(&name)));
            if column.is_some() {
                names.push(format!("key_{n}"));
                conditions.push(format!("{name} is not null"));
            }
        }
        let (printed, names) = (printed.join(", "), names.join(", "));
        // Users' SQL ends with a line end, in case it ends with a comment.
        format!(
            "{printed} from {before} (\n{query}\n) as listed ({names}) where {}",
            conditions.join(" and ")
        )
    }
}

/// Hands `visit` the keys of one row of a planned query.
pub fn visit_keys(
    row: &PgRow,
    codec: &KeyCodec,
    visit: impl FnMut(&[u8]),
) -> Result<(), Unreadable> {
    let values = (0..row.len()).map(|at| row.try_get_raw(at).ok()?.as_bytes().ok());
    codec.keys_of(&values.collect::<SmallVec<[_; 4]>>(), visit)
}
