//! Judges a route whose SQL Postgres accepts, by what that SQL reads and gives.
//!
//! Invariant: the user's SQL is planned, and never run.

use super::advice;
use super::findings::{Fault, FaultKind};
use super::secrets::find_secrets;
use crate::cache::Route;
use crate::key::Kind;
use crate::postgres::{Connection, Error, FilterGap, Names, Plan, Survey};

pub struct RouteJudge<'a> {
    pub connection: &'a mut Connection,
    pub names: &'a Names,
    /// None with `changes = "off"`.
    pub survey: Option<&'a Survey>,
    pub route: &'a Route,
    pub plan: &'a Plan,
}

#[derive(Default)]
pub struct Judgement {
    pub faults: Vec<Fault>,
    pub warnings: Vec<String>,
    pub advice: Vec<String>,
    pub can_have_filter: bool,
}

impl RouteJudge<'_> {
    /// Fails only for a reason that may pass, such as a lock.
    pub async fn judge(mut self) -> Result<Judgement, Error> {
        let mut found = Judgement::default();
        self.judge_dependencies(&mut found);
        match self.judge_result(&mut found).await {
            Err(error) if error.is_permanent() => {
                let name = &self.route.name;
                found
                    .warnings
                    .push(format!("route {name:?}: what it depends on was not checked: {error}"));
            }
            outcome => outcome?,
        }
        Ok(found)
    }

    async fn judge_result(&mut self, found: &mut Judgement) -> Result<(), Error> {
        let (route, derivation) = (self.route, &self.plan.derivation);
        found.faults.extend(find_secrets(route, derivation, self.connection, self.names).await?);
        if let Some(result) = derivation
            .results
            .first()
            .filter(|it| route.config.kind.is_sql() && !it.reads.tables.is_empty())
        {
            match self.connection.scanned_tables(&result.sql).await {
                Err(error) if error.is_permission_denied() => {
                    found.faults.push(self.fault(FaultKind::Broken, error.with_privilege_remedy()));
                }
                outcome => _ = outcome?,
            }
        }
        derivation.unchecked.clone().map_or(Ok(()), Err)
    }

    fn judge_dependencies(&self, found: &mut Judgement) {
        let (route, derivation, name) = (self.route, &self.plan.derivation, &self.route.name);
        let followed =
            self.survey.filter(|_| !route.config.lives_on_ttl).map(|it| &it.routes[&route.id]);
        let unfollowed_keys = followed.and_then(|it| it.filter_gap.as_ref());
        found.can_have_filter = derivation.filter_gap.is_none()
            && unfollowed_keys.is_none()
            && self.plan.keys.is_some();
        let wants_filter =
            route.config.filter.unwrap_or(route.expects_feed() && route.config.can_list_keys());
        let gap = match &derivation.filter_gap {
            _ if !wants_filter => None,
            Some(FilterGap::Because(why)) => Some(why),
            Some(FilterGap::Unasked) => None,
            None => unfollowed_keys,
        };
        found
            .warnings
            .extend(gap.map(|gap| format!("route {name:?}: it has no filter, because {gap}")));
        if route.expects_feed() || route.config.filter == Some(true) {
            found.faults.extend(self.ignored_case());
        }
        let mut advice = advice::on_case(&route.config, derivation);
        if let Some(followed) = followed {
            advice.extend(
                advice::on_reach(followed).into_iter().chain(advice::on_policies(followed)),
            );
            if route.expects_feed() {
                advice.extend(advice::on_separators(&route.config, self.plan));
            }
            found.faults.extend(derivation.unfollowed.iter().map(|it| self.unfollowed_table(it)));
            found.faults.extend(derivation.clock.as_ref().and_then(|name| self.clock(name)));
            if route.config.kind.serving().strict && !derivation.reads_tables() {
                let text = "\"strict\" needs a table to follow, and its SQL reads none; remove `consistency`";
                found.faults.push(Fault::new(route, "consistency", FaultKind::Unfollowed, text));
            }
        }
        found.faults.retain(|_| !route.config.kind.is_observed());
        found.advice = advice.into_iter().map(|text| format!("route {name:?}: {text}")).collect();
    }

    /// `keys` and `depends_on` say that a key is spelt as its column is, and the query says otherwise.
    fn ignored_case(&self) -> Option<Fault> {
        let (config, derivation) = (&self.route.config, &self.plan.derivation);
        let seen = &derivation.results.first().filter(|_| config.kind.is_sql())?.comparisons;
        let is_at_fault = |at: &usize| {
            let (rule, place) =
                (&config.rules[*at], seen[*at].loose.as_deref().unwrap_or_default().to_lowercase());
            let is_claimed = config.source.keys().is_some() && config.filter != Some(false)
                || config.source.depends_on().iter().any(|it| it.column_for(*at).is_some());
            matches!(derivation.kinds[*at], Kind::Text | Kind::Char)
                && is_claimed
                && !seen[*at].is_tied
                && !rule.ignores_case
                && rule.values.is_none()
                && ["lower(", "upper(", "casefold(", " ilike ", "~*"]
                    .iter()
                    .any(|it| place.contains(it))
        };
        let placeholder = &config.key.placeholders()[(0..seen.len()).find(is_at_fault)?].name;
        Some(self.fault(FaultKind::Unfollowed, format!(
            "its query ignores the case of {{{placeholder}}}, which `keys` or `depends_on` takes to be spelt as its column is; set params.{placeholder} = {{ case = \"insensitive\" }}"
        )))
    }

    fn unfollowed_table(&self, name: &str) -> Fault {
        let entry = toml::Value::from(name);
        let remedy = match self
            .route
            .config
            .source
            .depends_on()
            .iter()
            .any(|it| it.lookup().is_some())
        {
            true => format!(
                "if it is a table, add {{ table = {entry} }} to `depends_on`, with `columns` if a change should not purge the route"
            ),
            false => "no feed can see them".into(),
        };
        let or_ttl =
            if self.route.config.kind.serving().strict { "" } else { ", or consistency = \"ttl\"" };
        self.fault(FaultKind::Unfollowed, format!(
            "it reads {name}, whose changes are not followed; {remedy}. If a value may be as old as its `ttl`, set ignore_tables = [{entry}]{or_ttl}"
        ))
    }

    fn clock(&self, name: &str) -> Option<Fault> {
        let config = &self.route.config;
        let remedy = match (config.kind.serving().strict, config.kind.loading().has_own_ttl) {
            (true, _) => "a strict route cannot, so leave that comparison to the application",
            // The application sets the TTL.
            (false, _) if !config.kind.is_sql() => return None,
            (false, false) => "give the route a `ttl` that it can be wrong for",
            (false, true) => return None,
        };
        let text =
            format!("it uses {name}, whose result changes with no change to a row; {remedy}");
        Some(self.fault(FaultKind::Unfollowed, text))
    }

    /// At the line that has the route's SQL.
    fn fault(&self, kind: FaultKind, text: String) -> Fault {
        Fault::new(self.route, self.route.config.source.setting(), kind, text)
    }
}
