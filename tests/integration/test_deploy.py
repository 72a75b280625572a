"""A real `swift-ext deploy` on localhost, driven by the openai client."""

import base64
import http.client
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest

from tests import jobs
from tests.engines import NO_REUSE, Rig, logprobs, write_adapter, write_picture, write_undecodable
from tests.samples import numbered_frames, png_bytes, serving, write_video
from tests.support import ROOT, assert_same, checkpoint

FAMILY = "keye_vl"
ENDLESS = 1000
SECRET = b"PASSWORD=hunter2"
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer key"}
CHAT, COMPLETION, BATCH = "/v1/chat/completions", "/v1/completions", "/infer/"


@dataclass
class Server:
    client: openai.OpenAI
    spy: Path
    adapters: dict
    pictures: list
    allowed: Path
    """The one folder that clients may name. The server's working directory is its parent."""

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.client.base_url.port, timeout=120))

    def start(self, connection, route, row, **options):
        """Send `row` to a route, in that route's form."""
        options = {"max_tokens": 1, "temperature": 0, **options}
        body = {"model": "base", **row, **options}
        if route == BATCH:
            body = {"infer_requests": [row], "request_config": options}
        elif route != CHAT:
            body["prompt"] = body.pop("messages")[0]["content"]
        connection.request("POST", route, json.dumps(body), HEADERS)

    def post(self, route, row, **options):
        """The status and the text of the answer."""
        with self.connect() as connection:
            self.start(connection, route, row, **options)
            response = connection.getresponse()
            return response.status, response.read().decode()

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
    (allowed := folder / "allowed").mkdir()
    options = {
        "model": checkpoint(FAMILY),
        "adapters": [f"{name}={adapter.path}" for name, adapter in adapters.items()],
        "served_model_name": "base",
        "port": port,
        "api_key": "key",
        "torch_dtype": "float32",
        "device_map": "cpu",
        "external_plugins": ROOT / "tests" / "plugins" / "spy.py",
    }
    env = {**os.environ, "SPY_FILE": str(spy), "SPY_ENDLESS": str(ENDLESS), "no_proxy": "127.0.0.1,localhost"}
    env |= {
        "SWIFT_MEDIA_ALLOWED_DIRS": str(allowed),
        "SWIFT_URL_ALLOWED_HOSTS": "127.0.0.1",
        "SWIFT_MAX_DOWNLOAD_SIZE_MB": "1",
        "SWIFT_EXT_MAX_REQUEST_MB": "15",
    }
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
            api_key="key",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as client:
            pictures = [write_picture(allowed / f"{seed}.png", seed) for seed in range(3)]
            yield Server(client, spy, adapters, pictures, allowed)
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


@pytest.mark.parametrize("route", [CHAT, COMPLETION, BATCH])
def test_a_request_that_is_not_streamed_stops_too(server, route):
    server.computed()
    with server.connect() as connection:
        server.start(connection, route, {"messages": [question("Go on.")]}, max_tokens=ENDLESS)
        end = time.monotonic() + jobs.DEADLINE
        while not server.spy.read_text():
            assert time.monotonic() < end
            time.sleep(0.01)
    server.ask([question("Next.")])
    assert len(server.computed()) < ENDLESS


def test_max_completion_tokens_limits_the_reply_and_overrides_max_tokens(server):
    for max_tokens in openai.omit, 6:
        response = server.ask([question("Go on.")], max_tokens=max_tokens, max_completion_tokens=2)
        assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (2, "length")


@pytest.mark.parametrize("content", [{"content": None, "refusal": None, "annotations": []}, {}])
def test_an_assistant_turn_may_hold_only_tool_calls(server, fresh, content):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}

    def conversation(turn):
        result = {"role": "tool", "tool_call_id": "1", "content": "Rain."}
        return [question("Weather?"), {"role": "assistant", "tool_calls": [call], **turn}, result]

    assert_fresh(server.ask(conversation(content)), conversation({"content": ""}), fresh)


