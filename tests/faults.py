"""Faults that a kernel or an upgrade could bring, each planted under a fast path. The self-check must find them."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from swift_ext.geometry.segments import Segment
from swift_ext.modeling import attention
from swift_ext.modeling.attention import CuSeqLens
from swift_ext.modeling.speedups import fused_lora, selective_recompute
from swift_ext.runner import collate


def _with_segments(change):
    """Causal attention runs on other segments than it is given."""
    original = attention._by_segment

    def run(query, key, value, cu_seqlens, *others):
        if cu_seqlens.causal:
            cu_seqlens = CuSeqLens(change(list(cu_seqlens.segments)), causal=True)
        return original(query, key, value, cu_seqlens, *others)

    return mock.patch.object(attention, "_by_segment", run)


def rows_see_each_other():
    return _with_segments(lambda segments: [Segment(sum(each.length for each in segments))])


def siblings_see_each_other():
    return _with_segments(
        lambda segments: [
            each if each.parent is None else replace(each, parent=n - 1) for n, each in enumerate(segments)
        ]
    )


def wrong_prefix():
    return _with_segments(lambda segments: [replace(each, parent=each.parent and 0) for each in segments])


def border_off_by_one():
    def change(segments):
        if segments[-1].parent is not None:
            segments[-2] = replace(segments[-2], length=segments[-2].length + 1)
            segments[-1] = replace(segments[-1], length=segments[-1].length - 1)
        return segments

    return _with_segments(change)


@contextmanager
def positions_off_by_one():
    """Those of each continuation."""
    original = collate.collate

    def run(*arguments, **keywords):
        batch = original(*arguments, **keywords)
        shifts = [each.parent is not None for each in batch["layout"].segments for _ in range(each.length)]
        batch["position_ids"] = batch["position_ids"] + torch.tensor(shifts).view(batch["input_ids"].shape)
        return batch

    with mock.patch("swift_ext.runner.probes.collate", run), mock.patch("swift_ext.bridge.templates.base.collate", run):
        yield


def _in_continuations(change):
    original = attention._dense

    def run(query, key, value, *others):
        earlier = key.shape[2] - query.shape[2]
        return original(query, *(change(each, earlier) if earlier else each for each in (key, value)), *others)

    return mock.patch.object(attention, "_dense", run)


def mask_aligned_with_the_first_key():
    return _in_continuations(lambda states, earlier: states[:, :, :-earlier])


def no_gradient_into_the_prefix():
    return _in_continuations(lambda states, n: torch.cat([states[:, :, :n].detach(), states[:, :, n:]], 2))


def private_operator_changed():
    """As if `torch._C._current_graph_task_id` were gone."""
    error = AttributeError("module 'torch._C' has no attribute '_current_graph_task_id'")
    return mock.patch.object(selective_recompute, "is_recomputing", side_effect=error)


def lora_scaled_twice():
    original = fused_lora._onto
    return mock.patch.object(fused_lora, "_onto", lambda module, x, onto=None: original(module, 2 * x, onto))


SHARING = "Sharing prefixes"
IN_ATTENTION = {
    positions_off_by_one: SHARING,
    rows_see_each_other: "Packing",
    siblings_see_each_other: SHARING,
    wrong_prefix: SHARING,
    mask_aligned_with_the_first_key: SHARING,
    no_gradient_into_the_prefix: SHARING,
    border_off_by_one: SHARING,
}
"""Each fault, and what has to be switched off to be rid of it."""
IN_LAYERS = {private_operator_changed: "Selective recomputation", lora_scaled_twice: "Fused LoRA"}
