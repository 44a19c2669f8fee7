//! The Postgres half of `snowshed check`. Invariant: it opens each kind of connection that `run`
//! does and tries each kind of query, and changes nothing.

use std::sync::Arc;

use futures_util::future::OptionFuture;

use super::lookups::check_lookups;
use super::report::Report;
use crate::app::{Findings, Parts};
use crate::cache::{Route, Standing};
use crate::config::{Config, RouteConfig, Source};
use crate::postgres::{Connection, DATE_STYLE, Database, Error, Method, Purpose, ServerFacts};

struct Check<'a> {
    database: &'a Database,
    control: Connection,
    findings: &'a Findings,
    report: &'a mut Report,
}

/// Tries what `findings` could not tell, for these routes.
pub async fn check_postgres(
    config: &Config,
    parts: &Parts,
    findings: &Findings,
    routes: impl Iterator<Item = &Arc<Route>>,
    report: &mut Report,
) -> Result<(), Error> {
    let Some(database) = &parts.context.database else { return Ok(()) };
    let mut control = database.connect(Purpose::Control).await?;
    let server = control.server(&database.names).await?;
    match server.version / 10_000 {
        major @ 14.. => report.fine(format_args!(
            "Postgres {major} answers, as {} in {}",
            server.role, server.database
        )),
        major => report.fault(format_args!("Postgres is version {major}; upgrade to 14 or later")),
    }
    let mut check = Check { database, control, findings, report };
    let mut loads = database.connect(Purpose::Load).await?;
    if database.has_pooler() {
        database.ensure_server_is(&loads.identity.id).await?;
    }
    for route in routes {
        check
            .route(route, parts.place(config, route, route.config.source.setting()), &mut loads)
            .await?;
    }
    check.session().await?;
    if let Some(survey) = findings.survey.as_ref().filter(|it| it.followable().next().is_some()) {
        check.feed(survey.method, &server, config).await?;
    }
    tokio::join!(check.control.close(), loads.close());
    Ok(())
}

