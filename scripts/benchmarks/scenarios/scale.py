"""Ten times the usual size, and the refusal past each limit."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..lab import Lab, key, random_key
from ..load import Load
from ..race import Result
from ..redis import Redis
from ..refusals import report_refusals
from ..report import Row, judged, megabytes, paragraph, require, table, times
from ..resp import Client
from ..sidecar import NO_BUDGET, Sidecar, built_route, route

FACTOR = 10
# Work that is exactly linear would otherwise miss in every other run.
TIME_ALLOWED = 1.2 * FACTOR
MOST_ROUNDS = 3
HOT_KEYS = 100
BATCH = 200
HASHES = '[[route]]\nkey = "product:{id:012}"\ntable = "products"\ntype = "hash"'


class Cost(NamedTuple):
    seconds: float
    peak: int


def run(lab: Lab) -> None:
    paragraph(
        "Each job is run at its usual size and at ten times that, in a new process. Memory may grow"
        f" {FACTOR} times, and time {TIME_ALLOWED:g} times, which allows a fifth for noise."
    )
    table(["Ten times the", "Time", "Peak memory", "Verdict"], growth(lab))
    report_refusals(lab)


def growth(lab: Lab) -> Iterator[Row]:
    get, requests = ["GET", random_key("product")], lab.sized(20_000)
    yield compare(
        f"keys: loading {lab.keys:,}, then {lab.keys * FACTOR:,}",
        lambda n: loading(lab, lab.keys * n),
    )
    yield compare(
        f"hashes: loading {lab.keys // FACTOR:,}, then {lab.keys:,}",
        lambda n: missing(lab, lab.keys // FACTOR * n, HASHES, "HGETALL"),
    )
    yield compare(
        f"client-loaded keys: missing and filling {lab.keys // FACTOR:,}, then {lab.keys:,}",
        lambda n: missing(lab, lab.keys // FACTOR * n, built_route("product", "products"), "GET"),
    )
    yield compare(
        "clients: 50, then 500, each as busy",
        lambda n: reading(lab, Load(get, requests * n, HOT_KEYS, clients=50 * n)),
    )
    yield compare(
        "pipeline depth: 16, then 160, in as many batches",
        lambda n: reading(lab, Load(get, requests * 8 * n, HOT_KEYS, pipeline=16 * n)),
    )
    yield compare(
        "value size: 100 KB, then 1 MB",
        lambda n: reading(lab, Load(get, lab.sized(2_000), HOT_KEYS), value_size=100_000 * n),
    )
    yield compare(
        "arguments: `MGET` of 100 keys, then 1,000",
        lambda n: reading(lab, Load(["MGET", *get[1:] * 100 * n], lab.sized(2_000), HOT_KEYS)),
    )


def compare(job: str, cost: Callable[[int], Cost]) -> Row:
    usual, large = cost(1), cost(FACTOR)
    slower, larger = large.seconds / usual.seconds, large.peak / usual.peak
    return judged(
        job,
        f"{usual.seconds:.2f} s to {large.seconds:.2f} s, {times(slower)}",
        f"{megabytes(usual.peak)} to {megabytes(large.peak)}, {times(larger)}",
        slower <= TIME_ALLOWED and larger <= FACTOR,
    )


def loading(lab: Lab, keys: int) -> Cost:
    lab.create_table("products", keys)
    routes = [route("product", "products")]
    with Redis(lab) as redis, Sidecar(lab, redis, routes, postgres_settings=NO_BUDGET) as sidecar:
        began = time.monotonic()
        sidecar.fill("product", keys)
        seconds = time.monotonic() - began
        require(sidecar.served()["loaded"] == keys, "some cold keys were not loaded")
        return Cost(seconds, sidecar.peak_memory())


def missing(lab: Lab, keys: int, config: str, read: str) -> Cost:
    """Reads every key, and fills those that it gets nil for."""
    lab.create_table("products", keys)
    with Redis(lab) as redis, Sidecar(lab, redis, [config], postgres_settings=NO_BUDGET) as sidecar:
        began = time.monotonic()
        with Client(sidecar.port) as client:
            for first in range(0, keys, BATCH):
                names = [key("product", n) for n in range(first, min(keys, first + BATCH))]
                values = client.pipeline([(read, name) for name in names])
                client.pipeline([("SET", name, "x") for name, it in zip(names, values) if not it])
        seconds, served = time.monotonic() - began, sidecar.served()
        require(served["loaded"] + served["client"] == keys, f"the keys were served as {served}")
        return Cost(seconds, sidecar.peak_memory())


def reading(lab: Lab, load: Load, value_size: int = 100) -> Cost:
    lab.create_table("products", load.keys, value_size)
    with Redis(lab) as redis, Sidecar(lab, redis, [route("product", "products")]) as sidecar:
        sidecar.fill("product", load.keys)
        result = Result()
        for _ in range(min(lab.rounds, MOST_ROUNDS)):
            result.measure(sidecar, redis, load)
        return Cost(load.requests / result.rate, sidecar.peak_memory())
