"""Counts the reads that a config's routes cover."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import tomllib

from .application import Application
from .tap import Call

TOKEN = re.compile(r"\{\{|\}\}|\{(\w+)(?::\d+)?\}|.", re.DOTALL)


def matches_any(key: str, patterns: Sequence[str]) -> bool:
    """The patterns are as for Redis's KEYS."""
    for pattern in patterns:
        plain = re.sub(r"\\(.)", r"[\1]", pattern.replace("[^", "[!"))
        if fnmatchcase(key, plain):
            return True
    return False


class Route:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.key: str = settings["key"]
        self._settings = settings
        self._template = re.compile(TOKEN.sub(self._pattern_of, self.key), re.DOTALL)
        self.follows_tables = any(map(settings.get, ("table", "query", "reads", "depends_on")))

    def takes(self, db: int, key: str) -> bool:
        return (
            db == self._settings.get("db", 0)
            and self._template.fullmatch(key) is not None
            and not matches_any(key, self._settings.get("except", []))
        )

    def _pattern_of(self, token: re.Match[str]) -> str:
        if not token[1]:
            return re.escape(token[0][0])
        rules = self._settings.get("params", {}).get(token[1], {})
        if "values" in rules:
            return f"(?:{'|'.join(re.escape(str(value)) for value in rules['values'])})"
        return f"(?:{rules.get('pattern', '.*').removeprefix('^').removesuffix('$')})"


def routes_in(config: str) -> list[Route]:
    return [Route(settings) for settings in tomllib.loads(config).get("route", [])]


def share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / (whole or 1):.1%})"


def describe(
    application: Application, routes: Sequence[Route], calls: Sequence[Call]
) -> tuple[list[str], list[str]]:
    """Gives a summary, and the reads of each key that is uncovered or wrongly taken."""
    versions = application.version_keys(calls)
    totals: Counter[str] = Counter()
    faults: Counter[str] = Counter()

    def route_of(db: int, key: str) -> Route | None:
        return next((route for route in routes if route.takes(db, key)), None)

    def is_covered(db: int, key: str) -> bool:
        route = route_of(db, key)
        return route is not None and route.follows_tables

    def kinds_of(db: int, key: str, was_there: bool) -> Iterator[str]:
        if matches_any(key, application.not_cache):
            yield "other"
            return
        yield "cache"
        if was_there:
            yield "hit"
        if is_covered(db, key):
            yield "by route"
        elif versions.get(key) and all(is_covered(db, version) for version in versions[key]):
            yield "by version"
        else:
            faults[f"uncovered {key!r}"] += 1
            if route_of(db, key):
                yield "no table"

    for call in calls:
        for key, was_there in call.reads():
            totals.update(kinds_of(call.db, key, was_there))
    taken = {
        word
        for call in calls
        for word in call.words[1:2]
        if matches_any(word, application.not_cache) and route_of(call.db, word)
    }
    summary = [
        f"cache reads that hit: {share(totals['hit'], totals['cache'])}",
        f"reads that are not of a cache: {totals['other']}",
    ]
    if routes:
        covered = totals["by route"] + totals["by version"]
        summary += [
            f"cache reads covered: {share(covered, totals['cache'])}",
            f"  through a version key: {totals['by version']}",
            f"  left out, as their route follows no table: {totals['no table']}",
            f"keys that are no cache but match a route: {len(taken)}",
        ]
    details = [f"no cache, but routed: {key!r}" for key in sorted(taken)]
    details += [f"{reads:6} {fault}" for fault, reads in faults.most_common()]
    return summary, details if routes else []
