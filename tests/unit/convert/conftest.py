import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from swift_ext import cli

CASES = Path(__file__).parents[2] / "cases" / "data"


@pytest.fixture
def cases(tmp_path):
    """A copy of the small datasets, beside which outputs may be written."""
    return Path(shutil.copytree(CASES, tmp_path / "cases"))


@pytest.fixture
def convert(tmp_path, capsys, monkeypatch):
    """Runs `swift-ext convert` in `tmp_path`. `boxes` has each row's categories and boxes."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        shutil.rmtree("out", ignore_errors=True)
        code = cli.main(["convert", *map(str, words), "--output", "out/rows.jsonl"])
        files = {path.name: list(map(json.loads, path.read_text().splitlines())) for path in Path("out").glob("*")}
        rows = files.get("rows.jsonl", [])
        boxes = [(*row["objects"]["ref"], *row["objects"]["bbox"]) for row in rows if "objects" in row]
        turns = [tuple(message["content"] for message in row["messages"]) for row in rows]
        return SimpleNamespace(code=code, files=files, rows=rows, boxes=boxes, turns=turns, err=capsys.readouterr().err)

    return run
