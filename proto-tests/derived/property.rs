//! Random queries and writes, with every value that a sidecar gives compared with Postgres's own.
//! `docs/testing.md` says how to run it for longer.

use std::time::{Duration, Instant};

use postgres::SimpleQueryMessage;

use super::generator::{Generator, VALUES};
use crate::rig::*;

const ROUTES: usize = 40;
const WRITES: usize = 40;
const TEXTS: [&str; 5] = ["a", "A", "ab", "1", "01"];

struct Case {
    query: String,
    /// The values of its parameters in each key, as SQL and as the key spells them.
    keys: Vec<Vec<(String, String)>>,
}

#[test]
fn derived_values_of_random_queries_are_right_on_a_strict_route() {
    seeds().for_each(|seed| try_random_queries(seed * 2, "logical"));
}

#[test]
fn derived_values_of_random_queries_are_right_on_the_outbox() {
    seeds().for_each(|seed| try_random_queries(seed * 2 + 1, "outbox"));
}

/// Each of these needs one rule, which random queries reach only in a long run.
#[test]
fn derived_values_at_the_edge_of_each_rule_are_right() {
    let cases = include_str!("edges.txt").lines().map(|line| {
        let (kind, query) = line.split_once(" | ").unwrap();
        let keys = match kind {
            "text" => TEXTS.map(|it| vec![(format!("'{it}'::text"), it.into())]).into(),
            "number" => ["1", "1.4"].map(|it| vec![(it.into(), it.into())]).into(),
            _ => numbers(1),
        };
        Case { query: query.into(), keys }
    });
    let mut generator = Generator::new(0);
    compare(
        0,
        "logical",
        &generator.schema(),
        &cases.collect::<Vec<_>>(),
        (0..WRITES * 4).map(|_| generator.write()),
    );
}

/// `DERIVED_SEED` is the first, and `DERIVED_SECONDS` has it go on for that long.
fn seeds() -> impl Iterator<Item = u64> {
    let variable = |name| std::env::var(name).map_or(0, |it| it.parse().expect(name));
    let (first, until) = (
        variable("DERIVED_SEED"),
        Instant::now() + Duration::from_secs(variable("DERIVED_SECONDS")),
    );
    (first..).take_while(move |seed| *seed == first || Instant::now() < until)
}

fn numbers(parameters: u32) -> Vec<Vec<(String, String)>> {
    let key = |n: u32| {
        (0..parameters)
            .map(|at| (n / VALUES.pow(at) % VALUES).to_string())
            .map(|it| (it.clone(), it))
            .collect()
    };
    (0..VALUES.pow(parameters)).map(key).collect()
}

fn try_random_queries(seed: u64, changes: &str) {
    let mut generator = Generator::new(seed);
    let schema = generator.schema();
    let case = |n: usize| {
        let parameters = 1 + usize::from(n.is_multiple_of(4));
        Case { query: generator.route(parameters), keys: numbers(parameters as u32) }
    };
    let cases: Vec<_> = (0..ROUTES).map(case).collect();
    compare(seed / 2, changes, &schema, &cases, (0..WRITES).map(|_| generator.write()));
}

fn compare(
    seed: u64,
    changes: &str,
    schema: &str,
    cases: &[Case],
    writes: impl Iterator<Item = String>,
) {
    let world = World::new();
    world.pg.sql(&format!("{schema} analyze; alter role current_user set jit = off"));
    let consistency = if changes == "logical" { "strict" } else { "eventual" };
    let route = |(n, case): (usize, &Case)| {
        let key = ["{p}", "{q}"][..case.keys[0].len()].join(":");
        format!(
            "[[route]]\nkey = 'r{n}:{key}'\nconsistency = '{consistency}'\nquery = {:?}\n",
            case.query
        )
    };
    let routes: String = cases.iter().enumerate().map(route).collect();
    let config = format!("changes = '{changes}'\nmax_queries_per_second = 100000\n{SLOW}{routes}");
    world.setup(&config);
    let (sidecar, mut postgres) = (world.sidecar(&config), world.pg.connect());
    let (mut client, mut compared) = (sidecar.client(), 0);
    let key = |n: usize, key: &[(String, String)]| {
        key.iter().fold(format!("r{n}"), |key, (_, part)| format!("{key}:{part}"))
    };
    let keys: Vec<_> = cases
        .iter()
        .enumerate()
        .flat_map(|(n, it)| it.keys.iter().map(move |it| (n, key(n, it))))
        .collect();
    let reads = keys.iter().map(|(_, key)| format!("GET {key}")).collect::<Vec<_>>().join("; ");
    let oracle: String = cases.iter().map(answers).collect();
    for write in std::iter::once("select".into()).chain(writes) {
        postgres.batch_execute(&write).unwrap();
        let rows = postgres.simple_query(&oracle).unwrap();
        let right = rows.iter().filter_map(|it| {
            if let SimpleQueryMessage::Row(row) = it {
                Some(row.get(0).unwrap_or(NIL))
            } else {
                None
            }
        });
        let (right, began) = (right.collect::<Vec<_>>(), Instant::now());
        loop {
            let replies = client.call(&reads);
            let mut all = replies.split("; ").zip(&right).zip(&keys);
            let Some(((got, right), (n, key))) = all.find(|((got, right), _)| got != *right) else {
                break;
            };
            assert!(
                changes == "outbox" && began.elapsed() < Duration::from_secs(20),
                "seed {seed}: after {write}\n{key} is {got:?} and not {right:?}, in\n{}\n{schema}",
                cases[*n].query
            );
        }
        compared += keys.len() as u64;
    }
    let (kept, loaded) = (
        ["redis", "negative", "filter"].map(|it| sidecar.all_served(it)).iter().sum::<u64>(),
        sidecar.all_served("loaded"),
    );
    println!(
        "seed {seed}, {changes}: {} queries, {compared} values compared, {kept} served with no load, {loaded} loads",
        cases.len()
    );
    // A sidecar that deleted every key each time would be right, and useless.
    assert!(kept > compared / 8, "{kept} of {compared}");
}

/// Gives the value of each of its keys, in order.
fn answers(Case { query, keys }: &Case) -> String {
    let rows: Vec<_> = keys
        .iter()
        .zip(0..)
        .map(|(key, at)| format!("({at}, {}, {})", key[0].0, key[key.len() - 1].0))
        .collect();
    let query = query.replace("$1", "given.p").replace("$2", "given.q");
    format!(
        "select ({query})::text from (values {}) given (at, p, q) order by at;",
        rows.join(", ")
    )
}
