"""Kept activations, fused layers and equal work in real jobs, on one process and on two ranks."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, WIDE, chat
from tests.training import FULL, assert_same_weights, some_rows, train, zero

PLAIN_LAYERS = {"SWIFT_EXT_ACTIVATION_GB": 0, "SWIFT_EXT_LEAN_LAYERS": 0, "SWIFT_EXT_FUSED_LAYERS": 0}
FAMILY = "qwen3_vl_ext"


def keeps(run, rank=0):
    return [entry["keeps"] for entry in run.probed("decoder", rank)]


def lean_lora(run):
    return {entry["lean"] for entry in run.probed("lora", 0)}


def text_rows(lengths):
    return [chat(f"Row {number}?", "a" * length) for number, length in enumerate(lengths)]


@pytest.mark.parametrize("tuning", [FULL, {}], ids=["full", "lora"])
def test_fused_layers_and_a_mixed_choice_train_the_plain_weights(tmp_path, tuning):
    rows, options = some_rows(FAMILY), {**tuning, "probe": True, "lazy_tokenize": False}
    plain = train(tmp_path / "plain", FAMILY, rows, env=PLAIN_LAYERS, per_device_train_batch_size=2, **options)
    assert "every decoder layer is recomputed" in plain.log
    assert keeps(plain) == [["input"] * 3] * 4
    env = {"SWIFT_EXT_FUSED_LAYERS": 1, "SWIFT_EXT_ACTIVATION_GB": 0.0012}
    # ZeRO-3 checkpoints in the reentrant way, and DDP in the other.
    for stage in (3, None):
        run = train(tmp_path / f"{stage}", FAMILY, rows, env=env, ranks=2, deepspeed=zero(stage), **options)
        assert "are fused" in run.log and "recompile_limit" not in run.log
        for_the_largest, chosen = ["matmuls", "matmuls", "everything"], keeps(run, 0) + keeps(run, 1)
        # Under DDP each rank chooses for each batch.
        assert chosen == [for_the_largest] * 8 if stage else for_the_largest in chosen and ["everything"] * 3 in chosen
        assert "of 3 layers, 1 save everything, 2 their matrix multiplications and 0 only their input" in run.log
        assert "the last 3 keep attention's output" in run.log
        assert tuning or (lean_lora(run), lean_lora(plain)) == ({True}, {False})
        assert_same_weights(run, plain, FAMILY if tuning else None)


def test_auto_keeps_less_when_the_longest_batch_comes_last(tmp_path):
    rows = text_rows([20, 20, 3000])
    run = train(tmp_path / "auto", "keye_vl", rows, probe=True, env={"PROBE_FREE_BYTES": 50_000_000})
    assert keeps(run) == [["everything"] * 2] * 2 + [["input"] * 2]
    assert "SWIFT_EXT_ACTIVATION_GB=auto" in run.log and "are fused" not in run.log and lean_lora(run) == {True}
    assert_same_weights(run, train(tmp_path / "plain", "keye_vl", rows, env=PLAIN_LAYERS))


def test_ranks_take_the_choice_of_the_one_with_less_memory(tmp_path):
    options = {"ranks": 2, "deepspeed": zero(3), "probe": True, "lazy_tokenize": False}
    run = train(tmp_path, "keye_vl", text_rows([20] * 4), env={"PROBE_FREE_BYTES": f"{10**10} 1000"}, **options)
    assert keeps(run, 0) == keeps(run, 1) == [["input"] * 2] * 2


def test_a_budget_that_cannot_apply_is_named(tmp_path):
    env = {"SWIFT_EXT_ACTIVATION_GB": 2}
    run = train(tmp_path, "keye_vl", text_rows([5]), env=env, use_dora=True)
    assert re.search(r"WARNING.*SWIFT_EXT_ACTIVATION_GB does not apply: .* variant of LoRA", run.log)


@pytest.mark.parametrize("packing", [False, True])
def test_ranks_get_equal_work_and_every_row(tmp_path, packing):
    """Half of the rows are long. When packed, half of the packs are an image's, whose tower adds to their work."""
    rows = text_rows([10, 200] * 12)
    if packing:  # All are equally long, and no two fit in one pack.
        rows = text_rows([120] * 12) + [chat("<image><image>Which?", "a" * 88, images=[WIDE] * 2)] * 12
    options = {"ranks": 2, "probe": True, "train_dataloader_shuffle": True, "packing": packing, "max_length": 240}
    run = train(tmp_path, "keye_vl", rows, **options)
    first, second = ([(each["tokens"], each["kinds"]) for each in run.probed("pass", rank)] for rank in (0, 1))
    assert len(first) == 12 and len({tokens // 20 for tokens, _ in first} | {str(kinds) for _, kinds in first}) > 2
    assert all(abs(a - b) <= 1 and ours == theirs for (a, ours), (b, theirs) in zip(first, second, strict=True))
    assert first != sorted(first) and first != sorted(first, reverse=True)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 1.5}),
        (2, {"packing": True, "max_length": 200, "gradient_accumulation_steps": None, "num_train_epochs": 2}),
    ],
)
def test_the_checker_counts_trainings_steps(tmp_path, check, ranks, options):
    rows = some_rows("keye_vl", 15)
    run = train(tmp_path / "run", "keye_vl", rows, ranks=ranks, **options)
    assert check(rows, gpus=ranks, **options).plan["steps"] == len(run.logged("loss"))


def test_the_gpu_check_runs_and_passes_on_a_small_model():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--small"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    block = done.stdout.split("```")[1]
    assert block.count("  ok") == 15 and "memory under auto" in block and "Self-check: the decoder is" in block
    assert all(name in block for name in ("qwen3_5_ext", "qwen3_vl_moe_ext", "auto_ext", "torch 2."))
    assert re.search(r"ours: [\d,]+ tokens a second", done.stdout)
