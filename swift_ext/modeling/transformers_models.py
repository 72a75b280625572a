"""The base of families on a class of transformers' own, whose modules, loading and saving stay transformers'."""

from __future__ import annotations

import functools
import inspect
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from swift_ext.modeling import checkpoint
from swift_ext.modeling.attention import route_attention
from swift_ext.modeling.model import GenerativeModel
from swift_ext.modeling.precision import Float32Frequencies
from swift_ext.modeling.vision.tower import Tower


class TransformersModel(GenerativeModel):
    """A mixin to put before transformers' class. Give the subclass that class's name, which checkpoints record.

    A batch from our collator takes the shared forward pass. Any other call, such as with the output of transformers'
    own processor, goes to transformers' `forward`.
    """

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        mix_in(self.tower, Tower)
        mix_in(self.get_decoder().rotary_emb, Float32Frequencies)
        route_attention(self.get_decoder())
        self.set_output_embeddings(self.get_output_embeddings())

    def __getattr__(self, name: str) -> Any:
        """Also find the vision modules of `self.model`, as ms-swift's tuners expect: peft's `model` is this object."""
        if f"model.{name}" in (self.tower_name, *self.projector_names):
            return getattr(self.model, name)
        return super().__getattr__(name)

    @classmethod
    def is_custom_code(cls) -> bool:
        """No: transformers renames a checkpoint's tensors only for classes that it takes for its own."""
        return False

    @functools.wraps(GenerativeModel.forward)
    def forward(self, *arguments: Any, **keywords: Any) -> ModelOutput:
        if keywords.get("media") is None and keywords.get("layout") is None:
            return super(GenerativeModel, self).forward(*arguments, **keywords)
        return super().forward(*arguments, **keywords)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Tensor]) -> None:
        """Let `generate` take the arguments of transformers' `forward` too."""
        theirs = inspect.signature(super(GenerativeModel, self).forward).parameters
        super()._validate_model_kwargs({name: value for name, value in model_kwargs.items() if name not in theirs})

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str], **keywords: object) -> TransformersModel:
        """Load from a local folder. A missing, misshapen or unknown tensor is an error."""
        folder = Path(path)
        if any(folder.glob("model*.safetensors*")):
            checkpoint.stored_shapes(folder)  # It names a file that is cut short.
        keywords.update(trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True)
        # Only under ZeRO-3 does building the model draw random numbers, which would shift LoRA's initial values.
        with torch.random.fork_rng(devices=[]):
            model, report = super().from_pretrained(str(folder), **keywords)
        missing = set(report["missing_keys"]) - set(model.all_tied_weights_keys)
        faults = [f"{name} is missing" for name in missing]
        faults += [f"{name} has shape {list(a)}, not {list(b)}" for name, a, b in report["mismatched_keys"]]
        faults += [f"{name} is not part of this model" for name in report["unexpected_keys"]]
        checkpoint.refuse(folder, sorted(faults))
        return model

    def save_pretrained(self, save_directory: str | os.PathLike[str], **keywords: object) -> None:
        """Save as transformers does, with copies of the checkpoint's processor files."""
        super().save_pretrained(save_directory, **keywords)
        if keywords.get("is_main_process", True):
            checkpoint.copy_companions(self.name_or_path, save_directory)


def mix_in(module: nn.Module, mixin: type) -> None:
    """Give a module that transformers has built the methods of `mixin`. Its class keeps its name."""
    original: type = type(module)
    module.__class__ = _mixed(mixin, original)


@functools.cache
def _mixed(mixin: type, original: type) -> type:
    return type(original.__name__, (mixin, original), {"__module__": original.__module__})
