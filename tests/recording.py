"""Training runs that tell which rows each step took."""

import json
from pathlib import Path

from tests.training import train

PLUGINS = Path(__file__).parent / "plugins"


def recorded(folder, rows, family="keye_vl", env=None, **options):
    """The run, and its batches on all ranks as tests/plugins/recorder.py saw them, in the order of their steps."""
    path = folder / "steps.jsonl"
    env = {"RECORDED_STEPS": path, **(env or {})}
    run = train(folder, family, rows, external_plugins=PLUGINS / "recorder.py", env=env, **options)
    return run, sorted(map(json.loads, path.read_text().splitlines()), key=lambda batch: batch["step"])


def replies_in(batches, until=None):
    """The replies that these batches trained on, up to step `until`."""
    wanted = (batch for batch in batches if batch["loss"] and batch["step"] <= (until or batch["step"]))
    return [reply for batch in wanted for reply in batch["targets"]]


def skipped(run):
    """The line and cause of each row that the run left out."""
    entries = map(json.loads, (run.output / "skipped_rows.jsonl").read_text().splitlines())
    return sorted((entry["line"], entry["cause"]) for entry in entries)
