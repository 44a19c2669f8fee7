"""Relays that record what an application sends to Redis and to Postgres."""

from __future__ import annotations

import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from benchmarks.process import HOST

# Postgres's requests for TLS and for GSSAPI, which come before the login.
ENCRYPTION_REQUESTS = (80877103, 80877104)


@dataclass
class Call:
    """A Redis command, or an SQL statement as the one argument of `SQL`."""

    connection: str
    db: int
    words: list[str]
    reply: object = None

    @property
    def name(self) -> str:
        return self.words[0].upper()

    def reads(self) -> list[tuple[str, bool]]:
        """Each key that it reads, and whether that was there."""
        if self.name == "MGET" and isinstance(self.reply, list):
            return [(key, value is not None) for key, value in zip(self.words[1:], self.reply)]
        if self.name in ("GET", "GETEX", "HGET", "HMGET", "HGETALL"):
            return [(self.words[1], bool(self.reply))]
        return []


class Stream:
    """One direction of a connection. What is read is passed on by `flush`."""

    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self._input, self._sink = source.makefile("rb"), sink
        self._held = bytearray()

    def read(self, size: int | None = None) -> bytes:
        """With no size, a line."""
        data = self._input.readline() if size is None else self._input.read(size)
        if not data and size != 0:
            raise EOFError
        self._held += data
        return data

    def flush(self) -> None:
        self._sink.sendall(self._held)
        self._held.clear()

    def copy(self) -> None:
        while data := self._input.read1():
            self._sink.sendall(data)

    def value(self) -> object:
        """One RESP value. Strings are Latin-1, which keeps their bytes."""
        line = self.read().decode("latin-1").rstrip("\r\n")
        kind, rest = line[:1], line[1:]
        if kind == "_" or (kind in "$*" and rest == "-1"):
            return None
        if kind in "$=!":
            return self.read(int(rest) + 2)[:-2].decode("latin-1")
        if kind in "*~>%":
            return [self.value() for _ in range(int(rest) * (2 if kind == "%" else 1))]
        return line


class Tap:
    """Listens at `port` for as long as its `with` block lasts, and adds to `calls`."""

    def __init__(self, server: int, calls: list[Call]) -> None:
        self._server, self._calls = server, calls
        self._listener = socket.create_server((HOST, 0))
        self.port: int = self._listener.getsockname()[1]

    def __enter__(self) -> Tap:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def requests(self, stream: Stream, number: int, waiting: deque[Call]) -> None:
        db = 0
        while isinstance(words := stream.value(), list):
            call = Call(f"redis{number}", db, words)
            if call.name == "SELECT":
                db = int(words[1])
            self._calls.append(call)
            waiting.append(call)
            stream.flush()

    def replies(self, stream: Stream, number: int, waiting: deque[Call]) -> None:
        while True:
            reply = stream.value()
            if waiting:
                waiting.popleft().reply = reply
            stream.flush()

    def _accept(self) -> None:
        with suppress(OSError):
            for number in count(1):
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(client, number), daemon=True).start()

    def _relay(self, client: socket.socket, number: int) -> None:
        waiting: deque[Call] = deque()

        def pump(
            read: Callable[[Stream, int, deque[Call]], None],
            source: socket.socket,
            sink: socket.socket,
        ) -> None:
            with suppress(OSError, EOFError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                read(Stream(source, sink), number, waiting)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

        with client, suppress(OSError), socket.create_connection((HOST, self._server)) as server:
            back = threading.Thread(target=pump, args=(self.replies, server, client), daemon=True)
            back.start()
            pump(self.requests, client, server)
            back.join()


class PostgresTap(Tap):
    def requests(self, stream: Stream, number: int, waiting: deque[Call]) -> None:
        code = ENCRYPTION_REQUESTS[0]
        while code in ENCRYPTION_REQUESTS:
            size, code = struct.unpack("!ii", stream.read(8))
            stream.read(size - 8)
            stream.flush()
        while True:
            kind, size = struct.unpack("!ci", stream.read(5))
            parts = stream.read(size - 4).decode(errors="replace").split("\0")
            if kind in b"QP":
                text = parts[0] if kind == b"Q" else f"(prepared) {parts[1]}"
                self._calls.append(Call(f"pg{number}", 0, ["SQL", text]))
            stream.flush()

    def replies(self, stream: Stream, number: int, waiting: deque[Call]) -> None:
        stream.copy()
