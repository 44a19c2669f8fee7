"""A small blocking Redis client, for set-up and for load whose replies must be checked."""

from __future__ import annotations

import socket
from collections.abc import Iterable, Sequence
from typing import Union

from .process import HOST

Reply = Union[bytes, int, None, list["Reply"]]
Command = Sequence[Union[str, int]]


class ReplyError(Exception):
    """The server answered with an error."""


def encode(command: Command) -> bytes:
    words = [str(word).encode() for word in command]
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)


class Client:
    def __init__(self, port: int, timeout: float = 30) -> None:
        self.socket = socket.create_connection((HOST, port), timeout)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self.socket.makefile("rb")

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._input.close()
        self.socket.close()

    def call(self, *command: str | int) -> Reply:
        self.send([command])
        return self.read()

    def pipeline(self, commands: Sequence[Command]) -> list[Reply]:
        self.send(commands)
        return [self.read() for _ in commands]

    def send(self, commands: Iterable[Command]) -> None:
        self.socket.sendall(b"".join(map(encode, commands)))

    def read(self) -> Reply:
        line = self._input.readline()
        kind, rest = line[:1], line[1:-2]
        if not line.endswith(b"\r\n"):
            raise ConnectionError("the server closed the connection")
        if kind == b"-":
            raise ReplyError(rest.decode())
        if kind == b"+":
            return rest
        number = int(rest)
        if kind == b":":
            return number
        if number < 0:
            return None
        if kind == b"$":
            return self._input.read(number + 2)[:-2]
        return [self.read() for _ in range(number)]


def ask(port: int, *command: str | int) -> Reply:
    with Client(port) as client:
        return client.call(*command)
