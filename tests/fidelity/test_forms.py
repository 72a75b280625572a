"""Choices have the probabilities of separate rows, and a reply that ends obeys its form."""

import json
import re
from functools import cache

import jsonschema
import pytest
import torch
from swift.infer_engine import RequestConfig, TransformersEngine

from swift_ext.bridge.serving.sampling import with_form
from swift_ext.bridge.templates.question import Question
from swift_ext.forms import ReplyForm
from swift_ext.metrics.replies import after_reasoning
from swift_ext.runner.generate import generate
from swift_ext.runner.media import MediaLoader, MediaStore
from tests.forms import PATTERN, SCHEMA
from tests.support import ANSWERING, QWEN, SMOL, TALL, WIDE, assert_same, chat, collate, forward, load, template_for

CHOICES = ["1", "10", "dark red", "dark rose", "é<image>"]
ROWS = [
    *(chat(f"<image>{question}", images=[image]) for question in ("Which?", "Which one?") for image in (WIDE, TALL)),
    chat("Name one."),
]


@cache
def engine_of(family, **options):
    model, tokenizer = load(family)
    return TransformersEngine(model, template=template_for(tokenizer, mode="transformers", **options), max_batch_size=8)


def replies(engine, rows, form, most_tokens=60, with_confidence=False):
    request = with_form(RequestConfig(max_tokens=most_tokens, temperature=0), form)
    request.with_confidence = with_confidence
    questions = [Question.of(engine.template, row) for row in rows]
    media = MediaStore(MediaLoader(engine.template.preparer))
    return questions, generate(engine.model, engine.template, questions, engine.decoding(request, questions), media)


@torch.no_grad()
def taught_logprobs(engine, row, reply):
    """Of each token that training would teach, from the full logits of the row alone."""
    template = template_for(engine.template.processor)
    batch = collate(template, [{**row, "messages": [*row["messages"], {"role": "assistant", "content": reply}]}])
    start = len(Question.of(engine.template, row).plan)
    logprobs = forward(engine.model, template, batch).logits[0, start - 1 : -1].log_softmax(-1)
    return logprobs.gather(1, batch["input_ids"][0, start:, None])[:, 0]


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_choices_have_the_probabilities_of_separate_rows_in_one_pass(family):
    engine, passes, choices = engine_of(family), [], ["1", "2", "10", "é"]
    with engine.model.get_decoder().register_forward_pre_hook(
        lambda _, __, given: passes.append(given["inputs_embeds"].shape[1]), with_kwargs=True
    ):
        questions, found = replies(engine, ROWS, ReplyForm.of_choices(choices))
    assert len(passes) == 1 and passes[0] < sum(len(question.plan) for question in questions) * 2
    for row, reply in zip(ROWS, found, strict=True):
        wanted = torch.stack([taught_logprobs(engine, row, choice).sum() for choice in choices]).softmax(0)
        assert_same(torch.tensor(reply.probabilities), wanted)
        # The unlikely ones must be right too.
        assert_same(torch.tensor(reply.probabilities).log(), wanted.log(), 1e-4)


@pytest.mark.parametrize("family", ["keye_vl", SMOL, QWEN[2]])
def test_every_reply_that_ends_obeys_its_form(family):
    engine = engine_of(family)
    checks = {
        ReplyForm.of_choices(CHOICES): CHOICES.index,
        ReplyForm.of_regex(PATTERN): lambda text: re.fullmatch(PATTERN, text)[0],
        ReplyForm.of_schema(SCHEMA, "it"): lambda text: jsonschema.validate(json.loads(text), SCHEMA),
    }
    for form, check in checks.items():
        torch.manual_seed(0)
        config = with_form(RequestConfig(max_tokens=400, temperature=1), form)
        ended = [each.choices[0] for each in engine.infer(ROWS, config) if each.choices[0].finish_reason == "stop"]
        assert len(ended) >= 3
        for choice in ended:
            check(after_reasoning(choice.message.content))


def test_a_reply_that_is_cut_short_has_not_ended():
    _, found = replies(engine_of("keye_vl"), ROWS[:2], ReplyForm.of_schema(SCHEMA, "it"), most_tokens=5)
    assert [(reply.ended, len(reply.ids)) for reply in found] == [(False, 5)] * 2


def test_the_recorded_log_probabilities_are_those_of_the_row_alone():
    engine = engine_of("keye_vl")
    questions, found = replies(engine, ROWS, None, most_tokens=4, with_confidence=True)
    for row, reply in zip(ROWS, found, strict=True):
        config = RequestConfig(max_tokens=4, temperature=0, logprobs=True)
        wanted = [each["logprob"] for each in engine.infer([row], config)[0].choices[0].logprobs["content"]]
        assert_same(list(reply.logprobs), wanted, 1e-4)
        assert reply.first_token[reply.ids[0]] == max(reply.first_token.values()) == reply.logprobs[0]


@pytest.mark.parametrize("family", [QWEN[2], SMOL], ids=["one token", "spelled out"])
@pytest.mark.parametrize("form", [ReplyForm.of_choices(CHOICES), ReplyForm.of_regex("1|10|dark (red|rose)")])
def test_a_model_reasons_first(family, form):
    engine = engine_of(family, enable_thinking=True)
    script, step = engine.template.tokenizer.encode("So {it is</think>", add_special_tokens=False), iter(range(99))

    def steer(module, arguments, output):
        if hasattr(output, "logits") and (number := next(step)) < len(script):
            output.logits[:, -1, script[number]] += 100

    with engine.model.register_forward_hook(steer):
        (question,), (reply,) = replies(engine, ROWS[:1], form)
    text = engine.template.decode_generate_ids(reply.ids, template_inputs=question.inputs)
    assert reply.ended and text.startswith("<think>\nSo {it is</think>\n\n") and after_reasoning(text) in CHOICES
    _, (endless,) = replies(engine, ROWS[:1], form, most_tokens=3)
    assert not endless.ended and not endless.probabilities
