"""Runs the steps that scripts/trial was given, and fails if any of them does."""

from __future__ import annotations

import importlib
import os
import runpy
import signal
import sys
from pathlib import Path

from benchmarks.report import InvalidRunError

from .application import Application
from .steps import Trial

BUILT_IN = ("wagtail", "oscar", "cachalot", "mediawiki")


def load(name: str) -> Application:
    if name in BUILT_IN:
        kind = importlib.import_module(f"trials.{name}").APPLICATION
    elif Path(name).is_file():
        kind = runpy.run_path(name)["APPLICATION"]
    else:
        sys.exit(f"trial: name a Python file, or one of these: {' '.join(BUILT_IN)}")
    return kind(Path(os.environ["TRIAL_DIR"]).resolve() / Path(name).stem)


def main(name: str, *steps: str) -> int:
    # Leaving by an exception stops the servers that are running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    # A background job ignores SIGINT, and so would `snowshed learn`.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trial = Trial(load(name))
    status = 0
    for step in steps:
        print(f"== {trial.folder.name}: {step}", flush=True)
        try:
            trial.take(step)
        except InvalidRunError as error:
            print(f"FAILED: {error}", flush=True)
            status = 1
    print(f"Configs, results and logs are in {trial.folder}")
    return status


sys.exit(main(*sys.argv[1:]))
