"""A private Redis with no persistence, which a scenario may flush, kill and restart."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

from .lab import Lab
from .process import HOST, Server, free_port
from .relay import Relay
from .resp import ask

REMOVE = """
local keys = redis.call('KEYS', ARGV[1])
for _, key in ipairs(keys) do redis.call('DEL', key) end
return #keys
"""


class Redis(Server):
    def __init__(self, lab: Lab) -> None:
        port = free_port()
        command = [lab.redis_server, "--bind", HOST, "--port", str(port), "--save", ""]
        super().__init__("Redis, direct", port, command, lab.folder)

    def hits(self) -> int:
        return self.stat("keyspace_hits")

    def stat(self, name: str) -> int:
        info = ask(self.port, "INFO")
        assert isinstance(info, bytes)
        return int(info.partition(f"\n{name}:".encode())[2].split()[0])

    def calls(self, command: str) -> int:
        info = ask(self.port, "INFO", "commandstats")
        assert isinstance(info, bytes)
        return int(info.partition(f"cmdstat_{command}:calls=".encode())[2].partition(b",")[0] or 0)

    def remove(self, prefix: str) -> int:
        """Unlike FLUSHALL, this spares snowshed's own keys, whose loss would restart the feed."""
        removed = ask(self.port, "EVAL", REMOVE, 0, f"{prefix}:*")
        assert isinstance(removed, int)
        return removed

    @contextmanager
    def far_away(self, one_way_seconds: float) -> Iterator[Redis]:
        """The same server, at a port that delays each byte."""
        with Relay(self.port, one_way_seconds, self.log.parent) as relay:
            far = copy(self)
            far.port = relay.port
            yield far
