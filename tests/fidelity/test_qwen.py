"""Miniatures of the Qwen models against transformers' own processor and model, and against ms-swift's templates."""

import copy
import json
import re
from functools import cache

import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from swift.infer_engine import RequestConfig, TransformersEngine
from swift.model import get_model_processor
from swift.model.model_meta import get_matched_model_meta, get_matched_model_types
from swift.template import get_template

from swift_ext import SetupError, saving
from swift_ext.families.registry import FAMILIES
from swift_ext.geometry.segments import Segment
from swift_ext.modeling.attention import CuSeqLens
from tests.fidelity.test_checkpoints import OFFICIAL, altered, needs_official, output
from tests.qwen import NO_THINKING, QWEN2_5, QWEN3, QWEN3_5, VIDEO_TOKENS, prompt_text, their_inputs, theirs
from tests.samples import numbered_frames, write_video
from tests.support import (
    CLIP,
    FRAMES,
    ODD,
    QWEN,
    TALL,
    WIDE,
    assert_same,
    chat,
    checkpoint,
    collate,
    environment,
    forward,
    gradients,
    load,
    published_name,
    template_for,
)
from tests.training import weights_in

loaded = cache(load)
ROWS = {
    "text": chat("Name a colour.", "Teal."),
    "image": chat("<image>What is this?", "Some shapes.", images=[WIDE]),
    "video": chat("<video>What moves?", "Boxes do.", videos=[CLIP]),
    "mixed": chat("<video>Like <image>?", "No.", "And <image>?", "Yes.", images=[TALL, ODD], videos=[FRAMES]),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("family", QWEN)
def test_ids_logits_gradients_and_greedy_tokens_are_transformers(family, name):
    """tests/qwen.py says where the expected inputs depart from transformers 5.19, and whom they follow."""
    (model, tokenizer), plain, row = loaded(family), theirs(family)[0], ROWS[name]
    # Qwen3.5's earlier turns would each get a sequence of their own.
    template = template_for(tokenizer, VIDEO_TOKENS, loss_scale="last_round" if family == QWEN3_5 else "default")
    batch, wanted = collate(template, [row]), their_inputs(family, row)
    assert batch["input_ids"].tolist() == wanted["input_ids"].tolist()
    assert batch["position_ids"].tolist() == wanted["position_ids"].tolist()
    replies = [turn["content"] + "<|im_end|>" for turn in row["messages"][1::2]]
    if family == QWEN3_5:
        replies = [NO_THINKING + replies[-1]]
    assert tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == "".join(replies)

    found, expected = forward(model, template, batch), plain(**wanted, labels=batch["labels"])
    assert expected.logits.std() > 0.5
    assert_same(found.logits, expected.logits, 1e-4)
    ours, reference = gradients(model, found.loss), gradients(plain, expected.loss)
    assert_same(ours, {name: reference.get(name, torch.zeros_like(each)) for name, each in ours.items()}, 1e-4)
    assert reference.keys() <= ours.keys()

    request = {**row, "messages": row["messages"][:-1]}
    prompt = their_inputs(family, request)
    greedy = plain.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    template.set_mode("transformers")
    config = RequestConfig(max_tokens=6, temperature=0, return_details=True)
    (reply,) = TransformersEngine(model, template=template).infer([request], config)
    assert reply.choices[0].token_ids == greedy.tolist()


@pytest.mark.parametrize("family", QWEN)
def test_it_can_still_be_called_as_transformers_model(family):
    inputs = their_inputs(family, ROWS["mixed"])
    assert_same(loaded(family)[0](**inputs).logits, theirs(family)[0](**inputs).logits, 1e-4)


def test_text_after_a_long_clip_goes_on_from_its_last_time():
    """As in vLLM. transformers 5.19 would go on from the clip's longer side, inside its times."""
    template = template_for(QWEN2_5, VIDEO_TOKENS)
    batch = collate(template, [chat("<video>", "A", videos=[FRAMES[:1] * 40])])
    (start, end, _), times = batch["media"].items[0].span.runs()[0], batch["position_ids"][0, 0]
    assert (times[start:end].unique() - times[start]).tolist() == list(range(0, 40, 2))
    assert batch["position_ids"][:, 0, end].tolist() == [times[start] + 39] * 3


def test_a_list_of_frames_counts_as_fps_frames_a_second():
    template = template_for(QWEN3, {**VIDEO_TOKENS, "FPS": 0.5})
    text = template.tokenizer.decode(template.plan(chat("<video>", "A", videos=[FRAMES]))["input_ids"])
    assert re.findall(r"<([\d.]+) seconds>", text) == ["1.0", "5.0"]


def test_deepstack_features_reach_the_decoder_and_every_merger_runs_on_the_dummy():
    model, tokenizer = loaded(QWEN3)
    template = template_for(tokenizer)
    inputs = template.pre_forward_hook(model, (), collate(template, [ROWS["image"]]))[1]
    assert len(inputs["decoder_inputs"]["deepstack_visual_embeds"]) == 2
    assert (model(**inputs).logits - model(**{**inputs, "decoder_inputs": {}}).logits).abs().max() > 0.1
    found = gradients(model, forward(model, template, collate(template, [ROWS["text"]])).loss)
    assert found.keys() == dict(model.named_parameters()).keys()
    assert not any(gradient.any() for name, gradient in found.items() if name.startswith(model.tower_name))


@given(st.lists(st.tuples(st.integers(1, 70), st.lists(st.integers(1, 5), max_size=3)), min_size=1, max_size=3))
@example([(1, [1, 4]), (2, [3]), (65, [2])])
@settings(max_examples=10)
def test_linear_attention_runs_each_segment_as_if_alone(groups):
    """Prefixes may be shorter than the convolution, or longer than one chunk of the recurrence."""
    layer = loaded(QWEN3_5)[0].get_decoder().layers[0].linear_attn
    segments = []
    for length, children in groups:
        segments += [Segment(length), *(Segment(child, len(segments)) for child in children)]
    lengths = [segment.length for segment in segments]
    hidden = torch.randn(1, sum(lengths), 64, generator=torch.Generator().manual_seed(0))
    parts, alone = hidden.split(lengths, dim=1), []
    for part, segment in zip(parts, segments, strict=True):
        row = part if segment.parent is None else torch.cat([parts[segment.parent], part], dim=1)
        alone.append(layer(row)[:, -segment.length :])
    found, expected = layer(hidden, cu_seqlens=CuSeqLens(segments, causal=True)), torch.cat(alone, dim=1)
    assert_same(found, expected)
    assert_same(gradients(layer, found.sin().mean()), gradients(layer, expected.sin().mean()))


@pytest.mark.parametrize(("family", "side"), [(QWEN2_5, 28), (QWEN3, 32)])
def test_limits_in_tokens_win_over_limits_in_pixels(family, side):
    tokenizer = loaded(family)[1]

    def tokens(env, **options):
        limits = template_for(tokenizer, env, **options).preparer.limits
        names = ("min_pixels", "max_pixels", "video_min_pixels", "video_max_pixels")
        return [getattr(limits, name) / side**2 for name in names]

    assert tokens({}) == [4, 16384, 128, 768]
    in_pixels = {"MIN_PIXELS": 9 * side**2, "MAX_PIXELS": 100 * side**2 + 500, "VIDEO_MAX_PIXELS": 200 * side**2}
    assert tokens(in_pixels) == [9, 100, 128, 200]
    assert tokens({**in_pixels, **VIDEO_TOKENS, "IMAGE_MIN_TOKEN_NUM": 5, "IMAGE_MAX_TOKEN_NUM": 300}) == [
        5,
        300,
        4,
        12,
    ]
    assert tokens({"IMAGE_MAX_TOKEN_NUM": 300}, max_pixels=50 * side**2)[1] == 50
    with pytest.raises(SetupError, match="IMAGE_MAX_TOKEN_NUM"):
        tokens({"IMAGE_MAX_TOKEN_NUM": "lots"})


@pytest.mark.parametrize("family", QWEN)
def test_clips_of_one_frame_or_of_mixed_sizes_train(tmp_path, family):
    write_video(tmp_path / "one.mp4", numbered_frames(1), 25)
    model, tokenizer = loaded(family)
    template = template_for(tokenizer)
    videos = [str(tmp_path / "one.mp4"), [WIDE], [WIDE, TALL, FRAMES[0]]]
    batch = collate(template, [chat("<video>", "A", videos=[video]) for video in videos])
    assert [item.span.media.frames for item in batch["media"].items] == [(0, 0), (0, 0), (0, 1, 2, 2)]
    assert forward(model, template, batch).loss.isfinite()


@pytest.mark.parametrize("family", [QWEN2_5, QWEN3])
def test_what_a_server_is_given_expands_to_the_trained_row(family):
    row, processor = chat("<video>And <image>?", videos=[CLIP], images=[ODD]), theirs(family)[1]
    trained = collate(template_for(loaded(family)[1], mode="transformers"), [row])
    served = template_for(loaded(family)[1], mode="vllm").encode(row)
    frames, metadata = served["videos"][0]
    text = prompt_text(family, row["messages"])
    options = {"do_resize": False, "do_sample_frames": False, "video_metadata": [metadata]}
    expanded = processor(text=text, images=served["images"], videos=[frames], return_tensors="pt", **options)
    assert expanded["input_ids"].tolist() == trained["input_ids"].tolist()
    if family == QWEN2_5:
        seconds = trained["media"].items[0].span.media.seconds_per_frame
        assert expanded["second_per_grid_ts"].tolist() == pytest.approx([seconds])


BOXED = {
    **chat("<image>Find <ref-object>.", "<ref-object><bbox>", images=[ODD]),
    "objects": {"ref": ["the {cat}", "the {cat}"], "bbox": [[5, 8, 40, 30]]},
}
TOOLED = {
    "tools": [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}],
    "messages": [
        {"role": "user", "content": "Look."},
        {"role": "tool_call", "content": '{"name": "look", "arguments": {"at": "sky"}}'},
        {"role": "tool_response", "content": "Blue."},
        {"role": "assistant", "content": "It is blue."},
    ],
}


