"""Miniatures through `export --to gguf`, a real `llama-server` and `score --endpoint`.

They have SmolVLM's real vocabulary, since llama.cpp's converter takes only tokenizers that it knows.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from tokenizers import Tokenizer

from swift_ext import cli
from swift_ext.demo import miniature
from tests.chat_formats import needs_templates, published
from tests.llama_cpp import PROGRAMS, SOURCE, export_and_serve
from tests.pretrained.conftest import give_up
from tests.scoring import score  # noqa: F401
from tests.support import QWEN, SMOL, WIDE, chat, checkpoint, load

SYSTEM = 'Be "brief".'


@pytest.fixture
def build(weights, tmp_path, monkeypatch):
    if not (PROGRAMS / "llama-server").exists():
        give_up("llama.cpp is not installed: run `make llama-cpp`.")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(miniature, "_tokenizer", lambda _: Tokenizer.from_file(f"{weights}/tokenizer.json"))
    return lambda family, **sizes: miniature.build(family, tmp_path / "model", init_std=0.1, **sizes)


def rows_about(size):
    Image.open(WIDE).convert("RGB").resize(size).save("picture.png")
    system = [{"role": "system", "content": "Count."}]
    return [
        chat("Name a colour.", "Teal."),
        chat("<image>What is it?", "Shapes.", images=["picture.png"]),
        {
            "messages": system + chat("Look: <image>", "Yes.", "How many?", "Two.")["messages"],
            "images": ["picture.png"],
        },
    ]


def test_smolvlm_in_llama_cpps_layout_is_served_as_trained(build, score, tmp_path):  # noqa: F811
    model = build(SMOL, vision={"image_size": 512, "patch_size": 16})
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=r".*text_model.*up_proj", init_lora_weights=False)
    get_peft_model(load(SMOL, model)[0], config).save_pretrained("tuned")
    Path("tuned/args.json").write_text(json.dumps({"model": str(model), "system": SYSTEM}))
    os.environ.update(MAX_NUM="1", LLAMA_CPP_LAYOUT="1")
    rows, asking = rows_about((512, 512)), {"adapters": "tuned", "max_new_tokens": 2, "metric": "exact"}

    with export_and_serve(["--adapters", "tuned", "--llama_cpp", SOURCE], tmp_path) as (url, printed):
        served = score(rows, endpoint=url, **asking).runs["served"]
        tiled = score(rows, env={"MAX_NUM": 4}, endpoint=url, **asking).runs["served"]
        plain = score(rows, env={"LLAMA_CPP_LAYOUT": 0}, endpoint=url, **asking).runs["served"]
    assert "will differ" not in printed and "ollama create" in printed
    assert (served["prompts_unlike_training"], served["failed"], served["likely_causes"]) == (0, [], [])
    assert served["first_token_gap"] < 0.05
    assert tiled["prompts_unlike_training"] == 2 and tiled["likely_causes"][0].startswith("tiles")
    assert plain["likely_causes"][0].startswith("the text around an image")
    assert sorted(os.listdir("tuned-gguf")) == ["Modelfile", "chat_template.jinja", "mmproj.gguf", "model.gguf"]


@needs_templates
def test_qwen_is_quantised_and_gets_its_limits(build, score, tmp_path):  # noqa: F811
    model = build(QWEN[1])
    (model / "chat_template.jinja").write_text(published("qwen3-vl-8b-instruct"))
    # Qwen's own class would cut this vocabulary's words in another way.
    config = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps({**config, "tokenizer_class": "PreTrainedTokenizerFast"}))
    os.environ.update(IMAGE_MIN_TOKEN_NUM="20", IMAGE_MAX_TOKEN_NUM="40")
    given = {"model": model, "model_type": QWEN[1], "system": SYSTEM}
    flags = [word for name, value in given.items() for word in (f"--{name}", value)]
    with export_and_serve([*flags, "--llama_cpp", SOURCE, "--quantize", "q5_0"], tmp_path) as (url, printed):
        served = score(rows_about((640, 480)), env={}, endpoint=url, max_new_tokens=2, metric="exact", **given)
    assert printed.index("resizes and pads") < printed.index("Q5_0 rounds") < printed.index("Converting")
    assert (served.runs["served"]["prompts_unlike_training"], served.runs["served"]["failed"]) == (0, [])


def test_what_cannot_be_converted_is_a_clear_error(build, tmp_path, capsys):
    def error(family, folder, *flags):
        words = ["--model", checkpoint(family), "--llama_cpp", str(folder), "--output_dir", str(tmp_path / "out")]
        assert cli.main(["export", "--to", "gguf", *words, *flags]) == 2 and not (tmp_path / "out").exists()
        return capsys.readouterr().err

    assert "has no convert_hf_to_gguf.py" in error("keye_vl", PROGRAMS)
    assert "llama.cpp has no keye_vl" in error("keye_vl", SOURCE)
    assert "--quantize Q9 is none of" in error("keye_vl", SOURCE, "--quantize", "q9")
    assert "does not take --quant_bits" in error("keye_vl", SOURCE, "--quant_bits", "4")
