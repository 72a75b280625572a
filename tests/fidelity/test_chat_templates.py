"""Rows and prompts against the checkpoint's own chat template."""

import copy
import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_ext import SetupError, saving
from tests.chat_formats import PUBLISHED, needs_templates, published, rendered, tokenizer_with, with_template
from tests.qwen import NO_THINKING, QWEN3, QWEN3_5
from tests.support import chat, load, pieces_of, template_for

TOOLS = [{"type": "function", "function": {"name": "zoom", "description": "Größer.", "parameters": {"type": "object"}}}]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

words = st.text("ab é.\n", min_size=1, max_size=6).filter(str.strip)
values = st.none() | st.booleans() | st.integers(-9, 9) | st.just(2.5) | words
arguments = st.dictionaries(st.sampled_from("xyz"), values | st.lists(values, max_size=2), max_size=3)


@st.composite
def replies(draw, calls, keys):
    """A reply, with its reasoning in any of the ways that a template reads."""
    answer = draw(words | st.just("") if calls else words)
    way = draw(st.sampled_from(["none", "empty", "inline", "tight", *(["key", "unopened"] if keys else [])]))
    reasoning = draw(words)
    content = {
        "empty": NO_THINKING + answer,
        "inline": f"<think>\n{reasoning}\n</think>\n\n{answer}",
        "tight": f"<think>{reasoning}</think>{answer}",
        "unopened": f"{reasoning}\n</think>\n\n{answer}",
        "key": answer.lstrip(),
    }.get(way, answer)
    reply = {"role": "assistant", "content": content, **({"reasoning_content": reasoning} if way == "key" else {})}
    if calls:
        made = draw(st.lists(arguments, min_size=1, max_size=2))
        reply["tool_calls"] = [{"type": "function", "function": {"name": "zoom", "arguments": each}} for each in made]
    return reply


@st.composite
def conversations(draw, tools, keys):
    messages = [{"role": "system", "content": draw(words)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages += [{"role": "user", "content": text} for text in draw(st.lists(words, min_size=1, max_size=2))]
        for _ in range(draw(st.integers(0, 2)) if tools else 0):
            messages.append(draw(replies(True, keys)))
            messages += [{"role": "tool", "content": draw(words)} for _ in messages[-1]["tool_calls"]]
        messages.append(draw(replies(False, keys)))
    return messages


@cache
def template_with(name, mode):
    return template_for(tokenizer_with(PUBLISHED[name], published(name)), mode=mode)


def taught_turns(template, row):
    """For each run of supervised tokens, the ids of its sequence up to its end."""
    for piece in pieces_of(template.plan(copy.deepcopy(row))):
        labels = [*piece["labels"], -100]
        for end in range(1, len(labels)):
            if labels[end - 1] >= 0 > labels[end]:
                yield piece["input_ids"][:end]


@needs_templates
@pytest.mark.parametrize("name", PUBLISHED)
@given(data=st.data())
@settings(max_examples=40)
def test_every_taught_turn_and_every_prompt_has_the_templates_tokens(name, data):
    tools = TOOLS if "2.5" not in name and data.draw(st.booleans()) else None
    messages = data.draw(conversations(tools, keys="instruct" not in name))
    source, trainer, server = published(name), template_with(name, "train"), template_with(name, "transformers")
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    encode = trainer.tokenizer.encode
    expected = [encode(rendered(source, messages[: place + 1], tools)) for place in places]
    found = list(taught_turns(trainer, {"messages": messages, "tools": tools}))
    assert list(map(trainer.tokenizer.decode, found)) == list(map(trainer.tokenizer.decode, expected))
    assert found == expected
    for place in places:
        options = data.draw(st.sampled_from([{}, {"enable_thinking": True}, {"enable_thinking": False}]))
        options = options if "3.5" in name else {}
        prompt = server.plan({"messages": messages[:place], "tools": tools, "chat_template_kwargs": options})
        assert prompt["input_ids"] == encode(rendered(source, messages[:place], tools, **options))


def call_text(template):
    call = {"role": "tool_call", "content": {"name": "zoom", "arguments": {"sharp": True, "to": None}}}
    return template.tokenizer.decode(template.plan({"messages": [*chat("A")["messages"], call]})["input_ids"])


@needs_templates
def test_a_variant_of_a_template_is_followed():
    source = published("qwen3.5-9b")
    as_json = source.replace("else args_value | string %}", "or true else args_value %}").replace(
        "args_value | tojson | safe if", "args_value if args_value is string else args_value | tojson | safe if"
    )
    assert "\nTrue\n" in call_text(template_for(tokenizer_with(QWEN3_5, source)))
    assert "\ntrue\n" in call_text(template_for(tokenizer_with(QWEN3_5, as_json)))

    keeping = source.replace("loop.index0 > ns.last_query_index", "true")
    template, row = template_for(tokenizer_with(QWEN3_5, keeping)), chat("A", "<think>\nB\n</think>\n\nC", "D", "E")
    assert template.tokenizer.decode(template.plan(row)["input_ids"]) == rendered(keeping, row["messages"])


def test_a_templates_own_system_prompt_is_followed():
    source = "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are Fig.<|im_end|>\n{% endif %}" + CHATML
    tokenizer, row = tokenizer_with(QWEN3, source), chat("A", "B")
    assert tokenizer.decode(template_for(tokenizer).plan(row)["input_ids"]) == rendered(source, row["messages"])
    assert "Be brief." in tokenizer.decode(template_for(tokenizer, default_system="Be brief.").plan(row)["input_ids"])


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (CHATML.replace("{{ m.role }}\n", "{{ m.role }}:\n"), r"After '<\|im_start\|>user', .* writes ':\\n Which"),
        (CHATML.replace("assistant\n{% endif", "assistant\nSure: {% endif"), "writes 'Sure: ' and swift_ext writes ''"),
        ("{% for m in messages %}{{ m.content }}", "fails on a plain conversation"),
    ],
)
def test_another_format_stops_the_job_and_is_shown(source, shown):
    with pytest.raises(SetupError, match=shown):
        template_for(tokenizer_with(QWEN3, source))


