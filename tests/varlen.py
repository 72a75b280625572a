"""torch's flash kernel for many segments in plain operators, so that its callers and its autograd run on a CPU."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F

from swift_ext.modeling.scan import plain_scan


def reference(query, key, value, query_starts, key_starts, most_queries, most_keys, causal, scale):
    """As the operator is documented: `[tokens, heads, size]`, and a causal mask aligned with the last key."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query.dtype == key.dtype == value.dtype
    assert all(each.stride(-1) == 1 for each in (query, key, value))
    queries, keys = query_starts.diff().tolist(), key_starts.diff().tolist()
    assert (max(queries), max(keys)) == (most_queries, most_keys)
    outputs = []
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)) if causal else None
        heads_first = (each.transpose(0, 1) for each in (q, k, v))
        outputs.append(F.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@contextmanager
def varlen_on_any_device():
    """Attention takes the path that it takes on a GPU. Yields the list of its forward calls on the CPU."""
    calls = []

    def forward(query, key, value, *borders_and_flags, scale=None, **_):
        *borders, dropout, causal, _ = borders_and_flags
        assert not dropout
        calls.append(len(borders[0]) - 1)
        return reference(query, key, value, *borders, causal, scale), *(torch.empty(0) for _ in range(4))

    def backward(gradient, query, key, value, output, lse, *rest, scale=None, **_):
        autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
        with autograd, torch.enable_grad():
            inputs = [each.detach().requires_grad_() for each in (query, key, value)]
            return torch.autograd.grad(reference(*inputs, *rest[:4], rest[5], scale), inputs, gradient)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch("swift_ext.modeling.devices.has_varlen_kernel", lambda _: True),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


@contextmanager
def scan_kernel_on_any_device():
    """Linear attention takes the path of flash-linear-attention, as that is documented. Yields each call's lengths."""
    calls = []

    def kernel(query, key, value, g, beta, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, **options):
        lengths = cu_seqlens_cpu.diff().tolist()
        assert len(query) == 1 and torch.equal(cu_seqlens, cu_seqlens_cpu)
        calls.append(lengths)
        starts = [None] * len(lengths) if initial_state is None else initial_state.split(1)
        parts = zip(starts, *(each.split(lengths, 1) for each in (query, key, value, g, beta)), strict=True)
        results = [plain_scan(*own, initial_state=start, output_final_state=True, **options) for start, *own in parts]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, 1), torch.cat(states) if output_final_state else None

    with mock.patch("swift_ext.modeling.devices.scan_kernel", lambda _: kernel):
        yield calls