@pytest.mark.parametrize("boxes", ["legacy", "new"])
@pytest.mark.parametrize("family", QWEN)
def test_boxes_tools_and_reasoning_are_written_as_by_the_built_in(family, boxes):
    """The newline after a reply is not taught, since it is never generated."""
    with environment({"QWENVL_BBOX_FORMAT": boxes}):
        processor = get_model_processor(checkpoint(family), model_type=FAMILIES[family].builtin_type, load_model=False)[
            1
        ]
        built_in, ours = (
            get_template(processor, template_type=FAMILIES[family].builtin_type),
            template_for(loaded(family)[1], {}),
        )
    built_in.set_mode("train")
    built_in.image_token_id = processor.image_token_id
    instructed = {**TOOLED, "messages": [{"role": "system", "content": "Be brief."}, *TOOLED["messages"]]}
    for row in (BOXED, instructed, chat(" Why? ", "<think>Hm. </think>Because.\n")):
        found, expected = ours.encode(copy.deepcopy(row)), built_in.encode(copy.deepcopy(row))
        assert ours.tokenizer.decode(found["input_ids"]) + "\n" == processor.decode(expected["input_ids"])
        taught, wanted = (processor.decode([t for t in each["labels"] if t >= 0]) for each in (found, expected))
        assert taught == wanted.replace("<|im_end|>\n", "<|im_end|>")
    with pytest.raises(SetupError, match="QWENVL_BBOX_FORMAT"):
        template_for(loaded(family)[1], {"QWENVL_BBOX_FORMAT": "json"})


