"""Reads that never reach Redis: local hits, and made-up keys with filter_first."""

from __future__ import annotations

from ..lab import Lab, made_up_key, random_key
from ..load import ENDLESS_KEYS, Load
from ..race import Expected, Result, race
from ..redis import Redis
from ..report import paragraph, rate, table, times
from ..sidecar import Sidecar, route

LEAST_SHARE = 0.99
MOST_WARMINGS = 10


def run(lab: Lab) -> None:
    lab.create_table("products", lab.keys)
    requests = lab.sized(1_000_000)
    hot = Load(["GET", random_key("hot")], requests, lab.keys, pipeline=16)
    several = Load(["MGET", *[random_key("hot")] * 4], requests // 4, lab.keys, pipeline=16)
    made_up = Load(["GET", made_up_key("guarded")], requests, ENDLESS_KEYS, pipeline=16)
    routes = [
        route("hot", "products", "local = true"),
        route("guarded", "products", "filter_first = true"),
    ]
    with Redis(lab) as redis, Sidecar(lab, redis, routes) as sidecar:
        sidecar.fill("hot", lab.keys)
        warm(sidecar, redis, hot)
        local = race(lab, redis, [sidecar], hot, Expected("local", LEAST_SHARE))
        # Redis answers each connection's first.
        gathered = race(lab, redis, [sidecar], several, Expected("local", LEAST_SHARE))
        ruled_out = Expected("filter", LEAST_SHARE, hits=False)
        filtered = race(lab, redis, [sidecar], made_up, ruled_out)
    rows = []
    for work, results in [
        (f"Hits on {lab.keys:,} keys, `local = true`", local),
        ("`MGET` of four of them", gathered),
        ("Made-up keys, `filter_first = true`", filtered),
    ]:
        direct, ours = results[redis.name], results[sidecar.name]
        ratios = [ours.rate / direct.rate, ours.cpu_microseconds / direct.cpu_microseconds]
        rows.append([work, rate(direct.rate), rate(ours.rate), *map(times, ratios)])
    paragraph("From 50 clients at pipeline 16, in requests a second.")
    table(["Work", redis.name, sidecar.name, "Against direct", "CPU against Redis's"], rows)


def warm(sidecar: Sidecar, redis: Redis, load: Load) -> None:
    """A key is copied only after several hits in Redis."""
    for _ in range(MOST_WARMINGS):
        result = Result()
        result.measure(sidecar, redis, load, Expected("local", share=0))
        if result.share("local") >= LEAST_SHARE:
            return
