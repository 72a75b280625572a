"""Ends the backward pass at the first layer that learns.

For gradient checkpointing, ms-swift has the embeddings ask for a gradient, which then passes through every layer.
"""

from __future__ import annotations

from contextlib import ExitStack
from itertools import takewhile
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.modeling.speedups.speedup import Speedup
from swift_ext.swapping import swapped


def frozen_layers(model: VisionLanguageModel) -> int:
    """How many of the decoder's first layers come before every weight that learns."""
    decoder = model.get_decoder()
    count = len(list(takewhile(lambda layer: not _learning(layer), decoder.layers)))
    if not count:
        return 0
    # A head may share its weight with the embeddings.
    later = _learning(decoder.layers, decoder.norm, model.get_output_embeddings())
    return 0 if _learning(model) - later or _learning(model.get_input_embeddings()) else count


def _learning(*modules: nn.Module | None) -> set[nn.Parameter]:
    return {each for module in modules if module is not None for each in module.parameters() if each.requires_grad}


class FrozenLayers(Speedup):
    """Runs them without a graph. They are counted for each pass, since LISA changes which layers learn."""

    name = "Sparing frozen layers the backward pass"

    def __init__(self, model: VisionLanguageModel) -> None:
        super().__init__()
        self.model, self._for_this_pass = model, ExitStack()

    def _apply(self) -> None:
        decoder = self.model.get_decoder()
        self._undo.enter_context(decoder.register_forward_pre_hook(self._begin, with_kwargs=True))
        self._undo.enter_context(
            decoder.register_forward_hook(lambda *_: self._for_this_pass.close(), always_call=True)
        )

    def _begin(self, decoder: PreTrainedModel, _: object, keywords: dict[str, Any]) -> None:
        embeds = keywords.get("inputs_embeds")
        if (
            embeds is None
            or not (decoder.training and embeds.requires_grad)
            or not (count := frozen_layers(self.model))
        ):
            return
        keywords["inputs_embeds"] = embeds.detach()
        for layer in decoder.layers[:count]:
            self._for_this_pass.enter_context(swapped(layer, "gradient_checkpointing", False))
        # A reentrant checkpoint finds the next layer's weights only through an input that asks for a gradient.
        hook = decoder.layers[count - 1].register_forward_hook(lambda _, __, hidden: hidden.requires_grad_())
        self._for_this_pass.enter_context(hook)
