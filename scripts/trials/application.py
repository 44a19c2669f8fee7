"""What the trial must know of an application, and the part that Django's have in common."""

from __future__ import annotations

import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.process import HOST, LONGEST_COMMAND
from benchmarks.report import require

from .tap import Call
from .visitor import Visitor

MEMBERS = ("ann", "bob", "cyd")
EDITOR = "editor"
# A member whose session an edit may end.
LEAVER = "dee"
GUESTS = ("guest", "stranger")
PASSWORD = "only-for-the-trial"


@dataclass(frozen=True)
class Page:
    """Once an edit is made, this page shows this visitor this text."""

    path: str
    text: str
    visitor: str = GUESTS[0]


@dataclass(frozen=True)
class Edit:
    """A change, and where it shows. With no SQL, the application makes it.

    In the SQL, `$NAME` is the leaver's cookie of that name.
    """

    name: str
    pages: Sequence[Page]
    sql: str = ""


@dataclass(frozen=True)
class Ports:
    redis: int
    postgres: int
    web: int = 0


class Application(ABC):
    """Its `files` folder is saved and restored with the database."""

    # A page that is typical of it, for the trace.
    cold_page: str
    # Patterns of the keys that are no cache: sessions that live only in Redis, locks, counters.
    not_cache: Sequence[str] = ()

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = folder / "files"
        self.python = folder / "venv/bin/python"

    @abstractmethod
    def install(self) -> None: ...

    @abstractmethod
    def seed(self, ports: Ports) -> None:
        """Makes the tables and their rows, with an account for each visitor who logs in."""

    @abstractmethod
    def command(self, ports: Ports) -> Sequence[str | Path]: ...

    @abstractmethod
    def log_in(self, visitor: Visitor) -> None: ...

    @abstractmethod
    def is_logged_in(self, visitor: Visitor) -> bool: ...

    @abstractmethod
    def browse(self, visitor: Visitor) -> None: ...

    @abstractmethod
    def own_edits(self, mark: str) -> Sequence[Edit]:
        """Those that `make` can make. Each writes the mark, which is new every time."""

    @abstractmethod
    def make(self, edit: str, mark: str, visitors: Mapping[str, Visitor]) -> None: ...

    @abstractmethod
    def sql_edits(self) -> Sequence[Edit]: ...

    def version_keys(self, calls: Sequence[Call]) -> Mapping[str, Sequence[str]]:
        """For each hashed key, the keys that must all be covered if it is to be."""
        return {}

    def environment(self, ports: Ports) -> dict[str, str]:
        return {
            **os.environ,
            "TRIAL_FOLDER": str(self.folder),
            "TRIAL_REDIS_PORT": str(ports.redis),
            "TRIAL_POSTGRES_PORT": str(ports.postgres),
            "TRIAL_WEB_PORT": str(ports.web),
        }

    def call(self, *command: str | Path, ports: Ports | None = None) -> None:
        log = self.folder / "install.log"
        with log.open("ab") as output:
            status = subprocess.call(
                command,
                cwd=self.folder,
                env=self.environment(ports) if ports else None,
                stdout=output,
                stderr=output,
                timeout=LONGEST_COMMAND,
            )
        require(status == 0, f"{command[0]} failed:\n{log.read_text()[-2000:]}")

    def pip_install(self, *packages: str | Path) -> None:
        if not self.python.exists():
            self.call(sys.executable, "-m", "venv", "venv")
        self.call(self.python, "-m", "pip", "install", "--disable-pip-version-check", *packages)


class DjangoApplication(Application):
    # The package that holds its settings and its seed.
    site: str
    packages: Sequence[str]

    def install(self) -> None:
        self.pip_install("django==5.2.*", "psycopg[binary]", "gunicorn", *self.packages)

    def environment(self, ports: Ports) -> dict[str, str]:
        return {**super().environment(ports), "DJANGO_SETTINGS_MODULE": f"{self.site}.settings"}

    def seed(self, ports: Ports) -> None:
        self.call(self.python, "-m", "django", "migrate", ports=ports)
        script = f"import django; django.setup(); import {self.site}.seed"
        self.call(self.python, "-c", script, ports=ports)

    def command(self, ports: Ports) -> Sequence[str | Path]:
        options = f"--preload --workers 2 --threads 2 --bind {HOST}:{ports.web}".split()
        return [self.python, "-m", "gunicorn", *options, "django.core.wsgi:get_wsgi_application()"]

    def end_session(self, page: str, text: str) -> Edit:
        return Edit(
            "delete a session",
            [Page(page, text, LEAVER)],
            "delete from django_session where session_key = '$sessionid'",
        )
