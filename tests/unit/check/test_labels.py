"""What `check` finds by comparing rows, through the command. tests/unit/test_labels.py has the rules' details."""

import re
from pathlib import Path

from tests.documents import pdf, written
from tests.pictures import copy_of, form
from tests.support import chat
from tests.training import write_rows


def test_labels_and_copies_are_named_and_shown(check):
    for number in range(13):
        Path(f"{number}.png").write_bytes(copy_of(form(number)))
    Path("small.jpg").write_bytes(copy_of(form(3), 0.8, 70))
    rows = [chat("<image>Read.", f'{{"total": {number}}}', images=[f"{number}.png"]) for number in range(12)]
    rows[9] = chat("<image>Read.", '{"total": 9', images=["9.png"])
    rows += [rows[0], chat("<image>Read.", '{"total": 99}', images=["./1.png"])]
    held_out = [chat("<image>Who?", "Ann", images=[name]) for name in ("12.png", "small.jpg")]
    validation = write_rows(Path("val.jsonl"), held_out)
    causes = {2: "conflicting_replies", 10: "odd_reply", 13: "repeated_row", 14: "conflicting_replies"}
    expected = [(line, "warning", cause) for line, cause in causes.items()]
    assert check(rows, val_dataset=validation).named == expected

    found = check(rows, "--decode", val_dataset=validation, report="report.html")
    assert (found.code, found.named) == (0, [*expected, (2, "warning", "shared_with_training")])
    assert re.search(r"small.jpg is a resized .*/3.png .*rows.jsonl:4.*swift-ext split", found.problems[-1]["message"])
    samples = Path("report.html").read_text().split('id="samples"')[1]
    assert all(f"[{cause}]" in samples for _, _, cause in found.named) and "val.jsonl:2" in samples


def test_pages_differ_as_prompts_and_leak_as_one_document(check):
    Path("a.pdf").write_bytes(pdf(*map(written, "123")))
    rows = [chat("<image>Which?", str(page), images=[{"path": "a.pdf", "page": page}]) for page in (1, 2, 3)]
    found = check(rows[:2], val_dataset=write_rows(Path("val.jsonl"), rows[2:]))
    assert found.named == [(1, "warning", "shared_with_training")]
