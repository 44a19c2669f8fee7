"""What one client waits for a hit, over TCP and a Unix socket."""

from __future__ import annotations

import csv
import os
from pathlib import Path
from statistics import median

from ..lab import Lab, random_key
from ..process import HOST, Server, free_port, output_of, wait_until
from ..redis import Redis
from ..report import paragraph, table
from ..sidecar import Sidecar, route

HOT_KEYS = 1000


class UnixSidecar(Server):
    """With a sidecar's config, but for where it listens."""

    def __init__(self, lab: Lab, sidecar: Sidecar, path: Path) -> None:
        admin = free_port()
        addresses = ["--listen", f"unix:{path}", "--admin", f"{HOST}:{admin}"]
        command = [lab.snowshed, "run", "--config", str(sidecar.config), *addresses]
        super().__init__("snowshed", admin, command, lab.folder)


def run(lab: Lab) -> None:
    lab.create_table("products", HOT_KEYS)
    routes = [route("product", "products"), route("hot", "products", "local = true")]
    path = lab.folder / "snowshed.sock"
    with Redis(lab) as redis, Sidecar(lab, redis, routes) as tcp, UnixSidecar(lab, tcp, path):
        wait_until(path.exists, "the socket")
        tcp.fill("product", HOT_KEYS)
        tcp.fill("hot", HOT_KEYS)
        ways = {
            "Redis, direct": (["-p", str(redis.port)], "product"),
            "snowshed, TCP": (["-p", str(tcp.port)], "product"),
            "snowshed, Unix socket": (["-s", str(path)], "product"),
            "`local`, TCP": (["-p", str(tcp.port)], "hot"),
            "`local`, Unix socket": (["-s", str(path)], "hot"),
        }
        rounds = [[waits(lab, *way) for way in ways.values()] for _ in range(lab.rounds)]
    figures = [[median(each) for each in zip(*runs)] for runs in zip(*rounds)]
    paragraph("One client's hits with no pipeline, in µs. `redis-benchmark` counts in steps of 8.")
    rows = (
        [name, *(f"{it:.0f}" for it in own), *(f"{a - b:+.0f}" for a, b in zip(own, figures[0]))]
        for name, own in zip(ways, figures)
    )
    table(["To", "p50", "p99", "Added p50", "Added p99"], rows)


def waits(lab: Lab, address: list[str], prefix: str) -> tuple[float, float]:
    flags = ["--csv", "-c", "1", "-n", str(lab.sized(30_000)), "-r", str(HOT_KEYS)]
    output = output_of([os.environ["REDIS_BENCHMARK"], *address, *flags, "GET", random_key(prefix)])
    [row] = csv.DictReader(output.splitlines()[-2:])
    return float(row["p50_latency_ms"]) * 1000, float(row["p99_latency_ms"]) * 1000
