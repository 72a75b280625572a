"""The findings as plain text: the first rows of each cause, and the summary."""

from __future__ import annotations

from collections.abc import Iterator

from swift_ext.check.findings import Findings
from swift_ext.data.shares import describe_shares
from swift_ext.report.text import printable

SHOWN = {"error": 20, "warning": 5}


def render(found: Findings) -> str:
    lines = list(_problem_lines(found))
    if lines:
        lines.append("")
    for heading, sentence in facts(found):
        lines.append(f"{heading:<9}{sentence}")
    if found.problems:
        counts = [f"{cause}: {len(problems):,}" for _, cause, problems in found.causes()]
        lines.append(f"Problems {', '.join(counts)}")
    lines += ["", found.verdict]
    return "\n".join(map(printable, lines))


def _problem_lines(found: Findings) -> Iterator[str]:
    for severity, cause, problems in found.causes():
        shown = problems[: SHOWN[severity]]
        for problem in shown:
            yield f"{problem.file}:{problem.line}: {severity}: [{cause}] {problem.message}"
        if more := len(problems) - len(shown):
            yield f"... and {more:,} more [{cause}] {severity}s, which --json lists."


def facts(found: Findings) -> Iterator[tuple[str, str]]:
    """The summary, as a heading and a sentence each."""
    depth = "Everything was decoded." if found.decoded else "Only headers were read; see --decode."
    yield "Model", f"{found.model_type}, max_length {found.max_length}. {depth}"
    if found.lengths:
        kinds = [f"{found.tokens[kind]:,} {kind}" for kind in ("text", "image", "video") if found.tokens[kind]]
        tokens = f"{found.tokens['total']:,} in all: {', '.join(kinds)}."
        if found.tokens["supervised"]:
            tokens += f" {found.tokens['supervised']:,} take a loss."
        yield "Tokens", tokens
        yield "Lengths", "From {min:,} to {max:,}; median {median:,}, 95th percentile {p95:,}.".format(**found.lengths)
    for split, shares in found.files.items():
        if shares:
            yield "Files", f"For {split}, {describe_shares(shares)}."
    if found.packing:
        yield "Packing", found.packing["summary"]
    if found.sharing and (found.sharing["saved"] or found.sharing["more_with_media_first"]):
        yield "Sharing", found.sharing["summary"]
    if found.plan:
        yield from found.plan.lines.items()
    for sentence in found.serving:
        yield "Serving", sentence
    for sentence in found.summaries:
        yield "Errors", sentence
