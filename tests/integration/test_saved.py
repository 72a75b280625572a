"""What training saves opens elsewhere, and what the released version saved opens here."""

import json
import shutil

import pytest
import torch
from datasets import load_from_disk
from safetensors.torch import load_file
from swift.infer_engine import InferRequest, RequestConfig, TransformersEngine

from swift_ext.errors import Origin
from tests import jobs
from tests.recording import recorded, replies_in
from tests.support import FOLDERS, ROOT, WIDE, assert_same, chat, checkpoint, load
from tests.training import train, weights_in

RELEASED = ROOT / "tests" / "released"
RELEASES = ["903c198", "9cc6b07"]
MEDIA = FOLDERS["keye_vl"] / "media"
ROWS = [json.loads(line) for line in (RELEASED / "rows.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("released", "ranks"), [(RELEASED, 2), (RELEASED / "9cc6b07", 1)], ids=RELEASES)
def test_a_released_adapter_resumes_to_the_weights_that_it_reached_then(tmp_path, released, ranks):
    options = {"lora_rank": 1, "target_modules": ["q_proj"], "num_train_epochs": 2}
    options.update(packing=True, max_length=160, dataset_shuffle=True, train_dataloader_shuffle=True)
    env = {"SWIFT_EXT_SHARE_PREFIX": 2}
    resume = {"resume_from_checkpoint": released / "adapter", "ranks": ranks, "cwd": MEDIA}
    run = train(tmp_path, "keye_vl", RELEASED / "rows.jsonl", env=env, **resume, **options)
    expected, start = load_file(released / "adapter_at_the_end.safetensors"), weights_in(released / "adapter")
    assert_same(run.weights, expected)
    assert max((expected[name] - start[name]).abs().max() for name in start) > 1e-3


def test_released_weights_open_whole_in_an_engine_made_from_python():
    options = {"torch_dtype": torch.float32, "device_map": "cpu"}
    full = TransformersEngine(str(RELEASED / "checkpoint"), **options)
    tuned = TransformersEngine(checkpoint("keye_vl"), adapters=[str(RELEASED / "adapter")], **options)
    for engine, folder in ((full, "checkpoint"), (tuned, "adapter")):
        loaded = {name.replace(".default.", "."): each for name, each in engine.model.state_dict().items()}
        assert all(torch.equal(loaded[name], each.float()) for name, each in weights_in(RELEASED / folder).items())
        [reply] = engine.infer([InferRequest(**chat("<image>What?", images=[WIDE]))], RequestConfig(max_tokens=2))
        assert reply.usage.completion_tokens > 0
    assert (full.template.preparer.limits.max_num, tuned.template.preparer.limits.max_pixels) == (2, 9408)
    assert len(full.tokenizer.encode("<red>", add_special_tokens=False)) == 1


@pytest.mark.parametrize("released", [RELEASED, RELEASED / "9cc6b07"], ids=RELEASES)
def test_a_released_cached_dataset_trains_beside_a_new_dataset(tmp_path, released):
    cached = shutil.copytree(released / "cached", tmp_path / "cached")
    in_order = sorted(load_from_disk(cached), key=lambda stored: Origin.of(stored).line)
    for line, (stored, row) in enumerate(zip(in_order, ROWS, strict=True), 1):
        assert Origin.of(stored).line == line and stored["messages"] == row["messages"]
    _, batches = recorded(tmp_path, [chat("New?", "new")], cached_dataset=cached, cwd=MEDIA, packing=True)
    assert sorted(replies_in(batches)) == sorted(["new", *(row["messages"][1]["content"] for row in ROWS)])


def test_a_checkpoint_keeps_its_added_tokens_for_transformers_4_and_its_media_root(tmp_path):
    case = ROOT / "tests" / "cases" / "added-tokens"
    rows = json.loads((case / "rows.jsonl").read_text())
    options = {"tuner_type": "full", "new_special_tokens": "<red>", "env": {"ROOT_IMAGE_DIR": case}}
    run = train(tmp_path, "keye_vl", [rows], **options)
    config = json.loads((run.last / "tokenizer_config.json").read_text())
    # Version 4 takes this key for a mapping, and does not know version 5's class.
    assert "extra_special_tokens" not in config and config["tokenizer_class"] != "TokenizersBackend"
    assert "<red>" in config["additional_special_tokens"]
    base, saved = (load("keye_vl", folder, load_model=False)[1] for folder in (None, run.last))
    text = "<|im_start|>Is it red?<|im_end|>"
    assert saved.encode(text + "<red>") == [*base.encode(text), len(base)] and saved.eos_token == base.eos_token

    results = tmp_path / "results.jsonl"
    options = {"model": run.last, "val_dataset": tmp_path / "rows.jsonl", "result_path": results, "max_new_tokens": 1}
    jobs.job("infer", folder=tmp_path, strict=True, **options)
    assert "error" not in json.loads(results.read_text())
