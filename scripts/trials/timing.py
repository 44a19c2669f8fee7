"""Times one page of an application in several set-ups, which take turns."""

from __future__ import annotations

import time
from collections.abc import Mapping
from statistics import median

from .visitor import Visitor

WARMING_ROUNDS, ROUNDS = 10, 60
# A value that is built this soon after a purge does not last.
BUILD_TIMEOUT = 31


def time_page(path: str, visitors: Mapping[str, Visitor]) -> list[str]:
    def took(visitor: Visitor) -> float:
        began = time.perf_counter()
        visitor.get(path)
        return (time.perf_counter() - began) * 1000

    time.sleep(BUILD_TIMEOUT)
    rounds = [[took(it) for it in visitors.values()] for _ in range(WARMING_ROUNDS + ROUNDS)]
    columns = zip(visitors, *rounds[WARMING_ROUNDS:], strict=True)
    return [f"{path}, {name}: {median(times):.1f} ms" for name, *times in columns]
