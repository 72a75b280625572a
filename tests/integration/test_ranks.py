"""Two real ranks, under DDP and DeepSpeed: gloo on a CPU, and NCCL where there are two GPUs."""

import math
from itertools import product

import pytest
import torch

from tests.support import ANSWERING, EVERY, NO_VIDEO, QWEN, SMOL, chat, checkpoint, load
from tests.training import (
    FULL,
    KINDS,
    LORA_EVERYWHERE,
    assert_same_weights,
    row_of,
    some_rows,
    train,
    weights_in,
    write_rows,
    zero,
)

TUNINGS = {"full": FULL, "lora": LORA_EVERYWHERE, "frozen": {"tuner_type": "lora"}}
PAIRS = list(product(KINDS, KINDS))
HELD = {"text": [], "image": ["image"], "video": ["video"], "both": ["image", "video"]}
ENGINES = {None: "DistributedDataParallel", 1: "DeepSpeedEngine", 2: "DeepSpeedEngine", 3: "DeepSpeedEngine"}


def paired_rows(family):
    """Unshuffled, rank r takes rows r, r + 2 and so on: each pair of kinds in turn."""
    return [row_of(family, kind, number) for number, kind in enumerate(kind for pair in PAIRS for kind in pair)]


def paired_run(folder, family, tuning, **options):
    validation = write_rows(folder / "validation.jsonl", some_rows(family, 4))
    options = {"val_dataset": validation, "gradient_accumulation_steps": 2, **TUNINGS[tuning], **options}
    return train(folder, family, paired_rows(family), probe=True, **options)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    runs = {}

    def run(family, tuning):
        if (family, tuning) not in runs:
            sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
            runs[family, tuning] = paired_run(tmp_path_factory.mktemp("one"), family, tuning, **sizes)
        return runs[family, tuning]

    return run


def calls_by_rank(run):
    return [[entry["calls"] for entry in run.probed("pass", rank)] for rank in (0, 1)]


@pytest.mark.parametrize(
    ("family", "tuning", "stage"),
    [
        *product(EVERY, ["full"], [None, 2, 3]),
        *product(["keye_vl"], ["lora", "frozen"], [None, 1, 2, 3]),
        ("keye_vl", "full", 1),
        *product(EVERY[1:], ["lora"], [3]),
        *product(QWEN, ["full", "lora"], [3]),
        ("qwen3_vl_ext", "full", 2),
    ],
)
def test_two_ranks_with_any_media_train_what_one_process_does(tmp_path, one_process, family, tuning, stage):
    real_cli = (family, tuning) == ("keye_vl", "full") and stage != 1
    run = paired_run(tmp_path, family, tuning, ranks=2, deepspeed=zero(stage), real_cli=real_cli)
    for rank in (0, 1):
        start = run.probed("start", rank)[0]
        assert (start["engine"], start["stage"], start["sharded"]) == (ENGINES[stage], stage, stage == 3)
        assert start["checkpointing"] == [True, True]
        held = [entry["kinds"] for entry in run.probed("pass", rank) if entry["training"]]
        images_only = {kind: ["image"] * (kind != "text") for kind in KINDS}
        assert held == [(images_only if family in NO_VIDEO else HELD)[pair[rank]] for pair in PAIRS]
    first, second = calls_by_rank(run)
    assert first == second
    assert all(calls == first[0] and calls for calls in first)
    expected = one_process(family, tuning)
    assert_same_weights(run, expected, family if tuning == "full" else None)
    assert run.logged("eval_loss")[-1] == pytest.approx(expected.logged("eval_loss")[-1], abs=1e-4)
    if tuning == "full":
        assert set(run.weights) == set(weights_in(checkpoint(family)))


def test_without_the_dummy_the_ranks_calls_differ(tmp_path):
    """ZeRO-2 with the vision parts frozen is one of the few settings that then still finishes."""
    run = paired_run(tmp_path, "keye_vl", "frozen", ranks=2, deepspeed=zero(2), env={"PROBE_NO_DUMMY": 1})
    first, second = calls_by_rank(run)
    differing = [ours != theirs for ours, theirs in zip(first, second, strict=True)]
    assert differing[: len(PAIRS)] == [(a == "text") != (b == "text") for a, b in PAIRS]


