"""Real servers on loopback, each with its engine in a second process."""

import json
import os
import re
import shlex
import sys

import pytest

from swift_ext.launch import swift_command
from tests import jobs
from tests.chat_formats import PUBLISHED, needs_templates, published, with_template
from tests.listening import listening
from tests.scoring import score  # noqa: F401
from tests.support import CLIP, WIDE, chat, checkpoint, load, mixed_rows, template_for
from tests.vllm.support import (
    ENGINE,
    TOOL,
    adapted,
    assert_as_trained,
    exported,
    openai_messages,
    other_limits,
    template_under,
)


def ask(post, row, name, **options):
    messages = openai_messages(row)
    return post("chat/completions", model=name, messages=messages, max_tokens=1, prompt_logprobs=-1, **options)


def check(response, model, template, row):
    assert response.ok, response.text
    body = response.json()
    assert_as_trained(model, template, row, body["prompt_token_ids"], body["prompt_logprobs"])


def test_vllm_serve_needs_no_flag_and_no_code_from_the_checkpoint(tmp_path):
    family = "keye_vl"
    folder = exported(family, tmp_path / "export")
    model, template = adapted(family, tmp_path / "lora", other_limits(family)), template_under(family, folder)
    adapted(family, tmp_path / "tower", parts=("decoder_name", "tower_name"))
    options = {"dtype": "float32", "max_model_len": 2048, "max_num_seqs": 4, "served_model_name": "base", **ENGINE}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *jobs.flags(options)]
    command += ["--enforce-eager", "--enable-lora", "--lora-modules", f"tuned={tmp_path / 'lora'}"]
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    with listening(command, tmp_path / "log") as post:
        refused = post("load_lora_adapter", lora_name="tower", lora_path=str(tmp_path / "tower"))
        assert not refused.ok and "Merge it" in refused.text
        adapted(family, tmp_path / "limits", template_for(family).preparer.limits)
        refused = post("load_lora_adapter", lora_name="limits", lora_path=str(tmp_path / "limits"))
        assert not refused.ok and "add --mm-processor-kwargs" in refused.text
        (tmp_path / "cut.mp4").write_bytes(b"not a clip")
        assert ask(post, chat("<video>", "", videos=[tmp_path / "cut.mp4"]), "base").status_code == 400
        rows = [*mixed_rows()[:3], chat("<image> or <video>?", "Both.", images=[WIDE], videos=[CLIP])]
        for row in rows:
            check(ask(post, row, "tuned", return_token_ids=True), model, template, row)
        with model.disable_adapter():
            check(ask(post, rows[2], "base", return_token_ids=True), model, template, rows[2])


def test_deploy_answers_about_a_clip_twice(tmp_path):
    family = "keye_vl_1_5"
    model = adapted(family, tmp_path / "lora", other_limits(family))
    template, row = template_under(family, tmp_path / "lora"), mixed_rows()[2]
    options = {
        "model": checkpoint(family),
        "adapters": f"tuned={tmp_path / 'lora'}",
        "served_model_name": "base",
        "infer_backend": "vllm",
        "torch_dtype": "float32",
        "max_logprobs": -1,
        "vllm_enforce_eager": True,
        "vllm_max_model_len": 2048,
        "vllm_max_num_seqs": 4,
        "vllm_engine_kwargs": ENGINE,
    }
    os.environ["SWIFT_MEDIA_ALLOWED_DIRS"] = str(tmp_path)
    with listening(swift_command("deploy", jobs.flags(options)), tmp_path / "log") as post:
        check(ask(post, row, "tuned", return_details=True), model, template, row)
        check(ask(post, row, "base", return_details=True), load(family)[0], template_for(family, {}), row)
        check(ask(post, mixed_rows()[1], "tuned", return_details=True), model, template, mixed_rows()[1])
        steered = post("chat/completions", model="base", **chat("Hi"), max_tokens=2, n=2, logit_bias={"64": 100})
        assert steered.ok, steered.text
        assert [choice["message"]["content"] for choice in steered.json()["choices"]] == ["aa", "aa"]
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}}
        formed = post("chat/completions", model="base", **chat("Hi"), response_format=form, max_tokens=20)
        assert formed.json()["choices"][0]["message"]["content"] in ('"yes"', '"no"'), formed.text
        outside = post("chat/completions", model="base", **chat("<image>", images=[WIDE]))
        assert outside.status_code == 400 and "[forbidden_path]" in outside.text


@pytest.mark.parametrize(
    "name",
    [
        "keye_vl",
        pytest.param("qwen3-vl-8b-instruct", marks=needs_templates),
        pytest.param("qwen3.5-9b", marks=needs_templates),
    ],
)
def test_the_command_that_export_prints_serves_what_was_trained(name, tmp_path, score):  # noqa: F811
    """With a system prompt, tools, and thinking off where the publisher's template has it on."""
    family = PUBLISHED.get(name, name)
    base = with_template(family, published(name)) if name in PUBLISHED else checkpoint(family)
    adapted(family, tmp_path / "lora", other_limits(family))
    trained = {"model": str(base), "model_type": family, "system": "Be brief.", "swift_version": "4.6.0"}
    (tmp_path / "lora" / "args.json").write_text(json.dumps({**trained, "enable_thinking": False}))
    merged = tmp_path / "my export"
    log = jobs.job("export", folder=tmp_path, adapters=tmp_path / "lora", merge_lora=True, output_dir=merged).log
    printed = shlex.split(re.search(r"^ +vllm (serve .*)", log, re.MULTILINE)[1])
    options = {"dtype": "float32", "max_model_len": 2048, "max_num_seqs": 4, **ENGINE}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *printed, *jobs.flags(options), "--enforce-eager"]
    rows = [*mixed_rows()[:2], {**mixed_rows()[1], "tools": [TOOL]}]
    os.environ["no_proxy"] = "127.0.0.1"
    with listening(command, tmp_path / "log") as post:
        found = score(
            rows,
            env={},
            adapters=tmp_path / "lora",
            endpoint=post.url,
            torch_dtype="float32",
            max_new_tokens=2,
            metric="exact",
        )
    served = found.runs["served"]
    assert (served["prompts_unlike_training"], served["failed"], served["likely_causes"]) == (0, [], [])
    assert served["first_token_gap"] < 0.02 and served["same_answers"] >= 2
