"""Purges in a crowded Redis: what a scan costs a bystander, and how soon an index is done."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median

from ..lab import Lab, key
from ..process import wait_until
from ..redis import Redis
from ..report import Row, at_least, noted, paragraph, rate, require, targets, under
from ..resp import Client, ask
from ..sidecar import NO_BUDGET, Sidecar, route

ROUTES = 20
KEYS = 1000
QUIET_SECONDS = 2
CROWD = "for n = ARGV[1], ARGV[2] do redis.call('SET', 'other:' .. n, 'x') end"
PRICES = """
[[route]]
key = "price:{id:012}"
query = "select body || n from goods, rate where goods.id = $1"
depends_on = [{ table = "goods", columns = ["id"] }, { table = "rate" }]
"""


def run(lab: Lab) -> None:
    others = lab.sized(1_000_000)
    lab.create_table("goods", KEYS)
    paragraph(
        f"Redis holds {others:,} other keys. The bystander is one client that reads straight from"
        " Redis, with no pipeline. Times run from the commit."
    )
    with Redis(lab) as redis:
        for first in range(0, others, 50_000):
            ask(redis.port, "EVAL", CROWD, 0, first, first + 49_999)
        targets(shared_scan(lab, redis) + indexed(lab, redis))


def shared_scan(lab: Lab, redis: Redis) -> list[Row]:
    routes = [route(f"r{n}", "goods") for n in range(ROUTES)]
    quiet, busy, times = [], [], []
    with Sidecar(lab, redis, routes) as sidecar:
        for _ in range(lab.rounds):
            for n in range(ROUTES):
                sidecar.fill(f"r{n}", KEYS)
            quiet.append(read_until(redis, after(QUIET_SECONDS)))
            scans, began = redis.calls("scan"), time.monotonic()
            done = purged(sidecar, ROUTES)
            lab.postgres.run("alter table goods alter body type text using body || '+'")
            await_scan(redis, scans)
            busy.append(read_until(redis, done))
            times.append(time.monotonic() - began)
            require(redis.remove("r[0-9]*") == 0, "keys outlived the purge")
            sidecar.settle()
    return [
        noted("The bystander's reads a second, before", rate(median(quiet))),
        noted(f"While {ROUTES} routes are purged", rate(median(busy))),
        at_least("Share that it keeps", median(busy) / median(quiet), 0.7),
        noted(f"Purging the {ROUTES} routes", f"{median(times):.1f} s"),
    ]


def indexed(lab: Lab, redis: Redis) -> list[Row]:
    lab.postgres.run(
        "drop table if exists rate",
        "create table rate (id int primary key, n int)",
        "insert into rate values (1, 0)",
    )
    keys, times = [key("price", number) for number in range(KEYS)], []
    sidecar = Sidecar(lab, redis, [PRICES], postgres_settings=NO_BUDGET)
    with sidecar, Client(redis.port) as client, lab.postgres.connect() as postgres:
        scans = redis.calls("scan")
        for _ in range(lab.rounds):
            sidecar.fill("price", KEYS)
            lives = client.pipeline([("TTL", each) for each in keys])
            require(all(isinstance(it, int) and it > 60 for it in lives), "keys were not stored")
            postgres.query("update rate set n = n + 1")
            took = wait_until(lambda: not client.call("EXISTS", *keys), "the keys to go")
            times.append(took * 1000)
            # The route is covered again at the next checkpoint.
            time.sleep(1)
        require(redis.calls("scan") == scans, "the index was not used")
    return [under(f"Purging a route of {KEYS:,} indexed keys", median(times), 100, "ms")]


def after(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def purged(sidecar: Sidecar, routes: int) -> Callable[[], bool]:
    wanted, is_late = sidecar.metric("purges_total") + routes, after(300)

    def is_done() -> bool:
        require(not is_late(), "the purge did not end")
        return sidecar.metric("purges_total") >= wanted

    return is_done


def await_scan(redis: Redis, earlier_calls: int) -> None:
    wait_until(lambda: redis.calls("scan") > earlier_calls, "the scan", 30)


def read_until(redis: Redis, is_done: Callable[[], bool]) -> float:
    """Gives the reads a second, leaving out the time that `is_done` takes."""
    reads, seconds = 0, 0.0
    with Client(redis.port) as client:
        while not reads or not is_done():
            began = time.monotonic()
            for _ in range(1000):
                client.call("GET", "other:1")
            reads, seconds = reads + 1000, seconds + time.monotonic() - began
    return reads / seconds
