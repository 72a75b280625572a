"""GRPO with rollouts from vLLM in the trainer's process."""

import pytest

from tests import jobs
from tests.support import ROOT, mixed_rows
from tests.training import LORA_EVERYWHERE, train
from tests.vllm.support import ENGINE, TOLERANCE, question

GRPO = {
    "command": "rlhf",
    "rlhf_type": "grpo",
    "external_plugins": ROOT / "tests" / "plugins" / "rewards.py",
    "reward_funcs": "scrambled",
    "num_generations": 2,
    "per_device_train_batch_size": 8,
    "max_completion_length": 4,
    "num_train_epochs": 3,
    # So large that rollouts from the weights of the step before would show.
    "learning_rate": 1.0,
    "temperature": 1.0,
    "top_k": -1,
    "top_p": 1.0,
    "log_rollout_offpolicy_metrics": True,
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_enforce_eager": True,
    "vllm_max_model_len": 2048,
    "vllm_engine_kwargs": ENGINE,
}


@pytest.mark.parametrize(
    ("family", "share", "options"),
    [("keye_vl", 8, LORA_EVERYWHERE), ("keye_vl_1_5", 1, {"vllm_enable_lora": True})],
    ids=["shared, tower merged", "unshared, as an adapter"],
)
def test_rollouts_come_from_the_policy_that_is_trained(family, share, options, tmp_path):
    one_rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1, **jobs.rendezvous()}
    env = {"SWIFT_EXT_SHARE_PREFIX": share, **one_rank}
    run = train(tmp_path, family, list(map(question, mixed_rows())), env=env, deadline=900, **GRPO, **options)
    gaps = run.logged("rollout_correction/log_ppl_abs_diff")
    print(f"{family}: off by {max(gaps):.1e}")
    assert len(gaps) == 3 and max(gaps) < TOLERANCE
    # The policy has moved away from the checkpoint that vLLM loaded.
    assert run.logged("kl")[-1] > 10 * TOLERANCE
