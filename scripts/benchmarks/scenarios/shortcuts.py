"""Reads that never reach Redis: local hits, and made-up keys with filter_first."""

from __future__ import annotations

from ..lab import Lab, made_up_key, random_key
from ..load import ENDLESS_KEYS, Load
from ..race import Expected, Result, race
from ..redis import Redis
from ..report import at_least, paragraph, rate, table, targets
from ..sidecar import Sidecar, route

TARGET = 1.4
LEAST_SHARE = 0.99
MOST_WARMINGS = 10


def run(lab: Lab) -> None:
    lab.create_table("products", lab.keys)
    requests = lab.sized(1_000_000)
    hot = Load(["GET", random_key("hot")], requests, lab.keys, pipeline=16)
    made_up = Load(["GET", made_up_key("guarded")], requests, ENDLESS_KEYS, pipeline=16)
    routes = [
        route("hot", "products", "local = true"),
        route("guarded", "products", "filter_first = true"),
    ]
    with Redis(lab) as redis, Sidecar(lab, redis, routes) as sidecar:
        sidecar.fill("hot", lab.keys)
        warm(sidecar, redis, hot)
        local = race(lab, redis, [sidecar], hot, Expected("local", LEAST_SHARE))
        ruled_out = Expected("filter", LEAST_SHARE, hits=False)
        filtered = race(lab, redis, [sidecar], made_up, ruled_out)
    rows, verdicts = [], []
    for work, results, served in [
        (f"Hits on {lab.keys:,} keys, `local = true`", local, "local"),
        ("Made-up keys, `filter_first = true`", filtered, "filter"),
    ]:
        direct, ours = results[redis.name], results[sidecar.name]
        rows.append([work, rate(direct.rate), rate(ours.rate), f"{ours.share(served):.2%}"])
        verdicts.append(at_least(f"{work}: against direct Redis", ours.rate / direct.rate, TARGET))
    paragraph("`GET` from 50 clients at pipeline 16, in requests a second.")
    table(["Work", redis.name, sidecar.name, "Answered in the process"], rows)
    targets(verdicts)


def warm(sidecar: Sidecar, redis: Redis, load: Load) -> None:
    """A key is copied only after several hits in Redis."""
    for _ in range(MOST_WARMINGS):
        result = Result()
        result.measure(sidecar, redis, load, Expected("local", share=0))
        if result.share("local") >= LEAST_SHARE:
            return
