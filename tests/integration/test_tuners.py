"""Each of ms-swift's tuners trains, resumes and merges, or is refused by name, and no tuning flag does nothing."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from swift.arguments.base_args.base_args import get_supported_tuners
from swift.tuners import Swift

from swift_ext import SetupError
from swift_ext.bridge.training.tuners import REFUSED_TUNERS, WORKING_TUNERS
from tests import jobs
from tests.checking import check  # noqa: F401
from tests.qwen import QWEN2_5, QWEN3, QWEN3_5
from tests.support import ROOT, SMOL, WIDE, assert_same, chat, checkpoint, collate, load, opt_in, template_for
from tests.training import train, weights_in

ROWS = [chat("<image>What colour?", "<red>", images=[WIDE])] * 2
OLDER = ROOT / "tests" / "cases" / "reports" / "older-adapter" / "adapter"


def merge(folder, adapter, **options):
    output = folder / "merged"
    return output, jobs.job("export", folder=folder, adapters=adapter, merge_lora=True, output_dir=output, **options)


def changed(folder, family):
    """The names of the tensors that differ from the miniature's."""
    start, now = load(family)[0].state_dict(), load(family, folder)[0].state_dict()
    return [name for name, tensor in now.items() if not torch.equal(tensor, start[name])]


def test_each_tuner_is_either_tested_or_refused(tmp_path):
    assert {*WORKING_TUNERS, *REFUSED_TUNERS} == get_supported_tuners()
    run = train(tmp_path, QWEN3, ROWS, tuner_type="llamapro", lora_dropout=None, check=False)
    assert "--tuner_type llamapro is not supported" in run.log


@pytest.mark.parametrize(
    ("family", "tuner", "options"),
    [
        (QWEN3, "lora_llm", {}),
        (SMOL, "lora_llm", {}),
        (QWEN2_5, "adalora", {}),
        (QWEN3, "vera", {"target_modules": ["q_proj", "v_proj"]}),
        (QWEN3_5, "boft", {}),
        (QWEN3, "fourierft", {"fourier_n_frequency": 100}),
    ],
)
def test_a_tuner_trains_resumes_and_merges(tmp_path, family, tuner, options):
    options = {"tuner_type": tuner, "lora_dropout": None, "save_strategy": "steps", "save_steps": 1, **options}
    whole = train(tmp_path / "whole", family, ROWS, **options)
    options["resume_from_checkpoint"] = whole.output / "checkpoint-1"
    resumed = train(tmp_path / "rest", family, ROWS, check=tuner != "adalora", **options)
    if tuner == "adalora":
        assert "--tuner_type adalora cannot be resumed" in resumed.log
    else:
        assert_same(resumed.weights, whole.weights)
    merged, _ = merge(tmp_path, whole.last)
    model, tokenizer = load(family)
    moved = changed(merged, family)
    assert any(name.startswith(model.decoder_name) for name in moved)
    assert any(name.startswith(model.tower_name) for name in moved) == (tuner == "lora_llm")
    if tuner == "lora_llm":
        with pytest.raises(SetupError, match="also holds a trained vision tower"):
            Swift.from_pretrained(model, str(whole.last))
    else:
        batch = collate(template_for(tokenizer, mode="transformers"), [chat("Which?")])
        tuned = Swift.from_pretrained(model, str(whole.last))
        assert_same(load(family, merged)[0](**batch).logits, tuned(**batch).logits, 1e-4)


def test_an_adapter_with_transformers_4s_names_is_merged(tmp_path):
    merged, _ = merge(tmp_path, OLDER, model=checkpoint(QWEN2_5), **opt_in(QWEN2_5))
    name = "model.layers.0.self_attn.q_proj"
    first, second = (weights_in(OLDER)[f"base_model.model.{name}.lora_{half}.weight"] for half in "AB")
    assert changed(merged, QWEN2_5) == ["model.language_model.layers.0.self_attn.q_proj.weight"]
    assert_same(
        weights_in(merged)[f"{name}.weight"], weights_in(checkpoint(QWEN2_5))[f"{name}.weight"] + second @ first
    )


