"""ms-swift's built-in `gemma4` against `auto_ext`, on the same checkpoint and the same rows."""

from __future__ import annotations

from pathlib import Path

import torch
import transformers
from swift.template import Template

from benchmarks import models
from benchmarks.qwen import QwenRace
from benchmarks.training import SHARED_ROWS, Variant, template_of
from benchmarks.workloads import Maker
from tests.architectures import ids_of, tokenizer_with

QUESTIONS = 4
SIZES = models.Sizes(384, 10, 2, 1, 1536, 18688, 256, 1, 3072, 4)
"""The decoder, the head and the tower each have about 1/56 of the FLOPs of Gemma 4 E2B's."""
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn>{{ message.role | replace('assistant', 'model') }}{{ '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<turn|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model{{ '\\n' }}{% endif %}"
)


class GemmaRace(QwenRace):
    def build(self, sizes: models.Sizes) -> Path:
        """E2B's kinds of layer, shared keys, head sizes, window and processor, with random weights."""
        folder = self.folder / "model"
        names = {f"{name}_token": f"<|{name}|>" for name in ("boi", "eoi", "image", "audio", "boa", "eoa")}
        tokens = tokenizer_with("<|video|>", "<|turn>", "<turn|>", **names)
        text = {
            "vocab_size": SIZES.vocabulary,
            "vocab_size_per_layer_input": SIZES.vocabulary,
            "hidden_size": SIZES.width,
            "hidden_size_per_layer_input": 64,
            "intermediate_size": SIZES.inner,
            "num_hidden_layers": SIZES.layers,
            "num_kv_shared_layers": SIZES.layers // 2,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * (SIZES.layers // 5),
            "num_attention_heads": SIZES.heads,
            "num_key_value_heads": SIZES.key_heads,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 30.0,
            **ids_of(tokens, pad="<pad>", bos="<bos>", eos="<eos>"),
        }
        tower = {
            "hidden_size": SIZES.tower_width,
            "intermediate_size": SIZES.tower_inner,
            "num_hidden_layers": SIZES.tower_layers,
            "num_attention_heads": SIZES.tower_heads,
            "num_key_value_heads": SIZES.tower_heads,
        }
        ids = ids_of(tokens, image="<|image|>", video="<|video|>", audio="<|audio|>")
        torch.manual_seed(0)
        config = transformers.Gemma4Config(text_config=text, vision_config=tower, **ids)
        transformers.Gemma4ForConditionalGeneration(config).save_pretrained(folder)
        audio, images = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4ImageProcessor()
        videos = transformers.Gemma4VideoProcessor()
        transformers.Gemma4Processor(audio, images, tokens, videos, CHAT_TEMPLATE).save_pretrained(folder)
        return folder

    def template(self, checkpoint: Path) -> Template:
        return template_of(checkpoint, model_type="auto_ext")

    def built_in(self, **options: object) -> Variant:
        options = {
            "model_type": "gemma4",
            "template": "gemma4_nothinking",
            "vit_gradient_checkpointing": False,
            **options,
        }
        return Variant(options, {"BENCH_JOIN_GEMMA_FEATURES": 1})


def questions(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Four questions a photo, with no checkpointing on either side. The built-in cannot pack."""
    maker = Maker(folder)
    photos = [maker.image(640, 480) for _ in range(3 * scale)]
    rows = [maker.row(maker.text(8, 20), maker.text(2, 12), images=[each]) for each in photos * QUESTIONS]
    race = GemmaRace(folder, rows, SIZES)
    options = {"model_type": "auto_ext", "packing": True, "gradient_checkpointing": False}
    ours = Variant(options, {"SWIFT_EXT_SHARE_PREFIX": SHARED_ROWS})
    race.run({"ours": ours, **race.tuned("built-in", race.built_in(gradient_checkpointing=False))}, repeats)
    report = {name: value for name, value in race.report().items() if not name.startswith("FLOP")}
    return {**report, "against the built-in without checkpointing": race.speed_up("ours", "built-in")}
