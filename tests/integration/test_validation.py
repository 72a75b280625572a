"""The figures that choose a checkpoint are the whole set's, on any batches and ranks."""

import json
import math

import pytest
import torch

from tests.recording import skipped
from tests.support import EMBED, ROOT, WIDE, chat, checkpoint
from tests.training import FULL, assert_same_weights, row_of, train, weights_in, write_rows, zero

CASES = ROOT / "tests" / "cases"
QWEN3 = "qwen3_vl_ext"
ONE_BATCH = {"per_device_eval_batch_size": 8}
TWO_RANKS = {"per_device_eval_batch_size": 2, "ranks": 2}
"""Of 7 rows, the last round then has batches of 2 and 1. Of 5, it has one row and a filler."""


def figures(run, step=None):
    """What the last validation logged, or that of `step`, without its timings."""
    history = json.loads((run.last / "trainer_state.json").read_text())["log_history"]
    line = [line for line in history if "eval_loss" in line and step in (None, line["step"])][-1]
    return {name: value for name, value in line.items() if not name.endswith(("runtime", "_second", "_time"))}


def train_loss(run):
    lines = map(json.loads, (run.output / "logging.jsonl").read_text().splitlines())
    return next(line["train_loss"] for line in lines if "train_loss" in line)


def test_the_loss_is_the_mean_over_tokens(tmp_path):
    case = CASES / "eval-loss"
    options = {"val_dataset": [case / "val_a.jsonl", case / "val_b.jsonl"], "eval_on_start": True, "max_steps": 1}

    def loss(name, **more):
        return figures(train(tmp_path / name, QWEN3, case / "val_b.jsonl", **options, **more), step=0)["eval_loss"]

    whole = loss("whole", **ONE_BATCH, use_logits_to_keep=False)
    assert loss("single") == pytest.approx(whole, abs=1e-5)
    assert loss("ranks", per_device_eval_batch_size=3, ranks=2) == pytest.approx(whole)
    assert loss("stream", per_device_eval_batch_size=3, ranks=2, streaming=True) == pytest.approx(whole)


def preferences(method, count):
    rows = [chat(f"<image>Say {n}.", "yes " * (1 + 3 * n), images=[WIDE]) for n in range(count)]
    if method == "kto":
        return [{**row, "label": n % 3 > 0} for n, row in enumerate(rows)]
    return [{**row, "rejected_response": "no " * (7 - n)} for n, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("method", "count", "options"),
    [("dpo", 7, {"rpo_alpha": 1}), ("orpo", 5, {}), ("kto", 5, {"env": {"SWIFT_EXT_SHARE_PREFIX": 2}})],
)
def test_preferences_give_the_figures_of_one_batch(tmp_path, method, count, options):
    """Both runs resume one checkpoint, so that they validate the same weights, which are not the reference's."""
    rows = write_rows(tmp_path / "rows.jsonl", preferences(method, count))
    options = {**options, "command": "rlhf", "rlhf_type": method, "val_dataset": rows, "max_steps": 1}
    one = train(tmp_path / "one", "keye_vl", rows, per_device_train_batch_size=4, **ONE_BATCH, **options)
    options.update(resume_from_checkpoint=one.last, resume_only_model=True, ignore_data_skip=True, eval_on_start=True)
    two = train(tmp_path / "two", "keye_vl", rows, **TWO_RANKS, **options)
    found, wanted = figures(two, step=0), figures(one)
    names = [name for name in wanted if name.startswith("eval_") and "logits" not in name]
    assert {name: found[name] for name in names} == pytest.approx({name: wanted[name] for name in names}, abs=1e-4)
    assert abs(wanted["eval_rewards/chosen"]) > 1e-3


def test_ranks_train_uneven_batches_of_pairs_and_replace_no_row(tmp_path):
    rows = preferences("dpo", 4)
    rows[1]["images"] = ["gone.png"]
    options = {"command": "rlhf", "rlhf_type": "dpo", "rpo_alpha": 0, "strict": False, "lazy_tokenize": True}
    two = train(tmp_path / "two", "keye_vl", rows, ranks=2, per_device_train_batch_size=2, **options)
    one = train(tmp_path / "one", "keye_vl", [rows[0], *rows[2:]], per_device_train_batch_size=3, **options)
    assert_same_weights(two, one)
    assert two.logged("logps/chosen") == pytest.approx(one.logged("logps/chosen"), rel=1e-5)
    assert skipped(two) == [(2, "missing_file")] and "replaced" not in two.log


