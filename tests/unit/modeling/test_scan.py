"""Linear attention over prefix trees equals each row alone, in few calls and with no padding to the longest."""

from functools import wraps
from unittest import mock

import torch

from swift_ext.geometry.segments import ancestry, prefix_tree
from swift_ext.modeling import devices, scan
from swift_ext.modeling.attention import CuSeqLens
from tests.support import assert_same
from tests.varlen import scan_kernel_on_any_device

SEGMENTS, LAST = prefix_tree([300, 75, 90, 84, 20, 50, 45], [0, 70, 70, 80, 0, 0, 30])
"""A tree of three levels with one long reply, a row alone, and a tree of two levels."""


def step(compute):
    generator, tokens = torch.Generator().manual_seed(0), sum(each.length for each in SEGMENTS)
    leaves = [torch.randn(tokens, 2, *size, generator=generator).requires_grad_() for size in [(8,)] * 3 + [()] * 2]
    places = torch.arange(tokens).split([each.length for each in SEGMENTS])
    rows = [torch.cat([places[index] for index in ancestry(SEGMENTS, last)]) for last in LAST]
    output = compute([*leaves[:3], -0.02 * leaves[3].abs(), leaves[4].sigmoid()], rows)
    return output, torch.autograd.grad(output.sin().sum(), leaves)


def alone(inputs, rows):
    outputs = [scan.plain_scan(*(each[None, row] for each in inputs), use_qk_l2norm_in_kernel=True) for row in rows]
    return torch.cat([output[0] for output, _ in outputs])


def together(inputs, rows):
    return scan.scan(inputs, CuSeqLens(SEGMENTS, causal=True))[torch.cat(rows)]


def test_the_kernel_takes_one_call_for_each_level_and_no_padding():
    with scan_kernel_on_any_device() as calls:
        assert_same(step(together), step(alone))
    assert calls == [[70, 20, 30], [230, 5, 10, 20, 15], [10, 4]]


def test_plain_torch_batches_segments_with_as_many_chunks():
    expected = step(alone)
    with mock.patch.object(scan, "plain_scan", wraps=scan.plain_scan) as plain:
        assert_same(step(together), expected)
    assert [tuple(call.args[0].shape[:2]) for call in plain.call_args_list] == [
        (2, 30),
        (1, 70),
        (4, 20),
        (1, 230),
        (2, 10),
    ]


def test_transformers_own_code_takes_the_kernel_only_where_it_runs(monkeypatch):
    def reference(query):
        return "plain"

    routed, query = scan._where_it_runs(wraps(reference)(lambda query: "kernel")), torch.ones(1)
    assert routed(query) == "plain"
    with scan_kernel_on_any_device():
        assert routed(query) == "kernel"
        monkeypatch.setattr(devices.SCAN_KERNEL, "is_on", False)
        assert routed(query) == "plain"
