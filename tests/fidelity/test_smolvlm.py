"""A miniature SmolVLM against transformers' own processor and model. tests/integration has the real weights."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from swift.infer_engine import RequestConfig, TransformersEngine
from swift.model import get_model_info_meta

from swift_ext import RowError, SetupError, media, saving
from tests.smolvlm import ROWS, assert_as_transformers, their_inputs
from tests.support import (
    CLIP,
    SMOL,
    WIDE,
    assert_same,
    chat,
    checkpoint,
    collate,
    forward,
    gradients,
    load,
    template_for,
)


@cache
def theirs():
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(checkpoint(SMOL))
    return model, transformers.AutoProcessor.from_pretrained(checkpoint(SMOL))


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("name", ROWS)
def test_ids_logits_and_greedy_tokens_are_transformers(name, split):
    model, tokenizer = load(SMOL)
    template = template_for(tokenizer, {} if split else {"MAX_NUM": 1})
    assert_as_transformers(model, template, *theirs(), ROWS[name], split=split, tolerance=1e-5)


def test_gradients_are_transformers():
    (model, tokenizer), (plain, processor) = load(SMOL), theirs()
    template = template_for(tokenizer)
    batch = collate(template, [ROWS["two images"]])
    inputs = {**their_inputs(processor, ROWS["two images"]), "labels": batch["labels"]}
    assert_same(gradients(model, forward(model, template, batch).loss), gradients(plain, plain(**inputs).loss))


def test_the_space_before_a_reply_is_taught_and_the_last_newline_is_not():
    template = template_for(SMOL)
    labels = template.plan(chat("<image>What?", "This.", "Sure?", "Yes.", images=[WIDE]))["labels"]
    taught = template.tokenizer.decode([label for label in labels if label >= 0])
    assert taught == " This.<end_of_utterance> Yes.<end_of_utterance>"


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_comes_back_without_that_space(stream):
    model, tokenizer = load(SMOL)
    engine = TransformersEngine(model, template=template_for(tokenizer, mode="transformers"))
    script = tokenizer.encode(" It is\n so.<end_of_utterance>")

    def say(module, arguments, output):
        output.logits[:, -1, script.pop(0)] += 100

    model.register_forward_hook(say)
    (reply,) = engine.infer([chat("What?")], RequestConfig(temperature=0, max_tokens=20, stream=stream))
    text = "".join(part.choices[0].delta.content for part in reply) if stream else reply.choices[0].message.content
    assert text == "It is\n so."


@pytest.mark.parametrize("nested", [False, True], ids=["as published", "saved by transformers 5"])
def test_an_exports_processor_gives_the_trained_tiles(tmp_path, nested):
    base = shutil.copytree(checkpoint(SMOL), tmp_path / "base")
    if nested:
        theirs()[1].save_pretrained(base)
    tokenizer = load(SMOL, base, load_model=False)[1]

    @cache
    def exported(most):
        preparer = template_for(tokenizer, {"MAX_NUM": most}).preparer
        folder = shutil.copytree(base, tmp_path / str(most))
        saving.complete(folder, tokenizer)
        return preparer, transformers.AutoProcessor.from_pretrained(folder)

    @settings(max_examples=60)
    @given(st.integers(4, 400), st.integers(4, 400), st.sampled_from([1, 3, 4, 9, 12, 16, 99]))
    @example(400, 4, 16)
    @example(100, 100, 16)
    def check(width, height, most):
        preparer, processor = exported(most)
        image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (height, width, 3), dtype=np.uint8))
        plan = preparer.plan_image(media.resolve(image))
        wanted = processor(images=[image], text="<image>", return_tensors="pt")
        assert len(plan.grids) <= most + (most > 1)
        assert preparer.tokens(plan)[0] == wanted["input_ids"][0].tolist()
        assert_same(preparer.pixels(plan) / 127.5 - 1, wanted["pixel_values"][0], 1e-6)

    check()
    square = media.resolve(Image.new("RGB", (9, 9)))
    assert [len(exported(most)[0].plan_image(square).grids) for most in (1, 3, 4, 12, 16, 99)] == [1, 1, 5, 10, 17, 17]


def test_it_can_still_be_called_as_transformers_model():
    model, (plain, processor) = load(SMOL)[0], theirs()
    assert isinstance(model, transformers.Idefics3ForConditionalGeneration)
    inputs = their_inputs(processor, ROWS["two images"], prompt_only=True)
    assert_same(model(**inputs).logits, plain(**inputs).logits)
    for beams in (1, 2):
        options = {"max_new_tokens": 4, "do_sample": False, "num_beams": beams}
        assert torch.equal(model.generate(**inputs, **options), plain.generate(**inputs, **options))


def test_it_is_recognised_and_idefics3_8b_is_left_to_ms_swift(tmp_path):
    assert get_model_info_meta(checkpoint(SMOL))[1].model_type == SMOL
    with pytest.raises(SetupError, match="encodes wrongly. Give --model_type smolvlm"):
        get_model_info_meta(checkpoint(SMOL), model_type="idefics3")
    large = shutil.copytree(checkpoint(SMOL), tmp_path / "large")
    config = json.loads((large / "config.json").read_text())
    (large / "config.json").write_text(json.dumps({**config, "image_token_id": 128257}))
    assert get_model_info_meta(str(large))[1].model_type == "idefics3"
    with pytest.raises(SetupError, match="is not a smolvlm model"):
        get_model_info_meta(str(large), model_type=SMOL)


def test_video_is_refused_by_name():
    with pytest.raises(RowError, match="SmolVLM takes no video"):
        template_for(SMOL).plan(chat("<video>What?", "That.", videos=[CLIP]))
