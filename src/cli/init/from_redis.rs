//! Proposes client-loaded routes from the keys that are in Redis.
//!
//! Invariant: it only reads, prints no value, and every route that it proposes only observes.

use std::fmt::Write;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};

use super::doubts::doubt;
use super::key_groups::{KeyGroup, group_keys};
use super::table_match::{TableMatch, match_table};
use crate::cli::encoding::Encoding;
use crate::cli::terminal::complain;
use crate::config::Config;
use crate::key::Template;
use crate::postgres::{Connection, Names};
use crate::redis::{Client, Topology, start_discovery};
use crate::resp::{Request, Value};

/// In each database.
const SAMPLE: usize = 50_000;
const MOST_GROUPS: usize = 100;
const VALUES_LOOKED_AT: usize = 10;
const LONGEST_KEY: usize = 1024;

struct Proposal {
    template: Template,
    db: u32,
    text: String,
}

pub async fn propose_routes(
    config: &Config,
    connection: &mut Connection,
    names: &Names,
    notes: &mut Vec<String>,
) -> Result<String> {
    let topology = Topology::new(&config.redis, Arc::default());
    start_discovery(&topology).await;
    let (redis, tables) = (Client::new(topology), connection.table_names(10_000).await?);
    let hello = redis.raw(None, Request::new(&["HELLO", "2"])).await.ok();
    let mode = hello.map(|frame| Value::decode(&frame));
    if mode.is_some_and(|it| it.field("mode").text() == b"cluster") && !redis.topology.is_cluster()
    {
        bail!("Redis is part of a cluster; start its URL with redis+cluster://");
    }
    let (mut proposals, mut doubtful) = (Vec::<Proposal>::new(), String::new());
    let mut others = String::new();
    for db in databases(&redis, config.redis.url.db, notes).await {
        let redis = redis.in_db(db);
        let (groups, sampled) = sample(&redis, db, &config.namespace).await?;
        for group in groups.iter().take(MOST_GROUPS) {
            let keys: Vec<_> =
                group.keys().step_by(group.len().div_ceil(VALUES_LOOKED_AT)).collect();
            let template = group.template(std::iter::repeat("...".into()));
            let encoding = match Encoding::commonest(&redis, &keys).await {
                Ok(Some(encoding)) => encoding,
                Ok(None) => continue,
                Err(failure) if failure.has_code("NOPERM") => {
                    writeln!(
                        others,
                        "#   {template} in database {db}: this user may not read them"
                    )?;
                    continue;
                }
                Err(failure) => return Err(failure.into()),
            };
            let share =
                format!("{} of {sampled} sampled keys, holding {}", group.len(), encoding.name());
            let found = match encoding {
                Encoding::Number => Err("they may be counters"),
                Encoding::NotAString => Err("only strings can be client-loaded"),
                _ => (match_table(group, &tables, connection, names).await?)
                    .ok_or("no table of that name has most of them as its primary key"),
            };
            let proposed = found.and_then(|found| {
                let proposal = propose(group, db, &found, encoding, &share);
                Ok((proposal.ok_or("they make no template")?, found))
            });
            match proposed {
                Ok((proposal, found)) => {
                    match doubt(group, &found, encoding, redis.mostly_expire(&keys).await) {
                        Some(doubt) => {
                            writeln!(doubtful, "\n# Left out, because {doubt}:")?;
                            for line in
                                proposal.text.lines().skip(1).filter(|it| !it.starts_with("# "))
                            {
                                writeln!(doubtful, "# {line}")?;
                            }
                        }
                        None => add_proposal(&mut proposals, proposal),
                    }
                }
                Err(why) => writeln!(others, "#   {template} in database {db}: {share}; {why}")?,
            }
        }
    }
    notes.push(match proposals.len() {
        0 => "no route could be proposed; docs/frameworks.md shows how to write one".into(),
        _ => "the routes are guesses, and only observe; run snowshed, point the application at it, and later run `snowshed report`".into(),
    });
    notes.push("the file quotes parts of keys, so read it before you commit it".into());
    let mut text: String = proposals.into_iter().map(|proposal| proposal.text).collect();
    text += &doubtful;
    if !others.is_empty() {
        write!(text, "\n# These are only forwarded:\n{others}")?;
    }
    Ok(text)
}

