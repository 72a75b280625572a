"""Rows to tokens: loss weights, limits, tags, boxes, truncation and the server modes."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from swift.loss_scale import loss_scale_map
from swift.template import MaxLengthError, Template, TemplateInputs

from swift_ext import RowError, SetupError, media
from swift_ext.bridge.templates.encoded import row_plan
from tests.samples import exif, numbered_frames, write_video
from tests.support import (
    CLIP,
    EMBED,
    FAMILIES,
    FRAMES,
    GENERATIVE,
    KEYE,
    SMALL_VIDEO,
    TALL,
    WIDE,
    chat,
    checkpoint,
    collate,
    forward,
    load,
    mixed_rows,
    template_for,
)

TOOL_ROW = {
    "tools": [{"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}],
    "messages": [
        {"role": "user", "content": "<image>Weather? /think"},
        {"role": "assistant", "content": "<think>\n\n</think>\n\nAction: look\nAction Input: {}\nLooking."},
        {"role": "tool_call", "content": '{"name": "look", "arguments": {}}'},
        {"role": "tool_response", "content": "<image> is the sky"},
        {"role": "assistant", "content": "Fine."},
        {"role": "user", "content": "<video>And now? /no_think"},
        {"role": "assistant", "content": "Rain."},
    ],
    "images": [WIDE, TALL],
    "videos": [FRAMES],
}


def text_of(template, ids):
    return template.tokenizer.decode([each for each in ids if each >= 0])


def media_of(template, row):
    return template.plan(row)["spans"][0].media


def refusal(template, row):
    with pytest.raises(RowError) as caught:
        template.encode({**row, "swift_ext_origin": "rows.jsonl:7"})
    assert str(caught.value).startswith("rows.jsonl:7: ")
    assert caught.value.remedy
    return caught.value


@pytest.fixture
def picture(tmp_path):
    path = str(tmp_path / "large.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (300, 400, 3), dtype=np.uint8)).save(path)
    return path


@pytest.mark.parametrize("mode", ["default", "last_round", "all", *loss_scale_map, "last_round+ignore_empty_think"])
@pytest.mark.parametrize("family", GENERATIVE)
def test_labels_and_weights_stay_with_their_tokens(family, mode):
    """Without its spans, the row is what ms-swift makes of it with one token for each tag."""
    template = template_for(family, loss_scale=mode, is_binary_loss_scale=False)
    encoded = template.plan(TOOL_ROW, return_template_inputs=True)
    plan = row_plan(encoded)
    inside = {index for span in plan.spans for index in range(span.start, span.end)}
    assert len(plan.spans) == 3
    assert all(plan.labels[index] == -100 and plan.weights[index] == 0 for index in inside)

    inputs = TemplateInputs.from_dict(TOOL_ROW).chosen
    template._preprocess_inputs(inputs)
    plain = Template._encode(template, inputs)
    expected = [t for t in zip(plain["input_ids"], plain["labels"], plain["loss_scale"], strict=True) if t[0] >= 0]
    found = zip(plan.ids, plan.labels, plan.weights, strict=True)
    assert [token for index, token in enumerate(found) if index not in inside] == expected
    assert plan.labels[-1] == template.tokenizer.eos_token_id


def test_only_replies_and_their_end_of_turn_are_supervised():
    template = template_for("keye_vl")
    taught = text_of(template, template.plan(TOOL_ROW)["labels"])
    assert taught.endswith('{"name": "look", "arguments": {}}\n</tool_call><|im_end|>Fine.<|im_end|>Rain.<|im_end|>')
    assert " /think" not in taught and "sky" not in taught


def test_default_system_prompts():
    starts = {family: text_of(t := template_for(family), t.plan(chat("A", "B"))["input_ids"]) for family in GENERATIVE}
    assert starts["keye_vl"].startswith("<|im_start|>user")
    assert starts["keye_vl_1_5"].startswith("<|im_start|>system\nYou are a helpful assistant.<|im_end|>")
    assert starts["nemotron_nano_vl"].startswith("<|begin_of_text|><|start_header_id|>user")


def test_nano_encodes_as_its_chat_template():
    template = template_for("nemotron_nano_vl")
    messages = [{"role": "system", "content": " Be brief.\n"}, *chat("\nHi ", " Yes.\n", "More?\n", "No. ")["messages"]]
    assert text_of(template, template.plan({"messages": messages})["input_ids"]) == (
        template.tokenizer.apply_chat_template(messages, tokenize=False)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_of_an_image_gives_the_same_pixels(family):
    template = template_for(family, mode="transformers")
    data = Path(WIDE).read_bytes()
    encoded = base64.b64encode(data).decode()
    forms = [WIDE, data, encoded, f"data:image/png;base64,{encoded}", Image.open(WIDE), {"bytes": data, "path": None}]
    first, *others = (collate(template, [chat("<image>", images=[form])])["pixel_values"] for form in forms)
    assert first.dtype == torch.uint8
    assert all(torch.equal(first, other) for other in others)


def test_relative_paths_are_found_under_root_image_dir(tmp_path):
    template = template_for("keye_vl", {**SMALL_VIDEO, "ROOT_IMAGE_DIR": Path(WIDE).parent})
    row = chat("<image><video><video>", "A", images=["wide.png"], videos=["clip.mp4", ["frame_0.png"]])
    assert len(template.encode(row)["spans"]) == 3
    assert str(Path(WIDE).parent) in refusal(template, chat("<image>", "A", images=["gone.png"])).detail


@pytest.mark.parametrize("family", KEYE)
def test_image_limits(family, picture):
    def size(env, extra=None, **options):
        row = {**chat("<image>", "A", images=[picture]), **(extra or {})}
        return media_of(template_for(family, env, **options), row).sizes[0]

    assert size({}) == (392, 308)
    assert size({"MAX_PIXELS": 50176}) == size({}, max_pixels=50176) == (252, 168)
    assert size({"MAX_PIXELS": 50176}, max_pixels=10**6) == (252, 168)
    assert size({}, {"chat_template_kwargs": {"max_pixels": 50176}}) == (252, 168)
    assert size({"MIN_PIXELS": 480000}) == (812, 616)
    for env in ({"MAX_PIXELS": "many"}, {"FPS": "0"}, {"MIN_PIXELS": 9000, "MAX_PIXELS": 4000}):
        with pytest.raises(SetupError, match=next(iter(env))):
            size(env)


def test_limits_come_from_the_user_then_from_training_then_from_the_checkpoint(tmp_path):
    folder = shutil.copytree(checkpoint("keye_vl"), tmp_path / "model")
    (folder / "preprocessor_config.json").write_text('{"min_pixels": 4000, "max_pixels": 90000}')

    def limits(env):
        found = template_for(load("keye_vl", folder, load_model=False)[1], env).preparer.limits
        return found.min_pixels, found.max_pixels, found.fps

    assert limits({}) == (4000, 90000, 2)
    (folder / "swift_ext.json").write_text('{"format": 1, "limits": {"max_pixels": 8000, "fps": 0.5}}')
    assert limits({}) == (4000, 8000, 0.5)
    assert limits({"MAX_PIXELS": 9000}) == (4000, 9000, 0.5)
    (folder / "swift_ext.json").write_text('{"format": 2}')
    with pytest.raises(SetupError, match="Upgrade"):
        limits({})


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    """Eight seconds at ten frames a second."""
    path = tmp_path_factory.mktemp("clips") / "long.mp4"
    write_video(path, numbered_frames(80), 10)
    return chat("<video>", "A", videos=[str(path)])


@pytest.mark.parametrize(
    ("env", "times"),
    [({}, list(range(16))), ({"FPS": 1}, list(range(0, 16, 2))), ({"FPS_MAX_FRAMES": 4}, [0, 4, 8, 12])],
)
def test_time_positions_follow_the_frames_really_sampled(long_clip, env, times):
    template = template_for("keye_vl", {**SMALL_VIDEO, **env})
    batch = collate(template, [long_clip])
    found = batch["position_ids"][0][batch["input_ids"] == template.config.video_token_id].unique()
    assert (found - found[0]).tolist() == times


@pytest.mark.parametrize("family", KEYE)
def test_video_limits(family, long_clip, picture):
    def area(env, row=long_clip):
        width, height = media_of(template_for(family, env), row).sizes[0]
        return width * height

    assert area({"VIDEO_MIN_PIXELS": 200000}) >= 200000 > area({})
    listed = chat("<video>", "A", videos=[[picture] * 6])
    assert area({"VIDEO_MAX_PIXELS": 7000}, listed) <= 7000 < area({}, listed)
    assert len(media_of(template_for(family, {"FPS_MAX_FRAMES": 4}), listed).frames) == 4
    assert len(media_of(template_for(family, {"FPS": 0.75}), long_clip).frames) == 6


@pytest.mark.parametrize("family", GENERATIVE)
def test_awkward_clips_train(tmp_path, family):
    """One frame, too short for 1.5's formula, and a list of mixed sizes."""
    write_video(tmp_path / "one.mp4", numbered_frames(1), 25)
    write_video(tmp_path / "short.mp4", numbered_frames(19), 60)
    model, processor = load(family)
    template = template_for(processor)
    videos = [str(tmp_path / "one.mp4"), str(tmp_path / "short.mp4"), [WIDE, TALL, FRAMES[0]]]
    rows = [chat("<video>", "A", videos=[video]) for video in videos]
    counts = {"keye_vl": [1, 4, 4], "keye_vl_1_5": [1, 1, 3], "nemotron_nano_vl": [1, 4, 3]}
    assert [len(media_of(template, row).frames) for row in rows] == counts[family]
    assert forward(model, template, collate(template, rows)).loss.isfinite()


