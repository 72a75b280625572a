"""The Qwen mixtures of experts through the real commands."""

import json

import pytest
import torch
import transformers

from swift_ext.bridge.checking import read_training_job
from swift_ext.check.run import check
from tests import jobs
from tests.fidelity.test_experts import ROWS, plain_loss
from tests.support import MOE, assert_same, checkpoint
from tests.training import FULL, PLAIN, train, write_rows, zero

ON_EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def weights_of(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder).state_dict()


@pytest.mark.parametrize("family", MOE)
def test_two_zero_3_ranks_take_transformers_step_with_the_routers_loss(family, tmp_path):
    """Both ranks get the same rows, since the routers' loss depends on which rows meet."""
    options = {"ranks": 2, "deepspeed": zero(3), "per_device_train_batch_size": 2, "router_aux_loss_coef": 0.5}
    run = train(tmp_path, family, [ROWS[0]] * 4, **options, **FULL)
    loss_scale = json.loads((run.output / "args.json").read_text())["loss_scale"]
    model, loss = plain_loss(family, ROWS[:1], 0.5, loss_scale=loss_scale)
    loss.backward()
    torch.optim.SGD(model.parameters(), PLAIN["learning_rate"]).step()
    assert_same(weights_of(run.last), model.state_dict())


def test_lora_reaches_the_experts_and_is_merged(tmp_path):
    sharing = {"env": {"SWIFT_EXT_SHARE_PREFIX": 4}, "packing": True, "max_length": 2048}
    run = train(tmp_path, MOE[1], ROWS, router_aux_loss_coef=0.01, **sharing, **ON_EXPERTS)
    merged, replies = tmp_path / "merged", tmp_path / "replies.jsonl"
    jobs.job("export", folder=tmp_path, adapters=run.last, merge_lora=True, output_dir=merged)
    before, after = weights_of(checkpoint(MOE[1])), weights_of(merged)
    assert all(not torch.equal(before[name], after[name]) for name in before if ".experts." in name)
    asking = {"val_dataset": tmp_path / "rows.jsonl", "max_new_tokens": 4, "temperature": 0}
    answers = []
    for source in ({"adapters": run.last}, {"model": merged}):
        jobs.job("infer", folder=tmp_path, result_path=replies, **source, **asking)
        answers.append([json.loads(line)["response"] for line in replies.read_text().splitlines()])
        replies.unlink()
    assert answers[0] == answers[1] and len(answers[0]) == len(ROWS)


def test_lora_on_the_experts_under_zero_3_is_that_of_one_process(tmp_path):
    options = {"router_aux_loss_coef": 0.5, **ON_EXPERTS}
    alone = train(tmp_path / "alone", MOE[0], [ROWS[0]] * 2, per_device_train_batch_size=2, **options)
    sharded = train(tmp_path / "sharded", MOE[0], [ROWS[0]] * 2, ranks=2, deepspeed=zero(3), **options)
    assert_same(sharded.weights, alone.weights)
    assert all(each.any() for name, each in alone.weights.items() if "experts" in name)


def test_the_plan_counts_lora_on_the_experts(tmp_path):
    dataset = write_rows(tmp_path / "rows.jsonl", ROWS)
    words = jobs.flags({"model": checkpoint(MOE[0]), "model_type": MOE[0], "dataset": dataset, "lora_dropout": 0})
    plans = [check(read_training_job(words + more), workers=1).findings.plan for more in ([], jobs.flags(ON_EXPERTS))]
    assert plans[1].memory_bytes["weights"] > plans[0].memory_bytes["weights"]
