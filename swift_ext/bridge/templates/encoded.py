"""ms-swift passes an encoded row around as a dict. These functions convert between that and a `RowPlan`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from swift_ext.geometry.plan import RowPlan
from swift_ext.runner.collate import LoadedRow

Encoded = dict[str, Any]
"""`input_ids`, `labels`, `loss_scale` and `spans`, under a prefix such as `chosen_` if a row has several sequences."""


def row_plan(encoded: Encoded, prefix: str = "") -> RowPlan:
    """The sequence that `encoded` holds under `prefix`."""
    ids, labels, weights, spans = (encoded.get(prefix + key) for key in ("input_ids", "labels", "loss_scale", "spans"))
    return RowPlan(list(ids or ()), labels, weights, tuple(spans or ()))


def loaded_row(encoded: Encoded, prefix: str = "") -> LoadedRow:
    """The sequence under `prefix`, with the media that the template has loaded for it."""
    return LoadedRow(row_plan(encoded, prefix), encoded.get(f"{prefix}loaded") or (), encoded.get("shared") or 0)


def sequences(planned: Encoded | list[Encoded]) -> Iterator[tuple[str, Encoded]]:
    """Each token sequence of a planned row, with its part's name, such as "rejected", or else ""."""
    for encoded in planned if isinstance(planned, list) else [planned]:
        for prefix in (key.removesuffix("input_ids") for key in encoded if key.endswith("input_ids")):
            own = {key.removeprefix(prefix): value for key, value in encoded.items() if key.startswith(prefix)}
            if prefix == "negative_":
                count = len(own["input_ids"])
                yield from (("negative", {key: each[n] for key, each in own.items()}) for n in range(count))
            else:
                yield prefix.rstrip("_"), own


def as_encoded(plan: RowPlan) -> Encoded:
    """The inverse of `row_plan`."""
    return {"input_ids": plan.ids, "labels": plan.labels, "loss_scale": plan.weights, "spans": plan.spans}
