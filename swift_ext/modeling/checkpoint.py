"""Strict loading, and saving in the publisher's layout."""

from __future__ import annotations

import copy
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from swift_ext.errors import SetupError
from swift_ext.json_files import read_json, write_json

Shapes = dict[str, tuple[int, ...]]

COMPANIONS = ("*.py", "chat_template.*", "*processor_config.json", "LICENSE*", "NOTICE*")
"""The publisher's code and vLLM need these beside the weights. They are copied, never run."""
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
MODEL_FILES = (
    *("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", "adapter_config.json", *TOKENIZER_FILES),
    *("*processor_config.json", "generation_config.json", "chat_template.*", "args.json", "swift_ext.json"),
)
"""What a loader would take from an older model, if it were left beside a new one."""
_DERIVED = ("rotary_emb.inv_freq", "embeddings.position_ids")
"""Buffers that older transformers stored, and that follow from the configuration."""


class OfficialConfig:
    """Saves the configuration with the keys it was read with, since transformers 5 renames several."""

    official: dict[str, Any]

    def remember(self, keys: Mapping[str, Any]) -> None:
        self.official = copy.deepcopy(dict(keys))
        for key in ("attn_implementation", "name_or_path", "_name_or_path"):
            self.official.pop(key, None)

    def to_json_file(self: PreTrainedConfig, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
        keys = copy.deepcopy(self.official)
        keys.setdefault("model_type", self.model_type)
        keys.setdefault("architectures", self.architectures)
        text, text_keys = self.get_text_config(), keys.get("llm_config", keys)
        if self.dtype is not None:
            keys.setdefault("dtype" if "dtype" in keys else "torch_dtype", None)
            for section in (keys, text_keys, keys.get("vision_config", {})):
                for name in {"torch_dtype", "dtype"} & set(section):
                    section[name] = str(self.dtype).removeprefix("torch.")
        for name in ("vocab_size", "tie_word_embeddings", "max_position_embeddings"):
            for section in (keys, text_keys):
                if name in section:
                    section[name] = getattr(text, name)
        if "factor" in text.rope_parameters:
            name = "rope_parameters" if "rope_parameters" in text_keys else "rope_scaling"
            scaling = {key: value for key, value in text.rope_parameters.items() if key != "rope_theta"}
            text_keys[name] = {**(text_keys.get(name) or {}), **scaling}
        if quantization := getattr(self, "quantization_config", None):
            keys["quantization_config"] = quantization if isinstance(quantization, dict) else quantization.to_dict()
        write_json(Path(json_file_path), keys)


def stored_shapes(folder: Path) -> Shapes:
    """The name and shape of every tensor in a checkpoint, sharded or not, from the files' headers."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        files = ["model.safetensors"]
    elif index.is_file():
        files = sorted(set(read_json(index)["weight_map"].values()))
    else:
        raise SetupError(f"{folder} has neither model.safetensors nor {index.name}. Download the weights again.")
    shapes = {}
    for file in files:
        try:
            with safe_open(folder / file, framework="pt") as stored:
                names = stored.keys()
                shapes.update({name: tuple(stored.get_slice(name).get_shape()) for name in names})
        except (OSError, SafetensorError) as error:
            raise SetupError(f"{folder / file} cannot be read ({error}). Download it again.") from error
    return shapes


def stored_tensors(folder: Path, prefix: str) -> dict[str, Tensor]:
    """The checkpoint's tensors whose names begin with `prefix`."""
    tensors = {}
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, framework="pt") as stored:
            names = stored.keys()
            tensors.update({name: stored.get_tensor(name) for name in names if name.startswith(prefix)})
    return tensors


def check_tensors(folder: Path, stored: Shapes, expected: Shapes, tied: Iterable[str]) -> None:
    """Refuse tensors that do not fit. transformers would start a missing tensor at random and ignore an unknown one."""
    faults = [f"{name} is missing" for name in expected if name not in stored and name not in tied]
    for name, shape in stored.items():
        if name in expected and shape != expected[name]:
            faults.append(f"{name} has shape {list(shape)}, not {list(expected[name])}")
        elif name not in expected and not name.endswith(_DERIVED):
            faults.append(f"{name} is not part of this model")
    refuse(folder, faults)


def refuse(folder: Path, faults: list[str]) -> None:
    """Raise a `SetupError` that lists `faults`, if there are any."""
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise SetupError(
            f"The tensors in {folder} do not fit its config.json: {'; '.join(faults[:8])}{more}. "
            "Download the checkpoint again, or check that it is the model you meant."
        )


def copy_companions(source: str, target: str | os.PathLike[str]) -> None:
    """Copy the files that belong beside the weights from the folder that a model was loaded from, if any."""
    if source:
        copy_files(Path(source), Path(target), COMPANIONS)


def copy_files(source: Path, target: Path, patterns: Iterable[str]) -> None:
    """Copy each file of `source` that matches one of the glob `patterns`."""
    if source.resolve() == target.resolve():
        return
    for pattern in patterns:
        for path in source.glob(pattern):
            if path.is_file():
                shutil.copyfile(path, target / path.name)
