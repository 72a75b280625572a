"""FSDP2 on two real ranks, with ms-swift's preset."""

from pathlib import Path

import pytest
import torch

from swift_ext.limits import read_saved
from tests.support import SMOL, load
from tests.training import FULL, LORA_EVERYWHERE, assert_same_weights, some_rows, train

FSDP = {"ranks": 2, "fsdp": "fsdp2", "external_plugins": Path(__file__).parents[1] / "plugins" / "fsdp_on_cpu.py"}


@pytest.mark.parametrize(
    ("family", "tuning"), [("keye_vl", FULL), ("keye_vl", LORA_EVERYWHERE), ("qwen3_vl_ext", FULL), (SMOL, {})]
)
def test_checkpoints_hold_one_processs_weights_and_limits_and_resume(tmp_path, family, tuning):
    options = {**tuning, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3}
    options["adam_epsilon"] = 1e-3  # Adam would otherwise turn the rounding of a zero gradient into a whole step.
    expected = train(tmp_path / "one", family, some_rows(family), per_device_train_batch_size=2, **options)
    run = train(tmp_path / "two", family, some_rows(family), **FSDP, **options)
    assert (run.last / "pytorch_model_fsdp_0").is_dir()
    assert_same_weights(run, expected, family if tuning is FULL else None)
    assert read_saved(run.last) == read_saved(expected.last)
    if tuning is FULL:
        load(family, run.last)
    if family == "keye_vl":
        resume = {"resume_from_checkpoint": run.output / "checkpoint-2"}
        resumed = train(tmp_path / "resumed", family, some_rows(family), **FSDP, **options, **resume)
        assert_same_weights(resumed, run, family if tuning is FULL else None, tolerance=1e-7)


@pytest.mark.skipif(torch.cuda.is_available(), reason="FSDP works here")
def test_fsdp_that_would_do_nothing_is_refused(tmp_path):
    run = train(tmp_path, "keye_vl", some_rows("keye_vl", 2), ranks=2, fsdp="fsdp2", check=False)
    assert not run.result.ok
    assert "--fsdp needs GPUs and a launcher" in run.log
