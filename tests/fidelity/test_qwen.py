"""Miniatures of the Qwen models against transformers' own processor and model, and against ms-swift's templates."""

from functools import cache

import pytest
import torch
from swift.infer_engine import RequestConfig, TransformersEngine

from tests.qwen import VIDEO_TOKENS, their_inputs, theirs
from tests.support import (
    CLIP,
    FRAMES,
    ODD,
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

loaded = cache(load)
ROWS = {
    "text": chat("Name a colour.", "Teal."),
    "image": chat("<image>What is this?", "Some shapes.", images=[WIDE]),
    "video": chat("<video>What moves?", "Boxes do.", videos=[CLIP]),
    "mixed": chat("<video>Like <image>?", "No.", "And <image>?", "Yes.", images=[TALL, ODD], videos=[FRAMES]),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("family", QWEN)
def test_ids_logits_gradients_and_greedy_tokens_are_transformers(family, name):
    """tests/qwen.py says where the expected inputs depart from transformers 5.19, and whom they follow."""
    (model, tokenizer), plain, row = loaded(family), theirs(family)[0], ROWS[name]
    template = template_for(tokenizer, VIDEO_TOKENS)
    batch, wanted = collate(template, [row]), their_inputs(family, row)
    assert batch["input_ids"].tolist() == wanted["input_ids"].tolist()
    assert batch["position_ids"].tolist() == wanted["position_ids"].tolist()
    replies = [turn["content"] + "<|im_end|>" for turn in row["messages"][1::2]]
    replies[-1] = template.template_meta.non_thinking_prefix + replies[-1]
    assert tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == "".join(replies)

    found, expected = forward(model, template, batch), plain(**wanted, labels=batch["labels"])
    assert expected.logits.std() > 0.5
    assert_same(found.logits, expected.logits, 1e-4)
    ours, reference = gradients(model, found.loss), gradients(plain, expected.loss)
    assert_same(ours, {name: reference.get(name, torch.zeros_like(each)) for name, each in ours.items()}, 1e-4)
    assert reference.keys() <= ours.keys()

    request = {**row, "messages": row["messages"][:-1]}
    prompt = their_inputs(family, request)
    greedy = plain.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    template.set_mode("transformers")
    config = RequestConfig(max_tokens=6, temperature=0, return_details=True)
    (reply,) = TransformersEngine(model, template=template).infer([request], config)
    assert reply.choices[0].token_ids == greedy.tolist()
