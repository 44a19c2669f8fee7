"""What the Python applications share. driver.py has the protocol."""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

TTL = 300
URL = f"redis://127.0.0.1:{os.environ['CACHE_PORT']}"


def find(product: int) -> object:
    with socket.create_connection(("127.0.0.1", int(os.environ["DATABASE_PORT"]))) as database:
        database.sendall(b"%d\n" % product)
        return json.load(database.makefile())


def serve(actions: Mapping[str, Callable[[list[int]], object]]) -> None:
    def answer(line: str) -> None:
        tag, action, ids = json.loads(line)
        try:
            reply = {"tag": tag, "value": actions[action](ids)}
        except Exception as error:
            reply = {"tag": tag, "error": repr(error)}
        # One write, so that the threads' lines do not mix.
        os.write(1, json.dumps(reply, default=repr).encode() + b"\n")

    threads = ThreadPoolExecutor(100)
    for request in sys.stdin:
        threads.submit(answer, request)
    # A plain exit would wait for threads that hang.
    os._exit(0)
