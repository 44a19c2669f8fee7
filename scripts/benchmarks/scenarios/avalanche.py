"""Redis flushed, killed and restarted under load, with and without snowshed."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .. import chart, recording
from ..lab import VALUE_SIZE, Lab, key
from ..postgres import Connection
from ..recording import Sample
from ..redis import Redis
from ..report import Row, judged, paragraph, percentile, rate, require, table, targets
from ..resp import Client, Reply, ReplyError, ask
from ..sidecar import Sidecar, route

DOCS = Path(__file__).resolve().parents[3] / "docs"
CLIENTS, READS_PER_SECOND, KEYS, BUDGET = 32, 2500, 5000, 300
VALUE = b"x" * VALUE_SIZE
TICK = 0.5
# Above this, before anything has failed, the chart would show a busy machine and not the outage.
STEADY_P99_MS = 50
# The budget can save up a tenth of a second's worth, and Postgres counts a query when it ends.
PEAK_ALLOWED = (BUDGET * (TICK + 0.1) + 4) / TICK
PHASES = [("Steady", 3), ("FLUSHALL", 8), ("Redis killed", 5), ("Redis back", 9)]
# Reads name the value's column, which snowshed's scans and catalog queries do not.
COUNT_QUERIES = (
    "select coalesce(sum(calls), 0) from pg_stat_statements"
    " where query like '%products%' and query like '%body%'"
)


class Count(NamedTuple):
    at: float
    queries: int


class Read(NamedTuple):
    ended: float
    latency: float
    is_error: bool


class Shopper:
    """Plain cache-aside: on a miss, or if Redis is away, it asks Postgres itself."""

    def __init__(self, port: int, database: Connection) -> None:
        self._port, self._database = port, database
        self._cache: Client | None = None

    def read(self, number: int) -> Reply:
        with suppress(OSError):
            if value := self._call("GET", key("product", number)):
                return value
        [[body]] = self._database.query(f"select body from products where id = {number}")
        if self._cache:
            with suppress(OSError):
                self._call("SET", key("product", number), body, "EX", 3600)
        return body.encode()

    def close(self) -> None:
        if self._cache:
            self._cache.close()
        self._cache = None

    def _call(self, *command: str | int) -> Reply:
        try:
            self._cache = self._cache or Client(self._port, timeout=5)
            return self._cache.call(*command)
        except OSError:
            self.close()
            raise


def run(lab: Lab) -> None:
    lab.create_table("products", KEYS)
    with Redis(lab) as redis:
        with Client(redis.port) as client:
            client.pipeline([("SET", key("product", n), VALUE.decode()) for n in range(KEYS)])
        plain = record(lab, "Plain cache-aside", redis, redis.port)
    routes, budget = [route("product", "products")], f"max_queries_per_second = {BUDGET}"
    with Redis(lab) as redis, Sidecar(lab, redis, routes, postgres_settings=budget) as sidecar:
        sidecar.fill("product", KEYS)
        shielded = record(lab, "snowshed", redis, sidecar.port)
    paragraph(
        f"{CLIENTS} cache-aside clients make {READS_PER_SECOND:,} reads a second of {KEYS:,} keys,"
        f" with `max_queries_per_second = {BUDGET}`. Queries are counted by `pg_stat_statements`."
        " Latency runs from when a read was due. Peaks are over half a second."
    )
    header = ["Phase", "Setup", "Queries", "Peak queries/s", "Client errors", "Peak p99"]
    table(header, (summary(each, phase) for phase, _ in PHASES for each in (plain, shielded)))
    peak = max(sample.queries_per_second for sample in shielded)
    target = f"at most {rate(PEAK_ALLOWED)}: the budget, its burst and four queries in flight"
    targets([judged("Peak queries a second, snowshed", rate(peak), target, peak <= PEAK_ALLOWED)])
    if lab.draws:
        DOCS.mkdir(exist_ok=True)
        recording.save(DOCS / "avalanche.csv", plain + shielded)
        picture = chart.draw(recording.load(DOCS / "avalanche.csv"))
        (DOCS / "avalanche.svg").write_text(picture, "utf-8")


def record(lab: Lab, setup: str, redis: Redis, port: int) -> list[Sample]:
    events: dict[str, Callable[[], object]] = {
        "Steady": lambda: None,
        "FLUSHALL": lambda: ask(redis.port, "FLUSHALL"),
        "Redis killed": redis.kill,
        "Redis back": redis.start,
    }
    stop = threading.Event()
    ticks: list[tuple[str, Count, Count]] = []
    with lab.postgres.connect() as counter, ThreadPoolExecutor(CLIENTS) as pool:

        def count() -> Count:
            queries = int(counter.query(COUNT_QUERIES)[0][0])
            return Count(time.monotonic(), queries)

        try:
            shoppers = [pool.submit(shop, lab, port, seed, stop) for seed in range(CLIENTS)]
            time.sleep(1)
            began, last = time.monotonic(), count()
            for phase, seconds in PHASES:
                events[phase]()
                for _ in range(2 if lab.is_quick else round(seconds / TICK)):
                    time.sleep(max(0, began + (len(ticks) + 1) * TICK - time.monotonic()))
                    ticks.append((phase, last, count()))
                    last = ticks[-1][2]
        finally:
            stop.set()
        reads = [read for shopper in shoppers for read in shopper.result()]
    samples = []
    for number, (phase, (start, before), (end, after)) in enumerate(ticks, 1):
        inside = [read for read in reads if start <= read.ended < end]
        # With no read finished, every client has waited for the whole interval at least.
        p99 = percentile([read.latency for read in inside] or [end - start], 0.99)
        samples.append(
            Sample(
                setup=setup,
                phase=phase,
                second=number * TICK,
                reads=len(inside),
                queries=after - before,
                queries_per_second=round((after - before) / (end - start)),
                errors=sum(read.is_error for read in inside),
                p99_ms=round(p99 * 1000, 2),
            )
        )
    steady = [sample for sample in samples if sample.phase == "Steady"]
    achieved = sum(sample.reads for sample in steady) / steady[-1].second
    require(achieved >= 0.9 * READS_PER_SECOND, f"{setup}: only {achieved:.0f} reads a second")
    p99 = max(sample.p99_ms for sample in steady)
    require(p99 < STEADY_P99_MS, f"{setup}: a steady p99 of {p99:.0f} ms; is the machine busy?")
    require(any(sample.queries for sample in samples), f"{setup}: Postgres counted no query")
    return samples


def shop(lab: Lab, port: int, seed: int, stop: threading.Event) -> list[Read]:
    chance, reads = random.Random(seed), []
    with lab.postgres.connect() as database:
        shopper, due = Shopper(port, database), time.monotonic()
        while not stop.is_set():
            due += chance.expovariate(READS_PER_SECOND / CLIENTS)
            time.sleep(max(0, due - time.monotonic()))
            try:
                is_error = shopper.read(chance.randrange(KEYS)) != VALUE
            except ReplyError:
                is_error = True
            now = time.monotonic()
            reads.append(Read(now, now - due, is_error))
        shopper.close()
    return reads


def summary(samples: list[Sample], phase: str) -> Row:
    inside = [sample for sample in samples if sample.phase == phase]
    return [
        phase,
        inside[0].setup,
        f"{sum(sample.queries for sample in inside):,}",
        rate(max(sample.queries_per_second for sample in inside)),
        f"{sum(sample.errors for sample in inside):,}",
        f"{max(sample.p99_ms for sample in inside):,.1f} ms",
    ]
