"""What 5 and 50 sidecars cost Postgres and Redis: when quiet, in a rollout and in an outage."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from ..lab import Lab, key
from ..process import output_of, wait_until
from ..redis import Redis
from ..report import paragraph, require, table
from ..resp import Client, ReplyError, ask
from ..sidecar import Sidecar

BUDGET, CLIENTS, PHASE_SECONDS, WINDOW_SECONDS = 300, 100, 8, 2
# Longer than an idle connection is kept.
QUIET_AFTER = 12
ROUTE = """
[[route]]
key = "item:{id:012}"
query = "select body from items where id = $1"
keys = "select id from items"
depends_on = [{ table = "items", columns = ["id"] }]
"""
CALLS = "select coalesce(sum(calls), 0) from pg_stat_statements where query like '%{}%'"
LOADS, SCANS = CALLS.format("body from items"), CALLS.format("count(*)%id from items")
CONNECTIONS = "select count(*) from pg_stat_activity where application_name like 'snowshed%'"


def run(lab: Lab) -> None:
    lab.create_table("items", lab.keys)
    sizes = (2, 5) if lab.is_quick else (5, 50)
    results = [measure(lab, size) for size in sizes]
    paragraph(
        f"{CLIENTS} clients, spread evenly, read random keys of {lab.keys:,} on a query route as"
        f" fast as they are answered, with `fleet_queries_per_second = {BUDGET}`. Postgres does"
        f" the counting, and peaks are over {WINDOW_SECONDS} s. Redis's commands include those"
        " inside scripts."
    )
    rows = ([name, *(f"{it[name]:,.0f}" for it in results)] for name in results[0])
    table(["Sidecars", *map(str, sizes)], rows)


def measure(lab: Lab, size: int) -> dict[str, float]:
    with Redis(lab) as redis, ExitStack() as running:

        def new() -> Sidecar:
            budget = f"fleet_queries_per_second = {BUDGET}"
            return Sidecar(lab, redis, [ROUTE], postgres_settings=budget, namespace="bench_fleet")

        tool = ["--config", str(new().config)]
        output_of([lab.snowshed, "setup", *tool])
        running.callback(output_of, [lab.snowshed, "teardown", *tool])
        fleet = [running.enter_context(new()) for _ in range(size)]
        for number, sidecar in enumerate(fleet):
            require(ask(sidecar.port, "GET", key("item", number)) is not None, "a row was nil")
        time.sleep(QUIET_AFTER)
        results = quiet(lab, redis)
        scans = count(lab, SCANS)
        require(scans > 0, "scans are not being counted")
        for place, old in enumerate(fleet):
            fleet[place] = running.enter_context(new())
            old.stop()
        results["Scans of the table in a rollout"] = count(lab, SCANS) - scans
        wait_until(lambda: all(it.metric("fleet_members") == size for it in fleet), "the fleet")
        results |= under_load(lab, redis, fleet)
        results["Scans of the table in all three"] = count(lab, SCANS) - scans
        return results


def count(lab: Lab, query: str) -> int:
    return int(lab.postgres.run(query)[0][0])


def quiet(lab: Lab, redis: Redis) -> dict[str, float]:
    began, commands, connections = time.monotonic(), redis.stat("total_commands_processed"), []
    while time.monotonic() - began < PHASE_SECONDS:
        connections.append(count(lab, CONNECTIONS))
        time.sleep(0.1)
    commands = redis.stat("total_commands_processed") - commands
    return {
        "Postgres's connections when quiet, at most": max(connections),
        "Redis's commands a second when quiet": commands / (time.monotonic() - began),
    }


def under_load(lab: Lab, redis: Redis, fleet: list[Sidecar]) -> dict[str, float]:
    events: dict[str, Callable[[], object]] = {
        "FLUSHALL": lambda: ask(redis.port, "FLUSHALL"),
        "Redis killed": redis.kill,
        "Redis back": redis.start,
    }
    stop, results = threading.Event(), {}
    with ThreadPoolExecutor(CLIENTS) as pool:
        ports = [fleet[n % len(fleet)].port for n in range(CLIENTS)]
        readers = [pool.submit(read, port, lab.keys, n, stop) for n, port in enumerate(ports)]
        try:
            time.sleep(WINDOW_SECONDS)
            for name, event in events.items():
                samples = [(time.monotonic(), count(lab, LOADS))]
                event()
                for _ in range(PHASE_SECONDS // WINDOW_SECONDS):
                    time.sleep(WINDOW_SECONDS)
                    samples.append((time.monotonic(), count(lab, LOADS)))
                rates = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in zip(samples, samples[1:])]
                results[f"{name}: queries a second, at most"] = max(rates)
                results[f"{name}: queries a second, at least"] = min(rates)
        finally:
            stop.set()
        for reader in readers:
            reader.result()
    return results


def read(port: int, keys: int, seed: int, stop: threading.Event) -> None:
    chance = random.Random(seed)
    with Client(port) as client:
        while not stop.is_set():
            # A load that the budget sheds is what should happen.
            with suppress(ReplyError):
                client.call("GET", key("item", chance.randrange(keys)))
