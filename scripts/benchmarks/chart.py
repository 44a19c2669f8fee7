"""Draws the avalanche as an SVG, with no background and colours that suit light and dark pages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from .recording import Sample

WIDTH, LEFT, RIGHT, TOP, GAP = 860, 60, 835, 92, 46
INK = "#78818c"
COLOURS = ["#d9640d", "#2b83ea"]


class Panel(NamedTuple):
    title: str
    height: int
    value: Callable[[Sample], float]


PANELS = [
    Panel("Postgres queries a second", 190, lambda sample: sample.queries_per_second),
    Panel("Client p99, in milliseconds", 80, lambda sample: sample.p99_ms),
    Panel("Client errors", 50, lambda sample: sample.errors),
]


def draw(samples: Sequence[Sample]) -> str:
    setups = list(dict.fromkeys(sample.setup for sample in samples))
    series = [[sample for sample in samples if sample.setup == setup] for setup in setups]
    parts, top = list(_legend(setups)), TOP
    for panel in PANELS:
        parts += _panel(panel, top, series)
        top += panel.height + GAP
    bottom, end = top - GAP, series[0][-1].second
    parts += [_text(_x(second, end), TOP - 36, phase, "start") for second, phase in _phases(series)]
    for second in range(0, int(end) + 1, 5):
        parts.append(_text(_x(second, end), bottom + 22, f"{second} s", "middle"))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 34}"'
            f' role="img" font-family="Helvetica, Arial, sans-serif" font-size="14" fill="{INK}">',
            "<title>Load on Postgres while Redis is flushed, killed and restarted</title>",
            *parts,
            "</svg>\n",
        ]
    )


def _legend(setups: Sequence[str]) -> Iterator[str]:
    for place, (setup, colour) in enumerate(zip(setups, COLOURS)):
        x = LEFT + place * 200
        yield f'<path d="M{x} 17h26" stroke="{colour}" stroke-width="3"/>'
        yield _text(x + 34, 22, setup, "start", f' fill="{colour}" font-weight="bold"')


def _phases(series: Sequence[Sequence[Sample]]) -> Iterator[tuple[float, str]]:
    """Each phase with the second at which it began."""
    second, phase = 0.0, ""
    for sample in series[0]:
        if sample.phase != phase:
            yield second, sample.phase
        second, phase = sample.second, sample.phase


def _panel(panel: Panel, top: int, series: Sequence[Sequence[Sample]]) -> Iterator[str]:
    ceiling = _round_up(max(panel.value(sample) for samples in series for sample in samples))
    end = series[0][-1].second

    def y(value: float) -> float:
        return top + panel.height * (1 - value / ceiling)

    yield _text(LEFT, top - 12, panel.title, "start", ' font-weight="bold"')
    for level in (0, ceiling // 2, ceiling):
        yield f'<path d="M{LEFT} {y(level):.1f}H{RIGHT}" stroke="{INK}" stroke-opacity=".3"/>'
        yield _text(LEFT - 8, y(level) + 5, f"{level:,}", "end")
    for second, _ in list(_phases(series))[1:]:
        line = f"M{_x(second, end):.1f} {top}v{panel.height}"
        yield f'<path d="{line}" stroke="{INK}" stroke-dasharray="3 4"/>'
    # The first line is the wider, so that it still shows where the second lies on it.
    for samples, colour, width in zip(series, COLOURS, (3.5, 2)):
        steps = "".join(f"V{y(panel.value(s)):.1f}H{_x(s.second, end):.1f}" for s in samples)
        yield (
            f'<path d="M{LEFT} {y(panel.value(samples[0])):.1f}{steps}" fill="none"'
            f' stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"/>'
        )


def _round_up(value: float) -> int:
    """To a round number whose half is round too."""
    steps: Iterator[int] = (step * 10**power for power in count() for step in (10, 20, 30, 50))
    return next(step for step in steps if step >= value)


def _x(second: float, end: float) -> float:
    return LEFT + (RIGHT - LEFT) * second / end


def _text(x: float, y: float, text: str, anchor: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{style}>{text}</text>'
