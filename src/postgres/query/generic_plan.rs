//! How Postgres would run a query for any value of its parameters.
//!
//! Invariant: the query is only planned. A comparison whose text is not understood is never taken
//! for an exact one.

use regex::Regex;
use serde_json::Value;

use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::error::Error;

pub struct GenericPlan {
    pub nodes: Vec<PlanNode>,
}

pub struct PlanNode {
    /// The table that it reads, with its schema, quoted.
    pub table: Option<String>,
    pub is_sequential: bool,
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
    /// Needs a control connection, whose plans are generic and use an index wherever there is one.
    pub async fn generic_plan(&mut self, query: &str) -> Result<GenericPlan, Error> {
        let count = self.describe(query).await?.parameters.len();
        let values = if count == 0 {
            String::new()
        } else {
            format!("({})", vec!["null"; count].join(", "))
        };
        // A statement outlives a failure, and behind a pooler its connection too.
        let name = format!("snowshed_explained_{}", fastrand::u64(..));
        // NULLs would prune every partition.
        let explain = format!(
            "set local enable_partition_pruning = off; prepare {name} as {query}\n;
             explain (verbose, format json) execute {name} {values}; deallocate {name}"
        );
        let (explained, mut nodes) = (self.simple_value::<Value>(&explain).await, Vec::new());
        if explained.as_ref().is_err_and(|error| !matches!(error, Error::Unreachable(_))) {
            self.simple_value::<Value>(&format!("deallocate {name}")).await.ok();
        }
        let explained = explained?;
        let mut unread = vec![&explained[0]["Plan"]];
        while let Some(node) = unread.pop() {
            unread.extend(node["Plans"].as_array().into_iter().flatten());
            nodes.push(read_node(node));
        }
        Ok(GenericPlan { nodes })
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
        conditions: conditions.map(str::to_owned).collect(),
    }
}
