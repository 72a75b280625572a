"""A reply is the same however it is cut into chunks."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swift_ext.server.replies import Reply
from swift_ext.server.sampling import Penalties

CALL = {"function": {"name": "f", "arguments": "{}"}}


def generated(key, text, reason, calls=None):
    return {key: {"content": text, "tool_calls": calls}, "finish_reason": reason, "logprobs": None}


def whole(text, stops=(), calls=None, most_calls=None):
    choice = Reply(stops, most_calls).choice(generated("message", text, "stop", calls), 0)
    return choice["message"]["content"], choice["finish_reason"]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("<think>\n\n</think>\n\nRed.", {}, ("Red.", "stop")),
        ("<think>\n\n</think>\n\nRed.\nBlue.", {"stops": ["\n"]}, ("Red.", "stop")),
        ("<think>Hm.</think>\n\nRed.", {}, ("<think>Hm.</think>\n\nRed.", "stop")),
        ("Say <think></think>", {}, ("Say <think></think>", "stop")),
        ("<tool_call>{}</tool_call>", {"calls": [CALL]}, (None, "tool_calls")),
        ("Well.<tool_call>{}</tool_call>", {"calls": [CALL]}, ("Well.", "tool_calls")),
        ("<tool_call>{", {}, ("<tool_call>{", "stop")),
        ("<tool_call>{}</tool_call>", {"calls": [CALL], "most_calls": 0}, ("<tool_call>{}</tool_call>", "stop")),
    ],
)
def test_a_whole_reply(text, options, expected):
    assert whole(text, **options) == expected


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "\n", "a", "b", "<", "<tool_call>", "END"])).map("".join),
    st.lists(st.integers(0, 40)),
    st.sampled_from([[], ["END"], ["ab", "\n"]]),
    st.sampled_from([None, [CALL]]),
)
def test_a_stream_adds_up_to_the_whole_reply(text, cuts, stops, calls):
    reply, streamed = Reply(stops, None), ""
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    for number, piece in enumerate(pieces, 1):
        is_last = number == len(pieces)
        choice = reply.choice(generated("delta", piece, "stop" if is_last else None, calls if is_last else None), 0)
        streamed += choice["delta"]["content"] or ""
        if choice["finish_reason"]:
            break
    content, reason = whole(text, stops, calls)
    assert (streamed, choice["finish_reason"]) == (content or "", reason)


def test_penalties_follow_openais_formula_and_spare_the_prompt():
    penalties = Penalties(prompt_length=1, presence=0.5, frequency=0.25, bias={3: 2.0})
    assert penalties(torch.tensor([[0, 1, 1, 2]]), torch.zeros(1, 4)).tolist() == [[0, -1.0, -0.75, 2.0]]
