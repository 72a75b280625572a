"""A fixture that runs `swift-ext score`."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from swift_ext import cli
from tests import jobs
from tests.support import SMALL_VIDEO, environment
from tests.training import write_rows


def write_replies(name, replies):
    return write_rows(Path(name), [{"response": reply} for reply in replies])


@pytest.fixture
def score(tmp_path, capsys, monkeypatch):
    """Runs `swift-ext score` in this process and in `tmp_path`. `rows` may be a file. Runs are by name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(rows, *words, env=SMALL_VIDEO, **options):
        dataset = write_rows(Path("rows.jsonl"), rows) if isinstance(rows, list) else rows
        output = Path("scores.json")
        output.unlink(missing_ok=True)
        with environment(env):
            code = cli.main(["score", *words, *jobs.flags({"dataset": dataset, "json": output, **options})])
        found = json.loads(output.read_text()) if output.exists() else {"runs": []}
        runs = {each["name"]: each for each in found.pop("runs")}
        replies = {name: [row["response"] for row in each["replies"]] for name, each in runs.items()}
        printed = capsys.readouterr()
        return SimpleNamespace(code=code, out=printed.out, err=printed.err, runs=runs, replies=replies, **found)

    return run
