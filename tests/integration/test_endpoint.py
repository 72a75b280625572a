"""`score --endpoint`, against real servers on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from swift_ext.score.client_rows import request_for
from tests.documents import filled, pdf
from tests.engines import write_adapter
from tests.scoring import score  # noqa: F401
from tests.servers import client_of
from tests.support import CLIP, QWEN, SMALL_VIDEO, SMOL, TALL, WIDE, chat, checkpoint, opt_in
from tests.training import row_of

KEY = "sk-a-secret-key-1234"
LIMITS = {**SMALL_VIDEO, "MIN_PIXELS": 4096, "MAX_PIXELS": 8192}
AGENT = {
    "tools": [{"name": "zoom", "description": "Größer.", "parameters": {"type": "object", "properties": {}}}],
    "messages": [
        {"role": "user", "content": "<image>Is <ref-object> at <bbox>?"},
        {"role": "tool_call", "content": '{"name": "zoom", "arguments": {"times": 2}}'},
        {"role": "tool_response", "content": "<image>"},
        {"role": "assistant", "content": "Yes."},
    ],
    "images": [WIDE, TALL],
    "objects": {"ref": ["a cat"], "bbox": [[3, 5, 40, 30]]},
}


@pytest.fixture
def compare(score, monkeypatch):  # noqa: F811
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def run(family, rows, served_env=None, trained=None, **served):
        """The server's run, for a server that has other variables and flags than training."""
        with client_of(family, {**LIMITS, **(served_env or {})}, api_key=KEY, **served) as client:
            model = {"model": checkpoint(family), **opt_in(family), "torch_dtype": "float32", **(trained or {})}
            found = score(rows, env=LIMITS, endpoint=client.base_url, max_new_tokens=3, metric="exact", **model)
        assert found.code == 0 and KEY not in found.out + found.err + Path("scores.json").read_text()
        return found.runs["served"], found.out

    return run


def test_a_server_that_serves_as_trained_is_found_to(compare):
    Path("a.pdf").write_bytes(pdf(filled(1, 0, 0), filled(0, 1, 0)))
    rows = [row_of(QWEN[2], kind) for kind in ("text", "image", "video")]
    rows += [AGENT, chat("Untagged?", "Yes.", images=[{"path": "a.pdf", "page": 2}]), row_of(QWEN[2], "video", 1)]
    served, printed = compare(QWEN[2], rows)
    assert (served["role"], served["prompts_unlike_training"], served["likely_causes"]) == ("served", 0, [])
    assert served["same_answers"] == 5 and served["first_token_gap"] < 1e-4 and "serves what was trained" in printed
    (failed,) = served["failed"]
    assert failed["row"].endswith("rows.jsonl:6") and "list of frames" in failed["message"]


@pytest.mark.parametrize(
    ("family", "differences", "unlike", "causes"),
    [
        (QWEN[1], {"served_env": {"MAX_PIXELS": 4096}}, 1, ["image size"]),
        (SMOL, {"served_env": {"MAX_NUM": 1}}, 1, ["tiles"]),
        (QWEN[1], {"served_env": {"FPS": 6}}, 1, ["frames"]),
        (QWEN[2], {"enable_thinking": True, "system": "Hi."}, 3, ["the system prompt", "thinking"]),
        (QWEN[0], {"trained": {"system": "Be brief."}}, 3, ["the system prompt"]),
    ],
)
def test_a_wrong_setting_is_caught_with_its_cause(compare, family, differences, unlike, causes):
    rows = [chat("Hi?", "A"), chat("<image>Hi?", "A", images=[WIDE])]
    served, printed = compare(family, rows + [chat("<video>Hi?", "A", videos=[CLIP])] * (family != SMOL), **differences)
    assert served["prompts_unlike_training"] == unlike and "does NOT serve" in printed
    assert [cause.partition(".")[0] for cause in served["likely_causes"]] == causes


def test_a_server_without_the_adapter_is_caught(compare, tmp_path):
    write_adapter(tmp_path / "tuned", "keye_vl", 0)
    served, _ = compare("keye_vl", [row_of("keye_vl", "image")], trained={"adapters": tmp_path / "tuned"})
    assert served["prompts_unlike_training"] == 0 and served["likely_causes"][0].startswith("the weights")


class Echo(BaseHTTPRequestHandler):
    """Answers with the question, unless the server has a status for that."""

    def do_GET(self):
        self.reply(200 if self.headers["Authorization"] == f"Bearer {KEY}" else 401, {"data": [{"id": "only"}]})

    def do_POST(self):
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        self.server.asked.append(question)
        choice = {"message": {"content": question + self.server.suffix}, "finish_reason": "stop"}
        self.reply(
            self.server.statuses.get(question, 200), {"choices": [choice], "echo": self.headers["Authorization"]}
        )

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def echo(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.url, server.asked, server.statuses, server.suffix = f"http://127.0.0.1:{server.server_port}", [], {}, ""
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_failed_row_is_named_and_only_a_stopped_run_is_gone_on_with(score, echo):  # noqa: F811
    rows = [chat(name, name) for name in "abcdefghij"]

    def run():
        echo.asked.clear()
        return score(rows, endpoint=echo.url, max_requests=1, metric="exact")

    echo.statuses = {"b": 400, **dict.fromkeys("efgh", 503)}
    stopped = run()
    assert stopped.code == 2 and "has stopped answering" in stopped.err and KEY not in stopped.err
    assert echo.asked.count("e") == 3 and "i" not in echo.asked
    echo.statuses = {"b": 400}
    resumed = run()
    served = resumed.runs["served"]
    assert echo.asked == list("abefghij") and served["scores"]["exact"]["value"] == 0.9
    assert served["prompts_unlike_training"] is None and served["failed"][0]["row"].endswith("rows.jsonl:2")
    assert KEY not in resumed.out + json.dumps(served)
    echo.statuses = {"j": 503}
    assert run().code == 0 and len(set(echo.asked)) == 10
    # Another model at the same address.
    echo.statuses, echo.suffix = {}, " too"
    assert run().runs["served"]["scores"]["exact"]["value"] == 0


def test_a_server_that_cannot_be_used_stops_the_command(score, echo, monkeypatch):  # noqa: F811
    def error(**options):
        found = score([chat("a", "a")], **{"endpoint": echo.url, **options})
        assert found.code == 2 and not echo.asked
        return found.err

    assert "has only. Name the one" in error(served_model_name="other")
    assert "does not take --torch_dtype" in error(torch_dtype="float32")
    assert "is no URL" in error(endpoint="127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    assert "Set OPENAI_API_KEY" in error()


def test_a_request_holds_the_files_own_bytes_and_calls_in_the_protocols_form():
    question, call, response = request_for(AGENT, None)["messages"]
    assert question["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    assert question["content"][1]["text"].startswith("Is a cat at [(")
    assert call["tool_calls"][0]["function"] == {"name": "zoom", "arguments": '{"times": 2}'}
    assert (response["role"], response["tool_call_id"]) == ("tool", call["tool_calls"][0]["id"])
