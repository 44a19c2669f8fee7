"""The avalanche's recorded data, and its CSV file."""

from __future__ import annotations

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Sample(NamedTuple):
    """The interval that ends at `second`."""

    setup: str
    phase: str
    second: float
    reads: int
    queries: int
    queries_per_second: int
    errors: int
    p99_ms: float


def save(path: Path, samples: Iterable[Sample]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Sample._fields, *samples])


def load(path: Path) -> list[Sample]:
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    return [
        Sample(setup, phase, float(end), int(reads), int(queries), int(rate), int(bad), float(p99))
        for setup, phase, end, reads, queries, rate, bad, p99 in rows
    ]
