"""vLLM by itself, with the plugin: it is sent messages and files, and writes the prompt."""

import numpy as np
import pytest
import torch
from PIL import Image
from swift.infer_engine import TransformersEngine
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.plugins import load_general_plugins

from tests.support import CLIP, EMBED, NO_VIDEO, ODD, SMOL, WIDE, assert_same, chat, checkpoint, load, mixed_rows
from tests.vllm.support import TOLERANCE, TOOL, assert_as_trained, exported, openai_messages, template_under, vllm_alone

SYSTEM = " Answer in 'few' \"words\": {{ é }}\n"
DETAILED = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)


def awkward_images(folder):
    """Thinner than a token, turned by EXIF, and transparent."""
    noise = np.random.default_rng(0).integers(0, 256, (20, 300, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise[..., :3]).save(folder / "thin.png")
    Image.fromarray(noise[:, :90, :3]).save(folder / "turned.jpg", exif=exif)
    Image.fromarray(noise[:, :50]).save(folder / "clear.png")
    return [str(folder / name) for name in ("thin.png", "turned.jpg", "clear.png")]


@pytest.mark.parametrize("family", ["keye_vl_1_5", "nemotron_nano_vl", SMOL])
def test_a_chat_has_the_log_probabilities_of_training(family, tmp_path):
    folder = exported(family, tmp_path / "export", SYSTEM)
    model, template = load(family)[0], template_under(family, folder, default_system=SYSTEM)
    rows = [*mixed_rows(family)[:3], chat("<image><image> and <image>", "Odd.", images=awkward_images(tmp_path))]
    rows[0]["messages"].insert(0, {"role": "system", "content": "Be brief."})
    if family not in NO_VIDEO:
        rows.append(chat("<video>Like <image>? ", " No.", "<video>", "Yes.", images=[ODD], videos=[CLIP, CLIP]))
    # vLLM has a model of its own for SmolVLM, which needs no code from the checkpoint.
    with vllm_alone(folder, **({"config_format": "swift_ext"} if family == SMOL else {})) as llm:
        for row, result in zip(rows, llm.chat(list(map(openai_messages, rows)), DETAILED), strict=True):
            assert_as_trained(model, template, row, result.prompt_token_ids, result.prompt_logprobs)
        (result,) = llm.chat(openai_messages(rows[1]), DETAILED, tools=[TOOL])
        agent = {**rows[1], "tools": [TOOL]}
        assert_as_trained(model, template, agent, result.prompt_token_ids, result.prompt_logprobs)
        with pytest.raises(Exception, match="sets mm_processor_kwargs"):
            llm.chat(openai_messages(rows[1]), DETAILED, mm_processor_kwargs={"max_pixels": 784})


def test_an_embedder_gives_the_vectors_of_our_engine(tmp_path):
    folder = exported(EMBED, tmp_path / "export")
    rows = [chat("query: Which page?"), chat("passage: <image> A page.", images=[WIDE]), chat("passage: Text.")]
    template = template_under(EMBED, folder, mode="transformers")
    ours = TransformersEngine(load(EMBED)[0], template=template).infer(rows)
    page = {"prompt": "passage: <img><IMG_CONTEXT></img> A page.", "multi_modal_data": {"image": Image.open(WIDE)}}
    with vllm_alone(folder, max_num_batched_tokens=2048) as llm:
        found = llm.embed(["query: Which page?", page, "passage: Text."])
    vectors = [each.outputs.embedding for each in found], [each.data[0].embedding for each in ours]
    assert_same(*map(torch.tensor, vectors), TOLERANCE)


def test_a_clip_longer_than_a_step_fits_and_memory_is_reserved_for_it():
    """At the default limits, with the dummy media that vLLM profiles a GPU with."""
    with vllm_alone(checkpoint("keye_vl")) as llm:
        (result,) = llm.chat(openai_messages(chat("<video>", "", videos=[CLIP])), SamplingParams(max_tokens=1))
        assert len(result.prompt_token_ids) > 4 * llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens
        dummy = MULTIMODAL_REGISTRY.create_processor(llm.model_config).get_dummy_mm_inputs({"video": 1})
        fields = {name: [each.data] for name, each in dummy["mm_kwargs"]["video"][0].items()}
        ((features,),) = llm.apply_model(lambda model: model.embed_multimodal(**fields))
        assert len(features) == dummy["mm_placeholders"]["video"][0].get_num_embeds() > 0.9 * 2048
        assert features.isfinite().all()


def test_limits_can_be_given_at_the_start(tmp_path):
    family, row = "keye_vl", mixed_rows()[1]
    template = template_under(family, exported(family, tmp_path / "export"))
    limits = {"min_pixels": template.preparer.limits.min_pixels, "max_pixels": template.preparer.limits.max_pixels}
    with vllm_alone(checkpoint(family), mm_processor_kwargs=limits) as llm:
        (result,) = llm.chat(openai_messages(row), DETAILED)
    assert_as_trained(load(family)[0], template, row, result.prompt_token_ids, result.prompt_logprobs)


def test_other_models_stay_vllms_own():
    load_general_plugins()
    assert ModelConfig(checkpoint(SMOL)).architecture == "Idefics3ForConditionalGeneration"
    with pytest.raises(Exception, match="does not serve qwen2_5_vl"):
        ModelConfig(checkpoint("qwen2_5_vl_ext"), config_format="swift_ext")
