"""Pipelines that mix commands, with Redis 20 ms away."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median

from ..lab import Lab, key
from ..redis import Redis
from ..report import paragraph, table, times
from ..resp import Client, Command
from ..sidecar import Sidecar, built_route, route

KEYS, ONE_WAY_SECONDS = 100, 0.01
SHAPES: dict[str, Callable[[int], list[Command]]] = {
    "A guarded `SET`, then `SADD`": lambda n: [("SET", key("page", n), "v"), ("SADD", "tag", n)],
    "`DEL`, then a guarded `SET`": lambda n: [
        ("DEL", key("page", n)),
        ("SET", key("page", n), "v"),
    ],
    "`GET`, then `EXPIRE`": lambda n: [
        ("GET", key("product", n)),
        ("EXPIRE", key("product", n), 600),
    ],
    "`HINCRBY`": lambda n: [("HINCRBY", key("row", n), "views", 1)],
}
ROWS = '[[route]]\nkey = "row:{id:012}"\ntable = "products"\ntype = "hash"'


def run(lab: Lab) -> None:
    lab.create_table("products", KEYS)
    routes, rows = [built_route("page", "products"), route("product", "products"), ROWS], []
    with (
        Redis(lab) as redis,
        redis.far_away(ONE_WAY_SECONDS) as far,
        Sidecar(lab, far, routes) as sidecar,
        Client(far.port) as direct,
        Client(sidecar.port) as proxied,
    ):
        sidecar.fill("product", KEYS)
        proxied.pipeline([("HGETALL", key("row", n)) for n in range(KEYS)] * 3)
        for name, shape in SHAPES.items():
            commands = [command for n in range(KEYS) for command in shape(n)]
            rounds = [[timed(it, commands) for it in (direct, proxied)] for _ in range(lab.rounds)]
            theirs, ours = (median(column) for column in zip(*rounds, strict=True))
            rows.append([name, f"{theirs * 1000:.0f}", f"{ours * 1000:.0f}", times(ours / theirs)])
    paragraph(f"One pipeline over {KEYS} cached keys, on a connection that has been used, in ms.")
    table(["For each key", redis.name, sidecar.name, "Against direct"], rows)


def timed(client: Client, commands: list[Command]) -> float:
    began = time.perf_counter()
    client.pipeline(commands)
    return time.perf_counter() - began
