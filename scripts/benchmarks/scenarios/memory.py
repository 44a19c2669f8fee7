"""Memory when idle, for each idle client, under ten million distinct keys, and at its worst."""

from __future__ import annotations

import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from ..lab import Lab, key, made_up_key
from ..load import ENDLESS_KEYS, Load
from ..redis import Redis
from ..report import MB, Row, paragraph, require, targets, under
from ..resp import Client, ask
from ..sidecar import NO_BUDGET, Sidecar, route

MEMORY_SETTING = 64 << 20
SETTLING = 1
WIDE = "repeat(body, 10)"
PATIENT = 'timeout = "20s"'
BUFFER_SETTING = 64 << 20
# The constant in the manual's formula, for the process and its loads in flight.
BASE = 128 << 20


def run(lab: Lab) -> None:
    lab.create_table("products", lab.keys)
    paragraph(
        "Resident memory. Each idle client has made one routed read. The distinct keys have no"
        " rows and `filter = false`, so each is queried and remembered; the query budget is lifted."
    )
    targets([*idle(lab), distinct_keys(lab), *all_at_once(lab)])


def idle(lab: Lab) -> list[Row]:
    clients = lab.sized(10_000)
    most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    require(most_files > clients + 100, f"{clients:,} clients need a higher `ulimit -n`")
    with (
        Redis(lab) as redis,
        Sidecar(lab, redis, [route("product", "products")]) as sidecar,
        ExitStack() as crowd,
    ):
        time.sleep(SETTLING)
        alone = sidecar.memory()
        for _ in range(clients):
            client = crowd.enter_context(Client(sidecar.port))
            require(client.call("GET", key("product", 0)) is not None, "a row was read as nil")
        time.sleep(SETTLING)
        require(sidecar.status()["clients"] == clients, "some idle clients were closed")
        each = (sidecar.memory() - alone) / clients
    return [
        under(f"Idle, with the feed and a filter of {lab.keys:,} rows", alone / MB, 25, "MB"),
        under(f"Each of {clients:,} idle clients", each / 1000, 8, "KB"),
    ]


def distinct_keys(lab: Lab) -> Row:
    load = Load(["GET", made_up_key("product")], lab.sized(10_000_000), ENDLESS_KEYS, pipeline=16)
    routes = [route("product", "products", "filter = false", 'negative_ttl = "1h"')]
    memory = f'memory = "{MEMORY_SETTING >> 20}MiB"'
    with (
        Redis(lab) as redis,
        Sidecar(lab, redis, routes, settings=memory, postgres_settings=NO_BUDGET) as sidecar,
    ):
        load.rate(sidecar.port)
        loaded, peak = sidecar.served()["loaded"], sidecar.peak_memory()
        require(loaded >= 0.99 * load.requests, f"only {loaded:,} of the keys were queried")
        require(sidecar.metric("memory_bytes") > 0, "no key was remembered")
    measure = f"Peak under {loaded:,} keys, against `{memory}` plus 30 MB"
    return under(measure, peak / MB, MEMORY_SETTING / MB + 30, "MB")


def all_at_once(lab: Lab) -> list[Row]:
    """Fills each part of the formula for a pod's limit, and then all of them together."""
    lab.create_table("large", 600, value_size=1_000_000)
    routes = [route("large", "large"), route("product", "products", 'stale_for = "1h"', value=WIDE)]
    settings = f'memory = "{MEMORY_SETTING >> 20}MiB"\n'
    settings += f'max_buffer_memory = "{BUFFER_SETTING >> 20}MiB"'
    with (
        Redis(lab) as redis,
        Sidecar(lab, redis, routes, settings=settings, postgres_settings=PATIENT) as sidecar,
        ExitStack() as crowd,
    ):
        read_large(sidecar, range(300))
        cold = sidecar.peak_memory()
        sidecar.fill("product", lab.keys)
        for _ in range(100):
            with suppress(OSError):
                crowd.enter_context(Client(sidecar.port)).send([("GET", key("large", 0))] * 30)
        read_large(sidecar, range(300, 600))
        require(sidecar.metric("clients_dropped_total") > 0, "the buffers were never full")
        limit = BASE + MEMORY_SETTING + 1.5 * BUFFER_SETTING + 2 * sidecar.metric("filter_bytes")
        worst = sidecar.peak_memory()
    measure = "Peak with that, a full `memory` and 100 stuck readers, against the formula"
    return [
        under("Peak under 300 cold keys of 1 MB at once", cold / MB, BASE / MB, "MB"),
        under(measure, worst / MB, limit / MB, "MB"),
    ]


def read_large(sidecar: Sidecar, numbers: range) -> None:
    with ThreadPoolExecutor(len(numbers)) as pool:
        values = pool.map(lambda n: ask(sidecar.port, "GET", key("large", n)) is None, numbers)
        require(not any(values), "a row was read as nil")
