"""The vision stage: from a batch's media to its input embeddings, for every family, in training and generation.

The rule of equal calls: in each training pass, every rank calls each vision module as often and in the same
order, whatever media it holds. ZeRO gathers weights and reduces gradients module by module, so ranks that
differ wait for each other for ever.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from swift_ext.geometry.plan import Grid
from swift_ext.modeling.inputs import MediaBatch, MediaItem


class FeatureStore(Protocol):
    """Keeps tower outputs, `[patches, width]` for each image or clip."""

    def get(self, key: str) -> Tensor | None: ...

    def put(self, features: dict[str, Tensor]) -> None: ...


class VisionStage:
    """One model's stage. It owns no weights: it calls the model's `tower` and `projector`."""

    def __init__(self) -> None:
        self.store: FeatureStore | None = None
        self.patches = 0
        """Real patches through the tower so far."""
        self.padding = 0
        """Patches added to fill buckets so far."""
        self._dummy_in_graph = False
        self._guarded: set[int] = set()

    def embed(
        self,
        model: Any,
        input_ids: Tensor,
        media: MediaBatch,
        pixel_values: Tensor | None = None,
        tower_features: Tensor | None = None,
        *,
        start: int = 0,
        all_ranks_calling: bool = False,
    ) -> Tensor:
        """Embed `input_ids`, which begin at column `start` of the batch, with features in place of pad tokens.

        `all_ranks_calling` says that every rank is making this same call, as in training and evaluation.
        """
        end = start + input_ids.shape[1]
        if any(item.span.start < border < item.span.end for item in media.items for border in (start, end)):
            raise ValueError(f"Tokens {start} to {end} hold only part of an image or clip. Pass its span whole.")
        payload = _unpack(model.tower, media, pixel_values, tower_features)
        wanted = [(item, data) for item, data in payload if start <= item.span.start < end]
        embeds = model.get_input_embeddings()(input_ids)
        if not wanted and (start or not self.needs_dummy(model, all_ranks_calling)):
            self._dummy_in_graph = False
            return embeds

        features = self._project(model, media, wanted, all_ranks_calling).to(embeds.device, embeds.dtype)
        mask = torch.zeros(media.rows, end - start, dtype=torch.bool)
        for item, _ in wanted:
            for first, last, _ in item.span.runs():
                mask[item.row, first - start : last - start] = True
        if (copies := len(input_ids) // media.rows) > 1:
            features = torch.cat([part.repeat(copies, 1) for part in features.split(mask.sum(1).tolist())])
            mask = mask.repeat_interleave(copies, dim=0)
        mask = mask.to(embeds.device, non_blocking=True)
        _check_counts(input_ids.to(mask.device), mask, len(features), media.pad_ids, exact=all_ranks_calling)
        return embeds.masked_scatter(mask[..., None], features)

    def needs_dummy(self, model: Any, all_ranks_calling: bool) -> bool:
        """Whether a batch without media must still run the tower and the projector.

        A process on its own may skip them, unless they learn: an optimiser treats no gradient and a zero
        gradient differently, and would part from what several ranks compute.
        """
        return all_ranks_calling and (_ranks() > 1 or _learns(model.tower) or _learns(model.projector))

    def _project(
        self, model: Any, media: MediaBatch, wanted: list[tuple[MediaItem, Tensor | None]], all_ranks_calling: bool
    ) -> Tensor:
        """`[tokens, hidden]` for `wanted`. With none wanted it is empty, but tied to the dummy's graph."""
        device = next(model.tower.parameters()).device
        found = [self._stored(item, data) for item, data in wanted]
        fresh = [index for index, features in enumerate(found) if features is None]
        plans = [wanted[index][0].span.media for index in fresh]
        if fresh:
            given = zip((wanted[index][1] for index in fresh), plans, strict=True)
            pixels = torch.cat([media.decode(plan).to(device) if data is None else data for data, plan in given])
            output = self._run_tower(
                model, pixels, [grid for plan in plans for grid in plan.grids], media, all_ranks_calling
            )
            for index, features in zip(fresh, output.split([plan.patches for plan in plans]), strict=True):
                found[index] = features
            if self.store is not None:
                self.store.put({key: found[i] for i in fresh if (key := wanted[i][0].key)})  # type: ignore[misc]
        elif not wanted or self.needs_dummy(model, all_ranks_calling):
            blank = media.decode(media.dummy).to(device, non_blocking=True)
            output = self._run_tower(model, blank, media.dummy.grids, media, all_ranks_calling)
            found = found or [output]
        self._guard_gradients(model, dummy=not wanted)

        plans = [item.span.media for item, _ in wanted] or [media.dummy]
        patches = torch.cat([each.to(device, non_blocking=True) for each in found if each is not None])
        windows = _window_index([grid for plan in plans for grid in plan.grids], plans[0].merge, model.column_major)
        grouped = patches.index_select(0, windows.to(patches.device, non_blocking=True))
        tokens = model.projector(grouped.view(-1, plans[0].merge ** 2 * patches.shape[1]).to(model.projector_dtype))
        return tokens if wanted else tokens[:0]

    def _stored(self, item: MediaItem, data: Tensor | None) -> Tensor | None:
        if item.payload == "nothing" and item.key and self.store is not None:
            return self.store.get(item.key)
        return data if item.payload == "features" else None

    def _run_tower(
        self, model: Any, pixels: Tensor, grids: Sequence[Grid], media: MediaBatch, all_ranks_calling: bool
    ) -> Tensor:
        tower = model.tower
        calls = tower.calls(pixels, grids, media.buckets)
        if all_ranks_calling and _ranks() > 1 and media.buckets and not tower.one_call:
            count = torch.tensor(len(calls), device=model.get_input_embeddings().weight.device)
            dist.all_reduce(count, dist.ReduceOp.MAX)
            calls = tower.calls(pixels, grids, media.buckets, least=int(count))
        outputs = []
        with torch.set_grad_enabled(_learns(tower)):
            for call in calls:
                too_large = media.buckets and not call.static and not torch.compiler.is_compiling()
                with torch.compiler.set_stance("force_eager") if too_large else nullcontext():
                    outputs.append(tower(*call.arguments)[: call.patches])
                self.patches += call.patches
                self.padding += call.padding
        return torch.cat(outputs)

    def _guard_gradients(self, model: Any, dummy: bool) -> None:
        """The dummy's gradients are zero times its activations, which is NaN where those overflowed."""
        if not torch.is_grad_enabled():
            return
        self._dummy_in_graph = dummy
        if not dummy:
            return
        for module in (model.tower, model.projector):
            for parameter in module.parameters():
                if parameter.requires_grad and id(parameter) not in self._guarded:
                    parameter.register_hook(self._without_overflow)
                    self._guarded.add(id(parameter))

    def _without_overflow(self, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0.0, 0.0, 0.0) if self._dummy_in_graph else gradient


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _learns(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())


