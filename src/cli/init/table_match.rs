//! Finds the table behind a group of keys: by its name, and then by trying their ids.
//!
//! Invariant: each trial is a lookup of a few rows by primary key.

use anyhow::Result;

use super::key_groups::{KeyGroup, Part};
use crate::key::Kind;
use crate::postgres::{Connection, Error, Names, Relation};

const TRIED_IDS: usize = 50;
/// UUIDs belong to one table, whatever the key calls it, so this many others are tried too.
const MOST_TABLES_BY_ID: usize = 200;

pub struct TableMatch {
    pub table: Relation,
    pub found: usize,
    pub tried: usize,
    /// Another table that fits as well.
    pub rival: Option<String>,
}

pub async fn match_table(
    group: &KeyGroup,
    tables: &[String],
    connection: &mut Connection,
    names: &Names,
) -> Result<Option<TableMatch>> {
    // An id belongs to the word before it: `user:7:orders` is a user's, and `products:page:7` nobody's.
    let key_words = words(group.literals().rsplit_once(' ').unwrap_or_default().0);
    let mut ranked: Vec<_> = tables.iter().map(|name| (likeness(name, &key_words), name)).collect();
    ranked.sort_by_key(|(likeness, _)| std::cmp::Reverse(*likeness));
    let by_id = if group.placeholders() == [&Part::Uuid] { MOST_TABLES_BY_ID } else { 0 };
    let named = ranked.iter().take_while(|(likeness, _)| likeness.is_some()).count();
    let mut best = None::<(_, TableMatch)>;
    for (likeness, name) in ranked.iter().take(named + by_id) {
        if best.as_ref().is_some_and(|(best, _)| best != likeness || likeness.is_none()) {
            break;
        }
        match (try_table(group, name, connection, names).await, &mut best) {
            (Ok(Some(rival)), Some((_, best))) => best.rival = Some(rival.table.short_name),
            (Ok(Some(found)), None) => best = Some((*likeness, found)),
            (Err(error @ Error::Unreachable(_)), _) => return Err(error.into()),
            // The role may not read it, or the ids do not fit its columns.
            _ => {}
        }
    }
    Ok(best.map(|(_, found)| found))
}

async fn try_table(
    group: &KeyGroup,
    name: &str,
    connection: &mut Connection,
    names: &Names,
) -> Result<Option<TableMatch>, Error> {
    let (table, parts) = (connection.relation(name, names).await?, group.placeholders());
    if table.primary_key.len() != parts.len() || parts.is_empty() {
        return Ok(None);
    }
    for (column, part) in table.primary_key.iter().zip(parts) {
        let fits = match table.column(column)?.key_kind(false)? {
            Kind::Int2 | Kind::Int4 | Kind::Int8 | Kind::Numeric => *part == Part::Integer,
            Kind::Uuid => *part == Part::Uuid,
            Kind::Text | Kind::Char | Kind::Citext => true,
            Kind::Date => false,
        };
        if !fits {
            return Ok(None);
        }
    }
    let ids: Vec<_> = group.captures().step_by(group.len().div_ceil(TRIED_IDS)).collect();
    let (found, tried) = (connection.count_rows(&table, &ids).await?, ids.len());
    Ok((found * 2 >= tried).then_some(TableMatch { table, found, tried, rival: None }))
}

/// Higher for a table whose name ends in more of the key's last words. Django puts the application's
/// name before the model's, so a table's last words are enough.
fn likeness(table: &str, key_words: &[String]) -> Option<(usize, bool)> {
    let table = words(table.rsplit('.').next()?);
    let endings = |words: &[String]| -> Vec<_> {
        (0..words.len()).map(|from| stem(&words[from..].concat())).collect()
    };
    let (own, of_key) = (endings(&table), endings(key_words));
    let from = own.iter().position(|it| !it.is_empty() && of_key.contains(it))?;
    Some((own[from].len(), from == 0))
}

/// In lower case.
pub fn words(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

/// With the endings that plurals change taken off.
fn stem(word: &str) -> String {
    let word = word.replace("people", "person").replace("children", "child");
    word.trim_end_matches(['e', 'i', 'y', 's']).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_that_a_key_names_comes_first() {
        let tables = [
            "shop_category",
            "categories",
            "addresses",
            "items",
            "sales.order_items",
            "people",
            "shop_lineitem",
        ];
        let best = |key: &str| {
            let ranked = tables.map(|table| (likeness(table, &words(key)), table));
            ranked.into_iter().max().filter(|(likeness, _)| likeness.is_some()).map(|it| it.1)
        };
        assert_eq!(best(":1:category: "), Some("categories"));
        assert_eq!(best("shop:category: "), Some("shop_category"));
        assert_eq!(best("people:address/ "), Some("addresses"));
        assert_eq!(best("OrderItem: "), Some("sales.order_items"));
        assert_eq!(best("item:page: "), None);
        assert_eq!(best("line_item: "), Some("shop_lineitem"));
        assert_eq!(best("person: "), Some("people"));
        assert_eq!(best("session: "), None);
    }
}
