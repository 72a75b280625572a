"""The files of a small Keye-VL checkpoint."""

from __future__ import annotations

from tokenizers import Tokenizer

from swift_ext.json_files import JsonObject

TOKENS = (
    "endoftext im_start im_end vision_start vision_end image_pad video_pad frame fast_start fast_end "
    "object_ref_start object_ref_end box_start box_end"
)


def files(tokenizer: Tokenizer, text: JsonObject, vision: JsonObject) -> dict[str, JsonObject]:
    """See `Family.miniature`."""
    tokenizer.add_special_tokens([f"<|{name}|>" for name in TOKENS.split()])
    ids = {name: tokenizer.token_to_id(f"<|{name}|>") for name in TOKENS.split()}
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
        "vision_config": {
            "model_type": "siglip_vision_model",
            "image_size": 384,
            "patch_size": 14,
            "spatial_merge_size": 2,
            **vision,
        },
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
