"""Rows that share on several levels give the gradients of separate rows."""

from contextlib import nullcontext

import pytest

from swift_ext.geometry.segments import ancestry
from tests.fidelity.test_fast_paths import ONE_SEQUENCE, assert_same_step, fast_loss, noise, plain_loss, shared_batch
from tests.support import ANSWERING, QWEN, chat, load, template_for
from tests.varlen import varlen_on_any_device

SYSTEM = {"role": "system", "content": "Press the button that is asked for, and say which. " * 4}


def trajectories():
    """Two of them behind one system prompt, each written as a row a step."""
    rows = []
    for first in (0, 3):
        turns, screens = [], []
        for step in range(3):
            turns += ["<image>Next?", f"Press {first + step}."]
            screens.append(noise(first + step, 56, 56))
            row = chat(*turns, images=list(screens), **ONE_SEQUENCE)
            rows.append({**row, "messages": [SYSTEM, *row["messages"]]})
    return rows


@pytest.mark.parametrize("kernel", [nullcontext, varlen_on_any_device], ids=["by segment", "one launch"])
@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_a_deep_tree_gives_the_plain_gradients(family, kernel):
    model, processor = load(family)
    template, rows = template_for(processor, padding_free=True), trajectories()
    batch, order = shared_batch(template, rows, most=6)
    layout = batch["layout"]
    assert max(len(ancestry(layout.segments, last)) for last in layout.last_segments) == 4
    assert len(batch["media"].items) == 6
    expected = plain_loss(model, template_for(processor), [rows[index] for index in order])
    with kernel():
        assert_same_step(model, fast_loss(model, template, batch), expected)
