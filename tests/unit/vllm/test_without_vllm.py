"""The parts of the vLLM plugin that need no vLLM. tests/vllm has the rest."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import swift_ext.vllm as plugin
from swift_ext import SetupError
from swift_ext.bridge.serving.vllm_backend import check_adapter
from swift_ext.data.chat_templates import _CALLS, _TOOLS
from swift_ext.families.registry import FAMILIES
from swift_ext.vllm.chat_template import chat_template
from swift_ext.vllm.command import how_to_serve
from swift_ext.vllm.support import has_other_rope
from tests.chat_formats import rendered
from tests.support import ROOT, SMOL, checkpoint, load, template_for

TOOLS = "--enable-auto-tool-choice --tool-call-parser hermes"
LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


def test_the_entry_point_imports_nothing_heavy():
    code = "import sys, swift_ext.vllm; print({'torch', 'transformers', 'swift'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


@pytest.mark.parametrize("version", ["0.33.0", "0.36.1", "0.37.0.dev1+g1234"])
def test_another_version_that_the_plugin_does_not_load_in_is_named(version, monkeypatch):
    warnings = []
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.setattr(plugin.logging.getLogger("swift_ext"), "warning", lambda text, *of: warnings.append(text % of))
    plugin.register()
    assert f"does not load in vLLM {version}" in warnings[0] and "install vllm==0.36.0" in warnings[0]


@pytest.mark.parametrize("family", ["keye_vl", "nemotron_nano_vl", SMOL])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_our_chat_template_writes_tools_as_training_does(family, system):
    template = template_for(family, mode="transformers", default_system=system)
    source = chat_template(FAMILIES[family], template.template_meta.default_system, {"image": "<image>"})
    for messages in (_CALLS[:1], _CALLS[:4], _CALLS[:6], _CALLS[:8], [_CALLS[0], _CALLS[0]]):
        messages = [{**each, "content": each["content"].rpartition("\n")[2]} for each in messages]
        ids = template.encode({"messages": copy.deepcopy(messages), "tools": _TOOLS})["input_ids"]
        assert rendered(source, messages, _TOOLS) == template.tokenizer.decode(ids)


def test_a_build_for_another_accelerator_is_the_same_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.36.0+cu129"))
    assert plugin.untested_version() is None


def write_adapter(folder, *names, rank=8):
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank}))
    names = [f"{LAYER}.lora_A.weight", f"{LAYER}.lora_B.weight", *names]
    save_file({name: torch.zeros(1) for name in names}, folder / "adapter_model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    "name",
    [
        "visual.vision_model.encoder.layers.0.self_attn.q_proj.lora_A.weight",
        "mlp_AR.linear_1.lora_B.weight",
        "mlp_AR.linear_1.weight",
        "model.embed_tokens.lora_embedding_A",
        "lm_head.lora_A.weight",
        "model.layers.0.self_attn.q_proj.lora_magnitude_vector",
    ],
)
def test_an_adapter_with_a_tensor_that_vllm_drops_is_refused(name, tmp_path):
    check_adapter(write_adapter(tmp_path), FAMILIES["keye_vl"], max_rank=8)
    with pytest.raises(SetupError, match=f"would drop 1 of .* such as {name}. Merge it"):
        check_adapter(write_adapter(tmp_path, f"base_model.model.{name}"), FAMILIES["keye_vl"], max_rank=8)


def test_a_rank_above_vllms_is_refused(tmp_path):
    with pytest.raises(SetupError, match="--vllm_max_lora_rank 32"):
        check_adapter(write_adapter(tmp_path, rank=32), FAMILIES["keye_vl"], max_rank=16)


@pytest.mark.parametrize(("family", "differs"), [("keye_vl", True), ("nemotron_nano_vl", False)])
def test_yarn_differs_only_where_positions_have_three_axes(family, differs):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert not has_other_rope(load(family, load_model=False)[1].model_info.config)
    assert has_other_rope(load(family, load_model=False, rope_scaling=scaling)[1].model_info.config) == differs


def notice(family, folder):
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(checkpoint(family), "config.json"), folder)
    return how_to_serve(folder, FAMILIES[family], template_for(family).preparer)


def test_an_export_names_its_command(tmp_path):
    folder = tmp_path / "my export"
    assert f"vllm serve '{folder}' --host 127.0.0.1 {TOOLS} --config-format swift_ext\n" in notice("keye_vl", folder)


def test_an_export_for_vllms_own_model_names_what_differs(tmp_path):
    assert "system prompt" not in notice("qwen2_5_vl_ext", tmp_path)
    (tmp_path / "args.json").write_text('{"system": "Be brief."}')
    text = notice("qwen2_5_vl_ext", tmp_path)
    assert "--config-format" not in text and "picks its frames" in text
    assert "trained with 'Be brief.', and a request gets 'You are a helpful assistant.'" in text
