"""Loading is strict, saving keeps the publisher's layout, and the real configuration builds."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from swift.model import MODEL_MAPPING
from swift.utils import get_multimodal_target_regex
from transformers.utils.chat_template_utils import render_jinja_template

import swift_ext
from swift_ext import SetupError
from swift_ext.bridge.wrappers import PATCHES
from tests.support import (
    EMBED,
    EVERY,
    FAMILIES,
    QWEN,
    ROOT,
    WIDE,
    assert_same,
    chat,
    checkpoint,
    collate,
    forward,
    load,
    template_for,
)
from tests.training import row_of, weights_in

OFFICIAL = ROOT.parent / "shared" / "official" / "keye-vl-8b-preview"
needs_official = pytest.mark.skipif(not OFFICIAL.is_dir(), reason="the publisher's configuration is not here")
RADIO = "vision_model.radio_model."


def altered(tmp_path, family, tensors=None, config=None):
    folder = shutil.copytree(checkpoint(family), tmp_path / "altered")
    if tensors:
        save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    if config:
        (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **config}))
    return folder


def without(*parts):
    return lambda tensors: {name: t for name, t in tensors.items() if not any(part in name for part in parts)}


def output(family, folder=None, **options):
    model, processor = load(family, folder, **options)
    template = template_for(processor)
    result = forward(model, template, {**collate(template, [row_of(family, "both")]), "labels": None})
    return result[0].detach().float()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sharded_save_has_the_official_layout_and_loads(tmp_path, family):
    folder = shutil.copytree(checkpoint(family), tmp_path / "saved", ignore=shutil.ignore_patterns("model.*"))
    load(family)[0].save_pretrained(folder, max_shard_size="200KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_same(weights_in(folder), weights_in(checkpoint(family)), 0)
    with open(f"{checkpoint(family)}/config.json") as original:
        assert json.loads((folder / "config.json").read_text()) == json.load(original)
    assert_same(output(family, folder), output(family), 0)
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(SetupError, match=shard.name):
        load(family, folder)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("family", [*EVERY, *QWEN])
def test_bfloat16_is_close_to_float32(family, kernel):
    exact, rounded = output(family), output(family, torch_dtype=torch.bfloat16, attn_impl=kernel)
    assert 0 < (exact - rounded).norm() / exact.norm() < 0.1


@pytest.mark.parametrize("fault", ["missing", "misshapen", "unknown"])
@pytest.mark.parametrize("family", EVERY)
def test_a_wrong_tensor_is_named(tmp_path, family, fault):
    name = next(name for name in sorted(weights_in(checkpoint(family))) if name.endswith("mlp.fc1.bias"))
    change = {
        "missing": without(name),
        "misshapen": lambda tensors: {**tensors, name: tensors[name][1:].clone()},
        "unknown": lambda tensors: {**tensors, f"{name}_gate": torch.ones(1)},
    }
    with pytest.raises(SetupError, match=name):
        load(family, altered(tmp_path, family, change[fault]))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("keye_vl_1_5", without(".head.", "packing_position")),
        ("keye_vl_1_5", without(".head.")),
        ("nemotron_nano_vl", lambda tensors: {**tensors, f"{RADIO}summary_idxs": torch.arange(3)}),
        (EMBED, without(".head.")),
    ],
)
def test_optional_tensors_are_kept_as_found(tmp_path, family, change):
    folder = altered(tmp_path, family, change)
    assert_same(output(family, folder), output(family), 0)
    load(family, folder)[0].save_pretrained(tmp_path / "saved")
    assert_same(weights_in(tmp_path / "saved"), weights_in(folder), 0)


def test_the_embedders_tower_may_be_stored_one_level_up(tmp_path):
    def flatten(tensors):
        return {name.replace("vision_model.vision_model.", "vision_model."): t for name, t in tensors.items()}

    model = load(EMBED, altered(tmp_path, EMBED, flatten))[0]
    model.save_pretrained(tmp_path / "saved")
    assert_same(weights_in(tmp_path / "saved"), weights_in(checkpoint(EMBED)), 0)


def test_pixel_shuffle_v1_reads_windows_by_column(tmp_path):
    def features(folder):
        model, processor = load("nemotron_nano_vl", folder)
        template = template_for(processor, {"MAX_NUM": 1})
        batch = collate(template, [chat("<image>", "A.", images=[WIDE])])
        embeds = template._post_encode(model, batch)["inputs_embeds"]
        return embeds[batch["input_ids"] == template.preparer.pad_ids[0]]

    assert_same(
        features(altered(tmp_path, "nemotron_nano_vl", config={"ps_version": "v1"})), features(None)[[0, 2, 1, 3]]
    )


@pytest.mark.parametrize("model_type", [None, "nemotron_nano_vl"])
def test_nemotron_v2_is_refused_before_its_code_runs(tmp_path, model_type):
    name = "NemotronH_Nano_VL_V2"
    folder = altered(tmp_path, "nemotron_nano_vl", config={"model_type": name, "architectures": [name]})
    (folder / "configuration.py").write_text(f"open({str(tmp_path / 'canary')!r}, 'w').close()")
    with pytest.raises(SetupError, match="Nemotron Nano V2 12B"):
        load("nemotron_nano_vl", folder, model_type=model_type)
    assert not (tmp_path / "canary").exists()


def test_a_wrong_model_type_is_refused():
    with pytest.raises(SetupError, match="KeyeVL1_5"):
        load("keye_vl_1_5", model_type="keye_vl")


def test_registering_twice_changes_nothing():
    before = [vars(patch.owner)[patch.name] for patch in PATCHES], dict(MODEL_MAPPING)
    swift_ext.register()
    assert ([vars(patch.owner)[patch.name] for patch in PATCHES], dict(MODEL_MAPPING)) == before


def test_adapter_keys_are_the_built_ins():
    """The built-in wraps each linear layer of the publisher's model, which the official tensors list."""
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

    model = load("keye_vl")[0]
    targets = get_multimodal_target_regex(model, freeze_vit=False, freeze_aligner=False)
    saved = get_peft_model_state_dict(get_peft_model(model, LoraConfig(target_modules=targets)))
    linear = [
        name.removesuffix(".weight")
        for name, tensor in weights_in(checkpoint("keye_vl")).items()
        if tensor.ndim == 2 and name.endswith(".weight") and "embed" not in name and name != "lm_head.weight"
    ]
    # ms-swift never wraps the output layer of torch's own MultiheadAttention.
    linear.remove("visual.vision_model.head.attention.out_proj")
    assert set(saved) == {f"base_model.model.{name}.lora_{half}.weight" for name in linear for half in "AB"}


