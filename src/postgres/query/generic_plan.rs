//! Has Postgres plan a query for any value of its parameters. Invariant: the query is not run.

use serde_json::Value;

use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::error::Error;

impl Connection {
    /// The tables that it reads whole even where an index is preferred. Fails if the role may not run it.
    pub async fn scanned_tables(&mut self, query: &str) -> Result<Vec<String>, Error> {
        let values = match self.describe(query).await?.parameters.len() {
            0 => String::new(),
            count => format!("({})", vec!["null"; count].join(",")),
        };
        // A statement outlives a failure, and behind a pooler its connection too.
        let name = format!("snowshed_explained_{}", fastrand::u64(..));
        // NULLs would prune every partition.
        let explain = format!(
            "set local plan_cache_mode = force_generic_plan; set local enable_seqscan = off; set local row_security = off; \
             set local enable_partition_pruning = off; prepare {name} as {query}\n; \
             explain (verbose, format json) execute {name} {values}; deallocate {name}"
        );
        let explained = self.simple_value::<Value>(&explain).await;
        if explained.as_ref().is_err_and(|error| !matches!(error, Error::Unreachable(_))) {
            self.simple_value::<Value>(&format!("deallocate {name}")).await.ok();
        }
        let (explained, mut scanned) = (explained?, Vec::new());
        let mut unread = vec![&explained[0]["Plan"]];
        while let Some(node) = unread.pop() {
            unread.extend(node["Plans"].as_array().into_iter().flatten());
            let is_whole = match node["Node Type"].as_str() {
                Some("Index Scan" | "Index Only Scan") => node["Index Cond"].is_null(),
                kind => kind == Some("Seq Scan"),
            };
            let names =
                ["Schema", "Relation Name"].map(|field| node[field].as_str().map(identifier));
            if let (true, [Some(schema), Some(table)]) = (is_whole, names) {
                scanned.push(format!("{schema}.{table}"));
            }
        }
        Ok(scanned)
    }
}