@pytest.mark.parametrize(
    ("family", "buckets", "stage"),
    [("keye_vl", "32,128", 3), (SMOL, "auto", 3), *(("nemotron_nano_vl", "auto", stage) for stage in (None, 2, 3))],
)
def test_buckets_keep_the_calls_equal(tmp_path, one_process, family, buckets, stage):
    env = {"SWIFT_EXT_VISION_BUCKETS": buckets, "MAX_NUM": 4 if family == SMOL else 12}
    run = paired_run(tmp_path, family, "full", ranks=2, deepspeed=zero(stage), env=env)
    first, second = calls_by_rank(run)
    assert first == second
    assert max(run.logged("bucket_padding_share")) > 0
    assert_same_weights(run, one_process(family, "full"), family)


@pytest.mark.parametrize(("family", "stored"), [("keye_vl", "features"), ("qwen3_vl_ext", "projected")])
def test_cache_hits_on_one_rank_and_misses_on_the_other(tmp_path, one_process, family, stored):
    env = {"SWIFT_EXT_FEATURE_CACHE": tmp_path / "features"}
    train(tmp_path / "warm", family, [row_of(family, "image", number) for number in range(3)], env=env)
    run = paired_run(tmp_path, family, "frozen", ranks=2, deepspeed=zero(3), env=env)
    held = [[entry["held"] for entry in run.probed("pass", rank)] for rank in (0, 1)]
    assert any(
        {*a} == {stored} and "pixels" in b for a, b in (*zip(*held, strict=True), *zip(*held[::-1], strict=True))
    )
    first, second = calls_by_rank(run)
    assert first == second
    assert_same_weights(run, one_process(family, "frozen"))


@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_resume_under_zero_3(tmp_path, tuning):
    options = {**TUNINGS[tuning], "ranks": 2, "deepspeed": zero(3), "optim": "adamw_torch", "learning_rate": 1e-3}
    options.update(save_strategy="steps", save_steps=2)
    whole = train(tmp_path / "whole", "keye_vl", some_rows("keye_vl"), **options)
    resume = whole.output / "checkpoint-2"
    resumed = train(tmp_path / "resumed", "keye_vl", some_rows("keye_vl"), resume_from_checkpoint=resume, **options)
    assert len(resumed.logged("loss")) == 4
    assert_same_weights(resumed, whole, "keye_vl" if tuning == "full" else None, tolerance=1e-7)
    if tuning == "full":
        load("keye_vl", resumed.last)


@pytest.mark.parametrize(
    ("stage", "where"), [(None, "training"), (2, "training"), (3, "training"), (3, "validation"), (3, "planning")]
)
def test_a_fatal_row_on_one_rank_ends_both(tmp_path, stage, where):
    """No launcher ends the other rank here, just as none does on another node."""
    broken = tmp_path / "broken.png"
    broken.write_text("not a picture")
    rows = some_rows("keye_vl", 6)
    rows[3] = chat("<image>What?", "Nothing.", images=[str(broken)])
    bad = write_rows(tmp_path / "bad.jsonl", rows)
    options = {"ranks": 2, "deepspeed": zero(stage), "check": False, "lazy_tokenize": where != "planning"}
    if where == "validation":
        run = train(tmp_path, "keye_vl", some_rows("keye_vl", 2), val_dataset=bad, **options)
    else:
        run = train(tmp_path, "keye_vl", bad, dataloader_num_workers=1, **options)
    assert run.result.codes == [1, 1]
    for rank in (0, 1):
        log = (tmp_path / f"sft-{rank}.log").read_text()
        assert "bad.jsonl:4: [not_media]" in log
        assert "broken.png" in log


