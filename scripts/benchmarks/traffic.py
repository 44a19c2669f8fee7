"""The soak's traffic: a writer of rising versions, and visitors who check every reply."""

from __future__ import annotations

import random
import threading
import time
from collections import Counter

from .lab import key
from .postgres import Postgres
from .report import progress
from .resp import Client, Command, Reply, ReplyError

ROWS = 5000
VALUE_SQL = "id || ':' || version || ':' || body"
# Twice the default max_lag: by then an eventual route must show a commit.
SETTLED_AFTER = 10
PAUSE = 0.01
READS_PER_BATCH = 8
MOST_BATCHES_PER_VISIT = 40
MOST_COMPLAINTS = 20


class Traffic:
    def __init__(self, port: int, postgres: Postgres, stop: threading.Event) -> None:
        self.stop = stop
        self.counts: Counter[str] = Counter()
        self._port, self._postgres = port, postgres
        self._lock, self._writing = threading.Lock(), threading.Lock()
        # For each row, when each of its versions was known to be committed.
        self._commits = [[float("-inf")] for _ in range(ROWS)]

    def update(self) -> None:
        chance = random.Random(0)
        with self._postgres.connect() as database:
            while not self.stop.wait(PAUSE):
                row = _row(chance)
                with self._writing:
                    database.query(f"update products set version = version + 1 where id = {row}")
                    self._commits[row].append(time.monotonic())
                self._count("commits")

    def visit(self, seed: int) -> None:
        """Connects again and again, and often leaves with replies unread."""
        chance = random.Random(seed + 1)
        while not self.stop.is_set():
            self._count("connections")
            try:
                with Client(self._port) as client:
                    for _ in range(chance.randint(1, MOST_BATCHES_PER_VISIT)):
                        self._read(client, chance)
                        self._build(client, chance)
                        self._write(client, chance, f"session:{seed}")
                        self.stop.wait(PAUSE)
                    client.send([("GET", key("eventual", _row(chance)))] * chance.randrange(3))
            except (ReplyError, OSError) as error:
                self._complain("errors", repr(error))
                self.stop.wait(PAUSE)

    def _read(self, client: Client, chance: random.Random) -> None:
        prefix = chance.choice(["eventual", "local", "strict", "joined"])
        rows = [_row(chance) for _ in range(READS_PER_BATCH - 1)]
        rows.insert(chance.randrange(READS_PER_BATCH), chance.randrange(ROWS, 10**12))
        keys = [key(prefix, row) for row in rows]
        must_show = time.monotonic() - (0 if prefix == "strict" else SETTLED_AFTER)
        replies: Reply
        if prefix == "joined":
            replies = client.pipeline([("HGET", name, "text") for name in keys])
        elif chance.random() < 0.25:
            replies = client.call("MGET", *keys)
        else:
            replies = client.pipeline([("GET", name) for name in keys])
        if not isinstance(replies, list) or len(replies) != len(keys):
            self._check(False, f"MGET gave {replies!r}")
            return
        for name, row, reply in zip(keys, rows, replies):
            self._check(self._is_right(row, reply, must_show), f"{name} gave {reply!r}")

    def _build(self, client: Client, chance: random.Random) -> None:
        """As an application would, from the last commit that it knows of."""
        row, must_show = _row(chance), time.monotonic()
        reply = client.call("GET", key("built", row))
        if reply is not None:
            self._check(self._is_right(row, reply, must_show), f"built:{row} gave {reply!r}")
            return
        with self._writing:
            value = f"{row}:{len(self._commits[row]) - 1}:"
        client.call("SET", key("built", row), value, "EX", 30)

    def _is_right(self, row: int, reply: Reply, must_show: float) -> bool:
        if row >= ROWS or not isinstance(reply, bytes):
            return row >= ROWS and reply is None
        commits = self._commits[row]
        # One commit may have been made that the writer has yet to hear of.
        for version in range(len(commits), -1, -1):
            if reply.startswith(b"%d:%d:" % (row, version)):
                return True
            if version < len(commits) and commits[version] <= must_show:
                break
        return False

    def _write(self, client: Client, chance: random.Random, own_key: str) -> None:
        token = str(chance.random())
        commands: list[Command] = [("SET", own_key, token), ("GET", own_key)]
        expected: list[Reply] = [b"OK", token.encode()]
        if chance.random() < 0.1:
            commands = [("MULTI",), *commands, ("EXEC",)]
            expected = [b"OK", b"QUEUED", b"QUEUED", expected]
        replies = client.pipeline(commands)
        self._check(replies == expected, f"{commands} gave {replies}")
        removed = client.call("DEL", key(chance.choice(["eventual", "local"]), _row(chance)))
        self._check(removed in (0, 1), f"DEL gave {removed!r}")

    def _check(self, is_right: bool, complaint: str) -> None:
        self._count("replies")
        if not is_right:
            self._complain("wrong", complaint)

    def _complain(self, kind: str, complaint: str) -> None:
        self._count(kind)
        if self.counts[kind] <= MOST_COMPLAINTS:
            progress(f"{kind}: {complaint}")

    def _count(self, what: str) -> None:
        with self._lock:
            self.counts[what] += 1


def _row(chance: random.Random) -> int:
    """Low rows are hot, so that reads and commits meet."""
    return int(ROWS * chance.random() ** 4)
