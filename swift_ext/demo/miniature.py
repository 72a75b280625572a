"""Writes a small checkpoint with random weights, in the publisher's layout, with no download."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedModel

from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES
from swift_ext.json_files import write_json
from swift_ext.modeling.checkpoint import MODEL_FILES
from swift_ext.outputs import OutputFolder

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
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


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
    """Write a miniature of `family` to `folder`, in place of any model there, and return that folder.

    `text` and `vision` replace keys of the decoder's and the tower's configuration.

    The tokenizer has a token for each byte, and one for each word of `phrases`.
    """
    with OutputFolder(folder, overwrite=True).open(MODEL_FILES) as new:
        outline = describe(family, new, text or {}, vision or {}, phrases)
        save_file(_weights(outline, init_std, seed), new / "model.safetensors", metadata={"format": "pt"})
    return folder


def describe(
    family: str, folder: Path, text: Mapping[str, Any], vision: Mapping[str, Any], phrases: Sequence[str] = ()
) -> PreTrainedModel:
    """Write all of a miniature but its weights, and return its model on the meta device."""
    write_files = FAMILIES[family].miniature if family in FAMILIES else None
    if write_files is None:
        raise SetupError(f"There is no miniature of {family}. Choose from {', '.join(FAMILIES)}.")
    model = FAMILIES[family].model
    decoder = {**TEXT, **text}
    decoder.setdefault("head_dim", decoder["hidden_size"] // decoder["num_attention_heads"])
    tokenizer = _tokenizer(phrases)
    files = write_files(tokenizer, decoder, {**VISION, **vision})
    files["config.json"].update(
        architectures=[model.__name__], model_type=model.config_class.model_type, torch_dtype="float32"
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        write_json(folder / name, content)
    with torch.device("meta"):
        return model(model.config_class.from_pretrained(folder))


def _weights(outline: PreTrainedModel, init_std: float, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, tensor in outline.state_dict().items():
        if name in outline.all_tied_weights_keys:
            continue
        if name.endswith("std"):
            weights[name] = torch.ones(tensor.shape)
        elif tensor.ndim > 1:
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
