"""The report: one HTML file that has no script and loads nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from html import escape
from pathlib import Path

from swift_ext.bridge.datasets.job import Job
from swift_ext.check import samples, terminal
from swift_ext.check.findings import Findings
from swift_ext.check.measure import MeasuredRow

MOST_BARS = 40
MOST_PROBLEMS = 500
"""Of each cause."""
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
WEIGHTS = {"none": "no loss", "light": "weight below 1", "full": "weight 1", "heavy": "weight above 1"}


def render(job: Job, rows: Sequence[MeasuredRow], found: Findings) -> str:
    facts = "".join(f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in terminal.facts(found))
    legend = " ".join(f'<span class="loss {kind}">{name}</span>' for kind, name in WEIGHTS.items())
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Dataset check</title>
<style>{Path(__file__).with_name("page.css").read_text(encoding="utf-8")}</style></head>
<body>
<h1>Dataset check <small class="{"error" if found.count("error") else "sound"}">{found.verdict}</small></h1>
<div class="overview">
<section><h2>Summary</h2><dl>{facts}</dl></section>
<section><h2>Rows by length in tokens</h2>{_histogram([max(row.lengths) for row in rows if row.lengths])}</section>
</div>
<section id="problems"><h2>Problems</h2>{_problems(found)}</section>
<section id="samples"><h2>Rows as the model sees them <small>{legend}</small></h2>
{"".join(samples.render(job, row) for row in samples.choose(rows))}</section>
</body></html>
"""


def _histogram(lengths: Sequence[int]) -> str:
    if not lengths:
        return "<p>No row can be trained on.</p>"
    steps = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
    step = next(step for step in steps if max(lengths) // step < MOST_BARS)
    counts = Counter(length // step for length in lengths)
    most, bins = max(counts.values()), max(counts) + 1
    bars = "".join(
        f'<div style="height:{max(counts[n] / most, 0.01 * bool(counts[n])):.1%}" data-rows="{counts[n]}" '
        f'title="{n * step:,} to {(n + 1) * step - 1:,} tokens: {counts[n]:,} rows"></div>'
        for n in range(bins)
    )
    ticks = "".join(f'<span style="left:{n / bins:.1%}">{n * step:,}</span>' for n in range(0, bins + 1, 5))
    label = f"A histogram of {len(lengths):,} rows, from {min(lengths):,} to {max(lengths):,} tokens"
    chart = f'<div class="bars" role="img" aria-label="{label}">{bars}</div>'
    return f'<div class="peak">{most:,} row{"s" * (most != 1)}</div>{chart}<div class="ticks">{ticks}</div>'


def _problems(found: Findings) -> str:
    html = []
    for severity, cause, problems in found.causes():
        listed = [
            f"<tr><td>{escape(each.file)}:{each.line}</td><td>{escape(each.message)}</td></tr>"
            for each in problems[:MOST_PROBLEMS]
        ]
        if more := len(problems) - len(listed):
            listed.append(f"<tr><td></td><td>{more:,} more, which --json lists.</td></tr>")
        opened = " open" * (severity == "error" and len(problems) <= 20)
        title = f'<b class="{severity}">{severity}</b> {escape(cause)} <small>{len(problems):,}</small>'
        html.append(f"<details{opened}><summary>{title}</summary><table>{''.join(listed)}</table></details>")
    return "".join(html) or "<p>None.</p>"
