"""Training, `infer` and `export` destroy nothing, and outlive their logs."""

import json
import os
from pathlib import Path

import pytest
import torch

from swift_ext.outputs import RunFolder
from tests import jobs
from tests.support import assert_same, chat, checkpoint
from tests.training import train, weights_in, write_rows

ROWS = [chat(f"Which is {number}?", f"{number}.") for number in range(4)]
OVERWRITE = {"SWIFT_EXT_OVERWRITE": 1}
KILLED_WHILE_SAVING = """
import os, transformers
def save_pretrained(self, folder, **_):
    open(os.path.join(folder, "model.safetensors"), "w").close()
    os.kill(os.getpid(), 9)
transformers.PreTrainedModel.save_pretrained = save_pretrained
"""
FULL_FOR_TENSORBOARD = """
from tensorboard.summary.writer.record_writer import RecordWriter
def write(self, data):
    raise OSError(28, "No space left on device")
RecordWriter.write = write
"""


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    run = train(tmp_path_factory.mktemp("run"), "keye_vl", ROWS[:2], save_strategy="steps", save_steps=1)
    return sorted(run.output.glob("checkpoint-*"))


def test_a_second_job_leaves_the_firsts_checkpoints_unless_it_resumes_or_is_told_to(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "split_dataset_ratio": 0.25}
    first = train(tmp_path, "keye_vl", ROWS, **options)
    before = content(first.output)
    second = train(tmp_path, "keye_vl", ROWS, check=False, **options)
    assert "holds another job's checkpoints" in second.log and content(first.output) == before

    train(tmp_path, "keye_vl", ROWS, resume_from_checkpoint=first.output / "checkpoint-2", **options)
    assert len((first.output / "val_dataset.jsonl").read_text().splitlines()) == 1
    train(tmp_path, "keye_vl", ROWS, env=OVERWRITE, max_steps=1, **options)
    assert [path.name for path in first.output.glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_folder_in_use_is_refused_on_every_rank(tmp_path):
    with RunFolder(tmp_path / "out").lock():
        run = train(tmp_path, "keye_vl", ROWS, ranks=2, env=OVERWRITE, check=False)
    assert all(run.result.codes) and "Another command is writing" in run.log


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_training_outlives_its_record_of_losses_and_keeps_a_config_in_its_own_folder(tmp_path):
    (tmp_path / "logging.jsonl").symlink_to("/dev/full")
    config = tmp_path / "job.yaml"
    config.write_text(f"model: {checkpoint('keye_vl')}\nreport_to: off\nadd_version: no\n", encoding="utf-8-sig")
    before, rows = config.read_bytes(), write_rows(tmp_path / "rows.jsonl", ROWS)
    log = jobs.job("sft", config, folder=tmp_path, dataset=rows, output_dir=".", torch_dtype="float32", max_steps=1).log
    assert log.count("logging.jsonl cannot be written") == 1
    assert (tmp_path / "checkpoint-1").is_dir() and config.read_bytes() == before


def test_training_outlives_tensorboards_record(tmp_path):
    (tmp_path / "full.py").write_text(FULL_FOR_TENSORBOARD)
    run = train(tmp_path, "keye_vl", ROWS, report_to="tensorboard", external_plugins=tmp_path / "full.py")
    assert run.log.count("TensorBoard's record cannot be written") == 1 and len(run.logged("loss")) == 4


def test_infer_adds_to_no_old_replies_and_replaces_no_input(tmp_path):
    rows, replies = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "replies.jsonl"

    def infer(result_path, **options):
        given = {"model": checkpoint("keye_vl"), "val_dataset": f"{rows}#2", "max_new_tokens": 1, "check": False}
        return jobs.job("infer", folder=tmp_path, result_path=result_path, **given, **options)

    replies.write_text("old\n")
    assert "add --overwrite" in infer(replies).log and replies.read_text() == "old\n"
    assert "is an input" in infer(rows, env=OVERWRITE).log and len(rows.read_text().splitlines()) == 4
    assert infer(replies, env=OVERWRITE).ok
    assert ["response" in json.loads(line) for line in replies.read_text().splitlines()] == [True, True]
    assert {path.name for path in tmp_path.iterdir()} == {"rows.jsonl", "replies.jsonl", "infer-0.log"}


def test_an_export_survives_a_kill_and_never_leaves_old_weights(tmp_path, adapters):
    def export(adapter, output="merged", **options):
        return jobs.job("export", folder=tmp_path, adapters=adapter, merge_lora=True, output_dir=output, **options)

    killer, merged = tmp_path / "killer.py", tmp_path / "merged"
    killer.write_text(KILLED_WHILE_SAVING)
    assert export(adapters[0], external_plugins=killer, check=False).codes == [-9] and not merged.exists()
    log = export(adapters[0], max_shard_size="50KB").log
    assert f"vllm serve {merged} " in log and "partial" not in log and len(list(merged.glob("*.safetensors"))) > 1

    before, old = content(merged), weights_in(merged)
    assert "holds files already" in export(adapters[1], check=False).log
    assert export(adapters[1], exist_ok=True, external_plugins=killer, check=False).codes == [-9]
    assert before.items() <= content(merged).items()
    assert "is an input" in export(adapters[1], adapters[1], exist_ok=True, check=False).log

    export(adapters[1], exist_ok=True)
    export(adapters[1], "fresh")
    assert sorted(os.listdir(merged)) == sorted(os.listdir(tmp_path / "fresh"))
    assert_same(weights_in(merged), weights_in(tmp_path / "fresh"), 0)
    assert not all(torch.equal(old[name], tensor) for name, tensor in weights_in(merged).items())


def test_infer_takes_no_older_merge_for_the_adapters(tmp_path, adapters):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS[:1])
    options = {"adapters": adapters[0], "merge_lora": True, "val_dataset": rows, "max_new_tokens": 1}
    jobs.job("infer", folder=tmp_path, result_path="first.jsonl", **options)
    assert "skipping the saving" in jobs.job("infer", folder=tmp_path, result_path="second.jsonl", **options).log
    Path(adapters[0], "adapter_model.safetensors").touch()
    assert "-merged holds files already" in jobs.job("infer", folder=tmp_path, check=False, **options).log


def test_a_cached_dataset_replaces_the_whole_of_an_older_one(tmp_path):
    rows, cached = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "cached"
    options = {"model": checkpoint("keye_vl"), "dataset": rows, "to_cached_dataset": True, "output_dir": cached}
    log = jobs.job("export", folder=tmp_path, split_dataset_ratio=0.25, **options).log
    assert f"--cached_dataset {cached}/train --cached_val_dataset {cached}/val" in log
    assert "holds files already" in jobs.job("export", folder=tmp_path, check=False, **options).log
    jobs.job("export", folder=tmp_path, env=OVERWRITE, **options)
    assert os.listdir(cached) == ["train"]
