//! Guesses the table behind some keys from their words, when their values show nothing. It does no I/O.
//!
//! Invariant: a name is weak evidence, so any doubt keeps the route out of the file.

use std::cmp::Reverse;

use super::by_value::Trial;
use super::probes::Path;
use crate::key::{KeyGroup, is_uuid};
use crate::learning::state_words::words;

pub struct Guess<'a> {
    pub trial: &'a Trial,
    pub doubt: Option<String>,
}

/// Whether the path is a primary key that the group's words or UUIDs may stand for.
pub fn may_name(group: &KeyGroup, path: &Path) -> bool {
    path.is_primary_key() && (0..group.placeholders()).any(|at| naming(group, at, path).is_some())
}

/// How near the placeholder the table is named, and how well. A UUID belongs to one table, whatever the key calls it.
type Naming = Option<(Reverse<usize>, (usize, bool))>;

fn naming(group: &KeyGroup, placeholder: usize, path: &Path) -> Option<Naming> {
    let before = words(&group.shape.0[..=placeholder].join(" "));
    let named = (0..before.len()).find_map(|back| {
        Some((Reverse(back), likeness(path.gives(), &before[..before.len() - back])?))
    });
    (named.is_some() || is_uuid(&group.members[0].1[placeholder])).then_some(named)
}

/// Of the primary keys that have most of the ids.
pub fn guess<'a>(group: &KeyGroup, trials: &'a [Trial], paths: &[Path]) -> Option<Guess<'a>> {
    let has_most = |it: &&Trial| {
        paths[it.path].is_primary_key()
            && it.rows.iter().filter(|it| !it.is_empty()).count() * 2 >= it.rows.len()
    };
    let rank =
        |trial: &'a Trial| Some((naming(group, trial.placeholder, &paths[trial.path])?, trial));
    let mut ranked: Vec<_> = trials.iter().filter(has_most).filter_map(rank).collect();
    ranked.sort_by_key(|(named, _)| *named);
    let (named, trial) = ranked.pop()?;
    let rival =
        ranked.last().filter(|(other, _)| *other == named).map(|(_, it)| paths[it.path].gives());
    // An id belongs to the word before it: `user:7:orders` is a user's, and `products:page:7` nobody's.
    let doubt = match rival {
        _ if named.is_some_and(|(back, _)| back.0 > 0) => {
            Some("another word stands between the table's name and the id".into())
        }
        _ if !words(&group.shape.0[trial.placeholder + 1..].join(" ")).is_empty() => {
            Some("the words after the id suggest other tables, or no row at all".into())
        }
        rival => rival.map(|rival| format!("{rival} fits them as well")),
    };
    Some(Guess { trial, doubt })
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
