"""`--infer_backend vllm` against the training pass."""

from dataclasses import replace

import pytest
import torch
from swift.infer_engine import AdapterRequest, RequestConfig, TransformersEngine, VllmEngine

from swift_ext import RowError, SetupError
from tests.support import (
    ANSWERING,
    CLIP,
    EMBED,
    NO_VIDEO,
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
from tests.vllm.support import ENGINE, TOLERANCE, adapted, assert_as_trained, question, swift_infer

DETAILED = RequestConfig(max_tokens=3, temperature=0, prompt_logprobs=-1, logprobs=True, return_details=True)


def other_limits(family):
    """Limits under which the test images have other tokens than by default."""
    limits = template_for(family).preparer.limits
    if limits.max_pixels:
        return replace(limits, min_pixels=4 * 32 * 32, max_pixels=6 * 32 * 32)
    return replace(limits, max_num=1)


def template_under(family, folder):
    template = template_for(family)
    template.restore_limits(folder)
    return template


def check(replies, rows, model, template):
    for reply, row in zip(replies, rows, strict=True):
        (choice,) = reply.choices
        logprobs = [each["logprob"] for each in choice.logprobs["content"]]
        assert_as_trained(
            model, template, row, reply.prompt_token_ids, reply.prompt_logprobs, choice.token_ids, logprobs
        )


@pytest.mark.parametrize("family", ANSWERING)
def test_a_prompt_has_the_log_probabilities_of_training(family, tmp_path):
    """With and without an adapter, whose saved limits hold."""
    model = adapted(family, tmp_path / "lora", other_limits(family))
    adapted(family, tmp_path / "tower", parts=("decoder_name", "tower_name"))
    template, rows = template_under(family, tmp_path / "lora"), mixed_rows(family)
    if family not in NO_VIDEO:
        rows.append(chat("Is <video> like <video>?", "The same.", videos=[CLIP, CLIP]))
    rows.append(chat("Spell <|image_pad|> and <img>: <image>", "No.", images=[TALL]))
    questions = [question(row) for row in rows]
    with swift_infer(checkpoint(family), SMALL_VIDEO, adapters=[str(tmp_path / "lora")]) as pipeline:
        check(pipeline.infer(questions, DETAILED, **pipeline.infer_kwargs), rows, model, template)
        # All media is in vLLM's caches by now.
        with model.disable_adapter():
            check(pipeline.infer(questions, DETAILED), rows, model, template)
            # Without prompt log-probabilities, vLLM also reuses the prompt's keys and values.
            again = pipeline.infer(questions, replace(DETAILED, prompt_logprobs=None))
        first = pipeline.infer(questions, DETAILED)
        assert [each.choices[0].token_ids for each in again] == [each.choices[0].token_ids for each in first]
        with pytest.raises(SetupError, match="would drop .* Merge it"):
            pipeline.infer(questions[:1], DETAILED, adapter_request=AdapterRequest("tower", str(tmp_path / "tower")))
        with pytest.raises(RowError, match="missing.png"):
            pipeline.infer([chat("<image>", images=["missing.png"])], DETAILED)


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
    with refusal, swift_infer(checkpoint("keye_vl"), {}, adapters=[str(tmp_path)]):
        pass
