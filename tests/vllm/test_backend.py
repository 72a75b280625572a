"""`--infer_backend vllm` against the training pass."""

import json
from dataclasses import replace

import pytest
import torch
from swift.infer_engine import AdapterRequest, RequestConfig, TransformersEngine, VllmEngine

from swift_ext import RowError, SetupError
from swift_ext.bridge.templates.encoded import row_plan
from tests.samples import picture, write_video
from tests.support import (
    ANSWERING,
    CLIP,
    EMBED,
    FRAMES,
    NO_VIDEO,
    QWEN,
    SMALL_VIDEO,
    TALL,
    WIDE,
    assert_same,
    chat,
    checkpoint,
    load,
    mixed_rows,
    template_for,
)
from tests.vllm.support import (
    ENGINE,
    TOLERANCE,
    adapted,
    assert_as_trained,
    other_limits,
    question,
    swift_infer,
    template_under,
)

DETAILED = RequestConfig(max_tokens=3, temperature=0, prompt_logprobs=-1, logprobs=True, return_details=True)


def reply_logprobs(reply):
    return [each["logprob"] for each in reply.choices[0].logprobs["content"]]


def check(replies, rows, model, template):
    for reply, row in zip(replies, rows, strict=True):
        ids, logprobs = reply.choices[0].token_ids, reply_logprobs(reply)
        assert_as_trained(model, template, row, reply.prompt_token_ids, reply.prompt_logprobs, ids, logprobs)


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_a_prompt_has_the_log_probabilities_of_training(family, tmp_path):
    """With and without an adapter, whose saved limits hold."""
    model = adapted(family, tmp_path / "lora", other_limits(family))
    adapted(family, tmp_path / "tower", parts=("decoder_name", "tower_name"))
    template, rows = template_under(family, tmp_path / "lora"), mixed_rows(family)
    if family not in NO_VIDEO:
        rows.append(chat("Is <video> like <video>?", "The same.", videos=[FRAMES, CLIP]))
    rows.append(chat("Spell <|image_pad|> and <img>: <image>", "No.", images=[TALL]))
    questions = [question(row) for row in rows]
    with swift_infer(family, {}, adapters=[str(tmp_path / "lora")]) as pipeline:
        check(pipeline.infer(questions, DETAILED, **pipeline.infer_kwargs), rows, model, template)
        # All media is in vLLM's caches by now.
        rows, questions = rows[1:3], questions[1:3]
        with model.disable_adapter():
            first = pipeline.infer(questions, DETAILED)
            check(first, rows, model, template)
        # Without prompt log-probabilities, vLLM also reuses the prompt's keys and values.
        again = pipeline.infer(questions, replace(DETAILED, prompt_logprobs=None))
        assert_same(*(torch.tensor([reply_logprobs(each)[0] for each in run]) for run in (first, again)), TOLERANCE)
        with pytest.raises(SetupError, match="would drop .* Merge it"):
            pipeline.infer(questions[:1], DETAILED, adapter_request=AdapterRequest("tower", str(tmp_path / "tower")))
        with pytest.raises(RowError, match="missing.png"):
            pipeline.infer([chat("<image>", images=["missing.png"])], DETAILED)


def test_rope_scaling_reaches_a_nested_decoder():
    family = "nemotron_nano_vl"
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    model, rows = load(family, rope_scaling=dict(scaling))[0], mixed_rows()[1:2]
    with swift_infer(family, {}, rope_scaling=json.dumps(scaling), max_model_len=2048) as pipeline:
        check(pipeline.infer([question(rows[0])], DETAILED), rows, model, template_for(family, {}))


@pytest.mark.parametrize("family", ["keye_vl", QWEN[1]])
def test_yarn_over_three_axes_is_refused(family):
    scaling = json.dumps({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512})
    with (
        pytest.raises(SetupError, match="With YaRN"),
        swift_infer(family, {}, rope_scaling=scaling, max_model_len=2048),
    ):
        pass


def test_a_clip_has_the_trained_positions_in_bfloat16(tmp_path, monkeypatch):
    """In bfloat16, 1.997 seconds between pairs of frames would be 2. At 0.7, float32 and float64 disagree."""
    from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VLForConditionalGeneration as Model

    found, positions = [], Model.get_mrope_input_positions
    monkeypatch.setattr(Model, "get_mrope_input_positions", lambda *given: found.append(positions(*given)) or found[-1])
    template = template_for(QWEN[0], SMALL_VIDEO, mode="transformers")
    with swift_infer(QWEN[0], SMALL_VIDEO, torch_dtype="bfloat16") as pipeline:
        for frames, fps, seconds in (599, 50, 599 / 300), (84, 20, 0.7):
            clip = write_video(tmp_path / f"{fps}.mp4", [picture()] * frames, fps)
            row = chat("<video>", videos=[{"video": str(clip), "nframes": 12}])
            pipeline.infer([row], RequestConfig(max_tokens=1))
            plan = row_plan(template.plan(row))
            assert plan.spans[0].media.seconds_per_frame == pytest.approx(seconds)
            assert found[-1][0].tolist() == template.preparer.positions(plan).tolist()


def test_an_embedder_gives_the_vectors_of_our_engine(tmp_path):
    model = adapted(EMBED, tmp_path, other_limits(EMBED))
    rows = [chat("Which page?"), chat("passage: <image>", images=[WIDE]), chat("passage: <image> A.", images=[TALL])]

    def vectors(results):
        return torch.tensor([each.data[0].embedding for each in results])

    template = template_under(EMBED, tmp_path)
    template.set_mode("transformers")
    # The command would start this engine in a second process.
    engine = VllmEngine(
        checkpoint(EMBED),
        template=template_under(EMBED, tmp_path),
        enable_lora=True,
        enforce_eager=True,
        max_model_len=2048,
        engine_kwargs={**ENGINE, "max_num_batched_tokens": 2048},
    )
    for expected, adapter in ((model, AdapterRequest("lora", str(tmp_path))), (load(EMBED)[0], None)):
        found = vectors(engine.infer(rows, adapter_request=adapter))
        ours = vectors(TransformersEngine(expected, template=template).infer(rows))
        print(f"{EMBED}: off by {(found - ours).abs().max():.1e}")
        assert_same(found, ours, TOLERANCE)


def test_an_adapter_that_covers_the_tower_stops_the_job_before_the_engine_starts(tmp_path):
    adapted("keye_vl", tmp_path, parts=("decoder_name", "tower_name"))
    refusal = pytest.raises(SetupError, match=r"would drop \d+ of the tensors .* visual\..* Merge it")
    with refusal, swift_infer("keye_vl", {}, adapters=[str(tmp_path)]):
        pass
