"""A small blocking Postgres client: trust authentication, simple queries, text results."""

from __future__ import annotations

import socket
import struct
from dataclasses import dataclass
from urllib.parse import urlsplit

from .process import HOST, LONGEST_COMMAND
from .report import InvalidRunError, require

PROTOCOL_3 = 3 << 16


@dataclass(frozen=True)
class Postgres:
    url: str

    def connect(self) -> Connection:
        return Connection(self.url)

    def run(self, *statements: str) -> list[list[str]]:
        """Gives the rows of the last statement."""
        with self.connect() as connection:
            return [connection.query(statement) for statement in statements][-1]


class Connection:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._socket = socket.create_connection((HOST, parts.port or 0), LONGEST_COMMAND)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")
        login = f"user\0{parts.username}\0database\0{parts.path[1:]}\0\0".encode()
        self._socket.sendall(struct.pack("!ii", len(login) + 8, PROTOCOL_3) + login)
        self._rows()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self._input.close()
        self._socket.close()

    def query(self, sql: str) -> list[list[str]]:
        text = sql.encode() + b"\0"
        self._socket.sendall(b"Q" + struct.pack("!i", len(text) + 4) + text)
        return self._rows()

    def _rows(self) -> list[list[str]]:
        rows: list[list[str]] = []
        while True:
            header = self._input.read(5)
            require(len(header) == 5, "Postgres closed the connection")
            kind, size = struct.unpack("!ci", header)
            body = self._input.read(size - 4)
            if kind == b"Z":
                return rows
            if kind == b"D":
                rows.append(_columns(body))
            elif kind == b"E":
                raise InvalidRunError("Postgres says: " + body.replace(b"\0", b" ").decode())


def _columns(row: bytes) -> list[str]:
    columns, at = [], 2
    while at < len(row):
        size = max(0, struct.unpack_from("!i", row, at)[0])
        columns.append(row[at + 4 : at + 4 + size].decode())
        at += 4 + size
    return columns
