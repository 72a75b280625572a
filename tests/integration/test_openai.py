"""`deploy` against OpenAI's own client, with the server in a thread of this process."""

import base64
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jsonschema
import numpy as np
import openai
import pytest
from swift.infer_engine import InferClient, InferRequest, RequestConfig

from swift_ext import SetupError
from swift_ext.limits import write_saved
from swift_ext.server.sampling import Penalties
from tests.engines import write_adapter
from tests.forms import PATTERN, SCHEMA
from tests.servers import client_of, pipeline
from tests.support import EMBED, QWEN, WIDE, template_for

FAMILY = QWEN[2]
HELLO = [{"role": "user", "content": "Hello."}]
IMAGE = "data:image/png;base64," + base64.b64encode(Path(WIDE).read_bytes()).decode()
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Each was trained with its own image size and system prompt."""
    folder, limits = tmp_path_factory.mktemp("adapters"), template_for(FAMILY).preparer.limits
    for seed, (name, tokens, system) in enumerate([("small", 4, "Be brief."), ("large", 40, None)]):
        write_adapter(folder / name, FAMILY, seed)
        write_saved(folder / name, replace(limits, min_pixels=tokens * 32**2, max_pixels=2 * tokens * 32**2))
        (folder / name / "args.json").write_text(json.dumps({"system": system}))
    return {name: folder / name for name in ("small", "large")}


@pytest.fixture(scope="module")
def client(adapters):
    with client_of(FAMILY, adapters=[f"{name}={folder}" for name, folder in adapters.items()]) as client:
        yield client


def ask(client, messages=HELLO, model="base", **options):
    return client.chat.completions.create(model=model, messages=messages, **{"max_tokens": 6, **options})


def texts(response):
    """The text of each choice, of a whole response or a stream."""
    if not isinstance(response, openai.Stream):
        return [choice.message.content for choice in response.choices]
    found = {}
    for chunk in response:
        for choice in chunk.choices:
            found[choice.index] = found.get(choice.index, "") + (choice.delta.content or "")
    return [found[index] for index in range(len(found))]


def ids(text):
    return template_for(FAMILY).tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture
def say(monkeypatch):
    """Makes the model write a text, in requests that have a penalty."""

    def script(text):
        tokens = ids(text + "<|im_end|>")

        def force(self, input_ids, scores):
            scores = scores.clone()
            scores[:, tokens[min(input_ids.shape[1] - self.prompt_length, len(tokens) - 1)]] += 1000
            return scores

        monkeypatch.setattr(Penalties, "__call__", force)
        return {"presence_penalty": 1, "max_tokens": len(tokens) + 5}

    return script


def test_each_adapter_is_served_as_it_would_be_alone(client, adapters):
    lengths = set()
    for name in "small", "large", "base":
        beside = ask(client, PICTURE, name, temperature=0, logprobs=True)
        with client_of(FAMILY, adapters=adapters.get(name)) as alone:
            wanted = ask(alone, PICTURE, temperature=0, logprobs=True)
        assert (beside.model, beside.usage, texts(beside)) == (name, wanted.usage, texts(wanted))
        found, expected = ([token.logprob for token in each.choices[0].logprobs.content] for each in (beside, wanted))
        assert found == pytest.approx(expected, abs=1e-4)
        lengths.add(beside.usage.prompt_tokens)
    assert len(lengths) == 3


def test_a_system_prompt_that_the_operator_gives_holds_for_all(adapters):
    served = pipeline(FAMILY, adapters=[f"{name}={folder}" for name, folder in adapters.items()], system="Be brief.")
    assert {model.template.template_meta.default_system for model in served.models.values()} == {"Be brief."}


def test_adapters_that_need_different_models_are_refused(adapters, tmp_path):
    write_adapter(tmp_path, FAMILY, 0)
    (tmp_path / "args.json").write_text(json.dumps({"new_special_tokens": ["<new>"]}))
    with pytest.raises(SetupError, match="--new_special_tokens .* Serve them apart"):
        pipeline(FAMILY, adapters=[f"a={adapters['small']}", f"b={tmp_path}"])


@pytest.mark.parametrize("backend", ["sglang", "lmdeploy"])
def test_other_backends_are_refused_by_name(backend):
    with pytest.raises(SetupError, match=f"--infer_backend {backend} is not supported"):
        pipeline(FAMILY, infer_backend=backend)


@pytest.mark.parametrize("stream", [False, True])
def test_a_seed_repeats_a_reply(client, stream):
    first, again, other = (texts(ask(client, temperature=1, seed=seed, n=2, stream=stream)) for seed in (1, 1, 5))
    assert first == again != other and first[0] != first[1]


@pytest.mark.parametrize("stream", [False, True])
def test_bias_and_penalties_steer_the_reply(client, stream):
    (a,), (b,) = ids("a"), ids("b")
    options = {"temperature": 0, "stream": stream, "logprobs": True}
    assert texts(ask(client, logit_bias={str(a): 100}, n=2, **options)) == ["aaaaaa"] * 2
    # Once it has been said 25 times, a penalty of 2 for each outweighs the lead of 50.
    (text,) = texts(ask(client, logit_bias={str(a): 100, str(b): 50}, frequency_penalty=2, max_tokens=40, **options))
    assert text.startswith("a" * 15) and "b" in text


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_holds_no_empty_reasoning_and_no_stop_sequence(client, say, stream):
    assert texts(ask(client, stream=stream, **say("Red. END Blue."))) == ["Red. END Blue."]
    assert texts(ask(client, stream=stream, stop=" END", **say("Red. END Blue."))) == ["Red."]


def test_tool_calls_come_as_calls(client, say):
    options = {"tools": TOOLS, **say("<tool_call>\n<function=f>\n</function>\n</tool_call>" * 2)}
    (choice,) = ask(client, **options).choices
    assert (choice.message.content, choice.finish_reason, len(choice.message.tool_calls)) == (None, "tool_calls", 2)
    with client.chat.completions.stream(model="base", messages=HELLO, parallel_tool_calls=False, **options) as stream:
        (choice,) = stream.get_final_completion().choices
    assert not choice.message.content and [call.function.name for call in choice.message.tool_calls] == ["f"]


def test_a_stream_ends_with_the_usage_of_the_whole_response(client):
    whole = ask(client, temperature=0, n=2)
    *chunks, last = ask(client, temperature=0, n=2, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.model, chunk.usage) for chunk in chunks} == {(last.id, "base", None)}


def test_nulls_and_the_developer_role(client):
    nulls = dict.fromkeys(["n", "stop", "seed", "logprobs", "stream", "presence_penalty", "audio", "tools"])
    system, developer = (
        ask(client, [{"role": role, "content": "Be kind."}, *HELLO], temperature=0, extra_body=nulls)
        for role in ("system", "developer")
    )
    assert (system.usage, texts(system)) == (developer.usage, texts(developer))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}),
        ("tool_choice", "required"),
        ("tools", [{"type": "function", "function": {"name": "f", "strict": True}}]),
        ("reasoning_effort", "low"),
        ("store", True),
        ("best_of", 2),
        ("top_logprobs", 2),
        ("logit_bias", {"100000000": 1}),
        ("prompt_logprobs", 1),
        ("temperature", -1),
        ("max_token", 5),
    ],
)
def test_a_field_that_would_do_nothing_is_refused_by_name(client, field, value):
    with pytest.raises(openai.BadRequestError, match=field) as caught:
        ask(client, extra_body={field: value})
    assert caught.value.param.startswith(field) and caught.value.type == "invalid_request_error"


def test_errors_have_openais_statuses(client):
    with pytest.raises(openai.AuthenticationError, check=lambda error: error.code == "invalid_api_key"):
        ask(client.with_options(api_key="wrong"))
    with pytest.raises(openai.NotFoundError, check=lambda error: error.code == "model_not_found"):
        ask(client, model="other")
    with pytest.raises(openai.NotFoundError, check=lambda error: error.type == "invalid_request_error"):
        client.responses.create(model="base", input="Hello.")
    with pytest.raises(openai.BadRequestError, match="no embedding model"):
        client.embeddings.create(model="base", input="Hello.")
    with pytest.raises(openai.BadRequestError, match="forbidden_path"):
        ask(client, extra_body={"images": [WIDE]}, stream=True)
    assert client.models.retrieve("small").id == "small"


def test_requests_beyond_the_bound_get_429(client, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Penalties, "__call__", lambda self, input_ids, scores: release.wait(120) and scores)
    streams = [ask(client, stream=True, presence_penalty=1) for _ in range(3)]
    try:
        with pytest.raises(openai.RateLimitError, match="SWIFT_EXT_MAX_REQUESTS"):
            ask(client)
        assert len(client.models.list().data) == 3
    finally:
        release.set()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(texts, streams))
    assert ask(client.with_options(max_retries=3)).usage.completion_tokens


def test_completions_take_a_list_and_give_their_own_form(client):
    options = {"model": "base", "max_tokens": 3, "temperature": 0, "logprobs": 2}
    both = client.completions.create(prompt=["One", "Two"], **options)
    streamed = list(client.completions.create(prompt="Two", stream=True, **options))
    assert both.object == streamed[0].object == "text_completion" and [each.index for each in both.choices] == [0, 1]
    assert both.choices[1].text == "".join(chunk.choices[0].text for chunk in streamed)
    assert len(both.choices[0].logprobs.token_logprobs) == len(both.choices[0].logprobs.top_logprobs) == 3


def test_ms_swifts_own_client_still_works(client, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    theirs, config = InferClient(base_url=str(client.base_url)[:-1], api_key="key"), RequestConfig(6, temperature=0)
    (whole,) = theirs.infer([InferRequest(HELLO)], config, model="base")
    (stream,) = theirs.infer([InferRequest(HELLO)], replace(config, stream=True), model="base")
    streamed = "".join(chunk.choices[0].delta.content for chunk in stream if chunk)
    assert [whole.choices[0].message.content] == [streamed] == texts(ask(client, temperature=0))


def test_an_embedder_takes_lists():
    with client_of(EMBED) as client:
        inputs = [f"Text {number}" for number in range(18)]
        together = client.embeddings.create(model="base", input=inputs)
        alone = client.embeddings.create(model="base", input=inputs[-1], encoding_format="float")
        assert together.model == "base" and [each.index for each in together.data] == list(range(18))
        np.testing.assert_allclose(together.data[-1].embedding, alone.data[0].embedding, atol=1e-6)
        assert client.embeddings.create(model="base", input="A", dimensions=len(alone.data[0].embedding)).data
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            client.embeddings.create(model="base", input="A", dimensions=4)
        with pytest.raises(openai.BadRequestError, match="forbidden_path"):
            client.embeddings.create(model="base", input="<image>", extra_body={"images": [WIDE]})


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_has_the_form_that_is_asked_for(client, stream):
    options = {"max_tokens": 500, "temperature": 1, "seed": 0, "n": 2, "stream": stream}
    form = {"type": "json_schema", "json_schema": {"name": "receipt", "schema": SCHEMA, "strict": True}}
    for text in texts(ask(client, PICTURE, "small", response_format=form, **options)):
        jsonschema.validate(json.loads(text), SCHEMA)
    for text in texts(ask(client, extra_body={"structured_outputs_regex": PATTERN}, **options)):
        assert re.fullmatch(PATTERN, text)
    (cut,) = ask(client, response_format={"type": "json_object"}, max_tokens=1).choices
    assert (cut.message.content, cut.finish_reason) == ("{", "length")


@pytest.mark.parametrize("family", [FAMILY, "keye_vl"])
def test_a_required_call_is_made_with_arguments_that_fit(family):
    parameters = {**SCHEMA, "properties": {**SCHEMA["properties"], "note": {"type": "string", "maxLength": 3}}}
    tools = [*TOOLS, {"type": "function", "function": {"name": "read", "parameters": parameters, "strict": True}}]
    named = {"type": "function", "function": {"name": "read"}}
    with client_of(family) as client:
        for seed in range(3):
            options = {"tools": tools, "max_tokens": 900, "temperature": 1, "seed": seed}
            (choice,) = ask(client, tool_choice=named, **options).choices
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "read")
            jsonschema.validate(json.loads(call.function.arguments), parameters)
        options["tools"] = tools[1:]
        (choice,) = ask(client, tool_choice="required", parallel_tool_calls=False, **options).choices
        assert choice.message.tool_calls[0].function.name == "read"
