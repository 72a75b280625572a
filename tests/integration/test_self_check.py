"""Real jobs whose fast paths are faulty, or that run out of memory, end with the weights of a sound job."""

import re
from pathlib import Path

import pytest

from tests.integration import test_any_model
from tests.integration.test_rlhf import GRPO
from tests.integration.test_rlhf import PLUGIN as REWARDS
from tests.support import QWEN, TALL, WIDE, chat
from tests.training import assert_same_weights, train, zero

FAULTY = Path(__file__).parents[1] / "plugins" / "faulty.py"
FAMILY = QWEN[1]
ROWS = [
    chat(f"<image>Which is {n}?", f"It is {n}." * (n + 1), images=[image]) for image in (WIDE, TALL) for n in range(4)
]
SHARED = {"SWIFT_EXT_SHARE_PREFIX": 2}
UNCHECKED = {**SHARED, "SWIFT_EXT_SELF_CHECK": 0}
PACKS = {"packing": True, "max_length": 150}


def switched_off(run):
    return set(re.findall(r"\] (.*) is off, since the self-check", run.log))


def test_the_check_changes_no_result_and_a_fault_changes_none_either(tmp_path):
    def run(name, env, **options):
        return train(tmp_path / name, FAMILY, ROWS, env=env, external_plugins=FAULTY, **PACKS, **options)

    random = {"lora_dropout": 0.2, "train_dataloader_shuffle": True}
    checked, unchecked = run("checked", SHARED, **random), run("unchecked", UNCHECKED, **random)
    assert "Self-check: the decoder is within" in checked.log and "Self-check" not in unchecked.log
    assert_same_weights(checked, unchecked, tolerance=0)
    sound = run("sound", SHARED)
    for fault, culprit in (("positions_off_by_one", "Sharing prefixes"), ("rows_see_each_other", "Packing")):
        mended = run(fault, {**SHARED, "FAULT": fault})
        assert switched_off(mended) == {culprit}
        assert_same_weights(mended, sound)


@pytest.mark.parametrize("stage", [None, 3])
def test_all_ranks_follow_the_one_that_finds_a_fault(tmp_path, stage):
    options = {**PACKS, "ranks": 2, "deepspeed": zero(stage), "external_plugins": FAULTY}
    sound = train(tmp_path / "sound", FAMILY, ROWS, env=UNCHECKED, **options)
    env = {**SHARED, "FAULT": "private_operator_changed" if stage else "wrong_prefix", "FAULT_RANKS": 1}
    mended = train(tmp_path / "mended", FAMILY, ROWS, env=env, **options)
    assert switched_off(mended) == {"Selective recomputation" if stage else "Sharing prefixes"}
    assert ("Self-check: the decoder is" in mended.log) == (stage != 3)
    assert_same_weights(mended, sound)


@pytest.mark.parametrize(
    ("options", "share"), [(GRPO, 8), ({"rlhf_type": "dpo", **PACKS, "max_length": 400}, 1)], ids=["grpo", "dpo"]
)
def test_preference_jobs_go_on_with_padded_rows(tmp_path, options, share):
    rows = [{**row, "rejected_response": "No."} for row in ROWS[2:6]]
    options = {**options, "command": "rlhf", "external_plugins": [REWARDS, FAULTY]}
    env = {"SWIFT_EXT_SHARE_PREFIX": share}
    sound = train(tmp_path / "sound", FAMILY, rows, env=env, **options)
    mended = train(tmp_path / "mended", FAMILY, rows, env={**env, "FAULT": "rows_see_each_other"}, **options)
    assert (switched_off(sound), switched_off(mended)) == (set(), {"Packing"})
    assert_same_weights(mended, sound)


def test_auto_ext_is_checked_after_its_proof(tmp_path):
    def run(name, **env):
        options = {"packing": True, "max_length": 400, "external_plugins": FAULTY}
        return test_any_model.train(tmp_path / name, "llava", ROWS, env={**SHARED, **env}, **options)

    sound = run("sound")
    # The proof's verdict is remembered, as it would be on a machine whose card computes otherwise than its CPU.
    mended = run("mended", FAULT="siblings_see_each_other")
    assert (switched_off(sound), switched_off(mended)) == (set(), {"Sharing prefixes"})
    assert_same_weights(mended, sound)


@pytest.mark.parametrize("method", [{"lora_dropout": 0.2}, {**GRPO, "command": "rlhf"}], ids=["sft", "grpo"])
def test_a_step_that_runs_out_of_memory_is_taken_again(tmp_path, method):
    options = {**method, "gradient_accumulation_steps": 2, "max_steps": 2, "external_plugins": [REWARDS, FAULTY]}
    sound = train(tmp_path / "sound", FAMILY, ROWS, env=SHARED, **options)
    again = train(tmp_path / "again", FAMILY, ROWS, env={**SHARED, "OUT_OF_MEMORY": "when saving"}, **options)
    assert again.log.count("ran out of memory. Its step is taken again") == 3
    assert again.logged("loss") == pytest.approx(sound.logged("loss"), abs=1e-6)
    assert_same_weights(again, sound, tolerance=1e-6)


def test_a_step_that_runs_out_again_is_taken_as_a_long_row(tmp_path):
    options = {"gradient_accumulation_steps": 2, "max_steps": 1, "external_plugins": FAULTY}
    again = train(tmp_path / "again", FAMILY, ROWS, env={"OUT_OF_MEMORY": "unless tiled"}, **options)
    assert again.log.count("Its step is taken again, as a long row") == 2
    assert_same_weights(again, train(tmp_path / "sound", FAMILY, ROWS, **options))


def test_if_that_fails_too_the_error_names_the_rows_and_the_remedy(tmp_path):
    run = train(tmp_path, FAMILY, ROWS, env={"OUT_OF_MEMORY": "always"}, external_plugins=FAULTY, check=False)
    assert not run.result.ok
    assert re.search(r"rows\.jsonl:1 ran out of memory, even with every layer recomputed\. Lower --per_device", run.log)


@pytest.mark.parametrize(("stage", "other_rank"), [(None, "everything"), (3, "input")])
def test_a_full_card_recomputes_and_under_zero_3_so_do_the_others(tmp_path, stage, other_rank):
    env = {"FULL_CARD": 1, "SWIFT_EXT_ACTIVATION_GB": 1, "SWIFT_EXT_SELF_CHECK": 0}
    run = train(tmp_path, FAMILY, ROWS[:2], env=env, ranks=2, deepspeed=zero(stage), external_plugins=FAULTY)
    assert set(re.findall(r"Rank (\d) saves (\w+)", run.log)) == {("0", "input"), ("1", other_rank)}


def test_the_feature_cache_says_what_fits(tmp_path):
    def run(name, **env):
        env = {"SWIFT_EXT_FEATURE_CACHE": tmp_path / name / "features", **SHARED, **env}
        return train(tmp_path / name, FAMILY, ROWS, env=env, num_train_epochs=2, **PACKS)

    roomy = run("roomy")
    assert re.search(r"projectors' outputs are kept in .* That holds all of the dataset's media", roomy.log)
    assert roomy.logged("feature_cache_hit_share")[-1] == 1
    tight = run("tight", SWIFT_EXT_FEATURE_CACHE_GB=1e-6)
    assert re.search(r"WARNING.* That holds at least \d\d?% of the dataset's media", tight.log)
    assert_same_weights(roomy, tight)
