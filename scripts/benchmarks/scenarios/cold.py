"""Cold keys loaded and filled, beside pgbench's one-row reads."""

from __future__ import annotations

import os
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ..lab import Lab, random_key
from ..load import Load, pgbench
from ..race import Expected, Result
from ..redis import Redis
from ..report import Row, at_least, noted, paragraph, rate, require, targets
from ..sidecar import DEFAULT_BUDGET, NO_BUDGET, Sidecar, route

# Fills trail their replies, and the last of them get this long to land.
FILL_PATIENCE = 0.1


class Rates(NamedTuple):
    loads: float
    queries: float
    pgbench: float
    cpu: float
    redis_cpu: float
    machine_cpu: float


def run(lab: Lab) -> None:
    rows = lab.sized(2_000_000)
    lab.create_table("products", rows)
    paragraph(
        f"Random keys of {rows:,} rows, from 50 clients at pipeline 16. Only reads that were loaded"
        " count. snowshed and pgbench (prepared statements) each have four connections."
    )
    rates = measure(lab, rows, "")
    results = verdicts("Default budget", rates)
    if rates.queries >= 0.9 * DEFAULT_BUDGET:
        paragraph("The default `max_queries_per_second` was the limit, so it was then lifted.")
        results += verdicts("Budget lifted", measure(lab, rows, NO_BUDGET))
    targets(results)


def measure(lab: Lab, rows: int, budget: str) -> Rates:
    load = Load(["GET", random_key("product")], rows // 16, rows, pipeline=16)
    script = f"\\set id random(0, {rows - 1})\nselect body from products where id = :id"
    routes, rounds = [route("product", "products")], []
    with Redis(lab) as redis, Sidecar(lab, redis, routes, postgres_settings=budget) as sidecar:
        for _ in range(lab.rounds):
            before, queries = sidecar.served(), sidecar.metric("queries_total")
            costs, busy = Result(), busy_seconds()
            costs.measure(sidecar, redis, load, Expected(served=None))
            machine_cpu = (busy_seconds() - busy) / load.requests * 1e6
            seconds = load.requests / costs.rate
            loaded = (sidecar.served() - before)["loaded"]
            queries = sidecar.metric("queries_total") - queries
            time.sleep(FILL_PATIENCE)
            filled = redis.remove("product")
            require(loaded >= 0.9 * load.requests, f"{loaded} of {load.requests} reads were loads")
            require(filled >= 0.99 * loaded, f"{loaded} keys were loaded, but {filled} filled")
            theirs = pgbench(lab, script, "-T", "1" if lab.is_quick else "2")
            cpu = costs.cpu_microseconds, costs.redis_cpu_microseconds, machine_cpu
            rounds.append(Rates(loaded / seconds, queries / seconds, theirs, *cpu))
    return Rates(*map(median, zip(*rounds)))


def busy_seconds() -> float:
    """The CPU time of everything on this machine."""
    user, nice, system, _, _, irq, softirq = Path("/proc/stat").read_text().split()[1:8]
    return sum(map(int, (user, nice, system, irq, softirq))) / os.sysconf("SC_CLK_TCK")


def verdicts(case: str, rates: Rates) -> list[Row]:
    others = rates.machine_cpu - rates.cpu
    ceiling = len(os.sched_getaffinity(0)) * 1e6 / others / rates.pgbench
    return [
        noted(f"{case}: keys loaded and filled a second", rate(rates.loads)),
        noted(f"{case}: queries a second", rate(rates.queries)),
        noted(f"{case}: pgbench's reads a second", rate(rates.pgbench)),
        noted(f"{case}: snowshed's CPU for a key", f"{rates.cpu:.1f} µs"),
        noted(f"{case}: Redis's CPU for a key", f"{rates.redis_cpu:.1f} µs"),
        noted(f"{case}: Postgres's and the client's", f"{others - rates.redis_cpu:.1f} µs"),
        noted(f"{case}: against pgbench, if snowshed cost nothing", f"{ceiling:.2f}"),
        at_least(f"{case}: against pgbench", rates.loads / rates.pgbench, 1.8),
    ]
