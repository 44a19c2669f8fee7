"""Mixed traffic for half an hour: flat memory and descriptors, and no wrong reply."""

from __future__ import annotations

import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from statistics import median
from typing import NamedTuple

from ..lab import Lab
from ..redis import Redis
from ..report import judged, megabytes, paragraph, progress, require, table, targets
from ..sidecar import Sidecar, built_route, route
from ..traffic import ROWS, VALUE_SQL, Traffic

READERS = 4
SAMPLES, SAMPLES_SHOWN = 120, 10
# Connections that happen to be open: clients', and loads'.
DESCRIPTOR_SLACK = 8
# The join has no filter, so its made-up keys are remembered until this is full. That must happen
# in the first quarter, or it would look like a leak.
MEMORY = 'memory = "4MiB"'
JOINED = f"""
[[route]]
key = "joined:{{id:012}}"
type = "hash"
query = "select {VALUE_SQL} as text from links join products on id = target where source = $1"
ttl = "30s"
depends_on = [
  {{ table = "links", columns = ["source"] }},
  {{ table = "products", columns = ["id"], lookup = "select source from links where target = $1" }},
]
"""


class Sample(NamedTuple):
    minute: float
    memory: int
    descriptors: int
    replies: int


def run(lab: Lab) -> None:
    lab.create_table("products", ROWS)
    lab.postgres.run(
        "drop table if exists links",
        "create table links as select id as source, id as target from products",
        "alter table links add primary key (source), add unique (target)",
    )
    routes = [
        route("eventual", "products", value=VALUE_SQL, ttl="30s"),
        route("local", "products", "local = true", value=VALUE_SQL, ttl="30s"),
        route("strict", "products", 'consistency = "strict"', value=VALUE_SQL, ttl="30s"),
        built_route("built", "products", 'consistency = "strict"').replace('"1s"', '"5s"'),
        JOINED,
    ]
    with Redis(lab) as redis, Sidecar(lab, redis, routes, settings=MEMORY) as sidecar:
        traffic = Traffic(sidecar.port, lab.postgres, threading.Event())
        samples = watch(lab, sidecar, traffic)
        served = sidecar.served()
    require(all(served[how] for how in ("redis", "loaded")), f"reads were served as {served}")
    counts, step = traffic.counts, SAMPLES // SAMPLES_SHOWN
    paragraph(
        f"{lab.soak_minutes:g} minutes: {counts['replies']:,} checked replies on"
        f" {counts['connections']:,} connections, beside {counts['commits']:,} commits. Reads were"
        f" served as: {', '.join(f'{how} {count:,}' for how, count in served.most_common())}."
    )
    table(
        ["Minute", "Resident memory", "Descriptors", "Replies"],
        (
            [
                f"{each.minute:.1f}",
                megabytes(each.memory),
                str(each.descriptors),
                f"{each.replies:,}",
            ]
            for each in samples[step - 1 :: step]
        ),
    )
    # The first quarter is left out, because caches fill during it.
    quarters = samples[SAMPLES // 4 : SAMPLES // 2], samples[-SAMPLES // 4 :]
    memory = [median(each.memory for each in quarter) for quarter in quarters]
    files = [median(each.descriptors for each in quarter) for quarter in quarters]
    targets(
        [
            judged(
                "Memory, second quarter to last",
                " to ".join(map(megabytes, memory)),
                "flat, within 10%",
                memory[1] <= 1.1 * memory[0],
            ),
            judged(
                "Descriptors, second quarter to last",
                f"{files[0]:.0f} to {files[1]:.0f}",
                f"flat, within {DESCRIPTOR_SLACK}",
                files[1] <= files[0] + DESCRIPTOR_SLACK,
            ),
            judged("Wrong replies", f"{counts['wrong']:,}", "none", not counts["wrong"]),
            judged("Errors", f"{counts['errors']:,}", "none", not counts["errors"]),
        ]
    )
    require(not counts["wrong"], "snowshed gave wrong replies; the first are on stderr")


def watch(lab: Lab, sidecar: Sidecar, traffic: Traffic) -> list[Sample]:
    samples, began = [], time.monotonic()
    with ThreadPoolExecutor(READERS + 1) as pool:
        try:
            tasks = [pool.submit(traffic.visit, seed) for seed in range(READERS)]
            tasks.append(pool.submit(traffic.update))
            for number in range(1, SAMPLES + 1):
                minute = lab.soak_minutes * number / SAMPLES
                ended, _ = wait(tasks, began + minute * 60 - time.monotonic(), FIRST_EXCEPTION)
                for task in ended:
                    task.result()
                replies = traffic.counts["replies"]
                samples.append(Sample(minute, sidecar.memory(), sidecar.descriptors(), replies))
                if number % (SAMPLES // SAMPLES_SHOWN) == 0:
                    progress(f"minute {minute:.1f}: {megabytes(samples[-1].memory)}")
        finally:
            traffic.stop.set()
    return samples
