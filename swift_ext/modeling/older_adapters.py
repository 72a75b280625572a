"""Opens adapters from transformers 4, whose Qwen models kept the decoder in `model` and the tower beside it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME, load_peft_weights
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from swift_ext.errors import SetupError
from swift_ext.json_files import read_json, write_json
from swift_ext.modeling import checkpoint
from swift_ext.modeling.model import VisionLanguageModel

PREFIX = "base_model.model."


@contextmanager
def with_current_names(model: VisionLanguageModel, folder: Path) -> Iterator[Path]:
    """`folder`, or where its tensors have the older names, a temporary copy with the names that `model` has."""
    names = [name.removeprefix(PREFIX) for name in _tensor_names(folder)]
    if all(_current(model, name) == name for name in names):
        yield folder
        return
    config = read_json(folder / CONFIG_NAME)
    # A pattern that was written for the older names may now match other modules. The tensors say which were meant.
    config["target_modules"] = sorted({_current(model, name).split(".lora_")[0] for name in names if ".lora_" in name})
    config.update(exclude_modules=None, layers_to_transform=None, layers_pattern=None)
    if config.get("modules_to_save"):
        config["modules_to_save"] = [_current(model, name) for name in config["modules_to_save"]]
    for key in {"rank_pattern", "alpha_pattern"} & config.keys():
        config[key] = {_current(model, name): value for name, value in (config[key] or {}).items()}
    stored = load_peft_weights(str(folder), device="cpu")
    tensors = {PREFIX + _current(model, name.removeprefix(PREFIX)): each.clone() for name, each in stored.items()}
    with tempfile.TemporaryDirectory() as copy:
        checkpoint.copy_files(folder, Path(copy), ["additional_config.json"])
        write_json(Path(copy, CONFIG_NAME), config)
        save_file(tensors, Path(copy, SAFETENSORS_WEIGHTS_NAME))
        yield Path(copy)


def _tensor_names(folder: Path) -> list[str]:
    if (folder / SAFETENSORS_WEIGHTS_NAME).is_file():
        try:
            with safe_open(folder / SAFETENSORS_WEIGHTS_NAME, framework="pt") as stored:
                return list(stored.keys())
        except (OSError, SafetensorError) as error:
            detail = f"{folder / SAFETENSORS_WEIGHTS_NAME} cannot be read ({error})."
            raise SetupError(f"{detail} Copy the adapter again.") from error
    return list(load_peft_weights(str(folder), device="cpu")) if (folder / WEIGHTS_NAME).is_file() else []


def _current(model: VisionLanguageModel, name: str) -> str:
    """What the module or tensor that transformers 4 called `name` is called now."""
    first, _, rest = name.partition(".")
    if model.tower_name == f"model.{first}":
        return f"model.{name}"
    in_decoder = rest.partition(".")[0] in ("layers", "embed_tokens", "norm")
    return f"{model.decoder_name}.{rest}" if first == "model" and in_decoder else name
