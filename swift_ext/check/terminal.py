"""The findings as plain text: the first rows of each cause, and the summary."""

from __future__ import annotations

from swift_ext.check.findings import Findings
from swift_ext.data.shares import describe_shares

SHOWN = {"error": 20, "warning": 5}


def render(found: Findings) -> str:
    lines = []
    for severity, cause, problems in found.causes():
        shown = problems[: SHOWN[severity]]
        lines += [f"{each.file}:{each.line}: {severity}: [{cause}] {each.message}" for each in shown]
        if more := len(problems) - len(shown):
            lines.append(f"... and {more:,} more [{cause}] {severity}s, which --json lists.")
    if lines:
        lines.append("")
    lines += [f"{name:<9}{text}" for name, text in facts(found)]
    if found.problems:
        lines.append("Problems " + ", ".join(f"{cause}: {len(each):,}" for _, cause, each in found.causes()))
    return "\n".join(map(_printable, [*lines, "", found.verdict]))


def facts(found: Findings) -> list[tuple[str, str]]:
    """The summary, as a heading and a sentence each."""
    counts = {name: f"{count:,}" for name, count in {**found.tokens, **found.lengths}.items()}
    depth = "Everything was decoded." if found.decoded else "Only headers were read; see --decode."
    listed = [("Model", f"{found.model_type}, max_length {found.max_length}. {depth}")]
    if found.lengths:
        tokens = "{total} in all: {text} text, {image} image, {video} video."
        listed.append(("Tokens", tokens + " {supervised} take a loss." if found.tokens["supervised"] else tokens))
        listed.append(("Lengths", "From {min} to {max}; median {median}, 95th percentile {p95}."))
        listed[1:] = [(name, text.format(**counts)) for name, text in listed[1:]]
    for split, shares in found.files.items():
        if shares:
            listed.append(("Files", f"For {split}, {describe_shares(shares)}."))
    listed += [
        (name, each["summary"]) for name, each in (("Packing", found.packing), ("Sharing", found.sharing)) if each
    ]
    listed += found.plan.lines.items() if found.plan else ()
    return listed + [("Serving", text) for text in found.serving] + [("Errors", text) for text in found.summaries]


def _printable(line: str) -> str:
    """Messages quote the dataset, which must not steer the terminal."""
    return line if line.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
