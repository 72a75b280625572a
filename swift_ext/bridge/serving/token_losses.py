"""The loss of each supervised token of a dataset's rows, under a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import RowError, SetupError
from swift_ext.runner.adapters import switched
from swift_ext.runner.collate import LoadedRow, collate
from swift_ext.runner.logprobs import score_tokens, with_tower_outputs
from swift_ext.runner.media import MediaLoader, MediaStore
from swift_ext.runner.prompts import Prompt, in_batches


@dataclass(frozen=True)
class TokenLosses:
    """A sequence's supervised tokens, and the weighted loss of each."""

    ids: np.ndarray
    losses: np.ndarray


class LossMeasurer:
    """Encodes rows as training does, and runs one checkpoint over them."""

    def __init__(self, shared: SharedModel, member: CheckpointSettings) -> None:
        self.shared, self.member = shared, member
        self.template = copy.copy(shared.template)
        self.template.set_mode("train")

    def measure(self, rows: Sequence[RowOrError], batch_size: int) -> list[list[TokenLosses] | RowError]:
        """For each row, the losses of each of its pieces. Each row fails alone."""
        planned = [self._pieces(row) for row in rows]
        pieces = [piece for each in planned if isinstance(each, list) for piece in each]
        measured: dict[Prompt, TokenLosses | RowError] = {}
        with tqdm(desc="Measuring", total=len(pieces), unit="row", dynamic_ncols=True) as bar:
            for batch in in_batches(pieces, batch_size):
                measured.update(self._measure_batch(batch))
                bar.update(len(batch))

        def outcome(row: RowOrError, own: list[Prompt] | RowError) -> list[TokenLosses] | RowError:
            if isinstance(own, RowError):
                return own
            losses = []
            for piece in own:
                if isinstance(result := measured[piece], RowError):
                    return result.at(row.origin)
                losses.append(result)
            return losses

        return list(map(outcome, rows, planned))

    def _pieces(self, row: RowOrError) -> list[Prompt] | RowError:
        if row.error:
            return row.error
        try:
            pieces = [Prompt(example.sequences[0]) for example in self.template.examples(row.record)]
            # Hashing reads the files, so an unreadable one fails its row here.
            assert all(piece.key for piece in pieces)
        except RowError as error:
            return error.at(row.origin)
        return pieces

    @torch.inference_mode()
    def _measure_batch(self, pieces: Sequence[Prompt]) -> dict[Prompt, TokenLosses | RowError]:
        template, media = self.shared.template, MediaStore(MediaLoader(self.template.preparer))
        results: dict[Prompt, TokenLosses | RowError] = {}
        loaded = {}
        for piece in pieces:
            try:
                loaded[piece] = LoadedRow(piece.plan, media.load_row(piece.plan))
            except RowError as error:
                results[piece] = error
        if not loaded:
            return results
        batch = collate(list(loaded.values()), template.preparer, template.pad_id)
        ids, weights, rows = (batch["targets"][name].numpy() for name in ("ids", "weights", "rows"))
        model = self.shared.engine.model
        try:
            with switched(model, self.shared.adapter_name(self.member)):
                _, batch = template.pre_forward_hook(model, None, batch)
                logps = score_tokens(model, with_tower_outputs(batch, media.tower_outputs)).logps
        except torch.OutOfMemoryError as error:
            raise SetupError("The model runs out of memory. Lower --max_batch_size, or the media limits.") from error
        assert logps is not None
        losses = -logps.cpu().numpy() * weights
        for number, piece in enumerate(loaded):
            own = rows == number
            if np.isfinite(losses[own]).all():
                results[piece] = TokenLosses(ids[own], losses[own])
            else:
                results[piece] = RowError("non_finite_loss", "The row's loss is not finite.", "Try another dtype.")
        return results
