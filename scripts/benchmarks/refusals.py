"""Goes past each of snowshed's limits under a memory cap, and reports what a client sees."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from .lab import Lab
from .process import wait_until
from .redis import Redis
from .report import InvalidRunError, Row, megabytes, paragraph, require, table
from .resp import Client, ReplyError, ask
from .sidecar import Sidecar

MIB = 1 << 20
CAP, LIMIT = 256 * MIB, 16 * MIB
CLIENTS, FILES = 100, 64
PATIENCE = 5


def report_refusals(lab: Lab) -> None:
    size = f'"{LIMIT // MIB}MiB"'
    paragraph(
        f"Past each limit, under `ulimit -d` of {CAP // MIB} MiB. The target is a refusal within"
        f" {PATIENCE} s, after which the same process serves a new client."
    )
    rows = [
        attempt(lab, too_many_clients, settings=f"max_clients = {CLIENTS}"),
        attempt(lab, too_large_request, settings=f"max_request_size = {size}"),
        attempt(lab, unread_replies, settings=f"max_output_buffer = {size}"),
        attempt(lab, no_descriptors, ulimit=f"-n {FILES}"),
    ]
    table(["Limit", "What happens", "Time", "Peak memory", "Verdict"], rows)


def attempt(
    lab: Lab, exceed: Callable[[Sidecar], str], settings: str = "", ulimit: str = ""
) -> Row:
    limit, caps = f"`{settings or 'ulimit ' + ulimit}`", f"-d {CAP // 1024} {ulimit}"
    with Redis(lab) as redis, Sidecar(lab, redis, [], settings=settings, ulimit=caps) as sidecar:
        try:
            began = time.monotonic()
            outcome = exceed(sidecar)
            took = time.monotonic() - began
            wait_until(lambda: serves(sidecar), "a new client to be served", PATIENCE)
            return [
                limit,
                outcome,
                f"{took * 1000:.0f} ms",
                megabytes(sidecar.peak_memory()),
                "met",
            ]
        except (InvalidRunError, ReplyError, OSError) as error:
            outcome = str(error) if sidecar.is_running() else "the process ended"
            return [limit, outcome, "", "", "**missed**"]


def serves(sidecar: Sidecar) -> bool:
    with suppress(OSError, ReplyError), Client(sidecar.port, PATIENCE) as client:
        return client.call("SET", "alive", 1) == b"OK"
    return False


def refusal(client: Client) -> str:
    try:
        reply = client.read()
    except ReplyError as error:
        return f"`-{error}`"
    raise InvalidRunError(f"no refusal, but {reply!r}")


def too_many_clients(sidecar: Sidecar) -> str:
    wait_until(lambda: sidecar.status()["clients"] == 0, "earlier clients to leave", PATIENCE)
    with ExitStack() as crowd:
        for _ in range(CLIENTS):
            crowd.enter_context(Client(sidecar.port, PATIENCE)).call("PING")
        return refusal(crowd.enter_context(Client(sidecar.port, PATIENCE)))


def too_large_request(sidecar: Sidecar) -> str:
    """Each argument is within the limit, and together they are twice the memory cap."""
    arguments, argument = 2 * CAP // MIB, b"$%d\r\n%b\r\n" % (MIB, b"x" * MIB)
    with Client(sidecar.port, PATIENCE) as client:
        with suppress(ConnectionError):
            client.socket.sendall(b"*%d\r\n$3\r\nDEL\r\n" % (arguments + 1))
            for _ in range(arguments):
                client.socket.sendall(argument)
        return refusal(client)


def unread_replies(sidecar: Sidecar) -> str:
    """Asks for twice the memory cap, and reads none of it.

    Small replies come first. Without them snowshed sends so little ahead that the client is only
    held back, and never reaches the limit.
    """
    ask(sidecar.port, "SET", "large", "x" * MIB)
    with Client(sidecar.port, PATIENCE) as client:
        client.pipeline([("GET", "nothing")] * 1000)
        client.send([("GET", "large")] * (2 * CAP // MIB))
        wait_until(lambda: sidecar.metric("clients_dropped_total"), "the client's end", PATIENCE)
    return "the client is closed, and counted in `snowshed_clients_dropped_total`"


def no_descriptors(sidecar: Sidecar) -> str:
    with ExitStack() as crowd:
        first = crowd.enter_context(Client(sidecar.port, PATIENCE))
        first.call("SET", "alive", 1)
        for _ in range(2 * FILES):
            crowd.enter_context(Client(sidecar.port, PATIENCE))
        wait_until(lambda: sidecar.descriptors() >= FILES - 1, "descriptors to run out", PATIENCE)
        require(first.call("GET", "alive") == b"1", "an earlier client got a wrong reply")
    return "earlier clients are still served, and new ones once descriptors are free"
