"""Django's cache, with the backend that the argument names. driver.py has the protocol."""

from __future__ import annotations

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from django.conf import settings  # type: ignore[import-not-found]
from django.core.cache import cache  # type: ignore[import-not-found]

TTL = 300
LOCATION = f"redis://127.0.0.1:{os.environ['CACHE_PORT']}"

settings.configure(CACHES={"default": {"BACKEND": sys.argv[1], "LOCATION": LOCATION}})


def find(product: int) -> object:
    with socket.create_connection(("127.0.0.1", int(os.environ["DATABASE_PORT"]))) as database:
        database.sendall(b"%d\n" % product)
        return json.load(database.makefile())


def get(ids: list[int]) -> object:
    return cache.get_or_set(f"product:{ids[0]}", lambda: find(ids[0]), TTL)


def get_many(ids: list[int]) -> object:
    return cache.get_many([f"product:{n}" for n in ids])


def set_many(ids: list[int]) -> object:
    return cache.set_many({f"product:{n}": find(n) for n in ids}, TTL)


def answer(line: str) -> None:
    tag, action, ids = json.loads(line)
    actions = {"get": get, "get_many": get_many, "set_many": set_many}
    try:
        reply = {"tag": tag, "value": actions[action](ids)}
    except Exception as error:
        reply = {"tag": tag, "error": repr(error)}
    # One write, so that the threads' lines do not mix.
    os.write(1, json.dumps(reply).encode() + b"\n")


threads = ThreadPoolExecutor(100)
for request in sys.stdin:
    threads.submit(answer, request)
# A plain exit would wait for threads that hang.
os._exit(0)