@needs_official
def test_the_real_configuration_has_exactly_the_published_tensors():
    with torch.device("meta"):
        model = load("keye_vl", OFFICIAL, return_dummy_model=True)[0]
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    assert shapes == json.loads((OFFICIAL / "tensors.json").read_text())


@needs_official
def test_the_real_vocabulary_encodes_as_the_publishers_chat_template():
    processor = load("keye_vl", OFFICIAL, load_model=False)[1]
    template = template_for(processor, default_system="You are a helpful assistant.")
    turns = ["What is this?\n/think", "<think>Hm, 青…</think>\n\nA  shape. ", "And 2 + 2? /no_think", "4"]
    row = chat(f"<image>{turns[0]}", *turns[1:], images=[WIDE])
    published = chat([{"type": "image"}, {"type": "text", "text": turns[0]}], *turns[1:])["messages"]
    source = json.loads((OFFICIAL / "chat_template.json").read_text())["chat_template"]
    text = render_jinja_template([published], chat_template=source)[0][0]
    encoded = template.encode(row)
    text = text.replace("<|image_pad|>", "<|image_pad|>" * encoded["spans"][0].media.tokens)
    assert encoded["input_ids"] == processor.encode(text.removesuffix("\n"))
    assert 151655 in encoded["input_ids"]
