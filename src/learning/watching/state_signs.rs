//! Tells a cache from sessions, locks, counters and queues, by how its keys were used.
//!
//! Invariant: a stale value can be mended and a lost session cannot, so a route needs evidence that its
//! values are built from Postgres, and no sign that they are the only copy.

use std::collections::BTreeSet;

use super::ledger::KeyRecord;
use super::shape_reads::ShapeReads;
use crate::key::Shape;
use crate::learning::account::Verdict;
use crate::learning::encoding::Encoding;
use crate::learning::proposal::Proposal;
use crate::learning::state_words::doubt_by_name;
use crate::learning::value_text::HOLDS_SECRET;

const REWRITTEN: &str = "they are read, changed and stored again, as sessions are";

pub fn judge(
    shape: &Shape,
    records: &[&KeyRecord],
    found: &ShapeReads,
    proposal: Proposal,
) -> Verdict {
    let sum = |count: fn(&KeyRecord) -> u64| records.iter().map(|it| count(it)).sum::<u64>();
    let (fills, unasked, rewrites) =
        (sum(|it| it.fills), sum(|it| it.unasked_fills), sum(|it| it.rewrites));
    let is_tied = found.reads.iter().any(|it| !it.ties.is_empty());
    let (holds_text, holds_no_text) =
        (found.holding_text * 2 >= found.builds, found.holding_text == 0);
    let hits = sum(|it| it.hits);
    // Such a key may be a session's id, so it needs the better evidence.
    let names_no_row = !is_tied && shape.0.len() > 1;
    let own_rows = found.reads.iter().filter(|it| holds_text && !it.ties.is_empty());
    let name_doubt = doubt_by_name(shape, &own_rows.map(|it| it.sql() + " ").collect::<String>());
    let builds = records.iter().flat_map(|it| &it.builds);
    let unknown =
        |why: &str| name_doubt.clone().map_or(Verdict::Unknown(why.into()), Verdict::NotACache);
    let not_a_cache = |why: &str| Verdict::NotACache(why.into());
    let values: BTreeSet<_> = records.iter().filter_map(|it| it.digest).collect();
    let is_rewritten = rewrites > 0 && rewrites * 10 >= fills;
    let doubts = [
        (is_rewritten, REWRITTEN),
        (
            names_no_row
                && (sum(|it| it.written_back) * 3 > hits
                    || records
                        .iter()
                        .any(|it| it.hits > 0 && it.ttls_set > it.fills - it.fills_with_ttl)),
            "each use renews their TTL, as with sessions",
        ),
        (
            found.writing * 2 > found.builds && !(is_tied && holds_text),
            "their builds write to Postgres, so they may record that something was done",
        ),
        (
            holds_no_text && records.len() > 2 && values.len() == 1,
            "they all hold the same value, as flags and locks do",
        ),
        (
            holds_no_text
                && records.iter().all(|it| matches!(it.encoding, None | Some(Encoding::Number))),
            "they hold numbers that no statement gave, as counters do",
        ),
        (
            holds_no_text
                && sum(|it| it.adds) == fills
                && (hits < fills || sum(|it| it.deletes) * 2 > fills),
            "they are stored with NX and hold no row's text, as locks do",
        ),
        (builds.filter(|it| it.holds_secret).count() * 5 > found.builds * 4, HOLDS_SECRET),
        (
            names_no_row && holds_no_text,
            "they name no row and hold no row's text, so SQL may have run beside them by chance",
        ),
    ];
    match () {
        () if records.iter().any(|it| it.is_changed_in_place) => {
            not_a_cache("they are changed in place, as counters and queues are")
        }
        () if is_rewritten && (names_no_row || found.reads.is_empty()) => not_a_cache(REWRITTEN),
        () if fills == 0 && hits > 0 => {
            unknown("no build was seen, as they were cached already; empty the cache, and go on")
        }
        () if fills == 0 => unknown("they were never filled"),
        () if found.builds == 0
            || names_no_row && unasked > found.builds as u64 && unasked * 2 > fills =>
        {
            not_a_cache("they are stored with no miss before, as sessions and locks are")
        }
        () if found.accounted_for * 2 < found.builds => unknown("no SQL was seen to go into them"),
        () => match name_doubt
            .or(doubts.iter().find(|(applies, _)| *applies).map(|(_, why)| (*why).into()))
        {
            Some(doubt) => Verdict::Doubtful(proposal, doubt),
            None => Verdict::Route(proposal),
        },
    }
}
