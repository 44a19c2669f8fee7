"""The command line: runs the chosen scenarios, and exits 1 if any run was not valid."""

from __future__ import annotations

import argparse
import os
import platform
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from .lab import Lab
from .postgres import Postgres
from .process import output_of
from .report import InvalidRunError, paragraph, progress
from .resp import ReplyError
from .scenarios import (
    avalanche,
    cold,
    derived,
    distance,
    feed,
    filter,
    fleet,
    latency,
    memory,
    migration,
    page,
    proxy,
    purge,
    replica,
    scale,
    shapes,
    shortcuts,
    soak,
)

SCENARIOS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        proxy,
        page,
        latency,
        shortcuts,
        shapes,
        distance,
        cold,
        filter,
        feed,
        derived,
        migration,
        replica,
        purge,
        avalanche,
        fleet,
        scale,
        memory,
        soak,
    )
}
DEFAULT = [name for name in SCENARIOS if name != "soak"]


def parse_arguments() -> argparse.Namespace:
    jobs = (f"  {name:<11}{str(each.__doc__).splitlines()[0]}" for name, each in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measures snowshed against private servers, and prints Markdown tables.",
        epilog="\n".join(["scenarios:", *jobs]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help="default: all but soak")
    add("--rounds", type=int, metavar="N", help="default: 5, or 1 with --quick")
    add("--quick", action="store_true", help="small runs that only show that the scenarios work")
    add("--predixy", type=os.path.abspath, metavar="PATH", help="a predixy binary to compare with")
    add("--draw", action="store_true", help="write docs/avalanche.csv and docs/avalanche.svg")
    add("--minutes", type=float, metavar="N", help="how long soak lasts; default: 30")
    add("--parse-only", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    for name in arguments.scenarios:
        if name not in SCENARIOS:
            parser.error(f"there is no scenario {name!r}; choose from {', '.join(SCENARIOS)}")
    if any(count is not None and count <= 0 for count in (arguments.rounds, arguments.minutes)):
        parser.error("--rounds and --minutes must be more than 0")
    if arguments.predixy and not os.access(arguments.predixy, os.X_OK):
        parser.error(f"{arguments.predixy} is not an executable")
    if sys.platform != "linux":
        parser.error("the benchmarks read /proc, so they need Linux")
    return arguments


def describe(lab: Lab) -> str:
    redis = output_of([lab.redis_server, "--version"]).partition("v=")[2].split()[0]
    [[postgres, fsync]] = lab.postgres.run(
        "select split_part(current_setting('server_version'), ' ', 1), current_setting('fsync')"
    )
    return (
        f"{output_of([lab.snowshed, '--version']).strip()}, Redis {redis}, Postgres {postgres}"
        f" (fsync {fsync}). Clients and servers share {len(os.sched_getaffinity(0))}"
        f" {platform.machine()} cores. Rates are medians; rounds: {lab.rounds}."
        + (" **A quick run: too small for its figures to be quoted.**" if lab.is_quick else "")
    )


def run(name: str, lab: Lab) -> bool:
    began = time.monotonic()
    progress(f"{name} begins")
    paragraph(f"## {name.capitalize()}")
    try:
        SCENARIOS[name].run(lab)
    except (InvalidRunError, ReplyError, OSError, subprocess.TimeoutExpired) as error:
        paragraph(f"**This run was not valid:** {error}")
        progress(f"{name} was not valid: {error}")
        return False
    progress(f"{name} took {time.monotonic() - began:.0f} s")
    return True


def main() -> int:
    arguments = parse_arguments()
    if arguments.parse_only:
        return 0
    # Exiting through an exception is what stops the servers.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    lab = Lab(
        folder=Path(os.environ["SCRATCH"]),
        postgres=Postgres(os.environ["BENCH_POSTGRES"]),
        postgres_bin=Path(os.environ["PG_BIN"]),
        redis_server=os.environ["REDIS_SERVER"],
        snowshed=os.environ["SNOWSHED_BIN"],
        predixy=arguments.predixy,
        rounds=arguments.rounds or (1 if arguments.quick else 5),
        is_quick=arguments.quick,
        draws=arguments.draw,
        soak_minutes=arguments.minutes or (0.2 if arguments.quick else 30),
    )
    paragraph(describe(lab))
    were_valid = [run(name, lab) for name in arguments.scenarios or DEFAULT]
    return 0 if all(were_valid) else 1


if __name__ == "__main__":
    sys.exit(main())