def test_an_adapter_that_matches_no_module_is_refused(tmp_path):
    adapter = shutil.copytree(OLDER, tmp_path / "adapter")
    renamed = {name.replace("layers", "blocks"): each for name, each in weights_in(OLDER).items()}
    save_file(renamed, adapter / "adapter_model.safetensors")
    merged, result = merge(tmp_path, adapter, check=False, model=checkpoint(QWEN2_5), **opt_in(QWEN2_5))
    assert not result.ok and "2 of its tensors match no module" in result.log and not merged.exists()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"new_special_tokens": "<red>"}, "Add --modules_to_save embed_tokens lm_head"),
        (
            {"new_special_tokens": "<red>", "tuner_type": "full", "freeze_llm": True, "freeze_vit": False},
            "cannot learn",
        ),
        ({"target_modules": ["q_proj", "v_proj"], "freeze_vit": False}, "--freeze_vit false would do nothing"),
        ({"target_modules": ["q_proj", "qkv"]}, "Add --freeze_vit false"),
        ({"use_swift_lora": True}, "--use_swift_lora does not work"),
        ({"tuner_type": "vera"}, "Add --target_modules q_proj v_proj"),
        ({"tuner_type": "lora_llm", "freeze_vit": True}, "--freeze_vit would do nothing"),
    ],
)
def test_a_flag_that_would_teach_nothing_stops_with_its_remedy(tmp_path, check, options, said):  # noqa: F811
    found = check(ROWS, family=QWEN3, **opt_in(QWEN3), **options)
    assert found.code != 0 and said in found.err
    run = train(tmp_path, QWEN3, ROWS, check=False, lora_dropout=None, **options)
    assert not run.result.ok and said in run.log


def test_the_remedies_work_and_a_finished_run_is_not_resumed_in_silence(tmp_path):
    options = {"new_special_tokens": "<red>", "modules_to_save": ["embed_tokens", "lm_head"], "freeze_vit": False}
    options["target_modules"] = ["q_proj", "attn.qkv"]
    run = train(
        tmp_path, QWEN3, ROWS, save_strategy="steps", save_steps=1, env={"SWIFT_EXT_LAUNCH_MODE": "direct"}, **options
    )
    assert "Frozen: projector" in run.log
    merged, _ = merge(tmp_path, run.last)
    model, tokenizer = load(QWEN3, merged)
    token, first = tokenizer.convert_tokens_to_ids("<red>"), weights_in(run.output / "checkpoint-1")
    assert not torch.equal(model.lm_head.weight[token], first["base_model.model.lm_head.weight"][token])
    assert any("visual" in name and "lora_B" in name and each.any() for name, each in run.weights.items())

    again = train(tmp_path / "more", QWEN3, ROWS, resume_from_checkpoint=run.last, check=False, **options)
    assert not again.result.ok and "No step is left" in again.log and "raise --num_train_epochs" in again.log


def test_a_name_that_the_tower_shares_leaves_a_frozen_tower_alone(tmp_path):
    run = train(tmp_path, SMOL, ROWS, target_modules=["q_proj"])
    assert run.weights and not any("vision" in name for name in run.weights)


def test_qwen3_5s_draft_head_is_copied_to_an_export(tmp_path):
    base = shutil.copytree(checkpoint(QWEN3_5), tmp_path / "base")
    head = torch.arange(64.0)
    save_file({**load_file(base / "model.safetensors"), "mtp.norm.weight": head}, base / "model.safetensors")
    merged, _ = merge(tmp_path, train(tmp_path, QWEN3_5, ROWS, model=base).last)
    assert_same(weights_in(merged)["mtp.norm.weight"], head, 0)
    assert changed(merged, QWEN3_5)
