"""The shape that every speed-up has: why it does not apply, and a switch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import ClassVar

from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLDecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextDecoderLayer

from swift_ext.swapping import swapped

TESTED_LAYERS = (
    LlamaDecoderLayer,
    Qwen3DecoderLayer,
    Qwen2_5_VLDecoderLayer,
    Qwen3VLTextDecoderLayer,
    Qwen3_5DecoderLayer,
)
"""Other classes are left alone. One that normalises `down_proj`'s output, as Gemma's do, would get wrong gradients."""


class Speedup(ABC):
    """A change to one model that makes training faster and leaves its gradients as they are."""

    name: ClassVar[str]
    """What the log calls it."""

    def __init__(self) -> None:
        self.is_on = False
        self._undo = ExitStack()

    def obstacle(self) -> str:
        """Why it does not apply to this model, or "" if it does."""
        return ""

    def switch_on(self) -> str:
        """Make the change, unless there is an obstacle. Returns the obstacle, or ""."""
        if self.is_on:
            return ""
        if obstacle := self.obstacle():
            return obstacle
        self._apply()
        self.is_on = True
        return ""

    def switch_off(self) -> None:
        """Put the model back on the plain path."""
        self._undo.close()
        self.is_on = False

    @abstractmethod
    def _apply(self) -> None:
        """Make each change through `_set`, or leave in `_undo` a way to take it back."""

    def _set(self, owner: object, name: str, value: object) -> None:
        """Give `owner` an attribute until the speed-up is switched off."""
        self._undo.enter_context(swapped(owner, name, value))


class LayerSpeedup(Speedup):
    """A speed-up that rewrites parts of a decoder's layers."""

    def __init__(self, decoder: PreTrainedModel) -> None:
        super().__init__()
        self.decoder = decoder

    def obstacle(self) -> str:
        if any(type(layer) not in TESTED_LAYERS for layer in self.decoder.layers):
            return "it was not tested on this decoder's layers"
        return ""

    @abstractmethod
    def exercise(self, hidden: Tensor) -> Tensor:
        """Its operators on `[tokens, hidden]`, or while it is off the plain ones. No module of the model is called."""


def is_stock(module: object, kind: type) -> bool:
    """Whether `module` is just a `kind`. One spread over devices has a `forward` of its own, which moves its inputs."""
    return type(module) is kind and "forward" not in vars(module)
