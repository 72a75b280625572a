"""A real `swift-ext deploy` on localhost, driven by the openai client."""

import base64
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest

from tests import jobs
from tests.engines import NO_REUSE, Rig, logprobs, write_adapter, write_picture, write_undecodable
from tests.support import ROOT, assert_same, checkpoint

FAMILY = "keye_vl"
ENDLESS = 1000


@dataclass
class Server:
    client: openai.OpenAI
    spy: Path
    adapters: dict
    pictures: list

    def ask(self, messages, model="base", **options):
        options = {"max_tokens": 6, "temperature": 0, "logprobs": True, **options}
        return self.client.chat.completions.create(model=model, messages=messages, **options)

    def computed(self):
        """The tokens in each call of the decoder since this was last asked."""
        counts = list(map(int, self.spy.read_text().split()))
        self.spy.write_text("")
        return counts


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy")
    adapters = {name: write_adapter(folder / name, FAMILY, seed) for seed, name in enumerate(("first", "second"))}
    port, spy, log = jobs.rendezvous()["MASTER_PORT"], folder / "spy", folder / "log"
    spy.touch()
    options = {
        "model": checkpoint(FAMILY),
        "adapters": [f"{name}={adapter.path}" for name, adapter in adapters.items()],
        "served_model_name": "base",
        "host": "127.0.0.1",
        "port": port,
        "torch_dtype": "float32",
        "device_map": "cpu",
        "external_plugins": ROOT / "tests" / "plugins" / "spy.py",
    }
    env = {**os.environ, "SPY_FILE": str(spy), "SPY_ENDLESS": str(ENDLESS)}
    with log.open("w") as output:
        process = subprocess.Popen(
            [jobs.SWIFT_EXT, "deploy", *jobs.flags(options)],
            env=env,
            cwd=folder,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        end = time.monotonic() + jobs.DEADLINE
        while f"running on http://127.0.0.1:{port}" not in log.read_text():
            assert process.poll() is None and time.monotonic() < end, log.read_text()[-6000:]
            time.sleep(0.2)
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="none",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as client:
            yield Server(client, spy, adapters, [write_picture(folder / f"{seed}.png", seed) for seed in range(3)])
    finally:
        # The server is a child of the command.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def fresh():
    return Rig(FAMILY, NO_REUSE)


def question(text, picture=None):
    if picture is None:
        return {"role": "user", "content": text}
    url = "data:image/png;base64," + base64.b64encode(Path(picture).read_bytes()).decode()
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}],
    }


def assert_fresh(response, messages, fresh, adapter=None, **options):
    wanted = fresh.ask({"messages": messages}, adapter, **options)
    assert response.choices[0].message.content == wanted.choices[0].message.content
    assert response.usage.prompt_tokens == wanted.usage.prompt_tokens
    assert response.usage.completion_tokens == wanted.usage.completion_tokens
    assert_same([each.logprob for each in response.choices[0].logprobs.content], logprobs(wanted.choices[0]), 1e-4)


@pytest.mark.parametrize("model", ["base", "first", "second"])
def test_turns_with_images_compute_only_what_is_new(server, fresh, model):
    messages, before, adapter = [], None, server.adapters.get(model)
    for number, picture in enumerate([server.pictures[0], None, server.pictures[1], None]):
        messages.append(question(f"Question {number}?", picture))
        server.computed()
        if number == 1:
            chunks = list(server.ask(messages, model, stream=True))
            reply, usage = "".join(chunk.choices[0].delta.content for chunk in chunks), chunks[-1].usage
            wanted = fresh.ask({"messages": messages}, adapter, stream=True)
            assert reply == "".join(chunk.choices[0].delta.content for chunk in wanted)
        else:
            response = server.ask(messages, model)
            assert_fresh(response, messages, fresh, adapter)
            reply, usage = response.choices[0].message.content, response.usage
        if before:
            assert server.computed()[0] <= usage.prompt_tokens - before
        before = usage.prompt_tokens
        messages.append({"role": "assistant", "content": reply})


def test_concurrent_conversations_stay_apart(server, fresh):
    """They differ only in the content of one picture, or in the adapter."""

    def converse(model, picture):
        messages, turns = [], []
        for number in range(3):
            messages = [*messages, question("And?", None if number else picture)]
            turns.append((server.ask(messages, model), messages, fresh, server.adapters.get(model)))
            messages = [*messages, {"role": "assistant", "content": "Yes."}]
        return turns

    with ThreadPoolExecutor(4) as pool:
        done = list(pool.map(converse, ["base", "base", "base", "first"], [*server.pictures, server.pictures[0]]))
    for turns in done:
        for turn in turns:
            assert_fresh(*turn)


def test_beams_run_under_a_named_adapter(server, fresh):
    messages = [question("What is it?", server.pictures[0])]
    response = server.ask(messages, "second", extra_body={"num_beams": 2})
    assert_fresh(response, messages, fresh, server.adapters["second"], num_beams=2)


def test_a_bad_file_reaches_the_client_as_its_error(server, tmp_path):
    messages = [question("What is it?", write_undecodable(tmp_path / "bad.png"))]
    cause = r"\[damaged_file\] The file <\d+ bytes> cannot be decoded"
    with pytest.raises(openai.BadRequestError, match=cause):
        server.ask(messages)
    with pytest.raises(openai.APIError, match=cause):
        list(server.ask(messages, stream=True))
    with pytest.raises(openai.BadRequestError, match=cause):
        batch = str(server.client.base_url).replace("/v1/", "/infer/")
        server.client.post(batch, body={"infer_requests": [{"messages": messages}]}, cast_to=object)
    assert server.ask([question("Still there?")]).usage.completion_tokens


def test_generation_stops_when_the_client_disconnects(server):
    server.computed()
    with server.ask([question("Go on.")], stream=True, max_tokens=ENDLESS, logprobs=False) as stream:
        assert next(stream).choices[0].delta.content.startswith("\n")
    # The server takes this up only after the first request.
    server.ask([question("Next.")])
    assert len(server.computed()) < ENDLESS
