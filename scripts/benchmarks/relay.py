"""A relay on loopback that delays each byte. It is a process of its own, to keep its pace."""

from __future__ import annotations

import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from queue import Queue
from threading import Thread

from .process import HOST, Server, free_port

MOST_CHUNKS = 1024


class Relay(Server):
    def __init__(self, target: int, one_way_seconds: float, folder: Path) -> None:
        port = free_port()
        arguments = map(str, (port, target, one_way_seconds))
        super().__init__("relay", port, [sys.executable, "-m", __name__, *arguments], folder)


def carry(source: socket.socket, sink: socket.socket, delay: float) -> None:
    chunks: Queue[tuple[float, bytes]] = Queue(MOST_CHUNKS)

    def deliver() -> None:
        with suppress(OSError):
            while (chunk := chunks.get())[1]:
                time.sleep(max(0, chunk[0] - time.monotonic()))
                sink.sendall(chunk[1])
            sink.shutdown(socket.SHUT_RDWR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    Thread(target=deliver).start()
    with suppress(OSError):
        while data := source.recv(1 << 16):
            chunks.put((time.monotonic() + delay, data))
    chunks.put((0, b""))


def serve(port: int, target: int, delay: float) -> None:
    listener = socket.create_server((HOST, port))
    while True:
        near, far = listener.accept()[0], socket.create_connection((HOST, target))
        for ends in [(near, far), (far, near)]:
            Thread(target=carry, args=(*ends, delay)).start()


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
