"""Prints results as Markdown on stdout, and progress on stderr."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

Row = Sequence[str]
MB = 1_000_000


class InvalidRunError(Exception):
    """The run did not measure what it was meant to, so its figures mean nothing."""


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise InvalidRunError(otherwise)


def progress(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


def paragraph(text: str) -> None:
    print(text, end="\n\n", flush=True)


def table(header: Row, rows: Iterable[Row]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    paragraph("\n".join(f"| {' | '.join(line)} |" for line in lines))


def targets(rows: Iterable[Row]) -> None:
    table(["Measure", "Result", "Target", "Verdict"], rows)


def judged(measure: str, result: str, target: str, is_met: bool) -> Row:
    return [measure, result, target, "met" if is_met else "**missed**"]


def noted(measure: str, result: str) -> Row:
    return [measure, result, "", ""]


def at_least(measure: str, ratio: float, target: float) -> Row:
    return judged(measure, times(ratio), f"at least {target:g}x", ratio >= target)


def at_most(measure: str, ratio: float, target: float) -> Row:
    return judged(measure, times(ratio), f"at most {target:g}x", ratio <= target)


def under(measure: str, value: float, target: float, unit: str) -> Row:
    return judged(measure, f"{value:.1f} {unit}", f"under {target:.0f} {unit}", value < target)


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def rate(per_second: float) -> str:
    return f"{per_second / 1000:,.1f}k" if per_second >= 10_000 else f"{per_second:,.0f}"


def megabytes(size: float) -> str:
    return f"{size / MB:.1f} MB"


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    require(bool(ordered), "there are no samples")
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))]
