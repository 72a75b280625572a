"""The example scripts, run whole as a user runs them."""

import json
import sys

from tests import jobs
from tests.support import ROOT


def results_of(script, folder, *words):
    jobs.cli(ROOT / script, *words, output=folder / "out", program=sys.executable, cwd=folder, deadline=900)
    return json.loads((folder / "out" / "results.json").read_text())


def test_motion_is_learnt_from_the_order_of_frames(tmp_path):
    results = results_of("examples/motion.py", tmp_path)
    assert results["accuracy"] >= 0.9
    assert 0.4 < results["shuffled_accuracy"] < 0.6


def test_the_retriever_finds_held_out_pictures(tmp_path):
    results = results_of("examples/retriever.py", tmp_path)
    assert results["before_recall_at_1"] < 0.1
    assert results["recall_at_1"] >= 0.7
