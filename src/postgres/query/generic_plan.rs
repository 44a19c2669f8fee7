//! How Postgres would run a query for any value of its parameters.
//!
//! Invariant: the query is only planned. A comparison whose text is not understood is never taken
//! for an exact one.

use regex::Regex;
use serde_json::Value;

use super::parameters::{replace_parameters, replace_parameters_bare};
use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::error::Error;

/// Before version 17, a plan also calls the results of its subqueries `$0`, `$1` and so on. The
/// query's own parameters are numbered past this many of those.
const SUBQUERY_RESULTS: usize = 500;

pub struct GenericPlan {
    pub nodes: Vec<PlanNode>,
    /// What the query and its subqueries give, and any rows that are put together on the way.
    results: Vec<String>,
}

impl GenericPlan {
    /// Whether this column of the node's table can be among what the query gives.
    pub fn may_give(&self, node: &PlanNode, column: &str) -> bool {
        let name = |name: &str| {
            format!(
                r#"(?:"{}"|\b{}\b)"#,
                regex::escape(&name.replace('"', "\"\"")),
                regex::escape(name)
            )
        };
        let (alias, column) = (name(&node.alias), name(column));
        let [whole, named] =
            [format!(r"{alias}\.\*"), format!(r"^(?:.*\bROW\(.*)?{alias}\.{column}|^{column}$")]
                .map(|it| Regex::new(&it));
        let is_in = |pattern: &Result<Regex, _>, texts: &[String]| {
            pattern.as_ref().is_ok_and(|it| texts.iter().any(|text| it.is_match(text)))
        };
        is_in(&whole, &node.output) || is_in(&named, &self.results)
    }
}

pub struct PlanNode {
    /// The table that it reads, with its schema, quoted.
    pub table: Option<String>,
    alias: String,
    pub is_sequential: bool,
    output: Vec<String>,
    /// Split at each `AND` and `OR`.
    conditions: Vec<String>,
}

/// One place where a query uses a parameter in a condition.
pub struct Comparison<'a> {
    pub text: &'a str,
    /// The column that it must equal, if that is all.
    pub column: Option<String>,
    /// Whether it is the lower case of a column that it must equal.
    pub is_lowered: bool,
    /// The type that the parameter is first cast to, without its schema.
    pub cast: Option<&'a str>,
}

impl Comparison<'_> {
    /// Whether it finds only what is spelt as the parameter is. A cast may round, trim or parse.
    pub fn is_exact(&self, is_number: bool) -> bool {
        let casts = self.text.split(" = ").filter(|side| side.contains('$'));
        let kept: &[_] =
            if is_number { &["numeric"] } else { &["text", "character varying", "bpchar"] };
        let mut casts = casts.flat_map(|side| side.split("::").skip(1));
        self.column.is_some() && casts.all(|name| kept.contains(&name.trim_end_matches(')')))
    }

    pub fn ignores_case(&self) -> bool {
        ["lower(", "upper(", "casefold(", "~~*", "~*", "citext"]
            .iter()
            .any(|it| self.text.contains(it))
    }
}

impl PlanNode {
    /// `parameter` counts from 1.
    pub fn comparisons(&self, parameter: usize) -> Vec<Comparison<'_>> {
        let column = r#"\(*(?:(?:\w+|"[^"]+")\.)?(\w+|"[^"]+")\)?(?:::[\w ]+)?"#;
        let value = format!(r"\(*\${parameter}(?:\)?::[\w ]+)*");
        let [cast, uses, equals, lowered] = [
            format!(r#"\${parameter}\)?::(?:(?:\w+|"[^"]+")\.)?(\w+)"#),
            format!(r"\${parameter}\b"),
            format!(r"^(?:{column} = {value}|{value} = {column})\)*$"),
            format!(r"^\(*lower\({column}\) = (?:lower\()?\(?\${parameter}(?:\)::text)?\)*$"),
        ]
        .map(|pattern| Regex::new(&pattern).expect("only a number varies"));
        let compare = |text| {
            let name = equals.captures(text).and_then(|found| found.get(1).or(found.get(2)));
            Comparison {
                text,
                is_lowered: lowered.is_match(text),
                cast: cast.captures(text).and_then(|found| found.get(1)).map(|it| it.as_str()),
                column: name.map(|name| name.as_str().trim_matches('"').to_owned()),
            }
        };
        self.conditions
            .iter()
            .map(String::as_str)
            .filter(|it| uses.is_match(it))
            .map(compare)
            .collect()
    }
}

