"""Routed hits, beside direct Redis and other proxies."""

from __future__ import annotations

from collections.abc import Iterator

from ..lab import VALUE_SIZE, Lab, key, random_key
from ..load import Load
from ..peers import peers
from ..race import Result, race
from ..redis import Redis
from ..report import Row, at_least, at_most, megabytes, paragraph, rate, table, targets, times
from ..resp import Client
from ..sidecar import Sidecar, built_route, route

DIRECT = "Redis, direct"
BUILT = "Pipeline 16, client-loaded"
RATE_TARGETS = {
    "No pipeline": {"predixy": 0.95},
    "Pipeline 16": {"predixy": 1.1},
    BUILT: {"predixy": 1.1},
}
CPU_TARGETS = {"No pipeline": 1.05, "Pipeline 16": 0.85, BUILT: 0.85}


def run(lab: Lab) -> None:
    lab.create_table("products", lab.keys)
    get = ["GET", random_key("product")]
    loads = {
        "No pipeline": Load(get, lab.sized(100_000), lab.keys),
        "Pipeline 16": Load(get, lab.sized(640_000), lab.keys, pipeline=16),
        BUILT: Load(["GET", random_key("built")], lab.sized(640_000), lab.keys, pipeline=16),
    }
    routes = [route("product", "products"), built_route("built", "products")]
    with (
        Redis(lab) as redis,
        Sidecar(lab, redis, routes) as sidecar,
        peers(lab, redis) as others,
    ):
        sidecar.fill("product", lab.keys)
        with Client(redis.port) as client:
            client.pipeline([("SET", key("built", n), "x" * VALUE_SIZE) for n in range(lab.keys)])
        proxies = [*others, sidecar]
        races = {work: race(lab, redis, proxies, load) for work, load in loads.items()}
        peaks = {proxy.name: megabytes(proxy.peak_memory()) for proxy in proxies}
    paragraph(
        f"`GET` from 50 clients, {lab.keys:,} keys, {VALUE_SIZE}-byte values, one thread in each"
        " proxy. snowshed has its feed and metrics on, and every read is a routed hit."
        " CPU is in µs a request."
    )
    for work, results in races.items():
        header = [work, "Requests/s", "Range", "Against direct", "Proxy CPU", "Redis's CPU"]
        table(header, figures(results))
    table(["Proxy", "Peak memory"], peaks.items())
    targets(row for work, results in races.items() for row in verdicts(work, results))


def figures(results: dict[str, Result]) -> Iterator[Row]:
    for name, result in results.items():
        cpu = "" if name == DIRECT else f"{result.cpu_microseconds:.2f}"
        ratio = times(result.rate / results[DIRECT].rate)
        redis_cpu = f"{result.redis_cpu_microseconds:.2f}"
        yield [name, rate(result.rate), result.spread, ratio, cpu, redis_cpu]


def verdicts(work: str, results: dict[str, Result]) -> Iterator[Row]:
    ours = results["snowshed"]
    for name, target in RATE_TARGETS[work].items():
        measure = f"{work}: rate against {name}"
        if name in results:
            yield at_least(measure, ours.rate / results[name].rate, target)
        else:
            yield [measure, "not measured", f"at least {target:g}x", ""]
    if "predixy" in results:
        ratio = ours.cpu_microseconds / results["predixy"].cpu_microseconds
        yield at_most(f"{work}: CPU per request against predixy", ratio, CPU_TARGETS[work])
