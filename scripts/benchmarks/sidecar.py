"""Configures and starts snowshed, fills its routes and reads its admin port."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from http.client import HTTPConnection
from typing import Any

from .lab import Lab, key
from .process import HOST, Server, free_port, wait_until
from .redis import Redis
from .report import require
from .resp import Client

DEFAULT_BUDGET = 2000
NO_BUDGET = "max_queries_per_second = 1000000"
FILL_BATCH = 200


def route(prefix: str, table: str, *settings: str, value: str = "body", ttl: str = "1h") -> str:
    """The padding is redis-benchmark's. The TTL outlasts any run, so that hits stay hits."""
    lines = [f'key = "{prefix}:{{id:012}}"', f'table = "{table}"', f'value = "{value}"']
    return "\n".join(["[[route]]", *lines, f'ttl = "{ttl}"', *settings])


def built_route(prefix: str, table: str, *settings: str) -> str:
    """A client-loaded route that follows the table. Every SET is judged for its first 5 s."""
    lines = [f'key = "{prefix}:{{id:012}}"', 'loader = "client"', f'table = "{table}"']
    return "\n".join(["[[route]]", *lines, 'build_timeout = "1s"', *settings])


class Sidecar(Server):
    """Counts as started once the feed is live and every filter is built."""

    def __init__(
        self,
        lab: Lab,
        redis: Redis,
        routes: Sequence[str],
        *,
        settings: str = "",
        postgres_settings: str = "",
        ulimit: str = "",
        namespace: str = "",
    ) -> None:
        port, self._admin = free_port(), free_port()
        self._has_routes = bool(routes)
        namespace = namespace or f"bench_{port}"
        self.config = config = lab.folder / f"{port}.toml"
        lines = [
            f'listen = "{HOST}:{port}"\nadmin = "{HOST}:{self._admin}"',
            f'namespace = "{namespace}"\n{settings}',
            f'[redis]\nurl = "redis://{HOST}:{redis.port}"',
            f'[postgres]\nurl = "{lab.postgres.url}"\nchanges = "logical"\n{postgres_settings}',
        ]
        config.write_text("\n".join([*lines, *routes, ""]))
        command = [lab.snowshed, "run", "--config", str(config)]
        if ulimit:
            command = ["bash", "-c", f'ulimit {ulimit} && exec "$@"', "bash", *command]
        super().__init__("snowshed", port, command, lab.folder)

    def start(self) -> None:
        super().start()
        self.settle()

    def settle(self) -> None:
        wait_until(self._is_ready, "a live feed and built filters", 180)

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = json.loads(self._get("/status"))
        return status

    def metric(self, name: str) -> float:
        """The sum over all labels."""
        samples = re.findall(rf"^snowshed_{name}(?:{{.*}})? (\S+)$", self._get("/metrics"), re.M)
        require(bool(samples), f"there is no metric snowshed_{name}")
        return sum(map(float, samples))

    def served(self) -> Counter[str]:
        """Routed reads so far, by how they were served."""
        return sum((Counter(each["served"]) for each in self.status()["routes"]), Counter())

    def fill(self, prefix: str, keys: int) -> None:
        """Reads every key once."""
        with Client(self.port) as client:
            for first in range(0, keys, FILL_BATCH):
                numbers = range(first, min(keys, first + FILL_BATCH))
                values = client.pipeline([("GET", key(prefix, number)) for number in numbers])
                require(None not in values, f"a row of {prefix} was read as nil")

    def _is_ready(self) -> bool:
        self._proc()
        try:
            status = self.status()
        except ConnectionError:
            return False
        is_followed = status["feed"]["state"] == "live" or not self._has_routes
        are_built = all(each["filter"] in ("ready", "off") for each in status["routes"])
        return bool(status["redis"]["up"]) and is_followed and are_built

    def _get(self, path: str) -> str:
        connection = HTTPConnection(HOST, self._admin, timeout=30)
        try:
            connection.request("GET", path)
            return connection.getresponse().read().decode()
        finally:
            connection.close()