def _unpack(
    tower: Any, media: MediaBatch, pixel_values: Tensor | None, tower_features: Tensor | None
) -> list[tuple[MediaItem, Tensor | None]]:
    """Each item with its own part of the batch's pixels or stored features."""
    parts = {}
    for payload, tensor in (("pixels", pixel_values), ("features", tower_features)):
        plans = [item.span.media for item in media.items if item.payload == payload]
        sizes = [tower.pixel_count(plan.grids) if payload == "pixels" else plan.patches for plan in plans]
        if sum(sizes) != (count := 0 if tensor is None else len(tensor)):
            raise ValueError(
                f"The batch's pad tokens stand for {sum(sizes)} entries of {payload}, but it holds {count}. "
                "Pass the collator's output on unchanged."
            )
        parts[payload] = iter(() if tensor is None else tensor.split(sizes))
    return [(item, None if item.payload == "nothing" else next(parts[item.payload])) for item in media.items]


def _window_index(grids: Sequence[Grid], merge: int, column_major: bool) -> Tensor:
    """The patches of each merge window, one window after another."""
    order = (0, 3, 1, 2, 4) if column_major else (0, 1, 3, 2, 4)
    parts, done = [], 0
    for grid in grids:
        patches = torch.arange(done, done + grid.patches)
        parts.append(patches.view(grid.frames, grid.rows // merge, merge, -1, merge).permute(order).flatten())
        done += grid.patches
    return torch.cat(parts)


def _check_counts(input_ids: Tensor, mask: Tensor, features: int, pad_ids: Sequence[int], exact: bool) -> None:
    """One read from the device for the whole batch. A generated reply may hold pad tokens, which are text."""
    is_pad = torch.stack([input_ids == pad for pad in pad_ids]).any(0)
    everywhere, in_place = torch.stack([is_pad.sum(), (is_pad & mask).sum()]).tolist()
    if in_place != features or (exact and everywhere != features):
        raise ValueError(
            f"The batch has {everywhere} pad tokens, {in_place} of them where media was planned, but the tower "
            f"gave {features} features. Pass the collator's output on unchanged."
        )
