"""The change feed: its delay, its top rate, a huge transaction, and reads at the barrier."""

from __future__ import annotations

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..lab import Lab, key, made_up_key, random_key
from ..load import ENDLESS_KEYS, Load, pgbench
from ..process import wait_until
from ..race import Expected, Result
from ..redis import Redis
from ..report import (
    MB,
    Row,
    judged,
    noted,
    paragraph,
    percentile,
    rate,
    require,
    table,
    targets,
    times,
    under,
)
from ..resp import Client
from ..sidecar import Sidecar, built_route, route

COMMITS_PER_SECOND = 1000
WRITERS = 16
# Seconds with no deletion, after which no more are expected.
SILENCE = 3
PRODUCTS = route("product", "products")
STAMP_NEXT_ROW = (
    "update products set changed_at = extract(epoch from clock_timestamp())"
    " where id = (select nextval('next_row'))"
)


def run(lab: Lab) -> None:
    seconds = 2 if lab.is_quick else 10
    paragraph(
        f"pgbench writes on {WRITERS} connections for {seconds} s."
        " The delay runs from a clock reading inside the `UPDATE`, so before its commit, to a"
        " subscriber hearing from Redis that the key was deleted. The lag is `/status`'s, which"
        " includes the age of the last heartbeat."
    )
    rows = delay(lab, seconds)
    # Where the disk limits durable commits, only the second rate tries the feed.
    rows += top_rate(lab, seconds, is_durable=True) + top_rate(lab, seconds, is_durable=False)
    targets(rows + huge_transaction(lab) + uncached_transaction(lab))
    barrier_reads(lab)


def delay(lab: Lab, seconds: int) -> list[Row]:
    lab.create_table("products", 2 * seconds * COMMITS_PER_SECOND)
    with Redis(lab) as redis, Sidecar(lab, redis, [PRODUCTS]) as sidecar:
        achieved, delays = time_deletes(lab, redis, sidecar, seconds)
    measure = f"Commit to invalidation at {rate(achieved)} commits a second"
    return [
        noted(f"{measure}: p50", f"{percentile(delays, 0.5):.1f} ms"),
        under(f"{measure}: p99", percentile(delays, 0.99), 20, "ms"),
    ]


def time_deletes(
    lab: Lab, redis: Redis, sidecar: Sidecar, seconds: int
) -> tuple[float, list[float]]:
    """Changes one product after another. Gives the commits a second, and each key's delay in ms."""
    lab.postgres.run("drop sequence if exists next_row", "create sequence next_row minvalue 0")
    deleted_at: dict[int, float] = {}
    with Client(redis.port, timeout=SILENCE) as listener, ThreadPoolExecutor() as pool:
        sidecar.fill("product", 2 * seconds * COMMITS_PER_SECOND)
        listener.call("CONFIG", "SET", "notify-keyspace-events", "Eg")
        listener.call("SUBSCRIBE", "__keyevent@0__:del")
        flags = ["-R", str(COMMITS_PER_SECOND), "-T", str(seconds)]
        writer = pool.submit(pgbench, lab, STAMP_NEXT_ROW, *flags, connections=WRITERS)
        with suppress(socket.timeout):
            while True:
                message = listener.read()
                assert isinstance(message, list)
                assert isinstance(message[2], bytes)
                prefix, _, number = message[2].partition(b":")
                if prefix == b"product":
                    deleted_at.setdefault(int(number), time.time())
        achieved = writer.result()
    require(achieved >= 0.9 * COMMITS_PER_SECOND, f"only {achieved:.0f} commits a second were made")
    stamps = lab.postgres.run("select id, changed_at from products where changed_at > 0")
    is_exact = {int(number) for number, _ in stamps} == set(deleted_at)
    require(is_exact, f"{len(stamps)} rows changed, and {len(deleted_at)} keys were deleted")
    delays = [(deleted_at[int(number)] - float(stamp)) * 1000 for number, stamp in stamps]
    require(min(delays) > 0, "a key was deleted before its row changed")
    return achieved, delays