def test_a_variable_frame_rate_is_sampled_by_time():
    from swift_ext.families.frames import evenly

    times = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 3.0, 3.5)
    assert evenly(8, 4, media.VideoHeader(64, 48, 8, 2.0, times)) == ([0, 2, 5, 7], (0, 5, 5, 7))


@pytest.mark.parametrize("family", ["nemotron_nano_vl", EMBED])
def test_tile_limits(family, picture):
    def tiles(env):
        return len(media_of(template_for(family, env, "transformers"), chat("<image>", images=[picture])).grids)

    assert [tiles({}), tiles({"MAX_NUM": 1}), tiles({"MIN_NUM": 4, "MAX_NUM": 4})] == [
        7 if family == EMBED else 13,
        1,
        5,
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_planning_decodes_no_pixels(family, monkeypatch):
    template = template_for(family, mode="transformers")
    rows = [chat("<image>", images=[WIDE]), *[chat("<video>", videos=[v]) for v in (CLIP, FRAMES)] * (family != EMBED)]
    expected = [template.encode(row)["input_ids"] for row in rows]
    for reader in ("read_image", "read_frames"):
        monkeypatch.delattr(media, reader)
    assert [template.plan(row)["input_ids"] for row in rows] == expected


@pytest.mark.parametrize("family", GENERATIVE)
def test_a_media_token_in_text_stays_text(family):
    model, processor = load(family)
    template = template_for(processor)
    mention = " ".join(processor.convert_ids_to_tokens(template.preparer.marker_ids)).replace("<image>", "")
    rows = [chat(f"<image>See {mention} <img>a.png</img>", f"{mention} <video> or <image>.", images=[WIDE])]
    rows.append(chat("What does <image> mean?", "It is a tag."))
    for row in rows:
        plan = row_plan(template.plan(row))
        outside = plan.ids[: plan.spans[0].start] + plan.ids[plan.spans[0].end :] if plan.spans else plan.ids
        assert not set(outside) & set(template.preparer.marker_ids)
        for message in row["messages"]:
            assert message["content"].removeprefix("<image>").strip() in text_of(template, outside)
    assert forward(model, template, collate(template, rows)).loss.isfinite()


def test_untagged_media_goes_first():
    for family, tagged in (("keye_vl", "<image><image>Hi"), ("nemotron_nano_vl", "<image>\n<image>\nHi")):
        template = template_for(family)
        first, second = (template.plan(chat(text, "A", images=[WIDE, TALL])) for text in ("Hi", tagged))
        assert first == second


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("<image><image>", "A", images=[WIDE]), "more_tags_than_media"),
        (chat("<image>What?", "A"), "more_tags_than_media"),
        (chat("<image>", "A", images=[WIDE, TALL]), "more_media_than_tags"),
        (chat("Hi", " \n"), "empty_reply"),
        (chat("Hi", "A", audios=["a.wav"]), "unsupported_media"),
        (chat("Hi", "A", images=[WIDE] * 1025), "too_large"),
        (chat("<video>", "A", videos=[[]]), "bad_media_value"),
        (chat("<image>", "<bbox>", images=[WIDE], objects={"bbox": [[0, 0, 500, 20]]}), "box_outside_image"),
        (chat("<image>", "<bbox><bbox>", images=[WIDE], objects={"bbox": [[0, 0, 5, 5]]}), "bad_objects"),
        ({"messages": [{"role": "narrator", "content": "Hi"}, {"role": "assistant", "content": "A"}]}, "malformed_row"),
        (chat("Hi"), "no_supervised_tokens"),
    ],
)
@pytest.mark.parametrize("family", GENERATIVE)
def test_a_bad_row_is_refused_with_its_cause(family, row, cause):
    assert refusal(template_for(family), row).cause == cause


