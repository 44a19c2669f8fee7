"""Starts the other proxies, each with one thread, in front of the same Redis."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .lab import Lab
from .process import HOST, Server, free_port
from .redis import Redis
from .report import paragraph

TWEMPROXY = """\
bench:
  listen: {listen}
  redis: true
  preconnect: true
  servers:
    - {redis}:1
"""
HAPROXY = """\
global
  nbthread 1
  maxconn 400
listen bench
  mode tcp
  bind {listen}
  timeout connect 5s
  timeout client 5m
  timeout server 5m
  server redis {redis}
"""
PREDIXY = """\
Bind {listen}
WorkerThreads 1
StandaloneServerPool {{
    RefreshMethod fixed
    Group bench {{
        + {redis}
    }}
}}
"""


@contextmanager
def peers(lab: Lab, redis: Redis) -> Iterator[list[Server]]:
    recipes = [
        ("twemproxy", TWEMPROXY, ["nutcracker", "-a", HOST, "-s", str(free_port()), "-c"]),
        ("HAProxy", HAPROXY, ["haproxy", "-db", "-f"]),
    ]
    if lab.predixy:
        recipes.append(("predixy", PREDIXY, [lab.predixy]))
    with ExitStack() as stack:
        servers = []
        for name, template, command in recipes:
            if not shutil.which(command[0]):
                paragraph(f"{name} is left out: `{command[0]}` is not installed.")
                continue
            port = free_port()
            config = lab.folder / f"{port}.conf"
            config.write_text(
                template.format(listen=f"{HOST}:{port}", redis=f"{HOST}:{redis.port}")
            )
            server = Server(name, port, [*command, str(config)], lab.folder)
            servers.append(stack.enter_context(server))
        yield servers
