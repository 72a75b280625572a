"""Compares a miniature of each architecture with plain transformers, and writes the manual's table of them."""

import argparse
import re
import sys
import traceback

import tests.conftest  # noqa: F401  (gives it the tests' scratch folders)
from tests.architectures import ARCHITECTURES
from tests.fidelity.test_any_model import assert_plain_gradients, opened, rows_for
from tests.support import ROOT

MANUAL = ROOT / "docs" / "any-model.md"
HEADER = "| Architecture | Holds | Video | Feature cache | ZeRO-3 |\n| --- | --- | --- | --- | --- |\n"


def line_for(name):
    """The architecture's line of the table. Raises if its gradients are not plain transformers'."""
    assert_plain_gradients(name, rows_for(name))
    model, template = opened(name)
    verdict, video = model.verdict, ""
    if "video" in template.preparer.placeholders:
        video = "no" if verdict.video_fault else "yes"
    others = ["no" if fault else "yes" for fault in (verdict.cache_fault, verdict.sharding_fault)]
    return f"| {' | '.join([f'`{name}`', verdict.holds, video, *others])} |\n"


def main():
    parser = argparse.ArgumentParser("python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only these, and leave the table's other lines as they are")
    names = parser.parse_args().names
    if unknown := set(names) - set(ARCHITECTURES):
        parser.error(f"tests/architectures.py has no {', '.join(sorted(unknown))}")
    before, _, rest = MANUAL.read_text().partition(HEADER)
    table = re.match(r"(\|.*\n)*", rest)[0]
    lines = {line.split("`")[1]: line for line in table.splitlines(keepends=True) if names}
    failed = []
    for name in names or ARCHITECTURES:
        lines.pop(name, None)
        try:
            lines[name] = line_for(name)
            print(name, repr(opened(name)[0].verdict), flush=True)
        except Exception:
            print(name, "FAILED", traceback.format_exc(), flush=True)
            failed.append(name)
    MANUAL.write_text(before + HEADER + "".join(lines[name] for name in sorted(lines)) + rest.removeprefix(table))
    sharing = sum("| shared |" in line for line in lines.values())
    print(f"{len(lines)} architectures equal plain transformers, {sharing} of them packed with shared prefixes.")
    return f"These do not: {', '.join(failed)}." if failed else 0


if __name__ == "__main__":
    sys.exit(main())
