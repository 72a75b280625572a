"""A fixture that runs `swift-ext check`."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from swift_ext import cli
from tests import jobs
from tests.support import SMALL_VIDEO, checkpoint, environment
from tests.training import write_rows


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """Runs `swift-ext check` in this process and in `tmp_path`. `rows` may be a file."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *words, family="keye_vl", env=SMALL_VIDEO, **options):
        dataset = write_rows(Path("rows.jsonl"), rows) if isinstance(rows, list) else rows
        options = {"model": checkpoint(family), "dataset": dataset, "workers": 1, **options}
        output = Path("found.json")
        output.unlink(missing_ok=True)
        with environment(env):
            code = cli.main(["check", *map(str, words), *jobs.flags({"json": output, **options})])
        found = json.loads(output.read_text()) if output.exists() else {"problems": []}
        named = [(each["line"], each["severity"], each["cause"]) for each in found["problems"]]
        printed = capsys.readouterr()
        return SimpleNamespace(code=code, named=named, out=printed.out, err=printed.err, **found)

    return run
