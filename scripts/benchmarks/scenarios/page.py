"""A page of 100 reads in turn, a fifth of them nil, with Redis near and far."""

from __future__ import annotations

import time
from contextlib import ExitStack
from statistics import median

from ..lab import VALUE_SIZE, Lab, key
from ..redis import Redis
from ..report import Row, paragraph, require, table, times
from ..resp import Client
from ..sidecar import Sidecar

READS, NILS = 100, 20
ONE_WAY_SECONDS = 0.0003
# A nil is copied only once it has gone unfilled for longer than a build takes.
WARMING_SECONDS = 4
BUILD_TIMEOUT = 31
# With none, the client goes straight to Redis.
SETTINGS = [None, "", "local = true"]

Way = tuple[Client, str]


def run(lab: Lab) -> None:
    lab.create_table("products", READS)
    with Redis(lab) as near, near.far_away(ONE_WAY_SECONDS) as far, ExitStack() as stack:

        def connect(redis: Redis, prefix: str, setting: str | None) -> Way:
            route = f'[[route]]\nkey = "{prefix}:{{id:012}}"\nloader = "client"\ntable = "products"'
            sidecar = Sidecar(lab, redis, [f"{route}\n{setting}"])
            port = redis.port if setting is None else stack.enter_context(sidecar).port
            return stack.enter_context(Client(port)), prefix

        ways = {
            name: [connect(redis, f"{name[0]}{at}", it) for at, it in enumerate(SETTINGS)]
            for name, redis in [("On loopback", near), ("Behind a relay", far)]
        }
        # Until then, fills count as late.
        time.sleep(BUILD_TIMEOUT)
        rows = [measure(lab, *it) for it in ways.items()]
    paragraph(
        f"One client reads {READS} keys of a client-loaded route in turn."
        f" {NILS} are flags that nobody sets. The median page, in ms."
    )
    names = ["Redis is", "Direct", "snowshed", "Against direct"]
    table([*names, "With `local = true`", "Against direct"], rows)


def measure(lab: Lab, name: str, ways: list[Way]) -> Row:
    for client, prefix in ways:
        values = range(NILS, READS)
        client.pipeline([("SET", key(prefix, n), "x" * VALUE_SIZE, "EX", 3600) for n in values])
    warm_at = time.monotonic() + WARMING_SECONDS
    while time.monotonic() < warm_at:
        for way in ways:
            read_page(*way)
    rounds = [[read_page(*way) for way in ways] for _ in range(10 * lab.rounds)]
    direct, *others = (median(column) * 1000 for column in zip(*rounds, strict=True))
    cells = (cell for it in others for cell in (f"{it:.1f}", times(it / direct)))
    return [name, f"{direct:.1f}", *cells]


def read_page(client: Client, prefix: str) -> float:
    keys, began = [key(prefix, n) for n in range(READS)], time.perf_counter()
    replies = [client.call("GET", it) for it in keys]
    took = time.perf_counter() - began
    require(replies.count(None) == NILS, f"{replies.count(None)} reads were nil")
    return took
