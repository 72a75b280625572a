"""The reference checkpoints, loaded through ms-swift's own calls."""

import json
import os
import re
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from swift.model import get_model_processor
from swift.template import get_template

import swift_ext
from swift_ext.demo import miniature

swift_ext.register()

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"
FOLDERS = {
    "keye_vl": REFERENCE / "keye-vl-preview",
    "keye_vl_1_5": REFERENCE / "keye-vl-1.5",
    "nemotron_nano_vl": REFERENCE / "nemotron-nano-vl",
    "nemotron_embed_vl": REFERENCE / "nemotron-embed-vl",
}
FAMILIES = list(FOLDERS)
KEYE = FAMILIES[:2]
GENERATIVE = FAMILIES[:3]
EMBED = FAMILIES[3]
SMOL = "smolvlm"
QWEN = ["qwen2_5_vl_ext", "qwen3_vl_ext", "qwen3_5_ext"]
"""These need `model_type`, which `load` and `tests.training.train` give."""
MOE = ["qwen3_vl_moe_ext", "qwen3_5_moe_ext"]
ANSWERING = [*GENERATIVE, SMOL]
"""Every family that writes replies. Those in `GENERATIVE` also take video."""
EVERY = [*FAMILIES, SMOL]
"""Those in `FAMILIES` have a reference checkpoint, and the others a miniature that is built here."""
NO_VIDEO = (EMBED, SMOL)
SMALL_VIDEO = {"VIDEO_MIN_PIXELS": "3136", "VIDEO_MAX_PIXELS": "9408"}
ONE_SEQUENCE = {"chat_template_kwargs": {"preserve_thinking": True}}
"""Keeps a thinking model's row of several turns in one sequence."""

WIDE, TALL, ODD, CLIP = (
    str(FOLDERS["keye_vl"] / "media" / name) for name in ("wide.png", "tall.png", "odd.png", "clip.mp4")
)
FRAMES = [str(FOLDERS["keye_vl"] / "media" / f"frame_{index}.png") for index in range(3)]


_built = tempfile.TemporaryDirectory(prefix="swift-ext-miniatures-")


@cache
def checkpoint(family):
    if family in FOLDERS:
        return str(FOLDERS[family] / "checkpoint")
    if family in QWEN + MOE:
        return str(_qwen_miniature(family, Path(_built.name, family)))
    # Weights this large make a wrong position or feature show in the logits.
    return str(miniature.build(family, Path(_built.name, family), init_std=0.1, phrases=["\n\n"]))


def _qwen_miniature(family, folder):
    """With two DeepStack layers or small attention windows, and no norm, bias or decay at a neutral value."""
    vision = {"num_hidden_layers": 3, **({"window_size": 56} if family == QWEN[0] else {})}
    miniature.build(family, folder, text={"num_hidden_layers": 3}, vision=vision, init_std=0.1)
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in weights.items():
        if tensor.ndim == 1:
            tensor += 0.1 * torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):
            tensor -= 4  # A recurrent state then lasts for dozens of tokens.
        if family in (QWEN[2], MOE[1]) and re.search(r"(language_model\.|layer|[qk]_)norm\.weight", name):
            tensor -= 1  # These norms multiply by one plus their weight.
    save_file(
        {(published_name(name) if family == QWEN[0] else name): tensor.clone() for name, tensor in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder


def published_name(name):
    """The name under which Qwen2.5-VL's checkpoints store a tensor."""
    return name.replace("model.visual.", "visual.").replace("model.language_model.", "model.")


def opt_in(family):
    """The option that chooses a family which ms-swift would not choose by itself."""
    return {"model_type": family} if family in QWEN + MOE else {}


@contextmanager
def environment(values):
    with mock.patch.dict(os.environ, {name: str(value) for name, value in values.items()}):
        yield


def load(family, folder=None, **options):
    """The model and its processor, in float32 on the CPU unless told otherwise."""
    options = {"torch_dtype": torch.float32, "device_map": "cpu", **opt_in(family), **options}
    return get_model_processor(str(folder or checkpoint(family)), **options)


def template_for(processor, env=None, mode="train", **options):
    """A family's name stands for its reference processor."""
    if isinstance(processor, str):
        processor = load(processor, load_model=False)[1]
    with environment(SMALL_VIDEO if env is None else env):
        template = get_template(processor, **options)
    template.set_mode(mode)
    return template


def chat(*turns, **media):
    """A row from alternating user and assistant texts."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)], **media}


def mixed_rows(family=None):
    """Text, an image, a video, and several turns with both. For a family without video, images stand in."""
    if family in NO_VIDEO:
        several = chat("<image>Like <image>?", "No.", "And <image>?", "Yes, quite.", images=[FRAMES[0], TALL, ODD])
        return [*mixed_rows()[:2], chat("What moves in <image>?", "Boxes do.", images=[FRAMES[1]]), several]
    whole = ONE_SEQUENCE if family == QWEN[2] else {}
    return [
        chat("Name a colour.", "Teal, a long and winding answer."),
        chat("<image>What is it?", "Shapes.", images=[WIDE]),
        chat("<video>What moves?", "Boxes do.", videos=[CLIP]),
        chat(
            "<video>Like <image>?", "No.", "And <image>?", "Yes, quite.", images=[TALL, ODD], videos=[FRAMES], **whole
        ),
    ]


def collate(template, rows):
    return template.data_collator([piece for row in rows for piece in pieces_of(template.encode(row))])


def pieces_of(planned):
    """The sequences of a planned or encoded row. One that reasons has one for each taught turn."""
    return planned if isinstance(planned, list) else [planned]


def forward(model, template, batch, **options):
    """As the trainer calls the model: through the post-encode hook."""
    template.register_post_encode_hook([model])
    try:
        return model(**batch, **options)
    finally:
        template.remove_post_encode_hook()


def gradients(model, loss):
    model.zero_grad(set_to_none=True)
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def cases(family):
    """Each reference case, with absolute media paths and its tensors under `expected`."""
    folder = FOLDERS[family]

    def absolute(value):
        return [absolute(each) for each in value] if isinstance(value, list) else str(folder / value)

    for case in json.loads((folder / "cases.json").read_text()):
        row = {key: absolute(v) if key.endswith(("images", "videos")) else v for key, v in case["row"].items()}
        yield {**case, "row": row, "expected": load_file(folder / "cases" / f"{case['name']}.safetensors")}
