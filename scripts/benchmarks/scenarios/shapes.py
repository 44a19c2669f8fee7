"""Other shapes of work: writes, large values and many routes."""

from __future__ import annotations

from ..lab import VALUE_SIZE, Lab, key, random_key
from ..load import Load
from ..peers import peers
from ..race import WRITES, race
from ..redis import Redis
from ..report import paragraph, rate, require, table, times
from ..resp import ask
from ..sidecar import Sidecar, built_route, route

LARGE_KEYS, HUGE_KEYS = 100, 4
WRITTEN = "w" * VALUE_SIZE


def run(lab: Lab) -> None:
    lab.create_table("products", lab.keys)
    lab.create_table("large", LARGE_KEYS, 100_000)
    lab.create_table("huge", HUGE_KEYS, 10_000_000)
    get, put = ["GET", random_key("product")], ["SET", random_key("product"), WRITTEN]
    fill = ["SET", random_key("built"), WRITTEN]
    reads = {
        "`GET` 100 KB, 50 clients": Load(
            ["GET", random_key("large")], lab.sized(4_000), LARGE_KEYS
        ),
        "`GET` 10 MB, 4 clients": Load(
            ["GET", random_key("huge")], max(4, lab.sized(24)), HUGE_KEYS, clients=4
        ),
    }
    writes = {
        "`SET`, 50 clients, no pipeline": Load(put, lab.sized(30_000), lab.keys),
        "`SET`, 50 clients, pipeline 16": Load(put, lab.sized(160_000), lab.keys, pipeline=16),
        "`SET`, client-loaded, no pipeline": Load(fill, lab.sized(30_000), lab.keys),
        "`SET`, client-loaded, pipeline 16": Load(fill, lab.sized(80_000), lab.keys, pipeline=16),
    }
    routes = [route("product", "products"), route("large", "large"), route("huge", "huge")]
    routes.append(built_route("built", "products"))
    decoys = [route(f"product{number}", "large") for number in range(99)]
    with Redis(lab) as redis, peers(lab, redis) as others:
        with Sidecar(lab, redis, routes) as sidecar:
            for prefix, keys in [("product", lab.keys), ("large", LARGE_KEYS), ("huge", HUGE_KEYS)]:
                sidecar.fill(prefix, keys)
            proxies = [*others, sidecar]
            races = {work: race(lab, redis, proxies, load) for work, load in reads.items()}
            for work, load in writes.items():
                races[work] = race(lab, redis, proxies, load, WRITES)
            ask(sidecar.port, "SET", key("product", 0), "last")
            require(ask(redis.port, "GET", key("product", 0)) == b"last", "a SET was not stored")
        with (
            Sidecar(lab, redis, routes[:1]) as alone,
            Sidecar(lab, redis, [*decoys, routes[0]]) as crowded,
        ):
            alone.fill("product", lab.keys)
            crowded.name = "100 routes"
            load = Load(get, lab.sized(960_000), lab.keys, pipeline=16)
            routing = race(lab, redis, [alone, crowded], load)
    names = [server.name for server in (redis, *proxies)]
    rows = []
    for work, results in races.items():
        rates = [rate(results[name].rate) if name in results else "" for name in names]
        ours = results[sidecar.name].rate
        peer_rates = [results[peer.name].rate for peer in others if peer.name in results]
        against_peers = times(ours / max(peer_rates)) if peer_rates else ""
        rows.append([work, *rates, times(ours / results[redis.name].rate), against_peers])
    paragraph("Requests a second, all on routed keys.")
    table(["Work", *names, "Against direct", "Against the best peer"], rows)
    cost = times(routing[crowded.name].cpu_microseconds / routing[alone.name].cpu_microseconds)
    paragraph(f"A pipelined hit on the last of 100 alike routes takes {cost} the CPU of one route.")
