"""Pipelines that mix commands, with Redis 20 ms away."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from statistics import median
from threading import Thread

from ..lab import Lab, key
from ..process import HOST, free_port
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
        far_away(redis) as far,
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


@contextmanager
def far_away(redis: Redis) -> Iterator[Redis]:
    """The same server, at a port that delays each byte."""
    loop, far = asyncio.new_event_loop(), copy(redis)
    far.port = free_port()

    async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while data := await source.read(1 << 20):
                loop.call_later(ONE_WAY_SECONDS, sink.write, data)
        loop.call_later(ONE_WAY_SECONDS, sink.close)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_redis, to_redis = await asyncio.open_connection(HOST, redis.port)
        await asyncio.gather(carry(reader, to_redis), carry(from_redis, writer))

    server = loop.run_until_complete(asyncio.start_server(serve, HOST, far.port))
    Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield far
    finally:
        loop.call_soon_threadsafe(server.close)
