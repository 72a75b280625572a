"""Takes the media's features from a model's decoder, and puts them back in a later call that has no pixels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swift_ext.errors import SetupError


class _Reached(Exception):
    """Ends a forward pass at the decoder's door."""

    def __init__(self, embeds: Tensor) -> None:
        self.embeds = embeds


def decoder_input(decoder: nn.Module, forward: Callable[[], object]) -> Tensor:
    """The embeddings that `forward` hands to `decoder`, which does not run."""

    def stop(_: nn.Module, __: object, keywords: dict[str, Any]) -> None:
        raise _Reached(keywords["inputs_embeds"])

    try:
        with decoder.register_forward_pre_hook(stop, with_kwargs=True):
            forward()
    except _Reached as reached:
        return reached.embeds
    raise ValueError("the model does not call its decoder as a module")


@contextmanager
def placed(decoder: nn.Module, is_pad: Tensor, features: Tensor) -> Iterator[None]:
    """Within the block, `features` replace the embeddings that `is_pad`, `[rows, length]`, marks.

    Generation may repeat the rows and add to them. Its later steps hold only new tokens, and are left alone.
    """
    by_row, calls = features.split(is_pad.sum(1).tolist()), list[int]()

    def put(_: nn.Module, arguments: object, keywords: dict[str, Any]) -> tuple[object, dict[str, Any]] | None:
        embeds = keywords["inputs_embeds"]
        copies, added = len(embeds) // len(is_pad), embeds.shape[1] - is_pad.shape[1]
        if added < 0 and not calls:
            raise SetupError(
                "The model gets its prompt in pieces, so it cannot take stored features. Prefill it whole."
            )
        if added < 0:
            return None
        calls.append(added)
        mask = F.pad(is_pad, (0, added)).repeat_interleave(copies, 0).to(embeds.device)
        repeated = torch.cat([own for own in by_row for _ in range(copies)]).to(embeds)
        return arguments, {**keywords, "inputs_embeds": embeds.masked_scatter(mask[..., None], repeated)}

    with decoder.register_forward_pre_hook(put, with_kwargs=True):
        yield
