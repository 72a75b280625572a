"""The files of small Qwen checkpoints."""

from __future__ import annotations

from tokenizers import Tokenizer
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from swift_ext.json_files import JsonObject

TOKENS = (
    "endoftext im_start im_end object_ref_start object_ref_end box_start box_end vision_start vision_end "
    "image_pad video_pad"
)
WORDS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
"""No expert's matrix is square, since transformers tells from its shape whether it is stored transposed."""


def qwen2_5_vl(tokenizer: Tokenizer, text: JsonObject, vision: JsonObject) -> dict[str, JsonObject]:
    """See `Family.miniature`."""
    frequencies = text["head_dim"] // 2
    spatial = frequencies * 3 // 8
    rope = {"type": "mrope", "mrope_section": [frequencies - 2 * spatial, spatial, spatial]}
    tower = _tower(text, vision, patch=14)
    tower = {"window_size": 112, "fullatt_block_indexes": [tower["depth"] - 1], "tokens_per_second": 2, **tower}
    processor = {
        "min_pixels": 4 * 28 * 28,
        "max_pixels": 16384 * 28 * 28,
        "image_mean": OPENAI_CLIP_MEAN,
        "image_std": OPENAI_CLIP_STD,
        "processor_class": "Qwen2_5_VLProcessor",
    }
    return _files(tokenizer, {"rope_scaling": rope, **text}, tower, processor)


def qwen3_vl(tokenizer: Tokenizer, text: JsonObject, vision: JsonObject) -> dict[str, JsonObject]:
    """See `Family.miniature`. The tower's first layers feed the decoder's first through DeepStack."""
    tapped = range(min(3, vision["num_hidden_layers"] - 1, text["num_hidden_layers"] - 1))
    return _qwen3(tokenizer, text, {"deepstack_visual_indexes": list(tapped), **vision}, rotary_share=1.0)


def qwen3_5(tokenizer: Tokenizer, text: JsonObject, vision: JsonObject) -> dict[str, JsonObject]:
    """See `Family.miniature`. Every fourth layer has full attention, and so has the last."""
    layers = text["num_hidden_layers"]
    linear = {
        "layer_types": [
            "linear_attention" if number % 4 and number < layers else "full_attention"
            for number in range(1, layers + 1)
        ],
        "linear_key_head_dim": text["head_dim"],
        "linear_value_head_dim": text["head_dim"],
        "linear_num_key_heads": text["num_key_value_heads"],
        "linear_num_value_heads": text["num_attention_heads"],
    }
    # The real share is a quarter, which would leave a small head too few frequencies for three axes.
    return _qwen3(tokenizer, {**linear, **text}, vision, rotary_share=0.5)


def qwen3_vl_moe(tokenizer: Tokenizer, text: JsonObject, vision: JsonObject) -> dict[str, JsonObject]:
    """See `Family.miniature`."""
    return qwen3_vl(tokenizer, {**EXPERTS, **text}, vision)


def qwen3_5_moe(tokenizer: Tokenizer, text: JsonObject, vision: JsonObject) -> dict[str, JsonObject]:
    """See `Family.miniature`. Every token also passes through a shared expert."""
    decoder = {**EXPERTS, "shared_expert_intermediate_size": 40, **text}
    del decoder["intermediate_size"]
    return qwen3_5(tokenizer, decoder, vision)


def _qwen3(tokenizer: Tokenizer, text: JsonObject, vision: JsonObject, rotary_share: float) -> dict[str, JsonObject]:
    decoder = dict(text)
    frequencies = int(text["head_dim"] * rotary_share) // 2
    spatial = frequencies // 3
    decoder["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": decoder.pop("rope_theta"),
        "mrope_interleaved": True,
        "mrope_section": [frequencies - 2 * spatial, spatial, spatial],
        "partial_rotary_factor": rotary_share,
    }
    processor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "processor_class": "Qwen3VLProcessor"}
    tower = {"num_position_embeddings": 12 * 12, **_tower(text, vision, patch=16)}
    size = {"shortest_edge": 4 * 32 * 32, "longest_edge": 16384 * 32 * 32}
    files = _files(tokenizer, decoder, tower, {**processor, "size": size}, nested=True)
    files["video_preprocessor_config.json"] = {
        **processor,
        "size": {"shortest_edge": 4096, "longest_edge": 25165824},
        "video_processor_type": "Qwen3VLVideoProcessor",
    }
    return files


def _tower(text: JsonObject, vision: JsonObject, patch: int) -> JsonObject:
    names = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads"}
    sizes = {names.get(name, name): value for name, value in vision.items()}
    return {"patch_size": patch, "spatial_merge_size": 2, "out_hidden_size": text["hidden_size"], **sizes}


def _files(
    tokenizer: Tokenizer, text: JsonObject, tower: JsonObject, processor: JsonObject, nested: bool = False
) -> dict[str, JsonObject]:
    """`nested` puts the decoder's keys under `text_config`, and not at the top."""
    tokenizer.add_special_tokens([f"<|{name}|>" for name in TOKENS.split()])
    tokenizer.add_tokens(list(WORDS))
    ids = {name: tokenizer.token_to_id(f"<|{name}|>") for name in TOKENS.split()}
    text = {
        "vocab_size": tokenizer.get_vocab_size(),
        "bos_token_id": ids["endoftext"],
        "eos_token_id": ids["im_end"],
        **text,
    }
    config = {
        **({"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]} if nested else text),
        "vision_config": tower,
        "image_token_id": ids["image_pad"],
        "video_token_id": ids["video_pad"],
        "vision_start_token_id": ids["vision_start"],
        "vision_end_token_id": ids["vision_end"],
    }
    return {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [ids["im_end"], ids["endoftext"]], "pad_token_id": ids["endoftext"]},
        "preprocessor_config.json": {
            **processor,
            "patch_size": tower["patch_size"],
            "image_processor_type": "Qwen2VLImageProcessor",
        },
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "unk_token": None,
        },
    }
