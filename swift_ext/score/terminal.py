"""The results as plain text."""

from __future__ import annotations

from swift_ext.report.text import printable
from swift_ext.score import summary
from swift_ext.score.results import Results

MOST_FAILURES = 50


def render(results: Results) -> str:
    failures = list(dict.fromkeys(str(error) for run in results.runs for error in run.failures))
    named = [f"Failed: {failure}" for failure in failures[:MOST_FAILURES]]
    if len(failures) > MOST_FAILURES:
        named.append(f"... and {len(failures) - MOST_FAILURES:,} more, which --json lists.")
    tables = map(_table, summary.tables(results))
    blocks = [named, [summary.heading(results)], *tables, summary.verdicts(results), summary.cautions(results)]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def _table(table: summary.Table) -> list[str]:
    rows = [[table.title, *table.columns]]
    for line in table.lines:
        label = f"  {line.label}" if line.is_part else line.label
        rows.append([label, *(str(cell or "") for cell in line.cells)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["   ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for label, *cells in rows]
