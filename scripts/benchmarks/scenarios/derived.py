"""Routes whose dependencies are derived: a join's delay, a neighbour's, and the time to plan."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from ..lab import Lab
from ..process import output_of
from ..redis import Redis
from ..report import Row, at_most, judged, noted, paragraph, percentile, require, targets, under
from ..resp import Client
from ..sidecar import Sidecar
from .feed import COMMITS_PER_SECOND, PRODUCTS, time_deletes

NO_BUDGET = "max_queries_per_second = 1000000"
JOIN = """[[route]]
key = "product:{id:012}"
query = "select body from items join products on id = product where order_id = $1"
"""
SHELVES = """[[route]]
key = "shelf:{page}"
query = "select json_agg(body) from (select * from products order by id limit 5 offset $1) p"
"""
PAGES = 100
ROUTES = 200
TABLES = 20


def run(lab: Lab) -> None:
    seconds = 2 if lab.is_quick else 10
    paragraph(
        f"The delays are measured as the feed's are, at {COMMITS_PER_SECOND:,} commits a second."
        f" The neighbour is a list that loses all its keys on each commit, while one client reads"
        f" {PAGES} of them a second. Planning is all of `snowshed check`, for routes that each"
        f" have their own join of two of {TABLES} tables."
    )
    targets(join(lab, seconds) + neighbour(lab, seconds) + planning(lab))


def join(lab: Lab, seconds: int) -> list[Row]:
    lab.create_table("products", 2 * seconds * COMMITS_PER_SECOND)
    lab.postgres.run(
        "drop table if exists items",
        "create table items as select id as order_id, id as product from products",
        "alter table items add primary key (order_id)",
        "create index on items (product)",
        "analyze items",
    )
    with Redis(lab) as redis, Sidecar(lab, redis, [JOIN], postgres_settings=NO_BUDGET) as sidecar:
        _, delays = time_deletes(lab, redis, sidecar, seconds)
    return [
        noted("A join, from commit to delete: p50", f"{percentile(delays, 0.5):.1f} ms"),
        under("A join, from commit to delete: p99", percentile(delays, 0.99), 10, "ms"),
    ]


def neighbour(lab: Lab, seconds: int) -> list[Row]:
    rows = []
    for name, routes in [("alone", [PRODUCTS]), ("beside that neighbour", [PRODUCTS, SHELVES])]:
        lab.create_table("products", 2 * seconds * COMMITS_PER_SECOND)
        with (
            Redis(lab) as redis,
            Sidecar(lab, redis, routes) as sidecar,
            ThreadPoolExecutor() as pool,
        ):
            reader = pool.submit(read_shelves, sidecar, time.monotonic() + seconds)
            _, delays = time_deletes(lab, redis, sidecar, seconds)
            alerts = reader.result()
        figures = f"{percentile(delays, 0.5):.1f} ms, {percentile(delays, 0.99):.1f} ms"
        rows.append(noted(f"A table route {name}: p50 and p99", figures))
    measure = "Looks at `/status` that found the feed stale, or a problem"
    return [*rows, judged(measure, str(alerts), "none", alerts == 0)]


def read_shelves(sidecar: Sidecar, until: float) -> int:
    """Gives how often `/status` would have raised an alert."""
    alerts = 0
    with Client(sidecar.port) as client:
        while time.monotonic() < until:
            for page in range(PAGES // 10):
                client.call("GET", f"shelf:{page}")
                time.sleep(1 / PAGES)
            status = sidecar.status()
            alerts += status["feed"]["state"] != "live" or bool(status["problems"])
    return alerts


def planning(lab: Lab) -> list[Row]:
    for table in range(TABLES):
        lab.postgres.run(
            f"drop table if exists part_{table}",
            f"create table part_{table} (id int primary key, next int unique, name text)",
        )
    times = []
    with Redis(lab) as redis:
        for count in (ROUTES // 10, ROUTES):
            config = lab.folder / "planned.toml"
            servers = f'[redis]\nurl = "redis://127.0.0.1:{redis.port}"\n'
            servers += f'[postgres]\nurl = "{lab.postgres.url}"\n'
            config.write_text(servers + "".join(map(planned_route, range(count))))
            times.append(median(time_check(lab, str(config), count) for _ in range(lab.rounds)))
    return [
        under(f"Planning {ROUTES} routes", times[1], 2, "s"),
        at_most(f"Against {ROUTES // 10} routes", times[1] / times[0], 10),
    ]


def planned_route(number: int) -> str:
    one, other = number % TABLES, number // TABLES
    return (
        f'[[route]]\nkey = "r{number}:{{id}}"\nquery = "select a.name || b.name || {number}'
        f' from part_{one} a join part_{other} b on b.id = a.next where a.id = $1"\n'
    )


def time_check(lab: Lab, config: str, routes: int) -> float:
    began = time.monotonic()
    said = output_of([lab.snowshed, "check", "--config", config])
    require(said.count("can be followed") == routes, f"a route cannot be followed: {said}")
    return time.monotonic() - began
