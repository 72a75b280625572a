"""FP8 checkpoints are dequantised as they load, and stay so when they are saved."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from swift_ext.errors import SetupError
from tests.architectures import miniature
from tests.support import MOE, assert_same, checkpoint, load

BLOCK = 8


def in_fp8(source, folder):
    """Write the checkpoint with its decoder's projections in FP8, and return a plain one of the same values."""
    plain, quantised = shutil.copytree(source, folder / "plain"), shutil.copytree(source, folder / "fp8")
    rounded = load_file(plain / "model.safetensors")
    stored = dict(rounded)
    for name, weight in rounded.items():
        if "language_model" in name and name.endswith("_proj.weight"):
            blocks = weight.float().unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            values = (blocks / scales).to(torch.float8_e4m3fn)
            stored.update({name: values.reshape(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()})
            rounded[name] = (values.float() * scales).reshape(weight.shape)
    assert len(stored) > len(rounded)
    save_file(rounded, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, quantised / "model.safetensors", {"format": "pt"})
    config = json.loads((quantised / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (quantised / "config.json").write_text(json.dumps(config))
    return quantised, plain


@pytest.mark.parametrize("model_type", ["qwen3_vl_ext", "auto_ext"])
def test_it_loads_and_saves_as_the_plain_model_of_the_same_values(model_type, tmp_path):
    source = miniature("mistral3") if model_type == "auto_ext" else checkpoint(model_type)
    quantised, plain = in_fp8(source, tmp_path)
    expected = AutoModelForImageTextToText.from_pretrained(plain, dtype=torch.float32).state_dict()
    model, _ = load(None, quantised, model_type=model_type)
    assert_same(model.state_dict(), expected, 0)
    model.save_pretrained(saved := tmp_path / "saved")
    assert "quantization_config" not in (saved / "config.json").read_text()
    assert load_file(saved / "model.safetensors").keys() == load_file(plain / "model.safetensors").keys()
    assert_same(AutoModelForImageTextToText.from_pretrained(saved).state_dict(), expected, 0)
    with pytest.raises(SetupError, match="cannot be quantised again"):
        load(None, quantised, model_type=model_type, quantization_config=BitsAndBytesConfig(load_in_4bit=True))


def test_scales_that_would_not_be_applied_are_refused(tmp_path):
    quantised, _ = in_fp8(checkpoint(MOE[0]), tmp_path)
    stored = load_file(quantised / "model.safetensors")
    fused = next(name for name in stored if name.endswith("experts.gate_up_proj"))
    save_file({**stored, f"{fused}_scale_inv": torch.ones(1)}, quantised / "model.safetensors", {"format": "pt"})
    with pytest.raises(SetupError, match="fused FP8 weights"):
        load(MOE[0], quantised)
