"""The vision stage: from a batch's media to its input embeddings, for every family, in training and generation.

The rule of equal calls: in each training pass, every rank calls each vision module as often and in the same
order, whatever media it holds. ZeRO gathers weights and reduces gradients module by module, so ranks that
differ wait for each other for ever.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from swift_ext.geometry.plan import MediaPlan
from swift_ext.modeling.caches.features import FeatureCache
from swift_ext.modeling.devices import send
from swift_ext.modeling.inputs import MediaBatch, MediaItem
from swift_ext.modeling.vision.encoder import VisionEncoder

MediaName = str | MediaPlan
"""Equal for equal media: its key, where the loader has hashed it, and else its plan."""


class VisionStage:
    """One model's stage: the dummy image, the caches, the buckets and the scatter. Its encoder does the computing."""

    def __init__(self) -> None:
        self.store: FeatureCache | None = None
        """Where the tower's or the projectors' outputs are written for later epochs and runs. Loaders read it."""
        self.patches = 0
        """Real patches through the tower so far."""
        self.batch_patches = 0
        """The patches of the latest batch's media."""
        self.padding = 0
        """Patches added to fill buckets so far."""
        self.buckets: tuple[int, ...] = ()
        """The sizes that the tower's input is padded to, if any."""
        self.most_patches: int | None = None
        """About the most that one call of the tower takes, where memory is short."""
        self.call_tower: Callable[..., Tensor] = _call_tower
        self._dummy_in_graph = False
        self._guarded: set[int] = set()

    def embed(
        self,
        encoder: VisionEncoder,
        embed_tokens: nn.Module,
        input_ids: Tensor,
        media: MediaBatch,
        pixel_values: Tensor | None = None,
        tower_features: Tensor | None = None,
        *,
        start: int = 0,
        all_ranks_calling: bool = False,
    ) -> tuple[Tensor, dict[str, object]]:
        """The embeddings of `input_ids` with features in place of pad tokens, and the decoder's other inputs.

        The ids begin at column `start` of the batch. `all_ranks_calling` holds in training and evaluation.
        """
        end = start + input_ids.shape[1]
        if any(item.span.start < border < item.span.end for item in media.items for border in (start, end)):
            raise ValueError(f"Tokens {start} to {end} hold only part of an image or clip. Pass its span whole.")
        items = _unpack(encoder, media, pixel_values, tower_features)
        wanted = [(item, data) for item, data in items if start <= item.span.start < end]
        self.batch_patches = sum(item.span.media.patches for item, _ in wanted)
        embeds = embed_tokens(input_ids)
        if not wanted and (start or not self.needs_dummy(encoder, all_ranks_calling)):
            self._dummy_in_graph = False
            return embeds, {}

        projected = self._with_stored(encoder, media, wanted, all_ranks_calling)
        projected = [each.to(embeds.device, embeds.dtype) for each in projected]
        mask = torch.zeros(media.rows, end - start, dtype=torch.bool)
        for item, _ in wanted:
            for first, last, _ in item.span.runs():
                mask[item.row, first - start : last - start] = True
        if (copies := len(input_ids) // media.rows) > 1:
            counts = mask.sum(1).tolist()
            projected = [torch.cat([row.repeat(copies, 1) for row in each.split(counts)]) for each in projected]
            mask = mask.repeat_interleave(copies, dim=0)
        mask = send(mask, embeds.device)
        features, *later = projected
        exact = all_ranks_calling and not media.sampled
        _check_counts(input_ids.to(mask.device), mask, len(features), media.pad_ids, exact)
        return embeds.masked_scatter(mask[..., None], features), encoder.decoder_inputs(mask, later)

    def needs_dummy(self, encoder: VisionEncoder, all_ranks_calling: bool) -> bool:
        """Whether a batch without media must still run the tower and the projectors.

        A process on its own may skip them, unless they learn: an optimiser treats no gradient and a zero
        gradient differently, and would part from what several ranks compute.
        """
        if not all_ranks_calling:
            return False
        return _ranks() > 1 or (torch.is_grad_enabled() and any(True for _ in encoder.trainable_parameters()))

    def _with_stored(
        self,
        encoder: VisionEncoder,
        media: MediaBatch,
        wanted: list[tuple[MediaItem, Tensor | None]],
        all_ranks_calling: bool,
    ) -> list[Tensor]:
        """What the encoder projects for `wanted`, of which some may bring the projectors' stored output along."""
        missing = [(item, data) for item, data in wanted if item.projected is None]
        if len(missing) == len(wanted):
            return self._encode_images(encoder, media, wanted, all_ranks_calling)
        computed: Iterator[Tensor] = iter(())
        if missing or self.needs_dummy(encoder, all_ranks_calling):
            computed = iter(_by_item(self._encode_images(encoder, media, missing, all_ranks_calling), missing))
        device = next(encoder.projectors[0].parameters()).device
        parts = [next(computed) if item.projected is None else item.projected for item, _ in wanted]
        return list(torch.cat([send(part, device) for part in parts], 1))

    def _encode_images(
        self,
        encoder: VisionEncoder,
        media: MediaBatch,
        wanted: list[tuple[MediaItem, Tensor | None]],
        all_ranks_calling: bool,
    ) -> list[Tensor]:
        """What the encoder projects for `wanted`. With none wanted each is empty, but tied to the dummy's graph."""
        device = next(encoder.tower.parameters()).device
        lent = {} if media.tower_outputs is None else media.tower_outputs
        # Equal media gets one run of the tower, even where its rows share no prefix.
        names = [item.key or item.span.media for item, _ in wanted]
        outputs: dict[MediaName, Tensor] = {}
        unseen: dict[MediaName, tuple[MediaPlan, Tensor]] = {}
        for name, (item, data) in zip(names, wanted, strict=True):
            if item.key in lent:
                outputs[name] = lent[item.key]
            elif data is None:
                raise ValueError(f"The batch holds neither pixels nor features of {item.span.media.sources[0].name}.")
            elif item.payload == "features":
                outputs[name] = data
            else:
                unseen[name] = item.span.media, data

        keyed: dict[str, Tensor] = {}
        if unseen:
            fresh = self._run_unseen(encoder, unseen, all_ranks_calling)
            outputs.update(fresh)
            keyed = {name: features for name, features in fresh.items() if isinstance(name, str)}
            lent.update(keyed)
        elif not wanted or self.needs_dummy(encoder, all_ranks_calling):
            blank = send(encoder.blank(media.dummy), device)
            dummy_output = self._run_tower(encoder, blank, [media.dummy], all_ranks_calling)

        self._guard_gradients(encoder, dummy=not wanted)
        if not wanted:
            return [each[:0] for each in encoder.project(dummy_output, [media.dummy])]
        features = torch.cat([send(outputs[name], device) for name in names])
        projected = encoder.project(features, [item.span.media for item, _ in wanted])
        if self.store is not None and keyed:
            if self.store.projectors:
                by_name = dict(zip(names, _by_item(projected, wanted), strict=True))
                keyed = {name: by_name[name] for name in keyed}
            self.store.put(keyed)
        return projected

    def _run_unseen(
        self, encoder: VisionEncoder, unseen: dict[MediaName, tuple[MediaPlan, Tensor]], all_ranks_calling: bool
    ) -> dict[MediaName, Tensor]:
        """The tower's output for each plan and its pixels."""
        plans, pixels = zip(*unseen.values(), strict=True)
        output = self._run_tower(encoder, torch.cat(pixels), plans, all_ranks_calling)
        return dict(zip(unseen, output.split([plan.patches for plan in plans]), strict=True))

    def _run_tower(
        self,
        encoder: VisionEncoder,
        pixels: Tensor,
        plans: Sequence[MediaPlan],
        all_ranks_calling: bool,
    ) -> Tensor:
        parts = encoder.parts([grid for plan in plans for grid in plan.grids], self.most_patches)
        buckets, calls = self.buckets, []
        for grids, own in zip(parts, pixels.split([*map(encoder.pixel_count, parts)]), strict=True):
            calls += encoder.calls(own, grids, buckets)
        if all_ranks_calling and _ranks() > 1 and (self.most_patches or (buckets and not encoder.one_call)):
            count = torch.tensor(len(calls), device=pixels.device)
            dist.all_reduce(count, dist.ReduceOp.MAX)
            idle = replace(calls[-1], patches=0, padding=calls[-1].patches + calls[-1].padding)
            calls += [idle] * (int(count) - len(calls))
        outputs = []
        with torch.set_grad_enabled(torch.is_grad_enabled() and encoder.tower_is_trainable()):
            for call in calls:
                too_large = buckets and not call.static and not torch.compiler.is_compiling()
                with torch.compiler.set_stance("force_eager") if too_large else nullcontext():
                    outputs.append(self.call_tower(encoder, *call.arguments)[: call.patches])
                self.patches += call.patches
                self.padding += call.padding
        # On CUDA, autocast makes a closing norm return float32, which would double what the caches hold.
        features, dtype = torch.cat(outputs), next(encoder.tower.parameters()).dtype
        return features.to(dtype) if dtype.is_floating_point and dtype.itemsize < features.itemsize else features

    def _guard_gradients(self, encoder: VisionEncoder, dummy: bool) -> None:
        """Keep the dummy's gradients at zero. They are zero times its activations, so NaN where those overflowed."""
        if not torch.is_grad_enabled():
            return
        self._dummy_in_graph = dummy
        if not dummy:
            return
        for parameter in encoder.trainable_parameters():
            if id(parameter) not in self._guarded:
                parameter.register_hook(self._without_overflow)
                self._guarded.add(id(parameter))

    def _without_overflow(self, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0.0, 0.0, 0.0) if self._dummy_in_graph else gradient


def _by_item(projected: list[Tensor], items: list[tuple[MediaItem, Tensor | None]]) -> Sequence[Tensor]:
    """Each item's part of the projectors' output, `[n, tokens, hidden]`."""
    return torch.stack(projected).split([item.span.media.tokens for item, _ in items], 1) if items else ()


def _call_tower(encoder: VisionEncoder, *arguments: Tensor) -> Tensor:
    return encoder.run_tower(*arguments)


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _unpack(
    encoder: VisionEncoder, media: MediaBatch, pixel_values: Tensor | None, tower_features: Tensor | None
) -> list[tuple[MediaItem, Tensor | None]]:
    """Each item with its own part of the batch's pixels or stored features."""
    parts = {}
    for payload, tensor in (("pixels", pixel_values), ("features", tower_features)):
        plans = [item.span.media for item in media.items if item.payload == payload]
        sizes = [encoder.pixel_count(plan.grids) if payload == "pixels" else plan.patches for plan in plans]
        if sum(sizes) != (count := 0 if tensor is None else len(tensor)):
            raise ValueError(
                f"The batch's pad tokens stand for {sum(sizes)} entries of {payload}, but it holds {count}. "
                "Pass the collator's output on unchanged."
            )
        parts[payload] = iter(() if tensor is None else tensor.split(sizes))
    return [(item, next(parts[item.payload]) if item.payload in parts else None) for item in media.items]


def _check_counts(input_ids: Tensor, mask: Tensor, features: int, pad_ids: Sequence[int], exact: bool) -> None:
    """One read from the device for the whole batch. A generated reply may hold pad tokens, which are text."""
    is_pad = torch.stack([input_ids == pad for pad in pad_ids]).any(0)
    everywhere, in_place = torch.stack([is_pad.sum(), (is_pad & mask).sum()]).tolist()
    if in_place != features or (exact and everywhere != features):
        raise ValueError(
            f"The batch has {everywhere} pad tokens, {in_place} of them where media was planned, but the tower "
            f"gave {features} features. Pass the collator's output on unchanged."
        )
