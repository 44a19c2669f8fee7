"""Drives redis-benchmark and pgbench. Both fail the run at the first error that they meet."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from .lab import Lab
from .process import HOST, output_of
from .report import InvalidRunError

# As many as redis-benchmark can draw from, so that a key seldom comes up twice.
ENDLESS_KEYS = 2_000_000_000


@dataclass(frozen=True)
class Load:
    command: Sequence[str]
    requests: int
    keys: int
    clients: int = 50
    pipeline: int = 1

    def rate(self, port: int) -> float:
        """Runs the load, and gives its requests a second."""
        flags = {"-p": port, "-n": self.requests, "-r": self.keys}
        flags |= {"-c": self.clients, "-P": self.pipeline}
        words = [str(word) for pair in flags.items() for word in pair]
        program = os.environ["REDIS_BENCHMARK"]
        output = output_of([program, "-h", HOST, "--csv", *words, *self.command])
        return float(next(csv.reader(output.splitlines()[-1:]))[1])


def pgbench(
    lab: Lab, script: str, *flags: str, connections: int = 4, is_durable: bool = True
) -> float:
    """Runs prepared statements, and gives the transactions a second."""
    path = lab.folder / "pgbench.sql"
    path.write_text(f"{script};\n")
    command = [str(lab.postgres_bin / "pgbench"), "-n", "-M", "prepared", "-j", "2"]
    url = lab.postgres.url + ("" if is_durable else "?options=-csynchronous_commit%3Doff")
    output = output_of([*command, "-c", str(connections), "-f", str(path), *flags, url])
    found = re.search(r"^tps = ([\d.]+)", output, re.M)
    if not found:
        raise InvalidRunError(f"pgbench gave no rate: {output}")
    return float(found[1])