@pytest.mark.parametrize(
    ("ranks", "stage", "dtype", "fault"),
    [
        (1, None, "float32", "loss"),
        (1, None, "float32", "gradient"),
        (2, None, "float32", "gradient"),
        (2, 2, "float32", "loss"),
        (2, 1, "bfloat16", "gradient"),
        (2, 2, "bfloat16", "loss"),
        (2, 3, "bfloat16", "loss"),
        (2, 3, "float32", "gradient"),
    ],
)
def test_a_non_finite_step_is_skipped_and_logged(tmp_path, ranks, stage, dtype, fault):
    options = {**FULL, "ranks": ranks, "deepspeed": zero(stage), "torch_dtype": dtype, "optim": "adamw_torch"}
    options.update(learning_rate=1e-3, save_strategy="steps", save_steps=1, save_only_model=True, max_grad_norm=1)
    env = {"PROBE_FAULT": f"{fault} 2 {ranks - 1}"}
    run = train(tmp_path, "keye_vl", some_rows("keye_vl", 3 * ranks), probe=True, env=env, **options)
    assert "Step 2 is skipped" in run.log
    assert [math.isfinite(loss) for loss in run.logged("loss")] == [True, fault != "loss", True]
    first, second, third = (weights_in(run.output / f"checkpoint-{step}") for step in (1, 2, 3))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert all(tensor.isfinite().all() for tensor in third.values())
    assert not torch.equal(second["lm_head.weight"], third["lm_head.weight"])
    assert run.probed("start")[0]["frequencies"] == "torch.float32"


def test_a_run_that_stays_non_finite_stops(tmp_path):
    env = {"PROBE_FAULT": "loss always 0"}
    run = train(tmp_path, "keye_vl", [row_of("keye_vl", "text")] * 50, probe=True, env=env, check=False)
    assert not run.result.ok
    assert "steps in a row were non-finite" in run.log
    assert not list(run.output.glob("checkpoint-*"))


def questions(family):
    """Five questions about each of three media, in mixed order, and rows that share nothing."""
    rows = [row_of(family, "text", 1), row_of(family, "both", 4)]
    for number, (kind, media) in product(range(5), [("image", 0), ("image", 1), ("video", 0)]):
        row = row_of(family, kind, media)
        rows.append(
            {
                **row,
                **chat(
                    f"<{'image' if family in NO_VIDEO else kind}>Which is {number}?",
                    "It is " + "very " * number + "this.",
                ),
            }
        )
    return rows


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_sharing_prefixes_trains_the_same_weights(tmp_path, family):
    """One step covers the whole dataset, so every row must be in it exactly once."""
    options = {**FULL, "gradient_accumulation_steps": 32, "max_length": 400, "learning_rate": 0.1, "probe": True}
    plain = train(tmp_path / "plain", family, questions(family), use_logits_to_keep=False, **options)
    options.update(packing=True, env={"SWIFT_EXT_SHARE_PREFIX": 4}, train_dataloader_shuffle=True)
    for ranks, stage in ((1, None), (2, 3)):
        run = train(tmp_path / f"{ranks}", family, questions(family), ranks=ranks, deepspeed=zero(stage), **options)
        assert_same_weights(run, plain, family)
        assert run.logged("loss") == pytest.approx(plain.logged("loss"), abs=1e-5)
        assert run.logged("token_acc") == pytest.approx(plain.logged("token_acc"))
        computed = sum(entry["tokens"] for rank in range(ranks) for entry in run.probed("pass", rank))
        total = sum(entry["tokens"] for entry in plain.probed("pass"))
        assert computed < 0.8 * total
        assert f"saves {total - computed:,} of {total:,} tokens" in run.log


def test_a_stream_trains_on_two_ranks(tmp_path, one_process):
    options = {"streaming": True, "max_steps": 8, "save_strategy": "steps", "val_dataset": None}
    run = paired_run(tmp_path, "keye_vl", "full", ranks=2, deepspeed=zero(2), **options)
    assert_same_weights(run, one_process("keye_vl", "full"), "keye_vl")
