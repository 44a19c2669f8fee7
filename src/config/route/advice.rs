//! When `local` pays. Invariant: `init`, `learn` and `report` advise it by the same rule, in the same words.

/// A copy is made at a key's second hit, and costs Redis two commands.
const HITS_FOR_EACH_MISS: u64 = 4;
const FEWEST_HITS: u64 = 20;

pub const LOCAL_ADVICE: &str =
    "repeated reads then skip Redis, and a write through another sidecar shows a moment later";

pub fn would_local_pay(hits: u64, misses: u64) -> bool {
    hits >= FEWEST_HITS && hits / HITS_FOR_EACH_MISS >= misses
}
