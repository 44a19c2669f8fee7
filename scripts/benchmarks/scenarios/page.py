"""A page of 100 reads in turn, a fifth of them nil, with Redis near and far."""

from __future__ import annotations

import time
from contextlib import ExitStack
from statistics import median

from ..lab import VALUE_SIZE, Lab, key
from ..redis import Redis
from ..report import Row, paragraph, require, table, times
from ..resp import Client
from ..sidecar import Sidecar, built_route

READS, NILS = 100, 20
ONE_WAY_SECONDS = 0.0003
WARMING_PAGES = 10


def run(lab: Lab) -> None:
    lab.create_table("products", READS)
    with Redis(lab) as redis, redis.far_away(ONE_WAY_SECONDS) as far:
        rows = [measure(lab, "On loopback", redis), measure(lab, "Behind a relay", far)]
    paragraph(
        f"One client reads {READS} keys of a client-loaded route in turn."
        f" {NILS} are flags that nobody sets. The median page, in ms."
    )
    names = ["Redis is", "Direct", "snowshed", "Against direct"]
    table([*names, "With `local = true`", "Against direct"], rows)


def measure(lab: Lab, name: str, redis: Redis) -> Row:
    with (
        Sidecar(lab, redis, [built_route("plain", "products")]) as plain,
        Sidecar(lab, redis, [built_route("hot", "products", "local = true")]) as local,
        ExitStack() as stack,
    ):
        servers = [(redis, "direct"), (plain, "plain"), (local, "hot")]
        ways = [(stack.enter_context(Client(it.port)), prefix) for it, prefix in servers]
        # Until then, fills count as late.
        time.sleep(2)
        for client, prefix in ways:
            values = range(NILS, READS)
            client.pipeline([("SET", key(prefix, n), "x" * VALUE_SIZE, "EX", 3600) for n in values])
        pages = range(WARMING_PAGES + 10 * lab.rounds)
        rounds = [[read_page(*way) for way in ways] for _ in pages][WARMING_PAGES:]
    direct, *others = (median(column) * 1000 for column in zip(*rounds, strict=True))
    cells = (cell for it in others for cell in (f"{it:.1f}", times(it / direct)))
    return [name, f"{direct:.1f}", *cells]


def read_page(client: Client, prefix: str) -> float:
    keys, began = [key(prefix, n) for n in range(READS)], time.perf_counter()
    replies = [client.call("GET", it) for it in keys]
    took = time.perf_counter() - began
    require(replies.count(None) == NILS, f"{replies.count(None)} reads were nil")
    return took
