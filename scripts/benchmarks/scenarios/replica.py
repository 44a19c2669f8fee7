"""The share of loads that one healthy replica takes, beside steady writes."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

from ..lab import Lab, key
from ..load import pgbench
from ..process import HOST, Server, free_port, output_of, wait_until
from ..redis import Redis
from ..report import Row, judged, noted, paragraph, percentile, rate, require, targets
from ..resp import Client
from ..sidecar import Sidecar, route
from .feed import COMMITS_PER_SECOND, WRITERS

READERS = 4


def run(lab: Lab) -> None:
    lab.create_table("products", lab.keys)
    paragraph(
        f"{READERS} clients read cold keys in turn, while pgbench commits {COMMITS_PER_SECOND:,}"
        " times a second to the same table."
    )
    with standby(lab) as url:
        targets(measure(lab, "") + measure(lab, url))


def measure(lab: Lab, replica: str) -> list[Row]:
    script = f"\\set id random(0, {lab.keys - 1})\n"
    script += "update products set version = version + 1 where id = :id"
    seconds = 2 if lab.is_quick else 10
    listed = f'replicas = ["{replica}"]' if replica else ""
    with (
        Redis(lab) as redis,
        Sidecar(lab, redis, [route("product", "products")], postgres_settings=listed) as sidecar,
        ThreadPoolExecutor(READERS + 1) as pool,
    ):
        flags = ["-R", str(COMMITS_PER_SECOND), "-T", str(seconds)]
        writer = pool.submit(pgbench, lab, script, *flags, connections=WRITERS)

        def read(first: int) -> list[float]:
            waits = []
            with Client(sidecar.port) as client:
                for number in range(first, lab.keys, READERS):
                    began = time.perf_counter()
                    client.call("GET", key("product", number))
                    waits.append((time.perf_counter() - began) * 1000)
                    if writer.done():
                        break
            return waits

        waits = [it for each in pool.map(read, range(READERS)) for it in each]
        commits, status = writer.result(), sidecar.status()
    require(commits >= 0.9 * COMMITS_PER_SECOND, f"only {rate(commits)} commits a second were made")
    figures = f"{percentile(waits, 0.5):.1f} ms, {percentile(waits, 0.99):.1f} ms"
    rows = [noted(f"A miss, with {'a' if replica else 'no'} replica: p50 and p99", figures)]
    for share in (it["share_of_loads"] for it in status.get("replicas", [])):
        rows.append(judged("Loads that it took", f"{share:.1%}", "at least 90%", share >= 0.9))
    return rows


@contextmanager
def standby(lab: Lab) -> Iterator[str]:
    home, port, primary = lab.folder / "postgres", free_port(), urlsplit(lab.postgres.url).port
    owner, data = home.stat(), str(home / "standby")
    as_owner = ["setpriv", f"--reuid={owner.st_uid}", f"--regid={owner.st_gid}", "--clear-groups"]
    as_owner = as_owner if os.getuid() == 0 else []
    copy = [str(lab.postgres_bin / "pg_basebackup"), "-RN", "-cfast", "-d", lab.postgres.url]
    output_of([*as_owner, *copy, "-D", data])
    command = [str(lab.postgres_bin / "postgres"), "-D", data, "-h", HOST, f"-p{port}", "-k", ""]
    with Server("the replica", port, [*as_owner, *command], home) as server:
        wait_until(lambda: "read-only connections" in server.log.read_text(), "the replica")
        yield lab.postgres.url.replace(f":{primary}/", f":{port}/")
        server.stop()
