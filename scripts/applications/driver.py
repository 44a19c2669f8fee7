"""Puts one application through six trials, and prints a line for each. See scripts/frameworks.

The arguments are the application's command. It reads requests, `[tag, action, ids]`, from stdin
and serves them concurrently. Each reply is a line of JSON with the `tag`, and either the `error`
that was raised or the `value`. `hidden` holds a failure that the framework caught by itself.

It finds Redis or snowshed at CACHE_PORT. To build a value, it sends an id to DATABASE_PORT and
gets that row as JSON. This program makes the query, so it can count builds and order them.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

from benchmarks.postgres import Postgres
from benchmarks.process import HOST
from benchmarks.report import InvalidRunError, require

SCRATCH = Path(os.environ["SCRATCH"])
PATIENCE = 15
OUTAGE_PATIENCE = 5

# Each trial has rows of its own, so that one trial's changes do not affect the next.
WARM_ROWS = range(1, 6)
STALE_ROWS = range(101, 201)
LATE_ROWS = range(201, 211)
STAMPEDE_ROW = 301
# An application may give this one a short life, so that it is rebuilt from a hit.
HOT_ROW = 302
OUTAGE_ROWS = range(401, 411)
MISSING_ROWS = range(1_000_001, 1_000_501)


class Database(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__((HOST, 0), Build)
        self.builds: list[int] = []
        # What happens between a build's query and its fill, by row.
        self.meanwhile: dict[int, Callable[[], None]] = {}
        self._postgres = Postgres(os.environ["PG_URL"]).connect()
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def find(self, row: int) -> object:
        with self._lock:
            found = self._postgres.query(f"select to_json(p) from products p where id = {row}")
        return json.loads(found[0][0]) if found else None

    def change(self, first: int, last: int) -> None:
        with self._lock:
            self._postgres.query(
                f"update products set price = price + 1 where id between {first} and {last}"
            )


class Build(socketserver.StreamRequestHandler):
    server: Database

    def handle(self) -> None:
        row = int(self.rfile.readline())
        self.server.builds.append(row)
        product = self.server.find(row)
        if meanwhile := self.server.meanwhile.get(row):
            meanwhile()
        self.wfile.write(json.dumps(product).encode())


@dataclass(frozen=True)
class Reply:
    value: object = None
    error: str | None = None
    hidden: str | None = None


class Application:
    def __init__(self, command: Sequence[str], database: Database) -> None:
        self._replies: list[Future[Reply]] = []
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "DATABASE_PORT": str(database.server_address[1])},
        )
        # scripts/lib/servers.sh ends whatever has one.
        (SCRATCH / "application.pid").write_text(str(self._child.pid))
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, action: str, rows: Iterable[int]) -> Future[Reply]:
        assert self._child.stdin
        tag = len(self._replies)
        self._replies.append(Future())
        self._child.stdin.write(json.dumps([tag, action, list(rows)]).encode() + b"\n")
        return self._replies[tag]

    def get(self, row: int) -> object:
        return value_of(self.send("get", [row]))

    def get_at_once(self, row: int, readers: int) -> list[object]:
        replies = [self.send("get", [row]) for _ in range(readers)]
        return [value_of(reply) for reply in replies]

    def _listen(self) -> None:
        assert self._child.stdout
        for line in self._child.stdout:
            fields = json.loads(line)
            self._replies[fields.pop("tag")].set_result(Reply(**fields))


def reply_within(seconds: float, future: Future[Reply]) -> Reply:
    wait([future], seconds)
    return future.result() if future.done() else Reply(error="no answer")


def value_of(future: Future[Reply]) -> object:
    reply = reply_within(PATIENCE, future)
    failure = reply.error or reply.hidden
    require(not failure, f"a cache call failed while Redis was up: {failure}")
    return reply.value


def warm_up(application: Application, readers: int) -> None:
    """Opens the pool's connections, and shows that each action works while Redis is up."""
    value_of(application.send("get_many", WARM_ROWS))
    value_of(application.send("set_many", WARM_ROWS))
    application.get_at_once(WARM_ROWS[0], readers)


def count_outdated(application: Application, database: Database, rows: range) -> int:
    return sum(application.get(row) != database.find(row) for row in rows)