def test_a_flat_list_of_frames_is_shown_the_nested_form():
    error = refusal(template_for("keye_vl_1_5"), chat("<video>", "A", videos=["a.jpg", "b.jpg"]))
    assert '"videos": [["a.jpg", "b.jpg"]]' in error.remedy


@pytest.mark.parametrize("family", GENERATIVE)
def test_a_box_keeps_its_place_at_any_cap_and_rotation(tmp_path, family, picture):
    turned = str(tmp_path / "turned.png")
    Image.open(picture).transpose(Image.Transpose.ROTATE_90).save(turned, exif=exif(6))
    for env, image in (({}, picture), ({"MAX_PIXELS": 3136, "MAX_NUM": 1}, picture), ({}, turned)):
        template = template_for(family, env)
        objects = {"ref": ["cat", "cat"], "bbox": [[300, 30, 100, 150]]}
        row = chat("<image>Find <ref-object>.", "<ref-object><bbox>", images=[image], objects=objects)
        assert text_of(template, template.plan(row)["labels"]).startswith("cat[(250,100),(750,500)]")


def test_boxes_in_pixels_follow_the_resized_image(picture):
    template = template_for("keye_vl", {"MAX_PIXELS": 50176}, norm_bbox="none")
    row = chat("<image>", "<bbox>", images=[picture], objects={"bbox": [[100, 150, 400, 300]]})
    assert text_of(template, template.plan(row)["labels"]).startswith("[(63,84),(252,168)]")


