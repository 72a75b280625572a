"""What a notebook shows: a progress bar, a curve of the loss, and a report's page. None needs a widget or a script."""

from __future__ import annotations

import math
import re
import sys
import time
from collections.abc import Mapping, Sequence
from html import escape

History = Sequence[Mapping[str, float]]

SECONDS_BETWEEN_DRAWINGS = 0.5
COLOURS = {"loss": "#2a78d6", "eval_loss": "#e07b1a"}
LEFT, TOP, WIDTH, HEIGHT = 56, 24, 440, 140
"""Of the plot's area, in pixels."""
TQDM = re.compile(r"(?P<title>.*?)(?P<percent>\d+)%\|.*\|(?P<counts>.*)")


def is_running() -> bool:
    """Whether this process is a notebook's kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Progress:
    """One output of a cell, which is redrawn as the command goes on."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()
        self._drawn_at: float | None = None
        self._bar = self._step = ""
        self._history: History = ()

    def show_bar(self, bar: str) -> None:
        """Show one drawing of a tqdm bar. One with no total has nothing to show."""
        if parts := TQDM.fullmatch(bar):
            meter = f'<progress max="100" value="{parts["percent"]}"></progress>'
            self._bar = f"<div>{escape(parts['title'])} {meter} {escape(parts['counts'])}</div>"
            self._draw_if_due()

    def show_step(self, text: str, history: History) -> None:
        """Show the line of the newest figures, and the curve of all."""
        self._step, self._history = text, history
        self._draw_if_due()

    def close(self) -> None:
        """Leave training's last state on the page, and nothing of another command."""
        if not self._history:
            self._bar = ""
        if self._drawn_at is not None:
            self._draw()

    def _draw_if_due(self) -> None:
        if self._drawn_at is None or time.monotonic() - self._drawn_at > SECONDS_BETWEEN_DRAWINGS:
            self._draw()

    def _draw(self) -> None:
        content = {"text/html": self._bar + captioned(self._step, curve(self._history)), "text/plain": self._step}
        draw = self._handle.display if self._drawn_at is None else self._handle.update
        draw(content, raw=True)
        self._drawn_at = time.monotonic()


def series(history: History, name: str) -> dict[int, float]:
    """One figure, at each step that has it."""
    return {int(entry["step"]): entry[name] for entry in history if name in entry}


def curve(history: History) -> str:
    """The losses over the steps, as SVG. Empty if there are none."""
    lines = {}
    for name in COLOURS:
        if finite := {step: value for step, value in series(history, name).items() if math.isfinite(value)}:
            lines[name] = finite
    if not lines:
        return ""
    values = [value for line in lines.values() for value in line.values()]
    low, high, last = min(0, *values), max(values), max(max(line) for line in lines.values())
    bottom, right = TOP + HEIGHT, LEFT + WIDTH
    shapes = [
        f'<path d="M{LEFT} {TOP}V{bottom}H{right}" fill="none" stroke="gray"/>',
        f'<text x="{LEFT - 6}" y="{TOP + 4}" text-anchor="end">{high:.3g}</text>',
        f'<text x="{LEFT - 6}" y="{bottom}" text-anchor="end">{low:.3g}</text>',
        f'<text x="{right}" y="{bottom + 16}" text-anchor="end">step {last}</text>',
    ]
    for number, (name, line) in enumerate(lines.items()):
        points = []
        for step, value in line.items():
            x, y = LEFT + WIDTH * step / (last or 1), bottom - HEIGHT * (value - low) / (high - low or 1)
            points.append(f"{x:.1f},{y:.1f}")
        colour = COLOURS[name]
        shapes.append(f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>')
        shapes.append(f'<text x="{LEFT + 50 * number}" y="{TOP - 10}" fill="{colour}">{name}</text>')
    size = f'width="{right + 10}" height="{bottom + 22}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-size="12" fill="gray">{"".join(shapes)}</svg>'


def captioned(text: str, picture: str) -> str:
    """`picture` beneath a line of text."""
    return f"<div><code>{escape(text)}</code></div>{picture}" if text else picture


def framed(page: str) -> str:
    """A whole HTML page within a cell's output, so that its styles reach nothing else."""
    return f'<iframe srcdoc="{escape(page)}" sandbox style="width: 100%; height: 640px; border: 0"></iframe>'
