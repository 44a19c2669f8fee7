//! What can change a query's result: the tables that it reads, and the clock.
//!
//! Invariant: Postgres itself names the tables of the query and its views. It records nothing of a
//! function's body, so that is read as text.

use serde::Deserialize;

use super::sql_text::SqlText;

use crate::postgres::connect::connection::Connection;
use crate::postgres::error::Error;

const INVALID_DATETIME: &str = "22007";

#[derive(Default)]
pub struct Reads {
    /// Those in the query and its views, and those that a function may read.
    pub tables: Vec<TableRead>,
    pub in_functions: Vec<TableRead>,
    /// A function or literal whose value changes by itself.
    pub clock: Option<String>,
    /// The tables whose whole rows a function seems to give, each with that function's body.
    pub whole_rows: Vec<(String, SqlText)>,
}

#[derive(Clone, Deserialize, PartialEq)]
pub struct TableRead {
    pub oid: u32,
    pub name: String,
}

/// Something that a word of the query, or of what that leads to, may stand for.
#[derive(Deserialize)]
struct Candidate {
    word: String,
    kind: CandidateKind,
    source: String,
    table: Option<TableRead>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum CandidateKind {
    Table,
    View,
    Function,
    RowFunction,
    /// One behind an operator, a cast or an aggregate.
    HiddenFunction,
    /// One in neither SQL nor PL/pgSQL.
    ForeignFunction,
}

impl Connection {
    pub async fn reads(&mut self, query: &str) -> Result<Reads, Error> {
        let (mut reads, tables) = (self.reads_by_text(query).await?, self.locked_by(query).await?);
        for literal in SqlText::new(query).clock_literals() {
            let spoilt = query.replace(&literal, "'no time'");
            let spoilt = self
                .execute(&format!(
                    "prepare snowshed_trial as {spoilt}\n; deallocate snowshed_trial"
                ))
                .await;
            if spoilt.is_err_and(|error| error.is(&[INVALID_DATETIME])) {
                reads.clock.get_or_insert(literal);
                break;
            }
        }
        Ok(Reads { tables, ..reads })
    }

    /// Whether a condition on a table's row reads nothing else. In any doubt, it does.
    pub async fn depends_on_row_alone(&mut self, condition: &str) -> Result<bool, Error> {
        if condition == "true" {
            return Ok(true);
        }
        let text = SqlText::new(condition);
        let [calls, tables] = text.names();
        if !tables.is_empty()
            || calls.iter().any(|it| it == "current_setting")
            || text.clock_literals().next().is_some()
        {
            return Ok(false);
        }
        match self.reads_by_text(condition).await {
            Err(error) if error.is_permanent() => Ok(false),
            found => found.map(|it| it.clock.is_none() && it.in_functions.is_empty()),
        }
    }

    /// The tables that these names stand for, with their partitions.
    pub async fn table_oids(&mut self, names: &[String]) -> Result<Vec<u32>, Error> {
        let oids = "array(select coalesce(relid, to_regclass(name))::oid::int8 from json_array_elements_text($1::json) name left join pg_partition_tree(to_regclass(name)) on true where to_regclass(name) is not null)";
        self.value(oids, &[&serde_json::json!(names).to_string()]).await
    }

    /// The tables in a query and under its views, which Postgres locks to prepare it.
    async fn locked_by(&mut self, query: &str) -> Result<Vec<TableRead>, Error> {
        let locked = "select coalesce(json_agg(json_build_object('oid', oid::int8, 'name', oid::regclass::text) order by oid), '[]')
                      from pg_class where relkind in ('r', 'p', 'm', 'f', 'S') and oid >= 16384
                       and oid in (select relation from pg_locks where pid = pg_backend_pid())";
        self.simple_value(&format!(
            "prepare snowshed_trial as {query}\n; deallocate snowshed_trial; {locked}"
        ))
        .await
    }

    /// Leaves out the tables that `locked_by` finds.
    async fn reads_by_text(&mut self, sql: &str) -> Result<Reads, Error> {
        let query = concat!(include_str!("sql/used.sql"), include_str!("sql/candidates.sql"));
        let mut candidates: Vec<Candidate> = self.rows(query, &[sql, "[]"]).await?;
        let (own, mut reads) = (SqlText::new(sql), Reads::default());
        let tables: Vec<_> =
            candidates.extract_if(.., |it| it.kind == CandidateKind::Table).collect();
        // Each has what it is, and whether Postgres locks its tables to prepare the query.
        let mut unread = vec![(sql.to_owned(), CandidateKind::View, true)];
        while let Some((source, kind, is_locked)) = unread.pop() {
            let text = match kind {
                CandidateKind::ForeignFunction => SqlText::of_another_language(&source),
                _ => SqlText::new(&source),
            };
            let [calls, relations] = text.names();
            let is_reached = |it: &mut Candidate| match it.kind {
                CandidateKind::View => relations.contains(&it.word),
                CandidateKind::HiddenFunction => true,
                kind => {
                    calls.contains(&it.word)
                        || kind == CandidateKind::RowFunction && text.has_attribute(&it.word)
                }
            };
            let mut words = tables
                .iter()
                .chain(&candidates)
                .filter(|it| it.kind != CandidateKind::HiddenFunction);
            let names_in_strings =
                text.is_dynamic() && words.any(|it| text.has_in_string(&it.word));
            unread.extend(
                candidates
                    .extract_if(.., is_reached)
                    .map(|it| (it.source, it.kind, is_locked && it.kind == CandidateKind::View)),
            );
            reads.clock = reads.clock.or(text.clock());
            let read: Vec<_> = tables
                .iter()
                .filter(|it| relations.contains(&it.word) && (!is_locked || text.is_dynamic()))
                .collect();
            // It can read any table.
            if text.is_dynamic() && kind != CandidateKind::ForeignFunction && !names_in_strings {
                reads.clock.get_or_insert("dynamic SQL".into());
            }
            let passes_rows_on = text.has_star()
                && (text.serializes_row(None) || own.serializes_row(None) || own.has_star());
            for (word, table) in
                read.into_iter().filter_map(|it| Some((&it.word, it.table.clone()?)))
            {
                if passes_rows_on || text.serializes_row(Some(word)) {
                    reads.whole_rows.push((table.name.clone(), SqlText::new(&source)));
                }
                if !reads.in_functions.contains(&table) {
                    reads.in_functions.push(table);
                }
            }
        }
        Ok(reads)
    }
}
