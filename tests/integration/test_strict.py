"""With no flag given, a job stops rather than lose or cut more than a few rows."""

import json
from pathlib import Path

import pytest

from tests import jobs
from tests.recording import skipped
from tests.samples import serving
from tests.support import WIDE, chat, checkpoint
from tests.training import train, write_rows

UNASKED = {"strict": None, "max_length": 100, "per_device_train_batch_size": 4, "check": False}
WAYS = {
    "planned": {"max_steps": 1},
    "lazy": {"lazy_tokenize": True, "dataloader_num_workers": 2},
    "stream": {"streaming": True, "max_steps": 10},
    "packed stream": {"streaming": True, "packing": True, "max_steps": 1},
}


def with_unfit(count):
    """40 rows. The first few are too long, and the next teaches nothing."""
    unfit = [*[chat("Long " * 200, "Yes.")] * (count - 1), {"messages": [{"role": "user", "content": "Hi"}]}]
    return [*unfit, *(chat("Which?", str(number)) for number in range(40 - count))]


def test_a_broken_row_stops_the_job_before_its_first_step(tmp_path):
    rows = [chat("A?", "a"), chat("<image>?", "Gone.", images=["gone.png"])]
    run = train(tmp_path, "keye_vl", rows, strict=None, max_steps=1, check=False)
    assert not run.result.ok and "rows.jsonl:2: [missing_file]" in run.log
    assert not list(run.output.glob("checkpoint-*"))


@pytest.mark.parametrize("way", WAYS)
def test_unfit_rows_stop_the_job_once_they_pass_five_percent(tmp_path, way):
    run = train(tmp_path / "two", "keye_vl", with_unfit(2), **UNASKED, **WAYS[way])
    assert run.result.ok and skipped(run) == [(1, "too_long"), (2, "no_supervised_tokens")]
    run = train(tmp_path / "three", "keye_vl", with_unfit(3), **UNASKED, **WAYS[way])
    assert not run.result.ok and "3 of 40 training rows are too long or teach nothing" in run.log
    assert not list(run.output.glob("checkpoint-*"))


@pytest.mark.parametrize("way", ["planned", "lazy", "stream"])
def test_unfit_rows_stop_both_ranks(tmp_path, way):
    run = train(tmp_path, "keye_vl", with_unfit(3), ranks=2, **UNASKED, **WAYS[way])
    assert all(run.result.codes) and "3 of 40 training rows" in run.log


def test_an_export_of_rows_is_as_strict(tmp_path):
    options = {"dataset": write_rows(tmp_path / "rows.jsonl", with_unfit(3)), "output_dir": tmp_path / "cached"}
    options.update(model=checkpoint("keye_vl"), to_cached_dataset=True, max_length=100)
    result = jobs.job("export", folder=tmp_path, check=False, **options)
    assert not result.ok and "3 of 40 dataset rows" in result.log


@pytest.mark.parametrize("asked", [None, "left"])
def test_grpo_cuts_a_prompt_only_when_asked(tmp_path, asked):
    options = {"command": "rlhf", "rlhf_type": "grpo", "reward_funcs": "exact", "num_generations": 2, "max_steps": 1}
    rows = [chat("Long " * 200, "Yes."), chat("A?", "a"), chat("B?", "b")]
    run = train(tmp_path, "keye_vl", rows, max_completion_length=2, truncation_strategy=asked, **UNASKED, **options)
    assert run.result.ok == bool(asked)
    assert ("rows.jsonl:1: [too_long]" in run.log) != bool(asked)


def test_a_mix_uses_every_row_and_the_summary_gives_each_file(tmp_path):
    many = write_rows(tmp_path / "many.jsonl", [chat("Many?", str(number)) for number in range(40)])
    few = write_rows(tmp_path / "few.jsonl", [chat("Few?", str(number)) for number in range(8)])
    options = {"dataset": [many, few], "interleave_prob": [0.5, 0.5], "max_steps": 1}
    run = train(tmp_path, "keye_vl", many, env={"SWIFT_EXT_LAUNCH_MODE": "direct"}, **options)
    assert "48 rows read" in run.log and "many.jsonl: 40 rows (" in run.log and "few.jsonl: 8 rows drawn" in run.log
    assert json.loads((run.output / "args.json").read_text())["stopping_strategy"] == "all_exhausted"


def test_two_ranks_and_their_workers_fetch_a_url_once_in_a_run(tmp_path):
    with serving(Path(WIDE).read_bytes()) as server:
        rows = [chat("<image>Which?", str(number), images=[f"{server.url}/a.png"]) for number in range(4)]
        options = {"ranks": 2, "num_train_epochs": 2, "dataloader_num_workers": 1, "env": {"no_proxy": "127.0.0.1"}}
        run = train(tmp_path, "keye_vl", rows, **options)
    assert server.requests == ["/a.png"] and not (run.output / "_downloads").exists()
