"""The sizes, rates and times that a row asks for."""

import re

import pytest
from PIL import Image
from qwen_vl_utils import fetch_image, fetch_video

from swift_ext import RowError
from tests.checking import check  # noqa: F401
from tests.qwen import QWEN2_5, QWEN3, VIDEO_TOKENS
from tests.samples import numbered_frames, write_video
from tests.support import CLIP, FRAMES, SMOL, WIDE, chat, opt_in, template_for
from tests.unit.data.test_reasoning import CASES, case


def media_of(template, row):
    return template.plan(row)["spans"][0].media


def seconds(template, row):
    return re.findall(r"<([\d.]+) seconds>", template.tokenizer.decode(template.plan(row)["input_ids"]))


@pytest.mark.parametrize("mode", ["train", "transformers"])
def test_listed_frames_take_their_rate(check, mode):  # noqa: F811
    template, rows = template_for(QWEN3, mode=mode), case("frame-rate")
    assert [seconds(template, row) for row in rows] == [["0.2", "1.2"], ["2.5", "12.5"], ["2.5", "12.5"]]
    assert [media_of(template_for(QWEN2_5, mode=mode), row).seconds_per_frame for row in rows] == [1, 10, 10]
    assert [media_of(template_for("keye_vl", mode=mode), row).seconds_per_frame for row in rows] == [0.5, 5, 5]
    found = check(CASES / "frame-rate" / "rows.jsonl", family=QWEN3, **opt_in(QWEN3))
    assert found.code == 0 and "unused_option" not in str(found.named)


@pytest.mark.parametrize(
    "options",
    [
        {"min_pixels": 200_000},
        {"min_pixels": 9_000, "max_pixels": 12_000},
        {"resized_height": 100, "resized_width": 300},
        {"resized_height": 250, "resized_width": 70, "min_pixels": 200_000},
    ],
)
@pytest.mark.parametrize(("family", "patch"), [(QWEN2_5, 14), (QWEN3, 16)])
def test_a_rows_sizes_are_qwen_vl_utils(family, patch, options):
    template = template_for(family, {})
    image = fetch_image({"image": Image.open(WIDE), **options}, patch).size
    height, width = fetch_video({"video": CLIP, **options}, patch).shape[2:]
    for kind, file, size in (("image", WIDE, image), ("video", CLIP, (width, height))):
        for_row = chat(f"<{kind}>", "A", **{f"{kind}s": [file]}, chat_template_kwargs=options)
        for_file = chat([{"type": kind, kind: file, **options}], "A")
        assert media_of(template, for_row).sizes[0] == media_of(template, for_file).sizes[0] == size


@pytest.mark.parametrize(
    ("family", "media", "cause"),
    [
        (QWEN3, {"images": [{"path": WIDE, "min_pixels": 9000, "max_pixels": 8000}]}, "bad_media_option"),
        (QWEN3, {"images": [{"path": WIDE, "resized_width": 64}]}, "unused_option"),
        (SMOL, {"images": [{"path": WIDE, "resized_width": 64, "resized_height": 64}]}, "unused_option"),
        (QWEN3, {"videos": [{"path": CLIP, "raw_fps": 2}]}, "unused_option"),
        (QWEN3, {"videos": [{"path": FRAMES, "raw_fps": 0}]}, "bad_media_option"),
        (QWEN2_5, {"videos": [{"path": CLIP, "absolute_times": True}]}, "unused_option"),
    ],
)
def test_an_option_that_cannot_be_followed_is_named(family, media, cause):
    with pytest.raises(RowError) as caught:
        template_for(family).plan(chat("A", "B", **media))
    assert caught.value.cause == cause


def test_a_span_can_keep_its_files_times(tmp_path):
    write_video(tmp_path / "clip.mp4", numbered_frames(40), 4)
    template, span = template_for(QWEN3, VIDEO_TOKENS), {"path": str(tmp_path / "clip.mp4"), "start": 5.9, "end": 7}
    assert seconds(template, chat("<video>", "A", videos=[span])) == ["0.1", "0.6"]
    assert seconds(template, chat("<video>", "A", videos=[{**span, "absolute_times": True}])) == ["6.1", "6.6"]
