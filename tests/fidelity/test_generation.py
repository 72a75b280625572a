"""The runner's generation gives what transformers' own `generate` gives for each row alone."""

import pytest
import torch
from swift.infer_engine import TransformersEngine

from swift_ext.runner import generate
from tests.engines import greedy, logprobs
from tests.fidelity.test_fast_paths import Shapes
from tests.support import ANSWERING, QWEN, TALL, WIDE, assert_same, chat, collate, load, template_for


def assert_as_alone(response, model, template, row):
    batch = collate(template, [row])
    (choice,) = response.choices
    options = {"max_new_tokens": len(choice.token_ids), "do_sample": False, "output_logits": True}
    output = model.generate(**batch, **options, return_dict_in_generate=True)
    ids = output.sequences[0, batch["input_ids"].shape[1] :]
    assert choice.token_ids == ids.tolist()
    assert_same(logprobs(choice), torch.cat(output.logits).log_softmax(-1)[range(len(ids)), ids].tolist(), 1e-4)


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_a_batch_computes_each_image_once(family):
    model, processor = load(family)
    template = template_for(processor, mode="transformers")
    asked = [(WIDE, "What?"), (TALL, "What is it?"), (WIDE, "Why is that?"), (WIDE, "What?")]
    rows = [*(chat(f"<image>{question}", images=[image]) for image, question in asked), chat("No image?")]
    responses = TransformersEngine(model, template=template, max_batch_size=8).infer(rows, greedy(), use_tqdm=False)
    assert model.vision_stage.patches == sum(template.plan(row)["spans"][0].media.patches for row in rows[:2])
    for response, row in zip(responses, rows, strict=True):
        assert_as_alone(response, model, template, row)


@pytest.mark.parametrize("family", ["keye_vl", "qwen3_5_ext"])
@pytest.mark.parametrize("later", [{}, {"images": [WIDE, TALL]}], ids=["text", "an image too"])
def test_a_long_prompt_after_a_cache_takes_no_square_mask(family, later, monkeypatch):
    monkeypatch.setattr(generate, "PREFILL_TOKENS", 32)
    model, processor = load(family)
    template = template_for(processor, mode="transformers")
    engine = TransformersEngine(model, template=template)
    engine.infer([chat("<image>What?", images=[WIDE])], greedy())
    row = chat("<image>" + "Long. " * 50 + "<image>" * bool(later) + "Long. " * 50, **{"images": [WIDE], **later})
    with Shapes() as shapes:
        (response,) = engine.infer([row], greedy())
    assert not any(len(shape) > 1 and min(shape[-2:]) > 500 for shape in shapes.seen)
    assert any(shape[-2:-1] == (32,) and shape[-1] > 500 for shape in shapes.seen)
    assert_as_alone(response, model, template, row)