def spellings(value):
    """Ways to hand the server an image, each with a route that takes it."""
    image, video = [question("<image>What?")], [question("<video>What?")]
    for route in CHAT, COMPLETION, BATCH:
        yield route, {"messages": image, "images": [value]}
    for entry in {"bytes": None, "path": value}, {"path": value}:
        yield BATCH, {"messages": image, "images": [entry]}
    yield BATCH, {"messages": video, "videos": [[{"path": value}, value]]}
    for part in {"type": "image_url", "image_url": {"url": value}}, {"type": "image", "image": value}:
        yield CHAT, {"messages": [{"role": "user", "content": [part]}]}
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look", "arguments": "{}"}}]}
    yield CHAT, {"messages": [question("What?"), call, {"role": "tool", "content": [{"type": "image", "path": value}]}]}
    # In text, only what looks like a file's name is taken for one.
    if value.lower().endswith(".png"):
        yield COMPLETION, {"messages": [question(f"<img>{value}</img>What?")]}


def test_allowed_files_and_hosts_are_read_in_every_spelling(server):
    (server.allowed / "link-inside.png").symlink_to(server.pictures[0])
    with serving(Path(server.pictures[0]).read_bytes()) as host:
        for value in "allowed/link-inside.png", f"{host.url}/hop?/a.png":
            for route, row in spellings(value):
                status, text = server.post(route, row)
                assert status == 200, (route, row, text)
        host.requests.clear()
        server.post(CHAT, {"messages": [question("<image>What?")], "images": [f"{host.url}/a.png"]})
        assert host.requests == ["/a.png"]


def test_no_spelling_or_link_leaves_the_allowed_folders(server):
    allowed, outside = server.allowed, write_picture(server.allowed.parent / "allowed-not.png", 9)
    (allowed / "link.png").symlink_to(outside)
    (allowed / "up").symlink_to(allowed.parent)
    name = Path(outside).name
    paths = [outside, name, f" {outside}\n", f"file://{outside}", "/" * 300 + outside, outside + ".absent"]
    for path in *paths, f"{allowed}/../{name}", f"{allowed}/link.png", f"{allowed}/up/{name}":
        for route, row in spellings(path):
            status, text = server.post(route, row)
            assert status == 400 and "[forbidden_path]" in text, (route, row, text)
    status, text = server.post(CHAT, {"messages": [question("<image>What?")], "images": [outside]}, stream=True)
    assert status == 400 and "SWIFT_MEDIA_ALLOWED_DIRS" in text


def test_no_spelling_or_redirect_reaches_a_host_that_is_not_allowed(server):
    with serving(b"") as listed, serving(Path(server.pictures[0]).read_bytes()) as other:
        url = f"http://localhost:{other.server_port}/a.png"
        for value in url, " " + url.upper(), f"{listed.url}/hop?{url}", url.replace("//", "//127.0.0.1@"):
            for route, row in spellings(value):
                status, text = server.post(route, row)
                assert status == 400 and "[forbidden_url]" in text, (route, row, text)
        assert listed.requests and not other.requests


def test_a_harmless_key_hides_no_other(server):
    outside = write_picture(server.allowed.parent / "hidden.png", 9)
    with serving(Path(outside).read_bytes()) as other:
        for value in outside, f"http://localhost:{other.server_port}/a.png":
            for entry in {"url": "data:,", "path": value}, {"url": "data:,", "bytes": value}:
                assert server.post(BATCH, {"messages": [question("<image>")], "images": [entry]})[0] == 400
                assert server.post(BATCH, {"messages": [question("<video>")], "videos": [[entry] * 2]})[0] == 400
        assert not other.requests


