"""Rewards and validation metrics in real jobs: the columns that they get, the self-test, and tool calls."""

import json
import shutil

import pytest

from tests import jobs
from tests.scoring import score  # noqa: F401
from tests.support import ROOT, WIDE, chat, checkpoint, opt_in
from tests.training import FULL, train, write_rows

CASES = ROOT / "tests" / "cases" / "scores"
GRPO = {
    "command": "rlhf",
    "rlhf_type": "grpo",
    "num_generations": 2,
    "per_device_train_batch_size": 2,
    "max_completion_length": 4,
}


def clicking(number):
    row = chat(f"<image>Press {number}.", images=[WIDE], objects={"bbox": [[10, 10, 30, 30]]})
    call = '{"name": "click", "arguments": {"at": "<bbox>"}}'
    return {**row, "messages": [*row["messages"], {"role": "tool_call", "content": call}]}


def test_a_plugin_gets_the_rows_own_columns(tmp_path):
    case = CASES / "answer-column"
    run = train(
        tmp_path, "keye_vl", case / "rows.jsonl", **GRPO, external_plugins=case / "reward.py", reward_funcs="holds"
    )
    assert len(run.logged("rewards/Holds/mean")) == 2


def test_nonsense_earns_nothing_against_a_listed_box(tmp_path):
    run = train(tmp_path, "keye_vl", CASES / "box-solution" / "rows.jsonl", **GRPO, reward_funcs="iou")
    assert run.logged("reward") == [0, 0]


def test_a_tool_call_is_the_reference_and_no_part_of_the_prompt(tmp_path):
    plugin = ROOT / "tests" / "plugins" / "rewards.py"
    run = train(tmp_path, "keye_vl", [clicking(1)], **GRPO, external_plugins=plugin, reward_funcs=["call", "scrambled"])
    assert run.logged("rewards/call/mean") == [0] and run.probed("rewarded")[0]["prompts"] == ["<image>Press 1."] * 2


def test_validation_scores_a_learnt_click(tmp_path):
    rows = [clicking(0)]
    options = {"val_dataset": write_rows(tmp_path / "val.jsonl", rows), "eval_metric": "call", "max_new_tokens": 120}
    steps = {
        "max_steps": 150,
        "save_strategy": "steps",
        "save_steps": 150,
        "optim": "adamw_torch",
        "learning_rate": 0.01,
    }
    run = train(tmp_path, "keye_vl", rows, **FULL, **options, **steps)
    assert run.logged("eval_call") == run.logged("eval_call/argument at") == [1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {**GRPO, "reward_funcs": "accuracy"},
            "rows.jsonl:1: [missing_column] The reward accuracy takes the column solution",
        ),
        ({**GRPO, "reward_funcs": "iou"}, "rows.jsonl:2: [unscorable_reference]"),
        ({"eval_metric": "iou"}, "rows.jsonl:2: [unscorable_reference]"),
    ],
)
def test_a_row_that_cannot_be_scored_stops_the_job_before_the_weights_are_read(tmp_path, options, words):
    model = shutil.copytree(checkpoint("keye_vl"), tmp_path / "model")
    for weights in model.glob("*.safetensors"):
        weights.write_bytes(b"")
    rows = write_rows(tmp_path / "rows.jsonl", [chat("Where?", "[1, 2, 3, 4]"), chat("Where?", "[1, 2, 3]")])
    validation = {"val_dataset": rows} if "eval_metric" in options else {}
    run = train(tmp_path, "keye_vl", rows, model=model, check=False, **options, **validation)
    assert not run.result.ok and words in run.log


def test_infers_results_are_scored_by_their_rows_on_their_models_scale(score, tmp_path):  # noqa: F811
    boxed = chat(
        "<image>Where is <ref-object>?", "<bbox>", images=[WIDE], objects={"ref": ["it"], "bbox": [[3, 5, 40, 30]]}
    )
    rows, results = write_rows(tmp_path / "rows.jsonl", [boxed, clicking(1)]), tmp_path / "results.jsonl"
    options = {"model": checkpoint("qwen2_5_vl_ext"), **opt_in("qwen2_5_vl_ext"), "max_new_tokens": 2}
    jobs.job("infer", folder=tmp_path, val_dataset=rows, result_path=results, **options)
    lines = list(map(json.loads, results.read_text().splitlines()))
    perfect = write_rows(tmp_path / "perfect.jsonl", [{**line, "response": line["labels"]} for line in lines[::-1]])
    for dataset in (rows, perfect):
        scores = score(dataset, predictions=perfect, metric="iou,call").runs["perfect.jsonl"]["scores"]
        assert (scores["iou"]["value"], scores["call"]["value"]) == (1, 1)