def test_an_embedder_ranks_against_all_passages_and_trains_alike_on_two_ranks(tmp_path):
    rows = [row_of(EMBED, kind, number) for number, kind in enumerate(["text", "image", "both", "text", "image"])]
    for row in rows:
        del row["negative_messages"]
    rows[3]["positive_messages"] = rows[0]["positive_messages"]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    # The last step holds one row, so one rank has a filler.
    one = train(tmp_path / "one", EMBED, [*rows, *rows[:2]], val_dataset=path, per_device_train_batch_size=6)
    options = {"val_dataset": path, "per_device_train_batch_size": 3, **TWO_RANKS}
    two = train(tmp_path / "two", EMBED, [*rows, *rows[:2]], **options)
    assert_same_weights(two, one)
    assert two.logged("loss") == pytest.approx(one.logged("loss"), abs=1e-5)
    assert figures(two)["eval_loss"] == pytest.approx(figures(one)["eval_loss"], abs=1e-5)
    # No row has a hard negative, so a batch of one row has no loss of its own.
    assert figures(one)["eval_loss"] > 0.5


def test_a_copy_of_the_page_is_no_negative(tmp_path):
    run = train(tmp_path, EMBED, CASES / "same-passage" / "rows.jsonl", per_device_train_batch_size=4)
    assert run.logged("loss") == [0]


def test_a_long_reply_is_not_cut_in_validation(tmp_path):
    rows = CASES / "long-reply" / "rows.jsonl"
    options = {"optim": "adamw_torch", "learning_rate": 5e-3, "max_steps": 150, "save_strategy": "steps"}
    run = train(tmp_path, QWEN3, rows, val_dataset=rows, eval_metric="exact", tuner_type="full", **options)
    assert run.logged("eval_exact") == [1] and "are cut" not in run.log


def test_train_loss_leaves_out_steps_that_changed_nothing(tmp_path):
    gone = chat("<image>?", "gone", images=["gone.png"])
    rows = [chat("A?", "a"), gone, chat("B?", "b"), chat("C?", "c")]
    options = {"strict": False, "lazy_tokenize": True, "probe": True, "env": {"PROBE_FAULT": "loss 3 0"}}
    run = train(tmp_path, "keye_vl", rows, **options)
    first, non_finite, last = run.logged("loss")
    assert math.isnan(non_finite) and train_loss(run) == pytest.approx((first + last) / 2)


def test_a_run_in_which_no_step_changed_the_weights_fails(tmp_path):
    run = train(tmp_path, "keye_vl", [chat("A?", "a")], probe=True, env={"PROBE_FAULT": "loss always 0"}, check=False)
    assert not run.result.ok and "No step has changed the weights" in run.log


def test_a_step_without_rows_moves_no_weight_under_deepspeed(tmp_path):
    gone = chat("<image>?", "gone", images=["gone.png"])
    rows = [chat("A?", "a"), chat("B?", "b"), gone, gone, chat("C?", "c"), chat("D?", "d")]
    options = {"strict": False, "lazy_tokenize": True, "optim": "adamw_torch", "learning_rate": 1e-2}
    run = train(tmp_path, "keye_vl", rows, ranks=2, deepspeed=zero(2), save_strategy="steps", save_steps=1, **options)
    first, second, third = (weights_in(run.output / f"checkpoint-{step}") for step in (1, 2, 3))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert not any(torch.equal(second[name], third[name]) for name in first)


def test_a_streams_last_row_trains_on_two_ranks(tmp_path):
    rows = [chat(f"Say {n}.", "yes " * (n + 1)) for n in range(3)]
    options = {"max_steps": 2, "save_strategy": "steps", "label_smoothing_factor": 0.1, "streaming": True}
    two = train(tmp_path / "two", "keye_vl", rows, ranks=2, **options)
    assert_same_weights(two, train(tmp_path / "one", "keye_vl", rows, per_device_train_batch_size=2, **options))
    resumed = train(tmp_path / "resumed", "keye_vl", rows, resume_from_checkpoint=two.last, check=False, **options)
    assert not resumed.result.ok and "ranks x batch size x accumulation from 2 to 1" in resumed.log


def test_bfloat16_learns_as_float32_does_and_resumes_exactly(tmp_path):
    rows = [chat("Say it.", "The quick brown fox.")] * 50
    options = {**FULL, "optim": "adamw_torch_fused", "learning_rate": 1e-5, "vit_lr": 1e-6, "weight_decay": 0.1}
    options.update(save_strategy="steps", save_steps=25)
    exact = train(tmp_path / "exact", QWEN3, rows, **options)
    options["torch_dtype"] = "bfloat16"
    half = train(tmp_path / "half", QWEN3, rows, **options)
    falls = [run.logged("loss")[0] - run.logged("loss")[-1] for run in (half, exact)]
    assert falls[0] == pytest.approx(falls[1], rel=0.1)
    assert {weight.dtype for weight in half.weights.values()} == {torch.bfloat16}
    name = next(name for name in half.weights if "layers.0.mlp.up_proj" in name)
    assert (half.weights[name] == weights_in(checkpoint(QWEN3))[name].bfloat16()).float().mean() < 0.25
    resumed = train(tmp_path / "resumed", QWEN3, rows, resume_from_checkpoint=half.output / "checkpoint-25", **options)
    assert all(torch.equal(weight, half.weights[name]) for name, weight in resumed.weights.items())
