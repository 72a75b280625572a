"""What a training job does about the machine's cards. torch's answers about them are stood in for."""

import os
from types import SimpleNamespace

import pytest
import torch
from swift.arguments import RLHFArguments, SftArguments

from swift_ext.bridge.checking import read_training_job
from swift_ext.bridge.job import parse_flags
from swift_ext.bridge.training import cache_room, cards, grpo_arguments
from swift_ext.bridge.training.costs import memory_settings
from swift_ext.errors import SetupError
from tests.support import checkpoint

WORDS = ["--model", checkpoint("keye_vl"), "--dataset", __file__, "--check_model", "false"]


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA A100-SXM4-80GB, 535.104.05'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def card(monkeypatch, name, capability, count=1):
    answers = {"is_available": True, "get_device_name": name, "get_device_capability": capability}
    answers.update(
        device_count=count, get_arch_list=["sm_75", "sm_90", "sm_120"], is_bf16_supported=capability >= (8, 0)
    )
    for function, answer in answers.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)


def test_a_card_that_torch_cannot_start_stops_training_unless_the_cpu_is_meant(old_driver, tmp_path, monkeypatch):
    words = [*WORDS, "--output_dir", str(tmp_path / "out")]
    with pytest.raises(
        SetupError, match=r"GPU \(NVIDIA A100-SXM4-80GB, driver 535.104.05\), but torch .* --use_cpu true"
    ):
        parse_flags(SftArguments, words)
    assert parse_flags(SftArguments, [*words, "--use_cpu", "true"])[0].training_args.device.type == "cpu"
    assert read_training_job(WORDS).trains
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert parse_flags(SftArguments, words)[0].use_cpu


def test_a_card_older_than_the_build_is_refused(monkeypatch):
    card(monkeypatch, "Tesla V100", (7, 0))
    with pytest.raises(SetupError, match="V100 has compute capability 7.0, and torch .* needs 7.5"):
        cards.require_usable_card()


@pytest.mark.parametrize(("name", "capability"), [("Tesla T4", (7, 5)), ("NVIDIA L4", (8, 9))])
def test_a_t4_computes_in_float16_and_is_planned_without_flash(monkeypatch, caplog, name, capability):
    card(monkeypatch, name, capability)
    job, is_t4 = read_training_job([*WORDS, "--torch_dtype", "bfloat16"]), "T4" in name
    args, dtype = job.args, torch.float16 if is_t4 else torch.bfloat16
    assert (args.torch_dtype, args.bnb_4bit_compute_dtype, args.fp16, args.bf16) == (dtype, dtype, is_t4, not is_t4)
    assert ("has no bfloat16, so the job computes in float16" in caplog.text) == is_t4
    assert memory_settings(job, args, 1, fused=False, on_cpu=False).varlen_kernel != is_t4


@pytest.mark.parametrize(("ranks", "device_map", "warns"), [(1, None, True), (4, None, False), (1, "auto", False)])
def test_one_process_on_several_cards_is_told_how_to_use_them(monkeypatch, caplog, ranks, device_map, warns):
    card(monkeypatch, "NVIDIA H100", (9, 0), count=4)
    cards.warn_of_idle_cards(SimpleNamespace(global_world_size=ranks, device_map=device_map))
    assert ("take turns. If the model fits on one, set NPROC_PER_NODE=4" in caplog.text) == warns


def test_a_colocated_vllm_leaves_room_unless_told_otherwise(monkeypatch):
    card(monkeypatch, "NVIDIA H100", (9, 0))
    monkeypatch.setattr(grpo_arguments, "was_given", lambda _, name: name == "sleep_level")
    args = RLHFArguments.__new__(RLHFArguments)
    args.use_vllm, args.vllm_mode, args.max_length, args.sleep_level = True, "colocate", 4096, 2
    grpo_arguments.leave_room_beside_vllm(args)
    assert (args.vllm_gpu_memory_utilization, args.vllm_max_model_len, args.sleep_level) == (0.5, 4608, 2)


@pytest.mark.parametrize(
    ("strategy", "limit", "count"), [("no", None, 0), ("epoch", None, 3), ("steps", None, 10), ("steps", 2, 3)]
)
def test_the_feature_cache_leaves_the_disk_to_the_checkpoints(tmp_path, monkeypatch, strategy, limit, count):
    state = SimpleNamespace(num_train_epochs=3, epoch=0, max_steps=1000, global_step=0, save_steps=100)
    assert cache_room.most_checkpoints(SimpleNamespace(save_strategy=strategy, save_total_limit=limit), state) == count
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=60 * 10**9))
    spare = cache_room.spare_disk(tmp_path / "new" / "cache", tmp_path / "out", count * 16 * 10**9)
    assert spare == max(0, 59 - 16 * count) * 10**9
