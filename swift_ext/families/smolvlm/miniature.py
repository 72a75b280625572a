"""The files of a small SmolVLM checkpoint, which transformers' own processor and model open too."""

from __future__ import annotations

from tokenizers import Tokenizer

from swift_ext.families.smolvlm.model import MEAN, STD
from swift_ext.json_files import JsonObject

ROLES = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"}
DECODER = {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]}
CHAT_TEMPLATE = (
    "<|im_start|>{% for turn in messages %}"
    "{% set parts = [{'text': turn.content}] if turn.content is string else turn.content %}"
    "{{ turn.role.capitalize() + (': ' if 'text' in parts[0] else ':') }}"
    "{% for part in parts %}{{ part.get('text', '<image>') }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def files(tokenizer: Tokenizer, text: JsonObject, vision: JsonObject) -> dict[str, JsonObject]:
    """See `Family.miniature`. A tile is 64 pixels and 4 tokens, and an image has up to 2 x 2 of them."""
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer.add_special_tokens([*ROLES.values(), "<global-img>", *places, "<fake_token_around_image>", "<image>"])
    ids = {f"{role}_id": tokenizer.token_to_id(token) for role, token in ROLES.items()}
    vision = {"image_size": 64, "patch_size": 8, **vision}
    tile, merge = vision["image_size"], 4
    return {
        "config.json": {
            "image_token_id": tokenizer.token_to_id("<image>"),
            "pad_token_id": ids["pad_token_id"],
            "scale_factor": merge,
            "tie_word_embeddings": text["tie_word_embeddings"],
            "text_config": {**DECODER, "vocab_size": tokenizer.get_vocab_size(), **ids, **text},
            "vision_config": {"size": {"longest_edge": 4 * tile}, **vision},
        },
        "generation_config.json": ids,
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "do_image_splitting": True,
            "image_mean": list(MEAN),
            "image_std": list(STD),
            "max_image_size": {"longest_edge": tile},
            "size": {"longest_edge": 2 * tile},
        },
        "processor_config.json": {
            "processor_class": "Idefics3Processor",
            "image_seq_len": (tile // vision["patch_size"] // merge) ** 2,
        },
        "chat_template.json": {"chat_template": CHAT_TEMPLATE},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **ROLES},
    }
