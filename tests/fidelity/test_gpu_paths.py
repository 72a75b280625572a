"""What runs only on a GPU, checked as far as a CPU allows: with a stand-in kernel, and on fake and meta tensors."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from swift_ext.geometry.segments import Segment
from swift_ext.modeling import devices
from swift_ext.modeling.attention import CuSeqLens
from tests.fidelity.test_fast_paths import assert_same_step, fast_loss, plain_loss, shared_batch
from tests.support import (
    ANSWERING,
    EMBED,
    EVERY,
    QWEN,
    assert_same,
    checkpoint,
    collate,
    forward,
    gradients,
    load,
    mixed_rows,
    template_for,
)
from tests.training import some_rows
from tests.varlen import varlen_on_any_device


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_one_launch_a_layer_gives_the_plain_gradients(family):
    model, processor = load(family)
    template, rows = template_for(processor, padding_free=True), mixed_rows(family) * 2
    batch, order = shared_batch(template, rows)
    expected = plain_loss(model, template_for(processor), [rows[index] for index in order])
    with varlen_on_any_device() as calls:
        assert_same_step(model, fast_loss(model, template, batch), expected)
    attending = [layer for layer in model.get_decoder().layers if hasattr(layer, "self_attn")]
    # A tower over tiles takes them as one batch, with no borders.
    in_tower = len(model.tower._layers()) if "keye" in family or family in QWEN else 0
    assert len(calls) == len(attending) + in_tower
    assert calls[-1] == len(batch["layout"].segments) > len(rows)


def test_one_launch_a_layer_in_the_embedder():
    model, processor = load(EMBED)
    template = template_for(processor, padding_free=True)
    batch = collate(template, some_rows(EMBED, 4))

    def step():
        output = forward(model, template, batch).last_hidden_state
        return output, gradients(model, output.sin().sum())

    expected = step()
    with varlen_on_any_device() as calls:
        assert_same(step(), expected)
    assert len(calls) == len(model.get_decoder().layers)


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "taken"),
    [((9, 0), torch.bfloat16, 72, True), ((8, 6), torch.float16, 128, True), ((7, 5), torch.float16, 128, False)]
    + [((9, 0), torch.float32, 128, False), ((9, 0), torch.bfloat16, 20, False), ((9, 0), torch.bfloat16, 512, False)],
)
def test_which_cards_and_heads_take_the_one_launch(monkeypatch, capability, dtype, size, taken):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with FakeTensorMode():
        assert devices.has_varlen_kernel(torch.empty(5, 2, size, dtype=dtype, device="cuda:0")) is taken
    assert not devices.has_varlen_kernel(torch.empty(5, 2, size, dtype=dtype))


def test_no_attention_reaches_cudnn_once_a_model_is_loaded():
    torch.backends.cuda.enable_cudnn_sdp(True)
    load("keye_vl")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_each_device_gets_borders_of_its_own():
    cu_seqlens = CuSeqLens([Segment(3), Segment(2, parent=0), Segment(1, parent=0)], causal=True)
    here, there = (cu_seqlens.varlen(torch.device(name)) for name in ("cpu", "meta"))
    assert (here.queries.tolist(), here.keys.tolist()) == ([0, 3, 5, 6], [0, 3, 8, 12])
    assert here.key_index.tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 2, 5]
    assert there.queries.is_meta and there.keys.is_meta and there.key_index.is_meta
    assert cu_seqlens.varlen(torch.device("cpu")) is here


def test_only_a_copy_to_cuda_does_not_wait():
    tensor = SimpleNamespace(to=lambda _, non_blocking: non_blocking)
    assert [devices.send(tensor, torch.device(name)) for name in ("cuda", "mps", "cpu")] == [True, False, False]


def test_features_keep_the_towers_dtype_when_its_last_norm_returns_float32():
    model, processor = load("keye_vl", torch_dtype=torch.bfloat16)
    model.tower.vision_model.post_layernorm.register_forward_hook(lambda _, __, output: output.float())
    template, stored = template_for(processor), []
    batch = collate(template, mixed_rows()[1:2])
    (item,) = batch["media"].items
    object.__setattr__(item, "key", "key")
    model.vision_stage.store = SimpleNamespace(put=stored.append, projectors="")
    forward(model, template, batch)
    assert stored[0]["key"].dtype == torch.bfloat16


@pytest.mark.parametrize("family", [*EVERY, *QWEN])
def test_a_kernel_named_in_the_configuration_is_not_demanded(tmp_path, family):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    for section in (config, *(config[name] for name in ("llm_config", "text_config") if name in config)):
        section["attn_implementation"] = "flash_attention_2"
    (folder / "config.json").write_text(json.dumps(config))
    assert load(family, folder)[0].get_decoder().config._attn_implementation == "sdpa"
    assert load(family, folder, attn_impl="eager")[0].get_decoder().config._attn_implementation == "eager"


@pytest.mark.parametrize("family", [*EVERY, *QWEN])
def test_yarn_scales_the_frequencies_and_keeps_the_axes(family):
    plain = load(family)[0].get_decoder()
    # As ms-swift spells `--rope_scaling yarn`.
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    scaled = load(family, rope_scaling=scaling, max_model_len=2048)[0].get_decoder()
    assert scaled.rotary_emb.rope_type == "yarn"
    assert scaled.rotary_emb.attention_scaling > 1
    for key in ("rope_theta", "mrope_section", "mrope_interleaved", "partial_rotary_factor"):
        assert scaled.config.rope_parameters.get(key) == plain.config.rope_parameters.get(key)
