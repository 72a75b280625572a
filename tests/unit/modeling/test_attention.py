"""Attention over a prefix tree against each row's own, and the keywords that it refuses."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel

from swift_ext.errors import SetupError
from swift_ext.geometry.load import Load
from swift_ext.geometry.segments import ancestry, prefix_tree, separate
from swift_ext.modeling.attention import CuSeqLens, attend, route_attention
from tests.support import assert_same


@st.composite
def trees(draw):
    """Rows' lengths, and how many tokens each shares with the one before."""
    lengths = draw(st.lists(st.integers(1, 7), min_size=1, max_size=7))
    shared = [draw(st.integers(0, min(pair) - 1)) for pair in zip(lengths, lengths[1:], strict=False)]
    return lengths, [0, *shared]


def slots_of(lengths, shared):
    """For each row, where its tokens lie in the pack."""
    rows, used = [[]], 0
    for length, common in zip(lengths, shared, strict=True):
        rows.append([*rows[-1][:common], *range(used, used + length - common)])
        used += length - common
    return rows[1:]


@given(trees(), st.sampled_from(["sdpa", "eager"]))
def test_each_row_of_a_tree_attends_to_its_own_tokens(tree, kernel):
    segments, last_segments = prefix_tree(*tree)
    rows = slots_of(*tree)
    query, key, value = torch.randn(3, 1, 2, rows[-1][-1] + 1, 4, generator=torch.Generator().manual_seed(0))
    cu_seqlens = CuSeqLens(segments, causal=True)
    found = attend(query, key, value, cu_seqlens, kernel, 0.5, 0.0).transpose(1, 2)
    varlen = cu_seqlens.varlen(torch.device("cpu"))
    keys_seen = varlen.gather(torch.arange(query.shape[2])).split(varlen.keys.diff().tolist())
    for slots, last in zip(rows, last_segments, strict=True):
        alone = F.scaled_dot_product_attention(query[:, :, slots], key[:, :, slots], value[:, :, slots], is_causal=True)
        assert_same(found[:, :, slots], alone)
        assert keys_seen[last].tolist() == slots
        assert sum(segments[index].length for index in ancestry(segments, last)) == len(slots)
    assert Load.of(segments).pairs == len({(a, b) for slots in rows for a in slots for b in slots if b <= a})


@pytest.mark.parametrize(("lengths", "shared"), [([3], [1]), ([3, 5], [0, 3]), ([5, 3], [0, 3])])
def test_a_row_cannot_share_what_is_not_there(lengths, shared):
    with pytest.raises(ValueError, match="can share only"):
        prefix_tree(lengths, shared)


@pytest.mark.parametrize(
    ("kind", "options", "keyword"),
    [("mistral", {"sliding_window": 2}, "sliding_window"), ("gemma2", {"layer_types": ["full_attention"]}, "softcap")],
)
def test_packed_attention_refuses_a_keyword_that_it_does_not_apply(kind, options, keyword):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    decoder = AutoModel.from_config(AutoConfig.for_model(kind, num_hidden_layers=1, vocab_size=9, **sizes, **options))
    route_attention(decoder)
    packed = {"attention_mask": torch.empty(0, 0, 0, 0), "cu_seqlens": CuSeqLens(separate([2, 3]), causal=True)}
    with pytest.raises(SetupError, match=f"`{keyword}`"):
        decoder(torch.ones(1, 5, dtype=torch.long), use_cache=False, **packed)
