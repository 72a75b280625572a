"""The commands of each guide, on its own row. A miniature stands in for the model, in a folder that has its name."""

import glob
import json
import re
import shlex
import shutil
from itertools import takewhile
from pathlib import Path

import pytest

from swift_ext import cli
from swift_ext.cli import recipes
from swift_ext.config import Config
from tests import jobs
from tests.support import ROOT, checkpoint, environment
from tests.training import write_rows

SHORTER = {
    "check": ["--workers", "1"],
    "sft": ["--max_steps", "1", "--torch_dtype", "float32", "--dataloader_num_workers", "0"],
    "score": ["--max_new_tokens", "4", "--json", "score.json"],
    "label": ["--max_new_tokens", "4"],
}


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a guide, and returns the exit status of each of its commands, and the last scores."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples" / "media", tmp_path, dirs_exist_ok=True)
    shutil.copy("shapes.png", "screen.png")
    Path("inbox").mkdir()
    shutil.copy("receipt.png", "inbox")
    model = Config.of([str(recipes.find("qwen3_vl_image"))]).values("model")[0]
    shutil.copytree(checkpoint("qwen3_vl_ext"), model)

    def follow(name):
        page = (ROOT / "docs" / "guides" / f"{name}.md").read_text().replace("\\\n", " ")
        row, *schema = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
        Path("schema.json").write_text("".join(schema))
        for split in ("train", "val"):
            write_rows(Path(f"{split}.jsonl"), [json.loads(row)])
        lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
        statuses = [run(line, tmp_path) for line in lines]
        scores = json.loads(Path("score.json").read_text())
        assert not any(each["failed"] for each in scores["runs"])
        return statuses, scores

    return follow


def run(line, folder):
    words = [found for word in shlex.split(line) for found in (sorted(glob.glob(word)) if "*" in word else [word])]
    variables = dict(word.split("=") for word in takewhile("swift-ext".__ne__, words))
    command, *words = words[len(variables) + 1 :]
    words += SHORTER[command]
    if command == "sft":
        return jobs.job(command, *recipes.resolved(words), folder=folder, env=variables).codes[0]
    with environment(variables):
        return cli.main([command, *words])


def limits_of(run):
    return json.loads(Path(run["path"], "swift_ext.json").read_text())["limits"]


def test_documents(follow):
    statuses, scores = follow("documents")
    # The miniature's one reply is cut short, which `label` counts as a failure.
    assert statuses == [0, 0, 0, 1] and "reply_cut" in Path("fields.csv").read_text()
    assert scores["runs"][0]["scores"]["json"]["total"] == 2
    assert all(each["replies"][0]["response"].startswith("{") for each in scores["runs"])


def test_objects(follow):
    statuses, scores = follow("objects")
    assert statuses == [0, 0, 0] and scores["runs"][0]["scores"]["iou"]["total"] == 1
    assert "boxes" in scores["runs"][0]["replies"][0]


def test_video(follow):
    statuses, scores = follow("video")
    assert statuses == [0, 0, 0] and limits_of(scores["runs"][0])["fps"] == 4
    assert [each["role"] for each in scores["runs"]][:3] == ["scored", "baseline", "control"]


def test_agents(follow):
    statuses, scores = follow("agents")
    assert statuses == [0, 0, 0] and "argument coordinate" in scores["runs"][0]["scores"]["call"]["parts"]


def test_tuning(follow):
    statuses, scores = follow("tuning")
    # One row rules out no fall.
    assert statuses == [0, 0, 0, 0, 1] and scores["passed"] is False
    assert [limits_of(each)["max_pixels"] for each in scores["runs"]] == [640 * 32**2, 1280 * 32**2]
    assert "learning_rate=0.0003" in Path("rates.html").read_text()
    assert [len(list(run.glob("runs/events.*"))) for run in Path("output/rates").iterdir()] == [1, 1]
