"""From planned rows to one batch, padded or packed. All the integer work happens here, in the loader."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from swift_ext.families.auto.prepare import AutoPreparer
from swift_ext.families.spec import Preparer
from swift_ext.geometry.plan import IGNORE, RowPlan
from swift_ext.geometry.segments import Segment, prefix_tree
from swift_ext.modeling.inputs import BatchLayout, MediaBatch, MediaItem, ProcessedItem
from swift_ext.runner.media import Loaded
from swift_ext.runner.prefixes import Tokens, common_start

Batch = dict[str, Any]
"""A model's keyword arguments."""
Way = Literal["shared", "packed", "padded"]
"""How a batch holds its rows: in prefix trees, whole and end to end, or side by side."""

TENSOR_NAMES = {"pixels": "pixel_values", "features": "tower_features"}


@dataclass(frozen=True)
class LoadedRow:
    """A sequence with its media."""

    plan: RowPlan
    loaded: Sequence[Loaded]
    """One for each span."""
    shared: int = 0
    """In a pack: how many tokens it begins with in common with the row before."""


def share_start(rows: Sequence[LoadedRow]) -> list[LoadedRow]:
    """Replies to one prompt, for a pack that computes their common start once. Their media get their keys."""
    tokens = [Tokens.of(row.plan) for row in rows]
    start = common_start(tokens)
    sharing = []
    for place, row in enumerate(rows):
        keyed = [replace(loaded, key=span.key) for loaded, span in zip(row.loaded, tokens[place].spans, strict=True)]
        sharing.append(LoadedRow(row.plan, keyed, start if place else 0))
    return sharing


def unshared(rows: Sequence[LoadedRow]) -> list[LoadedRow]:
    """The rows whole. Each takes the media of its shared prefix from the row before."""
    whole: list[LoadedRow] = []
    for row in rows:
        count = sum(span.start < row.shared for span in row.plan.spans)
        inherited = whole[-1].loaded[:count] if count else ()
        whole.append(LoadedRow(row.plan, [*inherited, *row.loaded[count:]]))
    return whole


def on_device(batch: Batch, device: torch.device) -> Batch:
    """The batch with its tensors on `device`."""
    moved = {}
    for name, value in batch.items():
        if isinstance(value, dict):
            value = on_device(value, device)
        moved[name] = value.to(device) if isinstance(value, Tensor) else value
    return moved


@dataclass(frozen=True)
class _Placed:
    """A row whose own tokens, those from `row.shared` on, lie at `start` of the flattened batch."""

    row: LoadedRow
    start: int


def collate(
    rows: Sequence[LoadedRow],
    preparer: Preparer,
    pad_id: int,
    *,
    packed: bool = False,
    pad_left: bool = False,
    pad_to: int = 0,
) -> Batch:
    """The model's keyword arguments. Every row has the positions it would have alone."""
    width = sum(len(row.plan) - row.shared for row in rows) if packed else max(pad_to, *(len(r.plan) for r in rows))
    height = 1 if packed else len(rows)
    placed, segments, last_segments = _pack(rows) if packed else _pad(rows, width, pad_left)

    def fill(values: Sequence[ArrayLike | None], empty: float, dtype: type[np.number]) -> Tensor:
        """Each row's values, `[..., length]`, in their slots: `[..., height, width]`."""
        arrays = [np.asarray(each, dtype=dtype) for each in values]
        flat = np.full((*arrays[0].shape[:-1], height * width), empty, dtype=dtype)
        for place, array in zip(placed, arrays, strict=True):
            own = array[..., place.row.shared :]
            flat[..., place.start : place.start + own.shape[-1]] = own
        return torch.from_numpy(flat).unflatten(-1, (height, width))

    plans = [row.plan for row in rows]
    tokens = sum(map(len, plans))
    batch: Batch = {
        "input_ids": fill([plan.ids for plan in plans], pad_id, np.int64),
        "position_ids": fill([preparer.positions(plan) for plan in plans], 0, np.int64).squeeze(0),
        "layout": BatchLayout(segments, last_segments, packed, tokens, 0 if packed else height * width - tokens),
    }
    if packed:
        batch["text_position_ids"] = fill([np.arange(len(plan)) for plan in plans], 0, np.int64)
    else:
        batch["attention_mask"] = fill([np.ones(len(plan)) for plan in plans], 0, np.int64)
    if all(plan.labels is not None for plan in plans):
        batch["labels"] = fill([plan.labels for plan in plans], IGNORE, np.int64)
        batch["targets"] = _targets(placed)
        if any(plan.weights is not None for plan in plans):
            batch["loss_scale"] = fill([_weights(plan) for plan in plans], 0, np.float32)
    return {**batch, **_media(placed, preparer, height, width)}