@pytest.mark.parametrize("family", QWEN)
def test_without_the_flag_a_checkpoint_is_ms_swifts(family):
    assert get_matched_model_meta(FAMILIES[family].hub_id).model_type == family.removesuffix("_ext")
    assert family not in get_matched_model_types([FAMILIES[family].model.__name__])
    assert type(transformers.AutoConfig.from_pretrained(checkpoint(family))).__module__.startswith("transformers.")


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        (QWEN3, {"model_type": "qwen3_vl_moe"}, "--model_type qwen3_vl_moe_ext"),
        (QWEN3_5, {"model_type": "qwen3_5_moe"}, "--model_type qwen3_5_moe_ext"),
        (QWEN2_5, {"quantization_config": {"quant_method": "awq", "bits": 4}}, "quantised with awq"),
        (QWEN3, {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised with gptq"),
        (QWEN2_5, {"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_other_kinds_of_checkpoint_are_refused_by_name(tmp_path, family, change, named):
    with pytest.raises(SetupError, match=named):
        load(family, altered(tmp_path, family, config=change))


def test_a_checkpoint_quantised_with_bitsandbytes_loads(tmp_path):
    skipped = ["model.visual", "lm_head"]
    quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped)
    load(QWEN3, quantization_config=quantisation)[0].save_pretrained(folder := altered(tmp_path, QWEN3))
    assert_same(output(QWEN3, folder), output(QWEN3, quantization_config=quantisation), 0)


def test_qwen3_8s_chat_format_is_refused_by_name(tmp_path):
    folder = altered(tmp_path, QWEN3_5)
    (folder / "chat_template.jinja").write_text("{{ reasoning_effort }}")
    with pytest.raises(SetupError, match=r"Qwen3\.8"):
        template_for(load(QWEN3_5, folder, load_model=False)[1])


def test_qwen3_5_skips_its_drafting_layers_and_keeps_its_decay_in_float32(tmp_path):
    folder = altered(tmp_path, QWEN3_5, lambda tensors: {**tensors, "mtp.fc.weight": torch.ones(2)})
    layer = load(QWEN3_5, folder, torch_dtype=torch.bfloat16)[0].get_decoder().layers[0].linear_attn
    assert (layer.A_log.dtype, layer.out_proj.weight.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("nested", [False, True], ids=["as published", "saved by transformers 5"])
@pytest.mark.parametrize("family", [QWEN2_5, QWEN3])
def test_an_exports_processor_gives_the_trained_sizes(tmp_path, family, nested):
    base = altered(tmp_path, family)
    if nested:
        theirs(family)[1].save_pretrained(base)
        (base / "preprocessor_config.json").unlink()
    model, tokenizer = load(family, base)
    template = template_for(tokenizer, {"IMAGE_MIN_TOKEN_NUM": 30})
    model.save_pretrained(tmp_path / "export")
    saving.complete(str(tmp_path / "export"), tokenizer)
    served = transformers.AutoProcessor.from_pretrained(tmp_path / "export").image_processor(Image.open(WIDE))
    assert len(served["pixel_values"]) == template.plan(ROWS["image"])["spans"][0].media.patches >= 4 * 30
    assert_same(output(family, base), output(family), 0)


def test_qwen2_5_vl_is_saved_under_the_published_names(tmp_path):
    loaded(QWEN2_5)[0].save_pretrained(tmp_path)
    assert "visual.merger.ln_q.weight" in weights_in(tmp_path)
    assert_same(weights_in(tmp_path), weights_in(checkpoint(QWEN2_5)), 0)


REAL = {
    QWEN2_5: OFFICIAL.with_name("qwen2.5-vl-7b-instruct"),
    QWEN3: OFFICIAL.with_name("qwen3-vl-8b-instruct"),
    QWEN3_5: OFFICIAL.with_name("qwen3.5-0.8b"),
}


@needs_official
@pytest.mark.parametrize(("family", "billions"), [(QWEN2_5, 8.29), (QWEN3, 8.77), (QWEN3_5, 0.85)])
def test_the_real_configurations_build(family, billions):
    with torch.device("meta"):
        model = load(family, REAL[family], return_dummy_model=True)[0]
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)
    assert len(model.projectors) == 1 + (family == QWEN3)
    if family == QWEN2_5:
        published = json.loads((REAL[family] / "model.safetensors.index.json").read_text())["weight_map"]
        assert set(map(published_name, model.state_dict())) == set(published)
