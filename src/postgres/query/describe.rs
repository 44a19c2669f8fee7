//! Asks Postgres what a user's SQL takes and gives. Invariant: the SQL is not run.

use sqlx::postgres::PgTypeInfo;
use sqlx::{AssertSqlSafe, Column as _, Executor, SqlSafeStr, Statement};
use std::sync::Arc;

use crate::postgres::catalog::key_types::BaseType;
use crate::postgres::connect::connection::Connection;
use crate::postgres::error::Error;

pub struct Description {
    pub parameters: Vec<BaseType>,
    pub columns: Vec<BaseType>,
    pub column_names: Vec<String>,
}

impl Connection {
    pub(in crate::postgres) async fn describe(
        &mut self,
        sql: &str,
    ) -> Result<Arc<Description>, Error> {
        self.remembering("statement", sql, async |this| this.ask_about(sql).await).await
    }

    async fn ask_about(&mut self, sql: &str) -> Result<Description, Error> {
        let sql = AssertSqlSafe(sql).into_sql_str();
        let statement = match self.in_session(async |inner| Ok(inner.prepare(sql).await?)).await {
            Err(error) if error.is_permission_denied() => {
                Err(Error::unfit(error.with_privilege_remedy()))
            }
            Err(error) if error.is_permanent() => {
                Err(Error::unfit(format!("{error}; correct the route's SQL, and try it in psql")))
            }
            outcome => outcome,
        }?;
        let taken = statement.parameters().and_then(|either| either.left()).unwrap_or_default();
        let types = taken.iter().chain(statement.columns().iter().map(|it| it.type_info()));
        let oids: Vec<_> = types.filter_map(PgTypeInfo::oid).map(|oid| oid.0).collect();
        let bases = async |this: &mut Self| this.base_types(&oids).await;
        let mut parameters = self.remembering("types", &format!("{oids:?}"), bases).await?.to_vec();
        if parameters.len() != taken.len() + statement.columns().len() {
            return Err(Error::said("40001", "a type was dropped while a route was being planned"));
        }
        Ok(Description {
            columns: parameters.split_off(taken.len()),
            parameters,
            column_names: statement.columns().iter().map(|it| it.name().to_owned()).collect(),
        })
    }
}