impl Check<'_> {
    async fn route(
        &mut self,
        state: &Route,
        place: &str,
        loads: &mut Connection,
    ) -> Result<(), Error> {
        let (route, name, faults_before) =
            (&state.config, state.config.name(), self.report.failures());
        match self.table(route).await {
            Err(Error::Unfit(_)) => {}
            outcome => outcome?,
        }
        let is_at_fault = self.findings.faults.iter().any(|it| it.is_of(state));
        let plan = match state.plan() {
            Ok(plan) => plan,
            Err(why) if route.has_tables() && !is_at_fault => {
                self.report.passing_fault(format_args!(
                    "route {name:?}: {why}; look for a lock in pg_locks, and try again"
                ));
                return Ok(());
            }
            Err(_) => return Ok(()),
        };
        let trial = match OptionFuture::from(plan.load.as_ref().map(|it| loads.try_out(it))).await {
            Some(Err(error)) if !error.is_about_data() => Err(error),
            _ => self.control.try_keys(&plan).await,
        };
        match trial {
            Err(error @ Error::Unreachable(_)) => return Err(error),
            Err(_) if state.standing() == Standing::Unsound => {}
            Err(error) if error.is_permission_denied() => self
                .report
                .fault(format_args!("{place}route {name:?}: {}", error.with_privilege_remedy())),
            Err(error) if error.is_permanent() => self
                .report
                .fault(format_args!("{place}route {name:?}: a trial load failed: {error}")),
            Err(error) => self
                .report
                .passing_fault(format_args!("route {name:?}: a trial load failed: {error}")),
            Ok(()) => {}
        }
        check_lookups(&name, &plan.derivation, &mut self.control, self.report).await?;
        let is_followed =
            self.findings.survey.as_ref().is_some_and(|survey| survey.can_follow(state.id));
        if self.report.failures() == faults_before && !is_at_fault {
            let fate = if is_followed {
                "its changes can be followed"
            } else {
                "lives on TTLs and deletes"
            };
            let source = match (route.kind.is_sql(), route.kind.is_observed()) {
                (true, _) => "loads",
                (false, true) => "only observes",
                (false, false) => "is built by the application",
            };
            self.report.fine(format_args!("route {name:?} {source}, and {fate}"));
            if is_followed {
                self.report.dependencies(route, &plan.derivation.dependencies);
            }
        }
        Ok(())
    }

    async fn table(&mut self, route: &RouteConfig) -> Result<(), Error> {
        let Source::Table { table, .. } = &route.source else { return Ok(()) };
        let (family, name) =
            (self.control.family(table, &self.database.names).await?, route.name());
        let columns = family[0].key_columns(route)?;
        let mut stored = family.iter().filter(|table| matches!(table.kind, 'r' | 'm'));
        let compared =
            columns.iter().zip(&route.rules).map(|(it, rule)| it.compared(rule.ignores_case));
        let compared: Vec<_> = compared.collect();
        if stored.any(|table| !compared.iter().any(|it| table.has_index_on(it))) {
            let columns = compared.join(", ");
            self.report.warning(format_args!(
                "route {name:?}: no index starts with a key column, so each load reads the whole table; run CREATE INDEX ON {} ({columns})",
                family[0].name
            ));
        }
        Ok(())
    }

    /// Where our sessions differ from the application's.
    async fn session(&mut self) -> Result<(), Error> {
        let (defaults, session) =
            (self.database.defaults(self.control.is_pooled()).await?, &self.database.session);
        if defaults.date_style != DATE_STYLE && !session.has_chosen_date_style {
            self.report.warning(format_args!(
                "the database's DateStyle is {}, but values are made in {DATE_STYLE}; choose one by adding options=-cdatestyle%3D{} to `{}`",
                defaults.date_style,
                defaults.date_style.replace(' ', ""),
                if self.database.has_pooler() { "direct_url" } else { "url" }
            ));
        }
        if self.control.is_pooled() {
            let remedy = "set `direct_url` in [postgres] to the server itself";
            self.report.warning(format_args!("the URL leads to a connection pooler, so each query needs a transaction, and changes can be followed only in session mode; {remedy}"));
        }
        Ok(())
    }

    async fn feed(
        &mut self,
        method: Method,
        server: &ServerFacts,
        config: &Config,
    ) -> Result<(), Error> {
        let (database, report) = (self.database, &mut *self.report);
        if let Err(error @ Error::Said { .. }) = self.control.writers(&[]).await {
            report.warning(format_args!("open transactions cannot be waited for: {error}; run GRANT SELECT ON pg_locks TO {0}; GRANT EXECUTE ON FUNCTION pg_lock_status TO {0}", server.role));
        }
        if method == Method::Outbox {
            database.ensure_sessions_last(&mut self.control).await?;
            return match self.control.try_outbox(&database.names).await {
                Err(error) if error.is_permanent() => {
                    report.fault(format_args!(
                        "the outbox cannot be used: {error}; run `snowshed setup`"
                    ));
                    Ok(())
                }
                outcome => outcome,
            };
        }
        let remedy = "let the role replicate from this host, and if the URL leads to a pooler, set `direct_url` to the server itself";
        match database.try_replication().await {
            Err(error) if error.is_permanent() => {
                report.fault(format_args!("a replication connection failed: {error}; {remedy}"))
            }
            Err(error) => report
                .passing_fault(format_args!("a replication connection failed: {error}; {remedy}")),
            Ok(()) => {}
        }
        let has_strict_routes = config.routes.iter().any(|route| route.kind.serving().strict);
        for function in self.control.forbidden_functions(has_strict_routes).await? {
            report.fault(format_args!("the feed needs a function that the role may not call; run GRANT EXECUTE ON FUNCTION {function} TO {}", server.role));
        }
        if server.unlimited_retention {
            report.warning("a stalled slot could keep WAL until the disk is full; run ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; and then SELECT pg_reload_conf();");
        }
        let slots = self.control.slots(&database.names).await?;
        if slots.iter().any(|slot| slot.lost) {
            report.warning("the replication slot is lost, since it fell too far behind; `snowshed setup` replaces it, as does the next leader, and the routes are then purged");
        }
        if slots.iter().all(|slot| slot.temporary) {
            report.warning("there is no durable slot, so each change of leader purges the routes; run `snowshed setup` before production");
        }
        Ok(())
    }
}
