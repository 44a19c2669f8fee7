"""The parts of scripts/trial. Invariant: a page is stale only if an empty cache would cure it."""
