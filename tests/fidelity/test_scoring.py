"""`swift-ext score` shares towers, prefills and a base model. It must still answer as the plain engine does."""

import copy

import pytest
import torch
from swift.infer_engine import RequestConfig

from swift_ext.bridge.serving.session import Session
from swift_ext.runner import generate
from tests.engines import NO_REUSE, write_adapter
from tests.scoring import score  # noqa: F401
from tests.support import (
    ANSWERING,
    QWEN,
    SMALL_VIDEO,
    TALL,
    WIDE,
    assert_same,
    chat,
    checkpoint,
    environment,
    mixed_rows,
)


@pytest.mark.parametrize("family", dict.fromkeys([*ANSWERING, *QWEN]))
def test_shared_work_gives_the_plain_engines_replies_and_probabilities(family, score, tmp_path, monkeypatch):  # noqa: F811
    asked = ["<image>What?", "<image>What is it, then?", "<image>Why?", "<image>Who?", "First <image>"]
    rows = [*mixed_rows(family), *(chat(text, "A", images=[image]) for text in asked for image in (WIDE, TALL))]
    rows += [{**rows[2], "messages": chat(rows[2]["messages"][0]["content"] + " And why?", "A")["messages"]}]
    adapter = write_adapter(tmp_path / "tuned", family, 1).path
    plain, seen, resumed = generate._Generation._decode, [], []

    def with_probabilities(run, batch):
        run.decoding.config.output_logits = True
        resumed.append("past_key_values" in batch)
        replies, output = plain(run, batch)
        seen.extend(reply.logits.log_softmax(-1)[range(len(reply.ids)), reply.ids].tolist() for reply in replies)
        return replies, output

    monkeypatch.setattr(generate._Generation, "_decode", with_probabilities)
    flags = {"model": checkpoint(family), "model_type": family, "torch_dtype": "float32"}
    found = score(rows, adapters=adapter, against="base", max_new_tokens=3, max_batch_size=11, **flags)
    shared, seen[:] = list(seen), []
    assert any(resumed) and len(shared) == 2 * len(rows)
    resumed.clear()

    for name, adapters in (("tuned", [adapter]), ("base", [])):
        with environment({**SMALL_VIDEO, **NO_REUSE}):
            engine = Session(adapters=adapters, **flags).engine
        requests = [{**copy.deepcopy(row), "messages": copy.deepcopy(row["messages"][:-1])} for row in rows]
        responses = engine.infer(requests, RequestConfig(max_tokens=3, temperature=0), use_tqdm=False)
        assert found.replies[name] == [response.choices[0].message.content for response in responses]
    assert not any(resumed)
    # A miniature's tokens can survive a wrong cache, but their probabilities cannot.
    for side in range(-1, 1):
        assert_same(*(torch.tensor(sorted(each[side] for each in both)) for both in (shared, seen)), 1e-4)
