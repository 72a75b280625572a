"""The first suspects, as text."""

from __future__ import annotations

from swift_ext.audit.run import Audit
from swift_ext.redaction import redact

MOST_FAILURES = 10


def render(result: Audit, top: int) -> str:
    lines = [result.heading, "", "Place  Suspicion  Row"]
    for place, suspect in enumerate(result.suspects[:top], 1):
        line = f"{place:>5}  {suspect.suspicion:>9.2f}  {redact(str(suspect.origin))}"
        if suspect.losses:
            line += "  loss by epoch: " + " ".join(f"{loss:.2f}" for loss in suspect.losses.values())
        lines.append(line)
    lines += ["", "Hard rows stand here beside wrong ones, so read each before you change it.", *result.cautions]
    if result.failures:
        lines.append(f"Rows that cannot be ranked: {len(result.failures):,}. --json lists them all.")
        lines += [f"  {redact(str(error))}" for error in result.failures[:MOST_FAILURES]]
    return "\n".join(lines)
