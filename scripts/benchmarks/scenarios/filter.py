"""The filter over ten million rows: build time, size and false positives."""

from __future__ import annotations

import math
import os
import re
import time
from statistics import median

from ..lab import Lab, made_up_key
from ..load import ENDLESS_KEYS, Load
from ..process import output_of
from ..redis import Redis
from ..report import InvalidRunError, at_most, judged, noted, paragraph, require, targets
from ..sidecar import Sidecar, route

CONFIGURED_RATE = 0.001
MOST_ROUNDS = 3
SECONDS = {"s": 1, "ms": 1e-3, "µs": 1e-6}


def run(lab: Lab) -> None:
    rows, rounds = lab.sized(10_000_000), min(lab.rounds, MOST_ROUNDS)
    lab.create_table("ids", rows, value_size=0)
    settings = ["filter_first = true", f"false_positive_rate = {CONFIGURED_RATE}"]
    streams, builds, reads, passed = [], [], 0, 0
    probe = Load(["GET", made_up_key("id")], lab.sized(1_000_000), ENDLESS_KEYS, pipeline=16)
    for _ in range(rounds):
        streams.append(stream_time(lab))
        with Redis(lab) as redis, Sidecar(lab, redis, [route("id", "ids", *settings)]) as sidecar:
            builds.append(build_time(sidecar))
            size = sidecar.metric("filter_bytes") / rows
            probe.rate(sidecar.port)
            served = sidecar.served()
            reads += sum(served.values())
            passed += sum(served.values()) - served["filter"]
    lab.postgres.run("drop table ids")
    require(reads >= rounds * probe.requests, "the made-up keys did not match the route")
    stream, build = median(streams), median(builds)
    # Three standard deviations, so that a filter exactly at its rate does not miss by chance.
    allowed = reads * CONFIGURED_RATE + 3 * math.sqrt(reads * CONFIGURED_RATE)
    paragraph(f"{rows:,} rows; rounds: {rounds}. The ids are streamed by `COPY`, through psql.")
    targets(
        [
            noted("Streaming the ids", f"{stream:.2f} s"),
            noted("Building the filter", f"{build:.2f} s"),
            at_most("Building against streaming", build / stream, 3),
            judged("Bytes a row", f"{size:.2f}", "at most 4", size <= 4),
            judged(
                f"False positives in {reads:,} made-up keys",
                f"{passed / reads:.3%}",
                f"at most {CONFIGURED_RATE:.1%}, as configured",
                passed <= allowed,
            ),
        ]
    )


def stream_time(lab: Lab) -> float:
    psql, copy = str(lab.postgres_bin / "psql"), "copy (select id from ids) to stdout"
    began = time.monotonic()
    output_of([psql, "-X", "-o", os.devnull, "-c", copy, lab.postgres.url])
    return time.monotonic() - began


def build_time(sidecar: Sidecar) -> float:
    found = re.search(r"built the filter.*took=([\d.]+)(s|ms|µs)", sidecar.log.read_text("utf-8"))
    if not found:
        raise InvalidRunError("snowshed did not log how long the filter took")
    return float(found[1]) * SECONDS[found[2]]