/// The URL's, or if that names none, every one that has keys.
async fn databases(redis: &Client, named: u32, notes: &mut Vec<String>) -> Vec<u32> {
    let info = redis.raw(None, Request::new(&["INFO", "keyspace"])).await;
    let info = String::from_utf8_lossy(info.as_deref().unwrap_or_default()).into_owned();
    if info.starts_with('-') && named == 0 {
        notes.push("only database 0 was sampled, as INFO was refused; for another, end the URL in its number, such as /1".into());
    }
    let listed =
        info.lines().filter_map(|line| line.strip_prefix("db")?.split(':').next()?.parse().ok());
    match listed.collect::<Vec<_>>() {
        listed if named == 0 && !listed.is_empty() => listed,
        _ => vec![named],
    }
}

/// Gives the groups, and how many keys were sampled.
async fn sample(redis: &Client, db: u32, namespace: &str) -> Result<(Vec<KeyGroup>, usize)> {
    let style =
        ProgressStyle::with_template("sampling database {msg} {wide_bar} {human_pos} keys")?;
    let bar = ProgressBar::new(SAMPLE as u64).with_style(style).with_message(db.to_string());
    let (mut keys, own) = (Vec::new(), format!("{namespace}:1:"));
    let visit = |mut page: Vec<bytes::Bytes>| {
        page.retain(|key| key.len() <= LONGEST_KEY && !key.starts_with(own.as_bytes()));
        bar.inc(page.len() as u64);
        keys.extend(page);
        true
    };
    redis.sample(b"*", SAMPLE, visit).await.context("cannot list the keys; check --redis")?;
    bar.finish_and_clear();
    let groups = group_keys(keys.iter().map(|key| &key[..]));
    complain(format_args!(
        "database {db}: keys sampled: {}, templates: {}",
        keys.len(),
        groups.len()
    ));
    Ok((groups, keys.len()))
}

fn propose(
    group: &KeyGroup,
    db: u32,
    TableMatch { table, found, tried, .. }: &TableMatch,
    encoding: Encoding,
    share: &str,
) -> Option<Proposal> {
    let template = Template::parse(&group.template(table.primary_key.iter().cloned())).ok()?;
    let [key, table] = [template.to_string(), table.short_name.clone()].map(toml::Value::from);
    let db_line = if db == 0 { String::new() } else { format!("db = {db}\n") };
    let absent = encoding.null().map_or_else(String::new, |null| {
        format!("# absent = {null}    # for a row that does not exist, if the application stores this null for one\n")
    });
    let hold = match encoding {
        Encoding::Marshal => {
            "hold = \"800ms\"                   # Rails gives up on a read after a second\n"
        }
        _ => "",
    };
    let text = format!(
        r#"
[[route]]
# {share}. {found} of {tried} ids that were tried have a row.
key = {key}
{db_line}loader = "client"
table = {table}
observe = true                   # with false, snowshed may delete any key that matches
{hold}{absent}# consistency = "strict"         # a GET sent after COMMIT sees that commit
"#
    );
    Some(Proposal { template, db, text })
}

/// The first route that matches takes a key, so a narrow one goes above a broad one.
fn add_proposal(proposals: &mut Vec<Proposal>, new: Proposal) {
    let sample = new.template.sample("\0");
    match proposals.iter().position(|it| it.db == new.db && it.template.matches(&sample)) {
        Some(at) if new.template.matches(&proposals[at].template.sample("\0")) => {}
        Some(at) => proposals.insert(at, new),
        None => proposals.push(new),
    }
}
