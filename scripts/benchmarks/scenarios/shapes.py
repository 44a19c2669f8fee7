"""Other shapes of work: one client, writes, large values and many routes."""

from __future__ import annotations

from ..lab import VALUE_SIZE, Lab, key, random_key
from ..load import Load
from ..peers import peers
from ..race import WRITES, race
from ..redis import Redis
from ..report import paragraph, rate, require, table, times
from ..resp import ask
from ..sidecar import Sidecar, route

LARGE_KEYS, HUGE_KEYS = 100, 4
WRITTEN = "w" * VALUE_SIZE


def run(lab: Lab) -> None:
    lab.create_table("products", lab.keys)
    lab.create_table("large", LARGE_KEYS, 100_000)
    lab.create_table("huge", HUGE_KEYS, 10_000_000)
    get, put = ["GET", random_key("product")], ["SET", random_key("product"), WRITTEN]
    reads = {
        "`GET`, one client, no pipeline": Load(get, lab.sized(8_000), lab.keys, clients=1),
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
    }
    routes = [route("product", "products"), route("large", "large"), route("huge", "huge")]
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
        with Sidecar(lab, redis, [*decoys, routes[0]]) as sidecar:
            sidecar.fill("product", lab.keys)
            load = Load(get, lab.sized(480_000), lab.keys, pipeline=16)
            work = "`GET` on the last of 100 routes, 50 clients, pipeline 16"
            races[work] = race(lab, redis, [sidecar], load)
    names = [server.name for server in (redis, *proxies)]
    rows = []
    for work, results in races.items():
        rates = [rate(results[name].rate) if name in results else "" for name in names]
        ours = results[sidecar.name].rate
        peer_rates = [results[peer.name].rate for peer in others if peer.name in results]
        against_peers = times(ours / max(peer_rates)) if peer_rates else ""
        rows.append([work, *rates, times(ours / results[redis.name].rate), against_peers])
    paragraph("Requests a second, all on routed keys. These have no targets.")
    table(["Work", *names, "Against direct", "Against the best peer"], rows)
