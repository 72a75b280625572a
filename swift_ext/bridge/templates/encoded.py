"""ms-swift passes an encoded row around as a dict. These functions convert between that and a `RowPlan`."""

from __future__ import annotations

from typing import Any

from swift_ext.geometry.plan import RowPlan

Encoded = dict[str, Any]
"""`input_ids`, `labels`, `loss_scale` and `spans`, under a prefix such as `chosen_` if a row has several sequences."""


def row_plan(encoded: Encoded, prefix: str = "") -> RowPlan:
    """The sequence that `encoded` holds under `prefix`."""
    ids, labels, weights, spans = (encoded.get(prefix + key) for key in ("input_ids", "labels", "loss_scale", "spans"))
    return RowPlan(list(ids or ()), labels, weights, tuple(spans or ()))


def as_encoded(plan: RowPlan) -> Encoded:
    """The inverse of `row_plan`."""
    return {"input_ids": plan.ids, "labels": plan.labels, "loss_scale": plan.weights, "spans": plan.spans}
