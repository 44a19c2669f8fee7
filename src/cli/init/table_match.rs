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
}

pub async fn match_table(
    group: &KeyGroup,
    tables: &[String],
    connection: &mut Connection,
    names: &Names,
) -> Result<Option<TableMatch>> {
    let key_words = words(&group.literals());
    let mut ranked: Vec<_> = tables.iter().map(|name| (likeness(name, &key_words), name)).collect();
    ranked.sort_by_key(|(likeness, _)| std::cmp::Reverse(*likeness));
    let by_id = if group.placeholders() == [&Part::Uuid] { MOST_TABLES_BY_ID } else { 0 };
    let named = ranked.iter().take_while(|(likeness, _)| likeness.is_some()).count();
    for (_, name) in ranked.iter().take(named + by_id) {
        match try_table(group, name, connection, names).await {
            Ok(Some(found)) => return Ok(Some(found)),
            Err(error @ Error::Unreachable(_)) => return Err(error.into()),
            // The role may not read it, or the ids do not fit its columns.
            Ok(None) | Err(_) => {}
        }
    }
    Ok(None)
}

async fn try_table(
    group: &KeyGroup,
    name: &str,
    connection: &mut Connection,
    names: &Names,
) -> Result<Option<TableMatch>, Error> {
    let (table, parts) =
        (connection.family(name, names).await?.swap_remove(0), group.placeholders());
    if table.primary_key.len() != parts.len() || parts.is_empty() {
        return Ok(None);
    }
    for (column, part) in table.primary_key.iter().zip(parts) {
        let fits = match table.column(column)?.key_kind()? {
            Kind::Int2 | Kind::Int4 | Kind::Int8 => *part == Part::Integer,
            Kind::Uuid => *part == Part::Uuid,
            Kind::Text => true,
        };
        if !fits {
            return Ok(None);
        }
    }
    let ids: Vec<_> = group.captures().step_by(group.len().div_ceil(TRIED_IDS)).collect();
    let (found, tried) = (connection.count_rows(&table, &ids).await?, ids.len());
    Ok((found * 2 >= tried).then_some(TableMatch { table, found, tried }))
}

/// Higher for a table that is named later in the key, and by more of its words. Django puts the
/// application's name before the model's, so a table's last words are enough.
fn likeness(table: &str, key_words: &[String]) -> Option<(usize, usize, bool)> {
    let table = words(table.rsplit('.').next()?);
    let ending_at = |end: usize| {
        let key = &key_words[..end];
        let by_words = table.iter().rev().zip(key.iter().rev()).take_while(|(a, b)| a == b).count();
        let is_joined = |from: &usize| key.last() == Some(&table[*from..].concat());
        let shared =
            (0..table.len()).find(is_joined).map_or(0, |from| table.len() - from).max(by_words);
        (shared > 0).then_some((end, shared, shared == table.len()))
    };
    (1..=key_words.len()).rev().find_map(ending_at)
}

/// In lower case, and with the endings that plurals change taken off.
fn words(text: &str) -> Vec<String> {
    let text = text.to_lowercase().replace("people", "person").replace("children", "child");
    let stem =
        |word: &str| word.trim_end_matches('s').trim_end_matches(['e', 'i', 'y', 's']).to_owned();
    text.split(|c: char| !c.is_alphabetic()).map(stem).filter(|word| !word.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_that_a_key_names_comes_first() {
        let tables =
            ["shop_category", "categories", "addresses", "items", "sales.order_items", "people"];
        let best = |key: &str| {
            let ranked = tables.map(|table| (likeness(table, &words(key)), table));
            ranked.into_iter().max().filter(|(likeness, _)| likeness.is_some()).map(|it| it.1)
        };
        assert_eq!(best(":1:category: "), Some("categories"));
        assert_eq!(best("shop:category: "), Some("shop_category"));
        assert_eq!(best("people:address/ "), Some("addresses"));
        assert_eq!(best("OrderItem: "), Some("sales.order_items"));
        assert_eq!(best("person: "), Some("people"));
        assert_eq!(best("session: "), None);
    }
}
