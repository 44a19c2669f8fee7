"""The steps of a trial. See scripts/trial."""

from __future__ import annotations

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from string import Template

from benchmarks.postgres import Postgres
from benchmarks.process import HOST, free_port, output_of, wait_until
from benchmarks.relay import Relay
from benchmarks.report import require
from benchmarks.resp import ask

from . import coverage
from .application import EDITOR, GUESTS, LEAVER, MEMBERS, Application, Edit, Page, Ports
from .tap import Call, PostgresTap, Tap
from .timing import time_page
from .visitor import Visitor

SCRATCH = Path(os.environ["SCRATCH"])
SERVERS = Ports(int(os.environ["REDIS_PORT"]), int(os.environ["PG_PORT"]))
PG_URL = f"postgres://app@{HOST}:{SERVERS.postgres}/shop"
URLS = ["--redis", f"redis://{HOST}:{SERVERS.redis}", "--postgres", PG_URL]
DATABASE = Postgres(PG_URL)
SUPERUSER = Postgres(f"postgres://postgres@{HOST}:{SERVERS.postgres}/postgres")
LEARNING_ROUNDS = 3
# Seconds for which a page may trail an edit.
PATIENCE = 3.0
ONE_WAY_SECONDS = 0.0003


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def serving(
    command: Sequence[str | Path],
    ports: Sequence[int],
    log: Path,
    environment: Mapping[str, str] | None = None,
    output: Path | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a server in a process group of its own, so that its workers end with it."""
    with log.open("ab") as errors, (output or log).open("ab") as results:
        child = subprocess.Popen(
            command,
            cwd=log.parent,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=results,
            stderr=errors,
            start_new_session=True,
        )
    # scripts/lib/servers.sh ends whatever has one, even if this program is killed.
    pid_file = SCRATCH / f"{child.pid}.pid"
    pid_file.write_text(str(child.pid))
    try:
        wait_until(
            lambda: child.poll() is not None or all(map(is_listening, ports)),
            f"{log.stem} to listen",
        )
        require(child.poll() is None, f"{log.stem} ended:\n{log.read_text()[-1500:]}")
        yield child
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        pid_file.unlink()


def keys_in_redis() -> list[str]:
    keys = ask(SERVERS.redis, "KEYS", "*")
    assert isinstance(keys, list)
    return sorted(key.decode() for key in keys if isinstance(key, bytes))


class Site:
    """A running application, and its visitors."""

    def __init__(self, application: Application, port: int) -> None:
        self.application = application
        names = (*GUESTS, *MEMBERS, LEAVER, EDITOR)
        self.visitors = {name: Visitor(name, port) for name in names}
        self._each(application.log_in, (*MEMBERS, LEAVER, EDITOR))
        require(not self.logged_out(), "a visitor could not log in")

    def browse(self) -> None:
        self._each(self.application.browse, (*GUESTS, *MEMBERS))

    def logged_out(self) -> list[str]:
        names = (*MEMBERS, EDITOR)
        return [name for name in names if not self.application.is_logged_in(self.visitors[name])]

    def shows(self, page: Page) -> bool:
        return page.text in self.visitors[page.visitor].get(page.path)

    def edit(self, edit: Edit, mark: str, patience: float) -> list[Page]:
        """Warms the edit's pages, makes it, and gives those that stay stale."""
        for page in [*edit.pages] * 2:
            require(not self.shows(page), f"{page.path} has '{page.text}' before: {edit.name}")
        if edit.sql:
            DATABASE.run(Template(edit.sql).safe_substitute(self.visitors[LEAVER].cookies()))
        else:
            self.application.make(edit.name, mark, self.visitors)
        deadline = time.monotonic() + patience
        stale = list(edit.pages)
        while (stale := [it for it in stale if not self.shows(it)]) and time.monotonic() < deadline:
            time.sleep(0.25)
        return stale

    def use(self, mark: str) -> None:
        """An ordinary day: nothing is changed behind the application's back."""
        self.browse()
        for edit in self.application.own_edits(mark):
            self.edit(edit, mark, 0)
        self.browse()

    def _each(self, action: Callable[[Visitor], None], names: Sequence[str]) -> None:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(action, (self.visitors[name] for name in names)))


