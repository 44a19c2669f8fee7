//! Finds a column that looks secret in a route's values.
//!
//! Invariant: a column that the user has selected by name is one that they mean to give, or have taken out.

use super::findings::{Fault, FaultKind};
use crate::cache::Route;
use crate::config::Source;
use crate::postgres::{Connection, Derivation, Error, Names, SqlText, StatementResult};

pub async fn find_secrets(
    route: &Route,
    derivation: &Derivation,
    connection: &mut Connection,
    names: &Names,
) -> Result<Option<Fault>, Error> {
    match (&route.config.source, derivation.results.first()) {
        (Source::Table { table, value: None, .. }, _) => {
            in_row(route, table, connection, names).await
        }
        (Source::Client(_), _) | (_, None) => Ok(None),
        (_, Some(result)) => in_result(route, result, connection, names).await,
    }
}

async fn in_row(
    route: &Route,
    table: &str,
    connection: &mut Connection,
    names: &Names,
) -> Result<Option<Fault>, Error> {
    let table = connection.relation(table, names).await?;
    let (in_key, mut secrets) = (table.key_columns(&route.config)?, table.secret_columns());
    secrets.retain(|name| in_key.iter().all(|it| it.name != *name));
    Ok((!secrets.is_empty()).then(|| {
        let text = format!(
            "the whole row holds {}, which whoever can read Redis could read; choose its columns with `value`",
            secrets.join(", ")
        );
        Fault::new(route, "table", FaultKind::SecretLeftOut, text)
    }))
}

async fn in_result(
    route: &Route,
    StatementResult { reads, shown, .. }: &StatementResult,
    connection: &mut Connection,
    names: &Names,
) -> Result<Option<Fault>, Error> {
    let sql = SqlText::new(&route.config.source.own_sql());
    let own: Vec<_> = match shown {
        Some(shown) => {
            shown.iter().map(|(table, columns)| (table, columns.as_ref(), &sql)).collect()
        }
        None if sql.has_star() || sql.serializes_row(None) => {
            reads.tables.iter().map(|it| (&it.name, None, &sql)).collect()
        }
        None => Vec::new(),
    };
    let in_functions = reads.whole_rows.iter().map(|(table, body)| (table, None, body));
    for (table, columns, body) in own.into_iter().chain(in_functions) {
        let table = connection.relation(table, names).await?;
        let mut secrets = table.secret_columns();
        secrets.retain(|it| {
            !sql.selects(it) && !body.selects(it) && columns.is_none_or(|all| all.contains(*it))
        });
        if !secrets.is_empty() {
            let text = format!(
                "its value takes whole rows of {}, with {}, which whoever can read Redis could read; list the columns that it needs",
                table.name,
                secrets.join(", ")
            );
            return Ok(Some(Fault::new(
                route,
                route.config.source.setting(),
                FaultKind::SecretExposed,
                text,
            )));
        }
    }
    Ok(None)
}