impl Connection {
    /// It uses an index wherever there is one. Fails if the role may not run the query.
    pub async fn generic_plan(&mut self, query: &str) -> Result<GenericPlan, Error> {
        let count = SUBQUERY_RESULTS + self.describe(query).await?.parameters.len();
        let query = replace_parameters(query, |at| Some(format!("${}", SUBQUERY_RESULTS + at + 1)));
        let (unused, values) = (["int"; SUBQUERY_RESULTS].join(","), vec!["null"; count].join(","));
        // A statement outlives a failure, and behind a pooler its connection too.
        let name = format!("snowshed_explained_{}", fastrand::u64(..));
        // NULLs would prune every partition.
        let explain = format!(
            "set local plan_cache_mode = force_generic_plan; set local enable_seqscan = off; set local row_security = off; \
             set local enable_partition_pruning = off; prepare {name} ({unused}) as {query}\n; \
             explain (verbose, format json) execute {name} ({values}); deallocate {name}"
        );
        let explained = self.simple_value::<Value>(&explain).await;
        if explained.as_ref().is_err_and(|error| !matches!(error, Error::Unreachable(_))) {
            self.simple_value::<Value>(&format!("deallocate {name}")).await.ok();
        }
        let (explained, mut plan) =
            (explained?, GenericPlan { nodes: Vec::new(), results: Vec::new() });
        let mut unread = vec![(&explained[0]["Plan"], true)];
        while let Some((node, is_result)) = unread.pop() {
            // Any other node may pass on columns that nothing uses.
            let gives_result = |child: &Value| {
                child["Parent Relationship"] == "Subquery"
                    || child["Subplan Name"].as_str().is_some_and(|name| name.starts_with("CTE"))
            };
            unread.extend(
                node["Plans"].as_array().into_iter().flatten().map(|it| (it, gives_result(it))),
            );
            let node = read_node(node);
            plan.results
                .extend(node.output.iter().filter(|it| is_result || it.contains("ROW(")).cloned());
            plan.nodes.push(node);
        }
        Ok(plan)
    }
}

fn read_node(node: &Value) -> PlanNode {
    let fields = node.as_object().into_iter().flatten();
    let conditions = fields.filter(|(name, _)| name.ends_with(" Cond") || name.ends_with("Filter"));
    let conditions = conditions.filter_map(|(_, text)| text.as_str());
    let conditions = conditions.flat_map(|it| it.split(" AND ")).flat_map(|it| it.split(" OR "));
    let name = |field: &str| node[field].as_str().map(identifier);
    PlanNode {
        table: name("Schema")
            .zip(name("Relation Name"))
            .map(|(schema, it)| format!("{schema}.{it}")),
        is_sequential: node["Node Type"] == "Seq Scan",
        conditions: conditions.map(with_own_numbers).collect(),
        alias: node["Alias"].as_str().unwrap_or_default().into(),
        output: node["Output"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .map(From::from)
            .collect(),
    }
}

/// Numbers the query's parameters as the user did, and hides the others.
fn with_own_numbers(condition: &str) -> String {
    let own = |at: usize| at.checked_sub(SUBQUERY_RESULTS).map(|at| format!("${}", at + 1));
    replace_parameters_bare(condition, |at| Some(own(at).unwrap_or("(a subquery)".into())))
}