class Trial:
    def __init__(self, application: Application) -> None:
        self.application, self.folder = application, application.folder
        self._step = ""
        self._is_loaded = False

    def take(self, step: str) -> None:
        self._step = step
        self.folder.mkdir(parents=True, exist_ok=True)
        for old in self.folder.glob(f"{step}.*"):
            if old.suffix in (".txt", ".log"):
                old.unlink()
        self._restore()
        if step.startswith("run-"):
            self.run(self.folder / f"{step.removeprefix('run-')}.toml")
        else:
            getattr(self, step)()

    def trace(self) -> None:
        calls: list[Call] = []
        with (
            Tap(SERVERS.redis, calls) as redis,
            PostgresTap(SERVERS.postgres, calls) as postgres,
            self._application(redis.port, postgres.port) as port,
        ):
            site = Site(self.application, port)
            site.use("Traced")
            lines = ["# Keys after browsing and edits: type, TTL, key, first 60 bytes"]
            for key in keys_in_redis():
                kind = ask(SERVERS.redis, "TYPE", key)
                start = ask(SERVERS.redis, "GETRANGE", key, 0, 59) if kind == b"string" else b""
                lines.append(f"{kind!r} {ask(SERVERS.redis, 'TTL', key)!r} {key!r} {start!r}")
            lines += ["", "# Commands"]
            lines += [f"{n:7} {name}" for name, n in Counter(c.name for c in calls).most_common()]
            self._empty_cache()
            calls.clear()
            site.visitors[MEMBERS[0]].get(self.application.cold_page)
            lines += ["", f"# A member gets {self.application.cold_page}, cold: {len(calls)} calls"]
            lines += map(line_for, calls)
        self._file("txt").write_text("\n".join(lines) + "\n")

    def direct(self) -> None:
        calls: list[Call] = []
        with Tap(SERVERS.redis, calls) as tap, self._application(tap.port) as port:
            self._measure(Site(self.application, port), [], calls)

    def init(self) -> None:
        with self._application(SERVERS.redis) as port:
            Site(self.application, port).use("Warmed")
        config = self._new_config()
        status = self._snowshed("init", "--from-redis", *URLS, output=config)
        require(status == 0, f"init exited with {status}: see {self._file('snowshed.log')}")
        self._say(f"routes: {len(coverage.routes_in(config.read_text()))}")

    def learn(self) -> None:
        config, log = self._new_config(), self._file("snowshed.log")
        redis, postgres = free_port(), free_port()
        command = [os.environ["SNOWSHED_BIN"], "learn", *URLS]
        command += ["--listen", f"{HOST}:{redis}", "--postgres-listen", f"{HOST}:{postgres}"]
        with (
            serving(command, [redis, postgres], log, output=config) as learner,
            self._application(redis, postgres) as port,
        ):
            for number in range(LEARNING_ROUNDS):
                ask(SERVERS.redis, "FLUSHALL")
                Site(self.application, port).use(f"Round{number}")
            learner.send_signal(signal.SIGINT)
            wait_until(lambda: learner.poll() is not None, "learn to end", 120)
            require(learner.returncode == 0, f"learn exited with {learner.returncode}: see {log}")
        self._say(f"routes: {len(coverage.routes_in(config.read_text()))}")

    def run(self, written: Path) -> None:
        require(written.exists(), f"there is no {written}")
        config = self._file("enforced.toml")
        config.write_text(re.sub(r"(?m)^observe = true.*\n?", "", written.read_text()))
        routes = coverage.routes_in(config.read_text())
        self._say(f"routes: {len(routes)}")
        listen, admin = free_port(), free_port()
        flags = [*URLS, "--listen", f"{HOST}:{listen}", "--admin", f"{HOST}:{admin}"]
        statuses = {
            "setup": self._snowshed("setup", "--config", written, *flags),
            "check": self._snowshed("check", "--config", written, *flags),
            "check without observe": self._snowshed("check", "--config", config, *flags),
        }
        self._say("exit statuses: " + ", ".join(f"{k} {v}" for k, v in statuses.items()))

        @contextmanager
        def sidecar() -> Iterator[None]:
            command = [os.environ["SNOWSHED_BIN"], "run", "--config", str(config), *flags]
            with serving(command, [listen, admin], self._file("snowshed.log")) as child:
                page = Visitor("trial", admin)
                if any(route.follows_tables for route in routes):
                    wait_until(lambda: is_following(page.get("/status")), "the feed", 30)
                yield
                with self._file("status.log").open("a") as statuses:
                    print(page.get("/status"), file=statuses)
                child.terminate()
                wait_until(lambda: child.poll() is not None, "the sidecar to end")

        calls: list[Call] = []
        with Tap(listen, calls) as tap, ExitStack() as both_runs:
            with sidecar():
                port = both_runs.enter_context(self._application(tap.port))
                site = Site(self.application, port)
                self._measure(site, routes, calls)
            with sidecar():
                site.browse()
                self._say(f"sessions lost, after a restart: {len(site.logged_out())} of 4")
        require(not any(statuses.values()), f"see {self._file('snowshed.log')}")

    def time(self) -> None:
        written = self.folder / "learn.toml"
        require(written.exists(), f"there is no {written}")
        visitors = {}
        with ExitStack() as stack:
            far = stack.enter_context(Relay(SERVERS.redis, ONE_WAY_SECONDS, SCRATCH)).port
            for distance, redis in [("near", SERVERS.redis), ("far", far)]:
                ports = {"direct": redis}
                for name, line in [("snowshed", ""), ("local", "local = true")]:
                    config, ports[name] = self._file(f"{name}.toml"), free_port()
                    config.write_text(written.read_text().replace("observe = true", line))
                    command = [os.environ["SNOWSHED_BIN"], "run", "--config", str(config)]
                    command += ["--redis", f"redis://{HOST}:{redis}", "--postgres", PG_URL]
                    command += ["--listen", f"{HOST}:{ports[name]}"]
                    command += ["--admin", f"{HOST}:{free_port()}"]
                    stack.enter_context(serving(command, [ports[name]], self._file("snowshed.log")))
                for name, port in ports.items():
                    web = stack.enter_context(self._application(port))
                    visitors[f"{distance}, {name}"] = Visitor(GUESTS[0], web)
            self._say(*time_page(self.application.cold_page, visitors))

    def _measure(self, site: Site, routes: Sequence[coverage.Route], calls: list[Call]) -> None:
        is_direct = self._step == "direct"
        mark = "Measured"
        kinds = {"its own edits": site.application.own_edits(mark)}
        kinds["edits by SQL"] = site.application.sql_edits()
        site.use("Counted")
        # Reads are counted up to here, as waiting on stale pages would add to them.
        summary, details = coverage.describe(self.application, routes, list(calls))
        lines = []
        for kind, edits in kinds.items():
            stale_pages, notes = 0, []
            for edit in edits:
                # With no snowshed, no delete is on its way.
                stale = site.edit(edit, mark, 0 if is_direct else PATIENCE)
                stale_pages += len(stale)
                notes += [f"  {edit.name}: {page.path}, for {page.visitor}" for page in stale]
                if stale and is_direct:
                    self._empty_cache()
                    for page in stale:
                        require(site.shows(page), f"{page.path} never shows: {edit.name}")
            pages = sum(len(edit.pages) for edit in edits)
            lines += [f"stale pages after {kind} ({len(edits)}): {stale_pages} of {pages}", *notes]
        self._say(*summary, *lines, f"sessions lost: {len(site.logged_out())} of 4")
        if details:
            self._file("keys.txt").write_text("\n".join(details) + "\n")

    def _empty_cache(self) -> None:
        for key in keys_in_redis():
            if not coverage.matches_any(key, self.application.not_cache):
                ask(SERVERS.redis, "DEL", key)

    def _restore(self) -> None:
        dump, files = self.folder / "seed.sql", self.folder / "seed-files"
        programs = Path(os.environ["PG_BIN"])
        if not dump.exists():
            print("Installing and seeding, which is done once", flush=True)
            self._replace_database("template0")
            for folder in (self.application.files, files):
                shutil.rmtree(folder, ignore_errors=True)
            self.application.files.mkdir()
            self.application.install()
            self.application.seed(SERVERS)
            shutil.copytree(self.application.files, files)
            dump.write_text(output_of([str(programs / "pg_dump"), "--no-owner", PG_URL]))
        if not self._is_loaded:
            self._replace_database("template0")
            output_of([str(programs / "psql"), "-Xq1", "-vON_ERROR_STOP=1", f"-f{dump}", PG_URL])
            SUPERUSER.run("create database seed template shop")
            self._is_loaded = True
        self._replace_database("seed")
        shutil.rmtree(self.application.files, ignore_errors=True)
        shutil.copytree(files, self.application.files)
        ask(SERVERS.redis, "FLUSHALL")

    def _replace_database(self, template: str) -> None:
        busy = "select 1 from pg_replication_slots where active"
        wait_until(lambda: not SUPERUSER.run(busy), "the slots to be let go")
        SUPERUSER.run(
            "drop database shop with (force)",
            f"create database shop owner app template {template}",
        )

    @contextmanager
    def _application(self, redis: int, postgres: int = SERVERS.postgres) -> Iterator[int]:
        ports = Ports(redis, postgres, free_port())
        command, environment = self.application.command(ports), self.application.environment(ports)
        with serving(command, [ports.web], self._file("application.log"), environment):
            yield ports.web

    def _snowshed(self, *arguments: str | Path, output: Path | None = None) -> int:
        log = self._file("snowshed.log")
        with log.open("a") as errors, (output or log).open("a") as results:
            print("$ snowshed", *arguments, file=errors, flush=True)
            command = [os.environ["SNOWSHED_BIN"], *arguments]
            return subprocess.call(command, stdout=results, stderr=errors, timeout=300)

    def _new_config(self) -> Path:
        config = self._file("toml")
        config.unlink(missing_ok=True)
        return config

    def _file(self, suffix: str) -> Path:
        return self.folder / f"{self._step}.{suffix}"

    def _say(self, *lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        with self._file("txt").open("a") as results:
            print(*lines, sep="\n", file=results)


def is_following(status: str) -> bool:
    status = "".join(status.split())
    return '"state":"live"' in status and not re.search('"filter":"(building|suspect)"', status)


def line_for(call: Call) -> str:
    if call.name == "SQL":
        # A long list of columns says little.
        text = re.sub(
            r"(?i)(SELECT .{60}).{40,}?( FROM )", r"\1...\2", " ".join(call.words[1].split())
        )
        return f"{call.connection:8} {text[:900]}"
    words = " ".join(
        ascii(word if word.isprintable() else word[:40])[1:-1][:200] for word in call.words
    )
    found = " ".join("hit" if was_there else "miss" for _, was_there in call.reads())
    return f"{call.connection:8} {words} -> {found or ascii(call.reply)[:60]}"