def top_rate(lab: Lab, seconds: int, is_durable: bool) -> list[Row]:
    lab.create_table("products", lab.keys)
    script = f"\\set id random(1, {lab.keys - 1})\n"
    script += "update products set version = version + 1 where id = :id"
    with (
        Redis(lab) as redis,
        Sidecar(lab, redis, [PRODUCTS]) as sidecar,
        ThreadPoolExecutor() as pool,
    ):
        writer = pool.submit(
            pgbench, lab, script, "-T", str(seconds), connections=WRITERS, is_durable=is_durable
        )
        feeds = []
        while not writer.done():
            feeds.append(sidecar.status()["feed"])
            time.sleep(0.1)
        behind = catch_up(lab, redis)
    stayed_live = all(feed["state"] == "live" for feed in feeds)
    lag = max(feed["lag_seconds"] or 0 for feed in feeds)
    commits = "durable" if is_durable else "asynchronous"
    measure = f"pgbench's top rate, {rate(writer.result())} {commits} commits a second"
    return [
        noted(f"{measure}: greatest lag", f"{lag:.2f} s"),
        judged(
            f"{measure}: backlog at the end",
            f"{behind:.2f} s" + ("" if stayed_live else ", and the feed went stale"),
            "keeps up: live throughout, and under 1 s",
            stayed_live and behind < 1,
        ),
    ]


def huge_transaction(lab: Lab) -> list[Row]:
    rows = lab.sized(1_000_000)
    lab.create_table("products", rows + 1)
    with Redis(lab) as redis, Sidecar(lab, redis, [PRODUCTS]) as sidecar:
        sidecar.fill("product", lab.keys)
        lab.postgres.run("update products set version = version + 1 where id > 0")
        behind = catch_up(lab, redis)
        peak = sidecar.peak_memory()
        wait_until(lambda: sidecar.status()["feed"]["state"] == "live", "a live feed")
        left = redis.remove("product")
    require(left == 0, f"{left} keys outlived the change to their rows")
    measure = f"One transaction of {rows:,} rows"
    return [
        noted(f"{measure}: commit to caught up", f"{behind:.1f} s"),
        under(f"{measure}: peak memory", peak / MB, 128, "MB"),
    ]


def uncached_transaction(lab: Lab) -> list[Row]:
    rows, results = lab.sized(1_000_000), []
    kinds = {"a table route": PRODUCTS, "a client-loaded route": built_route("product", "products")}
    for kind, settings in kinds.items():
        lab.create_table("products", rows)
        with Redis(lab) as redis, Sidecar(lab, redis, [settings]):
            before = redis.stat("used_memory")
            lab.postgres.run("update products set version = version + 1 where id > 0")
            catch_up(lab, redis)
            added = redis.stat("used_memory_peak") - before
        measure = f"The same with no row cached, on {kind}: Redis's memory grows at most by"
        results.append(under(measure, added / MB, 2, "MB"))
    return results


def catch_up(lab: Lab, redis: Redis) -> float:
    """Times a change to row 0, which the feed reaches only after everything before it."""
    marker = key("product", 0)
    with Client(redis.port) as client:
        client.call("SET", marker, "old")
        lab.postgres.run("update products set version = version + 1 where id = 0")
        return wait_until(lambda: not client.call("EXISTS", marker), "the feed to catch up", 180)


def barrier_reads(lab: Lab) -> None:
    lab.create_table("products", lab.keys)
    routes = [route("eventual", "products"), route("strict", "products", 'consistency = "strict"')]
    ruled_out = Expected("filter", share=0.99, hits=False)
    rows = []
    with Redis(lab) as redis, Sidecar(lab, redis, routes) as sidecar:
        sidecar.fill("eventual", lab.keys)
        sidecar.fill("strict", lab.keys)
        for work, requests, pipeline in [("No pipeline", 40_000, 1), ("Pipeline 16", 320_000, 16)]:
            requests = lab.sized(requests)
            read = ["GET", made_up_key("eventual")]
            made_up = Load(read, requests, ENDLESS_KEYS, pipeline=pipeline)
            eventual, strict, flood = Result(), Result(), Result()
            for _ in range(lab.rounds):
                for prefix, result in [("eventual", eventual), ("strict", strict)]:
                    load = Load(["GET", random_key(prefix)], requests, lab.keys, pipeline=pipeline)
                    result.measure(sidecar, redis, load)
                flood.measure(sidecar, redis, made_up, ruled_out)
            rates = [rate(it.rate) for it in (eventual, strict, flood)]
            ratios = [times(strict.rate / eventual.rate), times(flood.rate / strict.rate)]
            rows.append([work, *rates, *ratios])
    names = ["Eventual hits", "Strict hits", "Made-up keys", "Strict against eventual"]
    table(["A second, from 50 clients", *names, "Made-up against strict"], rows)
