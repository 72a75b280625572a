"""Long rows, frozen first layers, deep trees and the loader's workers, in real jobs on one and two ranks."""

import pytest

from tests.fidelity.test_trees import trajectories
from tests.integration.test_speedups import FAMILY, PLAIN_LAYERS, text_rows
from tests.support import ANSWERING, EMBED, QWEN, chat
from tests.training import FULL, assert_same_weights, some_rows, train, zero

ALWAYS = {"SWIFT_EXT_LONG_ROWS": 1}


def tiles(run, rank=0):
    return [entry["tiles"] for entry in run.probed("decoder", rank)]


@pytest.mark.parametrize("tuning", [FULL, {}], ids=["full", "lora"])
def test_tiles_offloading_and_a_tower_in_parts_train_the_plain_weights(tmp_path, tuning):
    rows, options = some_rows(FAMILY), {**tuning, "probe": True, "lazy_tokenize": False}
    plain = train(tmp_path / "plain", FAMILY, rows, env=PLAIN_LAYERS, gradient_accumulation_steps=4, **options)
    assert set(tiles(plain)) == {1} and "Long rows" not in plain.log
    options.update(ranks=2, gradient_accumulation_steps=2, ddp_find_unused_parameters=True)
    for stage in (None, 2, 3):
        run = train(tmp_path / f"{stage}", FAMILY, rows, env=ALWAYS, deepspeed=zero(stage), **options)
        assert "the tower runs in up to 16 parts, the MLP runs in 2 tiles, 3 layers' inputs take" in run.log
        assert set(tiles(run)) == {2}
        calls = [[entry["calls"] for entry in run.probed("pass", rank)] for rank in (0, 1)]
        assert calls[0] == calls[1] and len({*map(len, calls[0])}) > 1
        # ZeRO-3 has released the last layer's weights by the time that the first is recomputed.
        assert not any(entry["gathered"] for entry in run.probed("first layer") if entry["recomputed"])
        assert_same_weights(run, plain, FAMILY if tuning else None)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (FAMILY, {"quant_method": "bnb", "quant_bits": 4}),
        (QWEN[2], {"packing": True, "max_length": 400}),
        (EMBED, {"per_device_train_batch_size": 2}),
        (FAMILY, {"command": "rlhf", "rlhf_type": "dpo", "ranks": 2, "deepspeed": zero(3)}),
    ],
    ids=["qlora", "linear attention", "embedding", "dpo"],
)
def test_other_kinds_of_job_train_the_same_as_long_rows(tmp_path, family, options):
    rejected = {"rejected_response": "No."} if "rlhf_type" in options else {}
    rows = [{**row, **rejected} for row in some_rows(family, 4)]
    plain = train(tmp_path / "plain", family, rows, **options)
    run = train(tmp_path / "long", family, rows, env=ALWAYS, **options)
    assert "the MLP runs in" in run.log and "Long rows" not in plain.log
    assert_same_weights(run, plain)


def test_only_the_batch_that_needs_tiles_gets_them_and_under_zero_3_on_both_ranks(tmp_path):
    rows, options = text_rows([20, 20, 20, 4000, 20, 20]), {"probe": True, "lazy_tokenize": False}
    plain = train(tmp_path / "plain", "keye_vl", rows, env=PLAIN_LAYERS, gradient_accumulation_steps=2, **options)
    env = {"PROBE_FREE_BYTES": "10000000 10000000"}
    alone = train(tmp_path / "alone", "keye_vl", rows, env=env, gradient_accumulation_steps=2, **options)
    assert tiles(alone) == [1, 1, 1, 3, 1, 1]
    both = train(tmp_path / "both", "keye_vl", rows, env=env, ranks=2, deepspeed=zero(3), **options)
    assert tiles(both, 0) == tiles(both, 1) == [1, 3, 1]
    for run in (alone, both):
        assert_same_weights(run, plain)


def test_lora_on_the_last_layer_runs_no_backward_pass_through_the_others(tmp_path):
    options = {"target_regex": r".*language_model\.layers\.2\..*_proj", "probe": True, "learning_rate": 0.5}
    rows = some_rows(FAMILY, 4)
    plain = train(tmp_path / "plain", FAMILY, rows, env=PLAIN_LAYERS, gradient_accumulation_steps=2, **options)
    assert any(entry["has_graph"] for entry in plain.probed("first layer"))
    for stage in (None, 3):
        run = train(tmp_path / f"{stage}", FAMILY, rows, ranks=2, deepspeed=zero(stage), **options)
        assert [entry["has_graph"] for entry in run.probed("first layer")] == [False, False]
        assert_same_weights(run, plain)


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_deep_trees_on_two_zero_3_ranks_train_what_separate_rows_do(tmp_path, family):
    """One step holds every row. The ranks' trees differ in depth, since the second trajectory ends early."""
    rows = trajectories(tmp_path)[:5]
    options = {**FULL, "gradient_accumulation_steps": 8, "loss_scale": "last_round", "probe": True}
    plain = train(tmp_path / "plain", family, rows, use_logits_to_keep=False, **options)
    options.update(packing=True, max_length=2048, ranks=2, deepspeed=zero(3), env={"SWIFT_EXT_SHARE_PREFIX": 3})
    run = train(tmp_path / "trees", family, rows, **options)
    assert_same_weights(run, plain, family)
    alone = [entry["tokens"] for entry in plain.probed("pass")]
    computed = sorted(entry["tokens"] for rank in (0, 1) for entry in run.probed("pass", rank))
    # A trajectory costs its last row, and the replies that its earlier rows teach.
    assert computed == pytest.approx([alone[4], alone[2]], abs=25)


def test_workers_are_sized_from_the_rows_unless_a_count_is_given(tmp_path):
    broken = tmp_path / "broken.png"
    broken.write_text("not a picture")
    rows = [*some_rows(FAMILY, 4), chat("<image>What?", "Nothing.", images=[str(broken)])]
    options = {"probe": True, "env": {"PROBE_CORES": 4}, "strict": False, "lazy_tokenize": True}
    sized = train(tmp_path / "sized", FAMILY, rows, dataloader_num_workers=None, **options)
    given = train(tmp_path / "given", FAMILY, rows, dataloader_num_workers=1, **options)
    assert [run.probed("start")[0]["workers"] for run in (sized, given)] == [3, 1]
    assert "Loader workers for each process: 3." in sized.log and sized.log.count("[not_media]") == 1
    assert_same_weights(sized, given, tolerance=0)
