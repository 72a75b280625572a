"""Every row is trained once in an epoch and validated once, on any ranks and across a resume."""

import json

import pytest

from tests.recording import PLUGINS, recorded, replies_in, skipped
from tests.support import TALL, WIDE, chat
from tests.training import assert_same_weights, train, write_rows, zero

SAVING = {"save_strategy": "steps", "save_steps": 1, "train_dataloader_shuffle": True, "dataset_shuffle": True}


def numbered(count):
    """Rows of several lengths, each with its own reply."""
    return [chat("<image>" + "Say. " * (n % 4), f"r{n}", images=[(WIDE, TALL)[n % 2]]) for n in range(count)]


def names(count):
    return sorted(f"r{n}" for n in range(count))


@pytest.mark.parametrize(
    ("count", "options"),
    [(60, {"packing": True, "max_length": 200}), (13, {"dataloader_num_workers": 1})],
    ids=["packed", "unpacked"],
)
def test_a_resume_on_other_ranks_trains_just_the_rest(tmp_path, count, options):
    rows, options = numbered(count), {**SAVING, **options, "num_train_epochs": 2}
    two, first = recorded(tmp_path / "two", rows, ranks=2, **options, max_steps=3)
    one, second = recorded(
        tmp_path / "one", rows, gradient_accumulation_steps=2, resume_from_checkpoint=two.last, **options
    )
    trained = replies_in(first) + replies_in(second)
    assert 0 < len(replies_in(first)) < count and "changed" not in one.log
    assert sorted(trained[:count]) == sorted(trained[count:]) == names(count)
    state = json.loads((one.last / "trainer_state.json").read_text())
    assert (state["epoch"], state["max_steps"]) == (2, state["global_step"])

    # And back, at another batch size.
    resume = one.output / "checkpoint-4"
    options.update(num_train_epochs=1, per_device_train_batch_size=2, resume_from_checkpoint=resume)
    _, third = recorded(tmp_path / "back", rows, ranks=2, **options)
    assert sorted(replies_in(first) + replies_in(second, until=4) + replies_in(third)) == names(count)


def test_a_resume_says_what_has_changed(tmp_path):
    options = {**SAVING, "packing": True, "max_length": 300}
    stopped, first = recorded(tmp_path / "stopped", numbered(12), **options, max_steps=1)
    options["resume_from_checkpoint"] = stopped.last
    env = {"SWIFT_EXT_SHARE_PREFIX": 2}
    repacked, rest = recorded(tmp_path / "repacked", numbered(12), packing_length=400, env=env, **options)
    assert "--packing_length from 300 to 400, SWIFT_EXT_SHARE_PREFIX from 1 to 2" in repacked.log
    assert sorted(replies_in(first + rest)) == names(12) and "data has changed" not in repacked.log

    edited, again = recorded(tmp_path / "edited", [*numbered(11), chat("New?", "r11")], **options)
    assert "The data has changed" in edited.log and "settings have changed" not in edited.log
    assert sorted(replies_in(again)) == names(12)


def test_rows_that_ranks_cannot_split_evenly_or_that_fail_count_once_or_not_at_all(tmp_path):
    """One process on the sound rows alone is the reference. Line 3 leaves a rank with nothing, and so does the end."""
    gone = chat("<image>?", "gone", images=["gone.png"])
    rows, options = numbered(6), {"strict": False, "eval_strategy": "epoch", "eval_metric": "acc"}
    validation = write_rows(tmp_path / "validation.jsonl", [*rows[:2], gone])
    two = train(
        tmp_path / "two",
        "keye_vl",
        [*rows[:2], gone, *rows[2:]],
        val_dataset=validation,
        ranks=2,
        deepspeed=zero(3),
        gradient_accumulation_steps=4,
        **options,
    )
    sound = write_rows(tmp_path / "sound.jsonl", rows[:2])
    sizes = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 2}
    one = train(tmp_path / "one", "keye_vl", rows, val_dataset=sound, **sizes, **options)
    assert_same_weights(two, one)
    for name in ("loss", "token_acc", "eval_loss", "eval_token_acc"):
        assert two.logged(name) == pytest.approx(one.logged(name), abs=1e-4) and one.logged(name)
    assert skipped(two) == [(3, "missing_file")] * 2


def test_a_step_or_a_validation_batch_without_rows_changes_nothing(tmp_path):
    long, rows = chat("Long " * 400, "Yes."), numbered(3)
    options = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_length": 300, "num_train_epochs": 2, "strict": False}
    faulty = write_rows(tmp_path / "faulty.jsonl", [rows[0], long, *rows[1:]])
    run = train(tmp_path / "faulty", "keye_vl", faulty, val_dataset=faulty, **options)
    sound = write_rows(tmp_path / "sound.jsonl", rows)
    expected = train(tmp_path / "sound", "keye_vl", sound, val_dataset=sound, **options)
    assert_same_weights(run, expected)
    for name in ("loss", "eval_loss"):
        assert run.logged(name) == pytest.approx(expected.logged(name), abs=1e-5)
    assert skipped(run) == [(2, "too_long")]


def test_preference_pairs_train_once_on_two_ranks(tmp_path):
    rows = [{**row, "rejected_response": "no"} for row in numbered(7)]
    options = {"command": "rlhf", "rlhf_type": "cpo", "ranks": 2, "per_device_train_batch_size": 2}
    _, batches = recorded(tmp_path, rows, **options)
    assert sorted(reply for reply in replies_in(batches) if reply != "no") == names(7)


def test_last_checkpoint_never_dangles(tmp_path):
    options = {**SAVING, "save_total_limit": 1, "external_plugins": PLUGINS / "killer.py", "check": False}
    run = train(tmp_path, "keye_vl", numbered(3), **options)
    assert run.result.codes == [9] and not (run.output / "checkpoint-1").exists()
    assert json.loads((run.output / "last-checkpoint" / "trainer_state.json").read_text())["global_step"] == 2

    # The worst loss counts as the best, so the first checkpoint is the one that outlives the run.
    options = {**SAVING, "save_total_limit": 1, "val_dataset": tmp_path / "rows.jsonl", "eval_steps": 1}
    options.update(eval_strategy="steps", metric_for_best_model="loss", greater_is_better=True)
    run = train(tmp_path / "best", "keye_vl", numbered(2), **options)
    assert run.last.name == "checkpoint-1" and (run.output / "last-checkpoint").samefile(run.last)
