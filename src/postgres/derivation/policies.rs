//! What row-level security adds to the SQL of an application that builds its own values.
//!
//! Invariant: snowshed's own loads are never under a policy, since Postgres refuses those.

use crate::analysis::{Dependency, Gap};
use crate::postgres::catalog::relations::Relation;
use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

impl Connection {
    /// Those on the tables that `table`'s policies read.
    pub(super) async fn policy_dependencies(
        &mut self,
        table: &Relation,
        placeholders: usize,
        names: &Names,
    ) -> Result<Vec<Dependency>, Error> {
        let policies = "(select json_build_array(relname, array(
                            select pg_get_expr(polqual, polrelid) from pg_policy
                            where polrelid = c.oid and polcmd in ('r', '*') and polqual is not null order by polname))
                         from pg_class c where oid = $1::text::oid)";
        let (alias, conditions): (String, Vec<String>) =
            self.value(policies, &[&table.oid.to_string()]).await?;
        let gap = Gap::new(
            format!("a row security policy of {} reads it", table.name),
            "nothing can, while the policy stands",
        );
        let (name, alias, mut found) = (&table.name, identifier(&alias), Vec::new());
        for condition in conditions {
            let sql = format!("select from (select (null::{name}).*) as {alias} where {condition}");
            let reads = self.reads(&sql).await?;
            for read in reads.tables.iter().chain(&reads.in_functions) {
                let other = self.relation(&read.name, names).await?.name;
                found.push(Dependency::on_every_key(&other, placeholders, gap.clone()));
            }
        }
        Ok(found)
    }
}
