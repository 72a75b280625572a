"""Compares swift_ext with transformers' own SmolVLM processor and model, for a miniature or the real weights."""

import re

import torch
from PIL import Image
from swift.infer_engine import RequestConfig, TransformersEngine

from tests.support import TALL, WIDE, assert_same, chat, collate, forward

ROWS = {
    "text": {"messages": [{"role": "system", "content": "Be brief."}, *chat("Name a colour.", "Teal.")["messages"]]},
    "one image": chat("<image>What is this?", "Some shapes.", images=[WIDE]),
    "two images": chat("Here is <image>\n Nice?", "Yes.", "<image> And this?", "Two  more.", images=[WIDE, TALL]),
}


def their_inputs(processor, row, prompt_only=False, **options):
    """The row through the publisher's chat template, without the newline after the last reply."""

    def parts(text):
        pieces = filter(None, re.split("(<image>)", text))
        return [{"type": "image"} if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces]

    messages = [{**turn, "content": parts(turn["content"])} for turn in row["messages"][: -1 if prompt_only else None]]
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt_only).removesuffix("\n")
    images = [Image.open(path) for path in row.get("images", ())]
    return processor(text=text, images=images or None, return_tensors="pt", **options)


@torch.no_grad()
def assert_as_transformers(model, template, plain, processor, row, split, tolerance):
    """Ids, logits and the greedy reply. Returns the largest difference of the logits."""
    wanted = their_inputs(processor, row, do_image_splitting=split)
    batch = collate(template, [row])
    assert batch["input_ids"].tolist() == wanted["input_ids"].tolist()
    found, expected = forward(model, template, batch).logits, plain(**wanted).logits
    assert_same(found, expected, tolerance)

    prompt = their_inputs(processor, row, prompt_only=True, do_image_splitting=split)
    greedy = plain.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    template.set_mode("transformers")
    request = {**row, "messages": row["messages"][:-1]}
    config = RequestConfig(max_tokens=8, temperature=0, return_details=True)
    (reply,) = TransformersEngine(model, template=template).infer([request], config)
    assert reply.choices[0].token_ids == greedy.tolist()
    return float((found - expected).abs().max())
