"""`check` tests the job's rewards and validation metrics on its rows."""

from pathlib import Path

from swift.rewards import ORM, orms

from tests.support import ROOT, chat
from tests.training import write_rows

CASES = ROOT / "tests" / "cases" / "scores"


def test_a_reward_that_lacks_its_column_fails_the_check(check):
    found = check(CASES / "answer-column" / "rows.jsonl", rlhf_type="grpo", reward_funcs="accuracy")
    assert found.code == 1 and found.named == [(line, "error", "missing_column") for line in (1, 2)]
    assert """--columns '{"answer": "solution"}'""" in found.out


def test_our_metrics_fail_a_row_that_they_misread(check):
    rows = [chat("Where?", "[1, 2, 3, 4]"), chat("Where?", "[1, 2, 3]")]
    assert check(rows, rlhf_type="grpo", reward_funcs="iou").named == [(2, "error", "unscorable_reference")]
    found = check(rows, val_dataset=write_rows(Path("val.jsonl"), rows[::-1]), eval_metric="iou")
    assert [each for each in found.named if each[1] == "error"] == [(1, "error", "unscorable_reference")]


def test_a_plugins_reward_is_only_warned_about(check, monkeypatch):
    class Backwards(ORM):
        def __call__(self, completions, answer, **columns):
            return [float(reply != right) for reply, right in zip(completions, answer, strict=True)]

    monkeypatch.setitem(orms, "backwards", Backwards)
    found = check([{"problem": "How many?", "answer": "4"}], rlhf_type="grpo", reward_funcs="backwards")
    assert found.code == 0 and found.named == [(1, "warning", "doubtful_reward")]
