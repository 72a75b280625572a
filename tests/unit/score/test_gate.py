"""`--no_worse_than` passes only what every dataset has shown to be no worse."""

from pathlib import Path

import pytest

from tests.scoring import write_replies
from tests.support import chat
from tests.training import write_rows


@pytest.fixture
def gate(score):
    def run(*datasets, margin=0.02, **options):
        """Each dataset is its rows, and how many of them the old model and the new one get wrong."""
        files, old, new = [], [], []
        for number, (rows, wrong_before, wrong_now) in enumerate(datasets):
            files.append(write_rows(Path(f"{number}.jsonl"), [chat(f"{number} {row}?", "a") for row in range(rows)]))
            old += ["b"] * wrong_before + ["a"] * (rows - wrong_before)
            new += ["b"] * wrong_now + ["a"] * (rows - wrong_now)
        replies = {"predictions": write_replies("new.jsonl", new), "against": write_replies("old.jsonl", old)}
        earlier = [word for file in files[:-1] for word in ("--dataset", str(file))]
        found = score(files[-1], *earlier, no_worse_than=margin, **replies, **options)
        return found, next(run for run in found.runs.values() if run["role"] == "scored")["datasets"]

    return run


@pytest.mark.parametrize("metric", ["exact", "cer"])
@pytest.mark.parametrize(
    ("dataset", "verdict", "said"),
    [
        ((300, 10, 10), "no worse", "is ruled out"),
        ((40, 20, 0), "no worse", "is ruled out"),
        ((40, 0, 0), "too few rows", "has too few rows"),
        ((3, 3, 0), "too few rows", "has too few rows"),
        ((100, 0, 20), "worse", "is worse, and"),
    ],
)
def test_the_verdict_tells_a_worse_model_from_too_few_rows(gate, metric, dataset, verdict, said):
    found, datasets = gate(dataset, metric=metric)
    assert datasets["0.jsonl"]["verdict"] == verdict and said in found.out
    assert found.code == (verdict != "no worse") == (not found.passed)


def test_a_gain_on_one_dataset_does_not_hide_a_fall_on_another(gate):
    found, datasets = gate((300, 150, 0), (100, 0, 20))
    assert found.code == 1 and {name: each["verdict"] for name, each in datasets.items()} == {
        "0.jsonl": "no worse",
        "1.jsonl": "worse",
    }
    assert [each["difference"]["exact"]["value"] for each in datasets.values()] == pytest.approx([0.5, -0.2])


@pytest.mark.parametrize("flags", [["--no_worse_than", "0.02"], ["--no_worse_than", "2", "--against", "old.jsonl"]])
def test_the_margin_is_a_share_and_needs_a_baseline(score, flags):
    found = score([chat("Hi", "a")], *flags, predictions=write_replies("new.jsonl", ["a"]))
    assert found.code == 2 and "0.02 is two points" in found.err
