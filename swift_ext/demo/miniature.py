"""Writes a small checkpoint with random weights, in the publisher's layout, with no download."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES
from swift_ext.json_files import write_json

Keys = dict[str, Any]

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rope_theta": 1000000,
    "tie_word_embeddings": False,
}
VISION = {
    "model_type": "siglip_vision_model",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
KEYE_TOKENS = (
    "endoftext im_start im_end vision_start vision_end image_pad video_pad frame fast_start fast_end "
    "object_ref_start object_ref_end box_start box_end"
)


def build(
    family: str,
    folder: Path,
    *,
    text: Mapping[str, Any] | None = None,
    vision: Mapping[str, Any] | None = None,
    init_std: float = 0.02,
    seed: int = 0,
    phrases: Sequence[str] = (),
) -> Path:
    """`text` and `vision` replace keys of the decoder's and the tower's configuration.

    The tokenizer has a token for each byte, and one for each word of `phrases`.
    """
    layouts = {"keye_vl": _keye, "keye_vl_1_5": _keye, "nemotron_embed_vl": _embedder}
    if family not in layouts:
        raise SetupError(f"There is no miniature of {family}. Choose from {', '.join(layouts)}.")
    model = FAMILIES[family].model
    decoder = {**TEXT, **(text or {})}
    decoder.setdefault("head_dim", decoder["hidden_size"] // decoder["num_attention_heads"])
    tokenizer = _tokenizer(phrases)
    files = layouts[family](tokenizer, decoder, {**VISION, **(vision or {})})
    files["config.json"].update(
        architectures=[model.__name__], model_type=model.config_class.model_type, torch_dtype="float32"
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        write_json(folder / name, content)
    with torch.device("meta"):
        outline = model(model.config_class.from_pretrained(folder))
    save_file(_weights(outline, init_std, seed), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _weights(outline: Any, init_std: float, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, tensor in outline.state_dict().items():
        if name in outline.all_tied_weights_keys:
            continue
        if tensor.ndim > 1:
            weights[name] = torch.empty(tensor.shape).normal_(std=init_std, generator=generator)
        else:
            weights[name] = torch.zeros(tensor.shape) if name.endswith("bias") else torch.ones(tensor.shape)
    return weights


def _tokenizer(phrases: Sequence[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    pieces = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pieces, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(phrases, trainer)
    return tokenizer


def _keye(tokenizer: Tokenizer, text: Keys, vision: Keys) -> dict[str, Keys]:
    tokenizer.add_special_tokens([f"<|{name}|>" for name in KEYE_TOKENS.split()])
    ids = {name: tokenizer.token_to_id(f"<|{name}|>") for name in KEYE_TOKENS.split()}
    frequencies = text["head_dim"] // 2
    spatial = frequencies * 3 // 8
    config = {
        "vocab_size": tokenizer.get_vocab_size(),
        "bos_token_id": ids["endoftext"],
        "eos_token_id": ids["im_end"],
        "image_token_id": ids["image_pad"],
        "video_token_id": ids["video_pad"],
        "vision_start_token_id": ids["vision_start"],
        "vision_end_token_id": ids["vision_end"],
        "rope_scaling": {"type": "mrope", "mrope_section": [frequencies - 2 * spatial, spatial, spatial]},
        **text,
        "vision_config": {"image_size": 384, "patch_size": 14, "spatial_merge_size": 2, **vision},
    }
    return {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [ids["im_end"], ids["endoftext"]], "pad_token_id": ids["endoftext"]},
        "preprocessor_config.json": {"min_pixels": 4 * 28 * 28, "max_pixels": 1280 * 28 * 28},
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "unk_token": None,
        },
    }


def _embedder(tokenizer: Tokenizer, text: Keys, vision: Keys) -> dict[str, Keys]:
    roles = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>", "pad_token": "<|finetune_right_pad_id|>"}
    tokenizer.add_special_tokens([*roles.values(), "<img>", "</img>", "<IMG_CONTEXT>"])
    ids = {f"{role}_id": tokenizer.token_to_id(token) for role, token in roles.items()}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{roles['bos_token']} $A", special_tokens=[(roles["bos_token"], ids["bos_token_id"])]
    )
    vision = {"image_size": 64, "patch_size": 16, **vision}
    config = {
        "downsample_ratio": 0.5,
        "force_image_size": vision["image_size"],
        "img_context_token_id": tokenizer.token_to_id("<IMG_CONTEXT>"),
        "pooling": "avg",
        "ps_version": "v2",
        "llm_config": {"model_type": "llama_bidirec", "vocab_size": tokenizer.get_vocab_size(), **ids, **text},
        "vision_config": vision,
    }
    return {
        "config.json": config,
        "processor_config.json": {"max_input_tiles": 6, "use_thumbnail": True, "norm_type": "siglip"},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **roles},
    }
