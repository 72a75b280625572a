"""Takes a step again when it has run out of memory, and otherwise says which rows did and what to do."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from swift_ext.errors import Origin, SetupError
from swift_ext.training.steps import listed

logger = logging.getLogger("swift_ext")

REMEDY = (
    "Lower --per_device_train_batch_size, --packing_length or the media limits. "
    "`swift-ext check` with --gpu_memory names the smallest change that fits."
)


@dataclass(frozen=True)
class _Pass:
    """One batch's forward and backward pass, and the random state that it began with."""

    run: Callable[[], Tensor]
    host_state: Tensor
    device_states: list[Tensor]


class StepRetry:
    """Remembers the passes of the optimiser step under way.

    A backward pass that fails has added part of its gradients to those of earlier batches, so all are taken again.
    """

    def __init__(
        self, start_over: Callable[[int], None], saving_nothing: Callable[[bool], AbstractContextManager]
    ) -> None:
        """`start_over` drops what that many batches have added up.

        Within `saving_nothing`, all is recomputed. Its argument says whether to treat the batches as long rows too.
        """
        self.start_over, self.saving_nothing = start_over, saving_nothing
        self._passes: list[_Pass] = []
        self._done = 0

    def begin_step(self) -> None:
        self._passes.clear()

    def remember(self, run: Callable[[], Tensor]) -> None:
        """Note how to repeat the pass that is about to begin."""
        on_cards = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._passes.append(_Pass(run, torch.get_rng_state(), on_cards))

    def attempt(self, run: Callable[[], Tensor], origins: Sequence[Origin], obstacle: str) -> Tensor:
        """The loss of `run`. `obstacle` says why a second attempt is of no use, if it is."""
        earlier = len(self._passes)
        if (loss := _unless_out_of_memory(run)) is not None:
            return loss
        batch = f"The batch of {listed(origins)}" if origins else "A batch"
        if len(self._passes) == earlier:
            raise SetupError(f"{batch} ran out of memory before its forward pass. {REMEDY}")
        if obstacle:
            raise SetupError(f"{batch} ran out of memory. {obstacle} {REMEDY}")
        self._done = earlier
        for as_long_row, how in ((False, "with every layer recomputed"), (True, "as a long row")):
            logger.warning("%s ran out of memory. Its step is taken again, %s.", batch, how)
            self.start_over(self._done)
            # The failed pass's tensors are held by cycles of frames.
            gc.collect()
            torch.cuda.empty_cache()
            with self.saving_nothing(as_long_row):
                if (loss := _unless_out_of_memory(self._repeat)) is not None:
                    return loss
        raise SetupError(f"{batch} ran out of memory, even with every layer recomputed. {REMEDY}")

    def _repeat(self) -> Tensor:
        self._done = 0
        for each in self._passes:
            torch.set_rng_state(each.host_state)
            torch.cuda.set_rng_state_all(each.device_states)
            loss = each.run()
            self._done += 1
        return loss


def _unless_out_of_memory(run: Callable[[], Tensor]) -> Tensor | None:
    try:
        return run()
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        logger.warning("%s", str(error).partition("\n")[0])
        return None
