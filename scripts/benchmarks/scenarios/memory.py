"""Memory when idle, for each idle client, and under ten million distinct keys."""

from __future__ import annotations

import resource
import time
from contextlib import ExitStack

from ..lab import Lab, key, made_up_key
from ..load import ENDLESS_KEYS, Load
from ..redis import Redis
from ..report import MB, Row, paragraph, require, targets, under
from ..resp import Client
from ..sidecar import NO_BUDGET, Sidecar, route

MEMORY_SETTING = 64 << 20
SETTLING = 1


def run(lab: Lab) -> None:
    lab.create_table("products", lab.keys)
    paragraph(
        "Resident memory. Each idle client has made one routed read. The distinct keys have no"
        " rows and `filter = false`, so each is queried and remembered; the query budget is lifted."
    )
    targets([*idle(lab), distinct_keys(lab)])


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
        under(f"Idle, with the feed and a filter of {lab.keys:,} rows", alone / MB, 20, "MB"),
        under(f"Each of {clients:,} idle clients", each / 1000, 16, "KB"),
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
