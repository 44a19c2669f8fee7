"""How soon a migration is noticed among many routes, and what looking costs Postgres."""

from __future__ import annotations

import time
from dataclasses import replace
from urllib.parse import urlsplit

from ..lab import Lab, key
from ..postgres import Postgres
from ..process import wait_until
from ..redis import Redis
from ..relay import Relay
from ..report import noted, paragraph, targets, under
from ..resp import Client
from ..sidecar import Sidecar, route

ROUND_TRIP_SECONDS = 0.005
QUIET_SECONDS = 30
COST = "select sum(calls), sum(total_exec_time) from pg_stat_statements"


def run(lab: Lab) -> None:
    count, port = lab.sized(200), urlsplit(lab.postgres.url).port or 0
    tables = [f"part{n}" for n in range(count)]
    for name in tables:
        lab.postgres.run(
            f"drop table if exists {name}",
            f"create table {name} (id int8 primary key, body text)",
            f"insert into {name} values (0, 'old')",
        )
    with Redis(lab) as redis, Relay(port, ROUND_TRIP_SECONDS / 2, lab.folder) as relay:
        far = replace(lab, postgres=Postgres(lab.postgres.url.replace(str(port), str(relay.port))))
        with (
            Sidecar(far, redis, [route(name, name) for name in tables]) as sidecar,
            Client(sidecar.port) as client,
        ):
            seconds = lab.sized(QUIET_SECONDS)
            # The work of starting is not counted.
            time.sleep(seconds)
            lab.postgres.run("select pg_stat_statements_reset()")
            time.sleep(seconds)
            calls, busy = (float(it) / seconds for it in lab.postgres.run(COST)[0])
            delays = [migrate(lab, client, name) for name in tables[-lab.rounds :]]
    lab.postgres.run(f"drop table {', '.join(tables)}")
    paragraph(f"{count} routes, each on its own table, with Postgres 5 ms away.")
    targets(
        [
            under("From a migration's commit to the new value, at most", max(delays), 2, "s"),
            noted("While nothing changes: statements a second", f"{calls:.0f}"),
            noted("While nothing changes: Postgres's time a second", f"{busy:.1f} ms"),
        ]
    )


def migrate(lab: Lab, client: Client, name: str) -> float:
    client.call("GET", key(name, 0))
    lab.postgres.run(f"alter table {name} alter body type text using 'new'")
    return wait_until(lambda: client.call("GET", key(name, 0)) == b"new", "the new value")
