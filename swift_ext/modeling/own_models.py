"""The base of models that transformers lacks: they load strictly, and save in the publisher's layout."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import ClassVar

import torch
from transformers import PreTrainedConfig

from swift_ext.modeling import checkpoint
from swift_ext.modeling.model import VisionLanguageModel


class OwnModel(VisionLanguageModel):
    """A model that swift_ext builds itself, with each module under the publisher's name for it."""

    renames: ClassVar[dict[str, str]] = {}
    """Other prefixes under which tensors may be stored, each with the official one."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_attention_backend = True
    _skip_keys_device_placement = ["past_key_values"]

    @classmethod
    def adapt_config(cls, config: PreTrainedConfig, folder: Path, stored: checkpoint.Shapes) -> None:
        """Add to `config` what only the checkpoint's other files say, such as which optional tensors it has."""

    @classmethod
    def from_pretrained(
        cls, path: str | os.PathLike[str], *, config: PreTrainedConfig | None = None, **keywords: object
    ) -> OwnModel:
        """Load from a local folder. A missing, misshapen or unknown tensor is an error."""
        folder = Path(path)
        config = cls.config_class.from_pretrained(folder) if config is None else copy.deepcopy(config)
        stored = checkpoint.stored_shapes(folder)
        for other, official in cls.renames.items():
            if not any(name.startswith(official) for name in stored):
                stored = {official + n[len(other) :] if n.startswith(other) else n: s for n, s in stored.items()}
                keywords["key_mapping"] = {f"^{other}".replace(".", r"\."): official}
        cls.adapt_config(config, folder, stored)
        if "quantization_config" not in config.official:
            with torch.device("meta"):
                outline = cls(copy.deepcopy(config))
            expected = {name: tuple(tensor.shape) for name, tensor in outline.state_dict().items()}
            checkpoint.check_tensors(folder, stored, expected, outline.all_tied_weights_keys)
        keywords.update(trust_remote_code=False, output_loading_info=True)
        # Only under ZeRO-3 does building the model draw random numbers, which would shift LoRA's initial values.
        with torch.random.fork_rng(devices=[]):
            model, report = super().from_pretrained(str(folder), config=config, **keywords)
        missing = set(report["missing_keys"]) - set(model.all_tied_weights_keys)
        checkpoint.refuse(folder, [f"{name} is missing" for name in sorted(missing)])
        model.freeze_unused()
        return model

    def save_pretrained(self, save_directory: str | os.PathLike[str], **keywords: object) -> None:
        """Save under the publisher's tensor names, with copies of its code and processor files."""
        super().save_pretrained(save_directory, **{**keywords, "save_original_format": False})
        if keywords.get("is_main_process", True):
            checkpoint.copy_companions(self.name_or_path, save_directory)
