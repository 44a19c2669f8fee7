"""Runs one load against several servers in interleaved rounds, so that drift hits all alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from .lab import Lab
from .load import Load
from .process import Server
from .redis import Redis
from .report import rate, require
from .sidecar import Sidecar


@dataclass(frozen=True)
class Expected:
    """What makes a round valid."""

    served: str | None = "redis"
    """How snowshed must serve at least `share` of the requests."""
    share: float = 1
    hits: bool = True
    """Whether Redis must find every key that the other servers ask for."""


HITS = Expected()
WRITES = Expected(served=None, hits=False)


@dataclass
class Result:
    rates: list[float] = field(default_factory=list)
    cpu_per_request: list[float] = field(default_factory=list)
    redis_cpu_per_request: list[float] = field(default_factory=list)
    served: Counter[str] = field(default_factory=Counter)

    @property
    def rate(self) -> float:
        return median(self.rates)

    @property
    def cpu_microseconds(self) -> float:
        return median(self.cpu_per_request) * 1e6

    @property
    def redis_cpu_microseconds(self) -> float:
        return median(self.redis_cpu_per_request) * 1e6

    @property
    def spread(self) -> str:
        return f"{rate(min(self.rates))} to {rate(max(self.rates))}"

    def share(self, served: str) -> float:
        return self.served[served] / max(1, sum(self.served.values()))

    def measure(self, server: Server, redis: Redis, load: Load, expected: Expected = HITS) -> None:
        """Adds one round."""
        before = server.served() if isinstance(server, Sidecar) else Counter()
        hits, cpu, redis_cpu = redis.hits(), server.cpu_seconds(), redis.cpu_seconds()
        self.rates.append(load.rate(server.port))
        self.cpu_per_request.append((server.cpu_seconds() - cpu) / load.requests)
        self.redis_cpu_per_request.append((redis.cpu_seconds() - redis_cpu) / load.requests)
        if not isinstance(server, Sidecar):
            hits = redis.hits() - hits
            is_valid = not expected.hits or hits >= load.requests
            require(is_valid, f"{server.name}: only {hits} hits in {load.requests} requests")
        elif expected.served:
            served = server.served() - before
            self.served += served
            reads = max(load.requests, sum(served.values()))
            require(
                served[expected.served] >= expected.share * reads,
                f"{reads} reads were to be served as {expected.served!r}, but were {dict(served)}",
            )


def race(
    lab: Lab, redis: Redis, proxies: Sequence[Server], load: Load, expected: Expected = HITS
) -> dict[str, Result]:
    """Gives results by server name, direct Redis's first."""
    servers = [redis, *proxies]
    results = {server.name: Result() for server in servers}
    for turn in range(lab.rounds):
        first = turn % len(servers)
        for server in servers[first:] + servers[:first]:
            results[server.name].measure(server, redis, load, expected)
    return results
