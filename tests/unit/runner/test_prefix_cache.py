"""The history alone, on literal tokens."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from swift_ext.runner.prefix_cache import PrefixCache
from swift_ext.runner.prefixes import MediaSpan, Tokens

PER_TOKEN = 8
CAT, DOG = MediaSpan(2, 5, "cat"), MediaSpan(2, 5, "dog")
IDS = [1, 2, 9, 9, 9, 3, 4]


def tokens(ids, *marks):
    return Tokens(np.array(ids), marks)


def keep(history, prompt, reply, adapter=None):
    """Each token's key is its id."""
    sequence = torch.tensor([*prompt.ids, *reply])
    cache = DynamicCache()
    fed = sequence[:-1].float().view(1, 1, -1, 1)
    cache.update(fed, fed, 0)
    history.keep(adapter, prompt, sequence, cache)


def resumed(history, prompt, adapter=None):
    cache = history.resume(adapter, prompt)
    return [] if cache is None else cache.layers[0].keys.flatten().tolist()


@pytest.mark.parametrize(
    ("prompt", "length"),
    [
        pytest.param(tokens([*IDS, 5, 6, 7, 8], CAT), 9, id="the reply's last token was never fed"),
        pytest.param(tokens([*IDS, 5, 0, 7, 8], CAT), 8, id="the reply drifts"),
        pytest.param(tokens(IDS, CAT), 6, id="the same prompt leaves a token"),
        pytest.param(tokens(IDS, DOG), 2, id="another image of the same size"),
        pytest.param(tokens(IDS), 2, id="pad tokens as text"),
        pytest.param(tokens(IDS[:5], CAT), 2, id="the token to leave is in a span"),
        pytest.param(tokens([*IDS, 5, 6, 7], CAT, MediaSpan(7, 9, "dog")), 7, id="media where the reply had its ids"),
        pytest.param(tokens([0, *IDS[1:]], CAT), 0, id="nothing in common"),
    ],
)
def test_longest_valid_prefix(prompt, length):
    history = PrefixCache(1000)
    keep(history, tokens(IDS, CAT), [5, 6, 7])
    assert resumed(history, prompt) == prompt.ids[:length].tolist()
    assert resumed(history, prompt, "other adapter") == []


def test_using_a_cache_leaves_the_kept_one_whole():
    history = PrefixCache(1000)
    keep(history, tokens([1, 2, 3]), [4, 5])
    history.resume(None, tokens([1, 2, 7])).update(torch.zeros(1, 1, 1, 1), torch.zeros(1, 1, 1, 1), 0)
    assert resumed(history, tokens([1, 2, 3, 4, 5])) == [1, 2, 3, 4]


def test_a_turn_replaces_the_last_of_its_own_conversation_only():
    history = PrefixCache(1000)
    keep(history, tokens([1, 2]), [3, 4])
    keep(history, tokens([1, 7]), [8, 9])
    keep(history, tokens([1, 2, 0, 5]), [6])
    assert history.size == (3 + 4) * PER_TOKEN


def test_the_cap_drops_what_was_used_longest_ago():
    history = PrefixCache(8 * PER_TOKEN)
    keep(history, tokens([1, 1, 1]), [0])
    keep(history, tokens([2, 2, 2]), [0])
    resumed(history, tokens([1, 1, 1, 0]))
    keep(history, tokens([3, 3, 3]), [0])
    assert [len(resumed(history, tokens([n] * 4))) for n in (1, 2, 3)] == [3, 0, 3]


@pytest.mark.parametrize(("room", "length"), [(6, 6), (4, 2), (0, 0)])
def test_a_conversation_above_the_cap_keeps_its_start(room, length):
    history = PrefixCache(room * PER_TOKEN)
    keep(history, tokens(IDS, CAT), [5, 6])
    assert resumed(history, tokens(IDS, CAT)) == IDS[:length]
    if length:
        assert history.resume(None, tokens(IDS, CAT)).layers[0].keys.untyped_storage().nbytes() == length * 4


def test_tower_outputs_count_against_the_cap():
    history = PrefixCache(100)
    asked = [SimpleNamespace(media_keys=("cat", "dog"))]
    history.keep_tower_outputs(None, {"cat": torch.zeros(15), "huge": torch.zeros(26)})
    assert history.knows("cat") and not history.knows("huge")
    assert not history.tower_outputs("other adapter", asked)
    history.keep_tower_outputs(None, {"dog": torch.ones(15)})
    assert (list(history.tower_outputs(None, asked)), history.size) == (["dog"], 60)
