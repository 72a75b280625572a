"""Rows that share on several levels give the gradients of separate rows."""

import shutil
from contextlib import nullcontext

import pytest

from swift_ext.geometry.segments import ancestry
from tests.fidelity.test_fast_paths import ONE_SEQUENCE, assert_same_step, fast_loss, noise, plain_loss, shared_batch
from tests.support import (
    ANSWERING,
    QWEN,
    TALL,
    WIDE,
    assert_same,
    chat,
    collate,
    forward,
    gradients,
    load,
    template_for,
)
from tests.varlen import varlen_on_any_device

SYSTEM = {"role": "system", "content": "Press the button that is asked for, and say which. " * 4}


def trajectories(folder):
    """Two of them behind one system prompt, each written as a row a step."""
    rows = []
    for first in (0, 3):
        turns, screens = [], []
        for step in range(3):
            turns += ["<image>Next?", f"Press {first + step}."]
            screens.append(str(folder / f"{first + step}.png"))
            noise(first + step, 56, 56).save(screens[-1])
            row = chat(*turns, images=list(screens), **ONE_SEQUENCE)
            rows.append({**row, "messages": [SYSTEM, *row["messages"]]})
    return rows


@pytest.mark.parametrize("kernel", [nullcontext, varlen_on_any_device], ids=["by segment", "one launch"])
@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_a_deep_tree_gives_the_plain_gradients(family, kernel, tmp_path):
    model, processor = load(family)
    template, rows = template_for(processor, padding_free=True), trajectories(tmp_path)
    batch, order = shared_batch(template, rows, most=6)
    layout = batch["layout"]
    assert max(len(ancestry(layout.segments, last)) for last in layout.last_segments) == 4
    assert len(batch["media"].items) == 6
    expected = plain_loss(model, template_for(processor), [rows[index] for index in order])
    with kernel():
        assert_same_step(model, fast_loss(model, template, batch), expected)


@pytest.mark.parametrize("family", ["keye_vl", QWEN[1]])
def test_equal_media_that_shares_no_prefix_goes_through_the_tower_once(family, tmp_path):
    """As in a sliding window of screenshots. Under other names, the same files are run again."""
    model, tokenizer = load(family)
    template, results = template_for(tokenizer, padding_free=True), []
    for again in (TALL, shutil.copy(TALL, tmp_path)):
        rows = [chat("<image><image>Now?", "A", images=[WIDE, TALL]), chat("<image>Next?", "B", images=[again])]
        model.vision_stage.patches = 0
        loss = forward(model, template, collate(template, rows)).loss
        results.append((model.vision_stage.patches, loss, gradients(model, loss)))
    (once, *fast), (twice, *plain) = results
    assert twice - once == template.plan(rows[1])["spans"][0].media.patches
    assert_same(fast, plain)
