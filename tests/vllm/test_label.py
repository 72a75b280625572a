"""`label` and reply forms on vLLM, against the transformers backend."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from swift.infer_engine import RequestConfig
from vllm.distributed import cleanup_dist_env_and_memory

from swift_ext import cli
from swift_ext.bridge.serving.sampling import with_form
from swift_ext.forms import ReplyForm
from swift_ext.metrics.replies import after_reasoning
from tests import jobs
from tests.engines import write_picture, write_undecodable
from tests.forms import PATTERN, SCHEMA
from tests.support import QWEN, SMOL, WIDE, chat, checkpoint
from tests.vllm.support import ENGINE, adapted, swift_infer

ON_VLLM = {
    "infer_backend": "vllm",
    "vllm_enforce_eager": True,
    "vllm_max_model_len": 2048,
    "vllm_max_num_seqs": 4,
    "vllm_engine_kwargs": ENGINE,
}


@pytest.mark.parametrize("form", [{"choices": ["1", "10", "2", "é"]}, {"structured_outputs_regex": PATTERN}])
def test_label_gives_the_same_table_on_both_backends(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapted(SMOL, tmp_path / "lora")
    Path("scans").mkdir()
    for seed in range(3):
        write_picture(Path(f"scans/{seed}.png"), seed)
    write_undecodable(Path("scans/bad.png"))
    options = {"model": checkpoint(SMOL), "adapters": "lora", "torch_dtype": "float32", "question": ["Which?", "Why?"]}
    tables = []
    for name, backend in (("ours.jsonl", {}), ("vllm.jsonl", ON_VLLM)):
        assert cli.main(["label", "scans", *jobs.flags({**options, **form, **backend, "output": name})]) == 0
        tables.append([json.loads(line) for line in Path(name).read_text().splitlines()])
    cleanup_dist_env_and_memory()
    assert len(tables[0]) == 8 and sum("error" in line for line in tables[0]) == 2
    for ours, theirs in zip(*tables, strict=True):
        for name in ("confidence", "probabilities"):
            assert (theirs.pop(name, 0) or 0) == pytest.approx(ours.pop(name, 0) or 0, rel=1e-3)
        assert ours == theirs


def test_infer_holds_replies_to_a_form_after_their_reasoning():
    row = chat("<image>Which?", images=[WIDE])
    with swift_infer(QWEN[2], {}) as pipeline:
        engine = pipeline.infer_engine

        def answer(form, **options):
            config = with_form(RequestConfig(max_tokens=600, temperature=1, seed=0), form)
            config.logit_bias = {engine.tokenizer.convert_tokens_to_ids("</think>"): 5}
            (choice,) = engine.infer([{**row, "chat_template_kwargs": options}], config)[0].choices
            assert choice.finish_reason == "stop"
            return choice.message.content

        jsonschema.validate(json.loads(after_reasoning(answer(ReplyForm.of_schema(SCHEMA, "it")))), SCHEMA)
        for form in (ReplyForm.of_regex("dark red|pale rose"), ReplyForm.of_choices(["dark red", "pale rose"])):
            assert re.fullmatch(
                r"<think>\n.*</think>\n\n(dark red|pale rose)", answer(form, enable_thinking=True), re.S
            )
