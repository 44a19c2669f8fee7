"""Runs child processes and reads their use of the machine from /proc."""

from __future__ import annotations

import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from .report import InvalidRunError, require

HOST = "127.0.0.1"
LONGEST_COMMAND = 1800
AnyServer = TypeVar("AnyServer", bound="Server")

_ports_given: set[int] = set()


def free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port: int = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def wait_until(is_done: Callable[[], object], what: str, patience: float = 60) -> float:
    """Gives the seconds that it took."""
    began = time.monotonic()
    while not is_done():
        waited = time.monotonic() - began
        require(waited < patience, f"waited {patience:g} s for {what}")
        time.sleep(min(0.05, 0.002 + waited / 20))
    return time.monotonic() - began


def output_of(command: Sequence[str]) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=LONGEST_COMMAND, check=False
    )
    require(done.returncode == 0, f"{Path(command[0]).name} failed: {done.stderr.strip()[-500:]}")
    return done.stdout


class Server:
    """A process that listens on loopback for as long as its `with` block lasts."""

    def __init__(self, name: str, port: int, command: Sequence[str], folder: Path) -> None:
        self.name, self.port = name, port
        self.log = folder / f"{port}.log"
        # scripts/lib/servers.sh ends whatever has one, even if this program is killed.
        self._pid_file = folder / f"{port}.pid"
        self._command = command
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self: AnyServer) -> AnyServer:
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._child = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.log.parent,
            )
        self._pid_file.write_text(str(self._child.pid))
        wait_until(self._is_listening, f"{self.name} to listen")

    def kill(self) -> None:
        if self._child:
            self._child.kill()
            self._pid_file.unlink(missing_ok=True)
            self._child.wait()

    def stop(self) -> None:
        if self._child:
            self._child.terminate()
            self._child.wait(60)

    def is_running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def cpu_seconds(self) -> float:
        user, system = (self._proc() / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def memory(self) -> int:
        return self._size("VmRSS")

    def peak_memory(self) -> int:
        return self._size("VmHWM")

    def descriptors(self) -> int:
        return len(list((self._proc() / "fd").iterdir()))

    def _size(self, field: str) -> int:
        status = (self._proc() / "status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024

    def _proc(self) -> Path:
        if not self._child or not self.is_running():
            raise InvalidRunError(f"{self.name} has ended: {self.log.read_text()[-1000:]}")
        return Path(f"/proc/{self._child.pid}")

    def _is_listening(self) -> bool:
        self._proc()
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0