@pytest.mark.parametrize("kind", ["image", "video"])
def test_errors_tell_nothing_of_a_files_content(server, kind):
    def error(value):
        status, text = server.post(BATCH, {"messages": [question(f"<{kind}>What?")], f"{kind}s": [str(value)]})
        assert status == 400
        return text

    path, messages = server.allowed / "notes", set()
    for content in SECRET, b"<html>" + SECRET, b"version https://git-lfs" + SECRET:
        path.write_bytes(content)
        messages.add(error(path))
    assert len(messages) == 1 and "[not_media]" in messages.pop()
    # Pillow quotes the header that it cannot parse.
    path.write_bytes(b"P6 1 hunter2 255 ")
    assert "hunter2" not in error(path)


def refusal(server, row, route=CHAT, **options):
    server.computed()
    status, text = server.post(route, row, **options)
    assert status in (400, 413) and not server.computed(), text
    return json.loads(text)["message"]


def test_a_body_over_the_operators_limit_is_refused_before_it_is_read(server):
    with server.connect() as connection:
        connection.request("POST", CHAT, headers={**HEADERS, "Content-Length": str(10**10)})
        assert connection.getresponse().status == 413
    with server.connect() as connection:
        connection.request("POST", BATCH, iter([b" " * 10**6] * 16), HEADERS)
        response = connection.getresponse()
        assert response.status == 413 and b"15,000,000 bytes" in response.read()
    assert "SWIFT_EXT_MAX_REQUEST_MB" in refusal(server, {"messages": [question("a" * 16_000_000)]})


def test_too_much_text_is_refused_wherever_it_stands(server):
    tool = {"type": "function", "function": {"name": "f", "description": "a " * 1_100_000, "parameters": {}}}
    for route in CHAT, COMPLETION, BATCH:
        assert "SWIFT_EXT_MAX_TEXT_MB" in refusal(server, {"messages": [question("a " * 6_000_000)]}, route)
    for row in (
        {"messages": [question("字" * 300_000)] * 3},
        {"messages": [question("Hello.")], "tools": [tool]},
        {"messages": [question("Hello.")], "objects": {"ref": [[]] * 1_100_000}},
    ):
        assert "SWIFT_EXT_MAX_TEXT_MB" in refusal(server, row)


def test_too_many_pixels_are_refused_from_the_headers(server):
    """These files hold no pixels, so any attempt to decode one would give another error."""

    def with_images(side, count):
        image = base64.b64encode(png_bytes(side, side, 1, 0, [])).decode()
        return {"messages": [question("<image>" * count)], "images": [image] * count}

    assert "SWIFT_EXT_MAX_IMAGE_PIXELS" in refusal(server, with_images(17_000, 1))
    assert "SWIFT_EXT_MAX_REQUEST_PIXELS" in refusal(server, with_images(10_000, 11), stream=True)


def test_downloads_and_the_count_of_replies_are_bounded(server):
    path = write_video(server.allowed / "a.mp4", numbered_frames(4))
    with serving(path.read_bytes() + bytes(600_000)) as host:
        one = {"messages": [question("<video>")], "videos": [f"{host.url}/a.mp4"]}
        assert server.post(CHAT, one)[0] == 200
        for videos in [f"{host.url}/endless"], [f"{host.url}/a.mp4"] * 2:
            row = {"messages": [question("<video>" * len(videos))], "videos": videos}
            assert "SWIFT_MAX_DOWNLOAD_SIZE_MB" in refusal(server, row)
    assert "or equal to 128" in refusal(server, {"messages": [question("Hello.")]}, n=10**6)


@pytest.mark.parametrize("body", ["{", "[]", '{"infer_requests": [{"unknown": 1}]}'])
def test_a_malformed_batch_is_a_bad_request(server, body):
    with server.connect() as connection:
        connection.request("POST", BATCH, body, HEADERS)
        assert connection.getresponse().status == 400


def test_a_malformed_tool_choice_is_not_a_server_error(server):
    row = {"messages": [question("Hello.")], "tools": [{"type": "function"}], "tool_choice": {"type": "function"}}
    status, text = server.post(CHAT, row)
    assert status == 400 and json.loads(text)["error"]["param"] == "tool_choice"
