"""The files of small Nemotron checkpoints. See `Family.miniature`."""

from __future__ import annotations

from tokenizers import Tokenizer, processors

from swift_ext.json_files import JsonObject


def embedder_files(tokenizer: Tokenizer, text: JsonObject, vision: JsonObject) -> dict[str, JsonObject]:
    roles = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>", "pad_token": "<|finetune_right_pad_id|>"}
    tokenizer.add_special_tokens([*roles.values(), "<img>", "</img>", "<IMG_CONTEXT>"])
    ids = {f"{role}_id": tokenizer.token_to_id(token) for role, token in roles.items()}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{roles['bos_token']} $A", special_tokens=[(roles["bos_token"], ids["bos_token_id"])]
    )
    vision = {"model_type": "siglip_vision_model", "image_size": 64, "patch_size": 16, **vision}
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


def nano_files(tokenizer: Tokenizer, text: JsonObject, vision: JsonObject) -> dict[str, JsonObject]:
    roles = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "pad_token": "<|finetune_right_pad_id|>"}
    markers = ["<|start_header_id|>", "<|end_header_id|>", "<img>", "</img>", "<image>"]
    tokenizer.add_special_tokens([*roles.values(), *markers])
    ids = {f"{role}_id": tokenizer.token_to_id(token) for role, token in roles.items()}
    sizes = {
        "embed_dim": vision["hidden_size"],
        "depth": vision["num_hidden_layers"],
        "num_heads": vision["num_attention_heads"],
        "mlp_ratio": vision["intermediate_size"] / vision["hidden_size"],
    }
    config = {
        "downsample_ratio": 0.5,
        "force_image_size": vision.get("image_size", 64),
        "ps_version": "v2",
        "llm_config": {"model_type": "llama", "vocab_size": tokenizer.get_vocab_size(), **ids, **text},
        "vision_config": {"patch_size": 16, "max_resolution": 256, "args": {"model_kwargs": sizes}, **vision},
    }
    return {
        "config.json": config,
        "preprocessor_config.json": {"max_num_tiles": 12, "use_thumbnail": True},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **roles},
    }