@pytest.mark.parametrize("strategy", ["left", "right", "split", "raise"])
@pytest.mark.parametrize("family", GENERATIVE)
def test_truncation_never_cuts_a_span(family, strategy):
    model, processor = load(family)
    template, row = template_for(processor, truncation_strategy=strategy), mixed_rows()[3]
    whole = row_plan(template.plan(row))
    spans = {tuple(whole.ids[span.start : span.end]) for span in whole.spans}
    kept = []

    @settings(max_examples=25)
    @given(st.integers(1, len(whole) + 2))
    def check(limit):
        template.max_length = limit
        try:
            encoded = template.encode(row)
        except MaxLengthError as error:
            assert error.cause in ("too_long", "no_supervised_tokens")
            assert limit < len(whole)
            return
        for piece in encoded if isinstance(encoded, list) else [encoded]:
            plan = row_plan(piece)
            kept.append(len(plan))
            assert len(plan) == len(plan.labels) <= limit
            assert plan.supervised and all(label in (-100, t) for label, t in zip(plan.labels, plan.ids, strict=True))
            assert {tuple(plan.ids[span.start : span.end]) for span in plan.spans} <= spans
            assert forward(model, template, template.data_collator([piece])).loss.isfinite()

    check()
    assert any(length < len(whole) for length in kept) == (strategy != "raise")


@pytest.mark.parametrize("family", KEYE)
def test_vllm_gets_placeholders_and_the_trained_pixels(family):
    row = chat("<image>A<video>", images=[WIDE], videos=[CLIP])
    template, trained = template_for(family, mode="vllm"), template_for(family, mode="transformers")
    encoded, (image, video) = template.encode(row), (span.media for span in trained.plan(row)["spans"])
    expected = "user\n<|vision_start|><|image_pad|><|vision_end|>A<|vision_start|><|video_pad|><|vision_end|><|im_end|>"
    assert expected in text_of(template, encoded["input_ids"])
    assert torch.equal(encoded["images"][0].pixels, trained.preparer.pixels(image))
    assert torch.equal(encoded["videos"][0].pixels, trained.preparer.pixels(video))


@pytest.mark.parametrize("mode", ["sglang", "lmdeploy"])
def test_other_servers_are_refused(mode):
    with pytest.raises(ValueError, match=f"--infer_backend {mode} is not supported"):
        template_for("keye_vl", mode=mode).encode(chat("Hi"))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (chat("Hi"), "query: Hi"),
        (chat("passage: Hi"), "passage: Hi"),
        (chat("passage: <image>", images=[WIDE]), "passage: <img></img> "),
        (chat("<image>", images=[WIDE]), "passage: <img></img> "),
        (chat("query: <image>", images=[WIDE]), "query: <img></img> "),
        (chat("Before <image>\nafter", images=[WIDE]), "query: <img></img> Before after"),
    ],
)
def test_embedding_prompts(row, expected):
    template = template_for(EMBED, mode="transformers")
    text = text_of(template, template.plan(row)["input_ids"])
    assert text.replace("<IMG_CONTEXT>", "") == f"<|begin_of_text|>{expected}"


def test_an_embedding_is_the_same_alone_as_in_a_padded_batch():
    model, processor = load(EMBED)
    template = template_for(processor, mode="transformers")
    rows = [chat("Hi"), chat("<image>A longer text.", images=[WIDE]), chat("<image>", images=[TALL])]
    alone = [model(**collate(template, [row])).last_hidden_state for row in rows]
    torch.testing.assert_close(model(**collate(template, rows)).last_hidden_state, torch.cat(alone))