def test_inference_can_still_use_such_a_template():
    source = CHATML.replace("{{ m.role }}\n", "{{ m.role }}:\n")
    template = template_for(tokenizer_with(QWEN3, source), mode="transformers", template_backend="jinja")
    assert template.tokenizer.decode(template.plan(chat("A"))["input_ids"]) == rendered(source, chat("A")["messages"])


@needs_templates
@pytest.mark.parametrize(
    ("old", "new", "of_tools"), [("<|vision_start|>", "Picture: <|vision_start|>", False), ("# Tools", "# Kit", True)]
)
def test_a_difference_in_media_stops_all_rows_and_one_in_tools_those_with_tools(old, new, of_tools):
    tokenizer = tokenizer_with(QWEN3, published("qwen3-vl-8b-instruct").replace(old, new))
    if of_tools:
        assert template_for(tokenizer).plan(chat("A", "B"))["input_ids"]
    with pytest.raises(SetupError, match=new[2:5]):
        template_for(tokenizer).plan(chat("A", "B", tools=TOOLS if of_tools else None))


@needs_templates
def test_an_exports_template_keeps_reasoning_as_training_did_if_it_can(tmp_path):
    source = published("qwen3.5-9b").replace("if loop.index0 >", "if preserve_thinking is true or loop.index0 >")
    model, tokenizer = load(QWEN3_5, with_template(QWEN3_5, source))
    row = chat("A", "<think>\nB\n</think>\n\nC", "D", "E")
    trained = tokenizer.decode(template_for(tokenizer, preserve_thinking=True).plan(row)["input_ids"])
    model.save_pretrained(tmp_path)
    saving.complete(str(tmp_path), tokenizer)
    assert rendered((tmp_path / "chat_template.jinja").read_text(), row["messages"]) == trained
    assert rendered(source, row["messages"]) != trained


@needs_templates
@pytest.mark.parametrize(("name", "reasons"), [("qwen3.5-0.8b", True), ("qwen3.5-9b", False)])
def test_an_exports_template_reasons_as_training_did_unless_a_request_says_otherwise(tmp_path, name, reasons):
    model, tokenizer = load(QWEN3_5, with_template(QWEN3_5, published(name)))
    template_for(tokenizer, enable_thinking=reasons)
    model.save_pretrained(tmp_path)
    saving.complete(str(tmp_path), tokenizer)
    assert json.loads((tmp_path / "swift_ext.json").read_text())["enable_thinking"] is reasons
    exported, question = (tmp_path / "chat_template.jinja").read_text(), chat("A")["messages"]
    assert rendered(exported, question) == rendered(published(name), question, enable_thinking=reasons)
    assert rendered(exported, question, enable_thinking=not reasons) == rendered(published(name), question)
    reopened = template_for(load(QWEN3_5, tmp_path, load_model=False)[1], mode="transformers")
    assert tokenizer.decode(reopened.plan(chat("A"))["input_ids"]) == rendered(exported, question)
