"""GRPO and preference training, with each prompt computed once against ms-swift's own passes."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tests.support import ANSWERING, CLIP, FRAMES, ODD, QWEN, TALL, WIDE, chat, checkpoint
from tests.training import FULL, assert_same_weights, row_of, some_rows, train, zero

KEYE = "keye_vl"
PLUGIN = Path(__file__).parents[1] / "plugins" / "rewards.py"
SHARED = {"SWIFT_EXT_SHARE_PREFIX": 8}
GRPO = {
    "rlhf_type": "grpo",
    "reward_funcs": "scrambled",
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_completion_length": 5,
}


def rlhf(folder, rows, family=KEYE, **options):
    return train(folder, family, rows, command="rlhf", external_plugins=PLUGIN, **options)


def both_ways(folder, rows, family=KEYE, only_shared=None, **options):
    """The run with sharing and the run without, which must end with the same weights."""
    plain = rlhf(folder / "plain", rows, family, **options)
    shared = rlhf(folder / "shared", rows, family, env=SHARED, **options, **(only_shared or {}))
    assert "Each prompt is computed once" in shared.log
    assert_same_weights(shared, plain, family, tolerance=1e-6)
    assert len(shared.logged("loss")) > 1
    assert shared.logged("loss") == pytest.approx(plain.logged("loss"), abs=1e-5)
    return shared, plain


def assert_same_logs(shared, plain, *names):
    for name in names:
        assert shared.logged(name) == pytest.approx(plain.logged(name), rel=1e-4, abs=1e-5) != []


def decodes(run):
    return Counter(event["name"] for event in run.probed("decode"))


def tower_runs(run):
    return Counter(name for event in run.probed("tower") for name in event["names"])


def passes(run, rollout=False):
    return [event for event in run.probed("decoder") if event["rollout"] == rollout]


def one_file_each():
    media = [{"images": [WIDE]}, {"videos": [CLIP]}, {"images": [TALL]}, {"images": [ODD]}]
    return [chat("What is it?", f"It is {number}.", **each) for number, each in enumerate(media)]


ONCE_EACH = Counter(Path(path).name for path in (WIDE, CLIP, TALL, ODD))


def test_grpo_decodes_runs_the_tower_and_prefills_once_for_a_group(tmp_path):
    # Dropout is asked for, and would set the two runs apart.
    options = {**GRPO, "lora_dropout": 0.3, "log_entropy": True, "log_completions": True, "beta": 0.1}
    shared, plain = both_ways(tmp_path, one_file_each(), **options)
    assert min(shared.logged("reward_std")) > 0.05
    assert_same_logs(shared, plain, "reward", "kl", "entropy/mean", "completions/mean_length")
    assert decodes(shared) == tower_runs(shared) == ONCE_EACH
    assert [each["rows"] for each in passes(shared, rollout=True)] == [2, 2]
    assert [each["rows"] for each in passes(plain, rollout=True)] == [8, 8]
    # Each step has the reference's pass and the policy's, and without sharing the old policy's too.
    assert (len(passes(shared)), len(passes(plain))) == (4, 6)
    assert passes(shared)[0]["tokens"] < passes(plain)[0]["tokens"] * 8 / 2
    assert min(shared.logged("tokens_per_second")) > 0
    assert "What is it?" in (shared.output / "completions.jsonl").read_text()


def test_grpo_in_full_with_cut_groups_a_second_iteration_and_evaluation(tmp_path):
    options = {**GRPO, **FULL, "per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "num_iterations": 2}
    evaluation = {
        "split_dataset_ratio": 0.25,
        "per_device_eval_batch_size": 4,
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    shared, plain = both_ways(tmp_path, some_rows(KEYE, 4), **options, **evaluation, learning_rate=0.01)
    assert_same_logs(shared, plain, "kl", "clip_ratio/region_mean", "eval_reward", "eval_loss")
    assert "Groups are cut" in shared.log


@pytest.mark.parametrize("family", [*ANSWERING[1:], *QWEN])
def test_grpo_trains_every_family(tmp_path, family):
    run = rlhf(tmp_path, some_rows(family, 4), family, env=SHARED, **{**GRPO, "reward_funcs": ["scrambled", "cer"]})
    assert min(run.logged("reward_std")) > 0
    assert min(run.logged("grad_norm")) > 0
    assert len(run.logged("rewards/cer/mean")) == 2


def test_grpo_names_bad_rows_and_keeps_groups_whole(tmp_path):
    late = tmp_path / "late.png"
    content = bytearray(Path(WIDE).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 8] = bytes(8)
    late.write_bytes(content)
    rows = [
        chat("<image>Missing?", "a", images=[str(tmp_path / "none.png")]),
        chat("First?", solution="a"),
        chat("<image>Damaged?", "a", images=[str(late)]),
        chat("Long? " * 200, "a"),
        chat("No answer?"),
        *(chat(f"<image>Good {number}?", "a", images=[TALL]) for number in range(2)),
    ]
    options = {**GRPO, "reward_funcs": ["scrambled", "exact"], "max_length": 200, "truncation_strategy": "delete"}
    run = rlhf(tmp_path, rows, env=SHARED, strict=False, **options)
    named = [json.loads(line) for line in (run.output / "skipped_rows.jsonl").read_text().splitlines()]
    assert [each["line"] for each in named] == [1, 4, 5, 3]
    groups = [event["prompts"][start : start + 4] for event in run.probed("rewarded") for start in (0, 4)]
    assert groups == [[text] * 4 for text in ("First?", "<image>Good 0?", "<image>Good 0?", "<image>Good 1?")]


def test_grpo_needs_one_whole_batch(tmp_path):
    run = rlhf(tmp_path, some_rows(KEYE, 1), check=False, **GRPO)
    assert not run.result.ok
    assert "One batch takes 2 prompts, but there are 1 usable training rows" in run.log


def test_grpo_says_when_no_reward_differs(tmp_path):
    options = {**GRPO, "reward_funcs": "exact", "max_completion_length": 1, "max_steps": 10, "save_strategy": "no"}
    run = rlhf(tmp_path, [chat("Which?", solution="out of reach")] * 2, env=SHARED, **options)
    assert run.log.count("got the same reward, which teaches nothing") == 1


def test_grpo_resumes_in_a_later_epoch(tmp_path):
    options = {**GRPO, "dataset_shuffle": True, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
    whole = rlhf(tmp_path / "whole", some_rows(KEYE, 4), env=SHARED, **options)
    start = shutil.copytree(whole.output / "checkpoint-3", tmp_path / "start")
    resumed = rlhf(tmp_path / "resumed", some_rows(KEYE, 4), env=SHARED, resume_from_checkpoint=start, **options)
    assert resumed.probed("rewarded") == whole.probed("rewarded")[3:]
    assert_same_weights(resumed, whole, KEYE, tolerance=1e-6)


def test_grpo_with_a_scheduler_and_dynamic_sampling(tmp_path):
    options = {**GRPO, "multi_turn_scheduler": "ask_again", "max_turns": 2, "dynamic_sample": True}
    shared, _ = both_ways(tmp_path, some_rows(KEYE, 4), **options)
    assert shared.logged("num_turns") == [2, 2]


def test_grpo_with_a_teacher_falls_back(tmp_path):
    run = rlhf(tmp_path, some_rows(KEYE, 4), env=SHARED, teacher_model=checkpoint(KEYE), **GRPO, **FULL)
    assert "no prompt is shared: a teacher" in run.log
    first, second = run.logged("teacher_kl")
    assert first < 1e-6 < second


def pairs():
    """Sides that differ in the reply alone, in the question, and in the image behind equal tokens."""
    rows = [{**row, "rejected_response": f"It is not {n} at all."} for n, row in enumerate(some_rows(KEYE, 4))]
    asked = row_of(KEYE, "image")
    other_question = {**asked, "rejected_messages": chat("<image>Question 9?", "No.")["messages"]}
    other_image = {**chat("Is <image> first?", "Yes.", images=[FRAMES[0]]), "rejected_images": [FRAMES[1]]}
    return [*rows, {**other_question, "rejected_images": asked["images"]}, {**other_image, "rejected_response": "No."}]


def test_dpo_decodes_and_runs_the_tower_once_for_a_pair(tmp_path):
    rows = [{**row, "rejected_response": "It is nothing of the kind."} for row in one_file_each()]
    options = {"rlhf_type": "dpo", "tuner_type": "full", "per_device_train_batch_size": 2, "learning_rate": 0.01}
    shared, plain = both_ways(tmp_path, rows, **options)
    assert decodes(shared) - Counter([Path(WIDE).name]) == ONCE_EACH  # ms-swift prints the first row.
    assert tower_runs(shared) == ONCE_EACH
    assert set(tower_runs(plain).values()) == {2}


@pytest.mark.parametrize(
    "options",
    [
        {"rlhf_type": "dpo", "ld_alpha": 0.5, "rpo_alpha": 0.3, "packing": True, "max_length": 260},
        {"rlhf_type": "orpo"},
        {"rlhf_type": "cpo"},
        {"rlhf_type": "simpo", "cpo_alpha": 0},
    ],
    ids=lambda options: options["rlhf_type"],
)
def test_pairs_share_what_they_have_in_common(tmp_path, options):
    size = 1 if "packing" in options else 2
    shared, plain = both_ways(tmp_path, pairs(), per_device_train_batch_size=size, learning_rate=0.01, **options)
    assert_same_logs(shared, plain, "logps/chosen", "logps/rejected", "rewards/margins", "nll_loss")
    assert sum(p["tokens"] for p in passes(shared)) < 0.8 * sum(p["rows"] * p["tokens"] for p in passes(plain))


def test_kto_takes_two_passes_for_four(tmp_path):
    rows = [{**row, "label": number % 3 > 0} for number, row in enumerate(some_rows(KEYE, 6))]
    shared, plain = both_ways(tmp_path, rows, rlhf_type="kto", per_device_train_batch_size=2, learning_rate=0.3)
    assert_same_logs(shared, plain, "kl", "logps/chosen", "logits/chosen")
    assert (len(passes(shared)), len(passes(plain))) == (6, 12)


@pytest.mark.parametrize(
    "options",
    [
        {**GRPO, "per_device_train_batch_size": 4, "tuner_type": "full", "freeze_aligner": False},
        {"rlhf_type": "dpo", "per_device_train_batch_size": 1, **FULL},
    ],
    ids=["grpo", "dpo"],
)
def test_zero_3_ranks_with_different_media_match_plain_ddp(tmp_path, options):
    rows = [{**row, "rejected_response": "Nothing."} for row in some_rows(KEYE, 4)]
    shared, _ = both_ways(tmp_path, rows, ranks=2, only_shared={"deepspeed": zero(3)}, learning_rate=0.01, **options)
    first, second = ({event["name"] for event in shared.probed("decode", rank)} for rank in (0, 1))
    assert first != second