def _pad(
    rows: Sequence[LoadedRow], width: int, left: bool
) -> tuple[list[_Placed], tuple[Segment, ...], tuple[int, ...]]:
    placed, last_segments = [], []
    segments: list[Segment] = []
    for index, row in enumerate(rows):
        gap = width - len(row.plan)
        padding = [Segment(gap)] if gap else []
        placed.append(_Placed(row, index * width + gap * left))
        last_segments.append(len(segments) + len(padding) * left)
        segments += [*padding, Segment(len(row.plan))] if left else [Segment(len(row.plan)), *padding]
    return placed, tuple(segments), tuple(last_segments)


def _pack(rows: Sequence[LoadedRow]) -> tuple[list[_Placed], tuple[Segment, ...], tuple[int, ...]]:
    placed: list[_Placed] = []
    done = 0
    for row in rows:
        if placed and placed[-1].row.plan.ids[: row.shared] != row.plan.ids[: row.shared]:
            raise ValueError("A row does not begin with the prefix that it is said to share.")
        placed.append(_Placed(row, done))
        done += len(row.plan) - row.shared
    return placed, *prefix_tree([len(row.plan) for row in rows], [row.shared for row in rows])


def _weights(plan: RowPlan) -> np.ndarray:
    return np.ones(len(plan), np.float32) if plan.weights is None else np.asarray(plan.weights, np.float32)


def _targets(placed: Sequence[_Placed]) -> dict[str, Tensor]:
    """For each supervised token: the slot that predicts it, its id, its weight and its row.

    A supervised token in a shared prefix is listed once for each row, as it would be unshared.
    """
    columns = []
    slots = np.arange(0)
    for number, place in enumerate(placed):
        own = len(place.row.plan) - place.row.shared
        slots = np.concatenate([slots[: place.row.shared], place.start + np.arange(own)])
        labels = np.asarray(place.row.plan.labels, dtype=np.int64)
        wanted = np.flatnonzero(labels[1:] != IGNORE) + 1
        weights = _weights(place.row.plan)[wanted]
        columns.append((slots[wanted - 1], labels[wanted], weights, np.full(len(wanted), number)))
    joined = (torch.from_numpy(np.concatenate(column)) for column in zip(*columns, strict=True))
    return dict(zip(("index", "ids", "weights", "rows"), joined, strict=True))


def _processed(media: MediaBatch, placed: Sequence[_Placed], preparer: AutoPreparer) -> MediaBatch:
    """`media` with each row as the checkpoint's processor gives it. A batch that is only measured has no pixels."""
    if any(item.payload == "nothing" for item in media.items):
        return media
    rows = []
    for place in placed:
        plan, shared = place.row.plan, place.row.shared
        items = []
        for span, loaded in zip(plan.spans, place.row.loaded, strict=True):
            if span.start >= shared:
                pixels, features = (loaded.data, None) if loaded.payload == "pixels" else (None, loaded.data)
                items.append(ProcessedItem(span, loaded.key, pixels, features))
        rows.append(preparer.process(plan, items, place.start, shared))
    may_need_dummy = not media.items and placed[0].row.plan.labels is not None
    return replace(media, processed=tuple(rows), processed_dummy=preparer.processed_dummy() if may_need_dummy else None)


def _media(placed: Sequence[_Placed], preparer: Preparer, height: int, width: int) -> Batch:
    items = []
    tensors = defaultdict(list)
    for place in placed:
        row, column = divmod(place.start, width)
        for span, loaded in zip(place.row.plan.spans, place.row.loaded, strict=True):
            if span.start < place.row.shared:
                continue
            projected = loaded.data if loaded.payload == "projected" else None
            items.append(MediaItem(row, span.moved(column - place.row.shared), loaded.payload, loaded.key, projected))
            if loaded.data is not None and projected is None:
                tensors[TENSOR_NAMES[loaded.payload]].append(loaded.data)
    media = MediaBatch(tuple(items), height, preparer.pad_ids, preparer.dummy())
    if isinstance(preparer, AutoPreparer):
        return {"media": _processed(media, placed, preparer)}
    return {"media": media, **{name: torch.cat(parts) for name, parts in tensors.items()}}