def stale_reads(application: Application, database: Database) -> int:
    for row in STALE_ROWS:
        application.get(row)
    # A cache that keeps nothing is never stale. A suspect fill is gone after a second.
    time.sleep(1.2)
    database.builds.clear()
    require(count_outdated(application, database, STALE_ROWS) == 0, "a cached value is wrong")
    require(not database.builds, f"{len(database.builds)} rows did not stay in the cache")
    database.change(STALE_ROWS[0], STALE_ROWS[-1])
    time.sleep(0.5)
    return count_outdated(application, database, STALE_ROWS)


def late_fills(application: Application, database: Database) -> int:
    for n, row in enumerate(LATE_ROWS):
        # The first fill races the news of its change, and the last comes long after it.
        def overtake(row: int = row, pause: float = n * 0.03) -> None:
            database.change(row, row)
            time.sleep(pause)

        database.meanwhile[row] = overtake
        application.get(row)
        require(row in database.builds, f"row {row} was not built")
    database.meanwhile.clear()
    time.sleep(2)
    return count_outdated(application, database, LATE_ROWS)


def stampede_builds(application: Application, database: Database, readers: int) -> int:
    database.meanwhile[STAMPEDE_ROW] = lambda: time.sleep(0.3)
    values = application.get_at_once(STAMPEDE_ROW, readers)
    require(values == [database.find(STAMPEDE_ROW)] * readers, "a reader got the wrong value")
    return database.builds.count(STAMPEDE_ROW)


def builds_after_change(application: Application, database: Database) -> int:
    """Straight to Redis, the cache is emptied after the commit, as the application would do it."""
    application.get(HOT_ROW)
    database.change(HOT_ROW, HOT_ROW)
    if os.environ["CACHE_PORT"] == os.environ["REDIS_PORT"]:
        with socket.create_connection((HOST, int(os.environ["REDIS_PORT"]))) as redis:
            redis.sendall(b"FLUSHALL\r\n")
            redis.recv(16)
    time.sleep(0.2)
    database.builds.clear()
    row, end = database.find(HOT_ROW), time.monotonic() + 3
    while (began := time.monotonic()) < end:
        require(application.get(HOT_ROW) == row, "a reader got the old value")
        require(time.monotonic() - began < 0.4, "a reader with no rival had to wait")
        time.sleep(0.01)
    return len(database.builds)


def missing_row_queries(application: Application, database: Database) -> int:
    database.builds.clear()
    for row in MISSING_ROWS:
        require(application.get(row) is None, f"row {row} is missing, but its value is not null")
    return len(database.builds)


def outage_failures(application: Application, database: Database) -> str:
    pid_file = SCRATCH / "redis.pid"
    os.kill(int(pid_file.read_text()), signal.SIGKILL)
    pid_file.unlink()

    calls = [("get", [row]) for row in OUTAGE_ROWS] * 3
    calls += [("get_many", list(OUTAGE_ROWS)), ("set_many", list(OUTAGE_ROWS))]
    futures = []
    # No call waits for the one before, which may hang.
    for action, rows in calls:
        time.sleep(0.05)
        futures.append(application.send(action, rows))
    wait(futures, OUTAGE_PATIENCE)
    replies = [reply_within(0, future) for future in futures]

    for (action, rows), reply in zip(calls, replies):
        if action == "get" and not reply.error:
            require(reply.value == database.find(rows[0]), f"row {rows[0]} got the wrong value")
    hung = sum(not future.done() for future in futures)
    counts = {
        "raised": sum(bool(reply.error) for reply in replies) - hung,
        "hung": hung,
        "hidden": sum(bool(reply.hidden) for reply in replies),
    }
    return ", ".join(f"{count} {how}" for how, count in counts.items() if count) or "0"


def main() -> None:
    readers = int(os.environ["READERS"])
    database = Database()
    application = Application(sys.argv[1:], database)
    warm_up(application, readers)
    print(stale_reads(application, database))
    print(late_fills(application, database))
    print(stampede_builds(application, database, readers))
    print(builds_after_change(application, database))
    print(missing_row_queries(application, database))
    print(outage_failures(application, database))


if __name__ == "__main__":
    try:
        main()
    except InvalidRunError as error:
        sys.exit(str(error))
