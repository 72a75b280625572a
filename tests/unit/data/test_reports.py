"""The inputs in reports/, from users' reports, give the right value in training, inference and the checker."""

import json
from pathlib import Path

import pytest
from swift.infer_engine import InferRequest

from swift_ext import RowError, media
from tests.checking import check  # noqa: F401
from tests.support import template_for
from tests.unit.data.test_sources import load

REPORTS = Path(__file__).with_name("reports")
RED, BLUE = (255, 0, 0), (0, 0, 255)
ASKED = "user\n<image>Which colour?|assistant\nRed."
CAPTION = "user\n|assistant\n<image>{}"
SHARD_COLUMNS = {"png": "images", "txt": "response"}

# For each dataset and line: the end of its text, with | between turns, and the colours of its images.
CASES = {
    "img-tag/rows.jsonl": {1: (ASKED, [RED])},
    "caption-rows/rows.jsonl": {1: (CAPTION.format("A red square."), [RED])},
    "image-and-images/rows.jsonl": {
        1: (ASKED, [RED]),
        2: ("<image><image>Which colours?|assistant\nRed and blue.", [RED, BLUE]),
    },
    "tool-image/rows.jsonl": {1: ("<tool_response>\n<image>\n</tool_response>|assistant\nRed.", [RED])},
    "unread-column/metadata.jsonl": {1: "unused_media"},
    "content-parts/rows.jsonl": {
        1: (f"system\nBe brief.|{ASKED}", [RED]),
        2: (ASKED, [RED]),
        3: ("user\nLook at <image> and name the colour.|assistant\nRed.", [RED]),
        4: (ASKED, [RED]),
        5: (ASKED, [RED]),
    },
    "prompt-completion/rows.jsonl": {1: (ASKED, [RED])},
    "chosen-rejected/rows.jsonl": {1: (ASKED, [RED])},
    "rejected-messages/rows.jsonl": {1: (ASKED, [RED])},
    "parquet-bytes/rows.parquet": {1: (ASKED, [RED])},
    "parquet-folder/shards": {1: (ASKED, [RED]), 2: "not_media", 3: (ASKED, [RED])},
    "tar-shard/shard.tar": {1: (CAPTION.format("Red."), [RED])},
}


def shown(template, encoded, prefix=""):
    """The text with a tag for each span, and each image's colour."""
    ids, text, done = encoded[f"{prefix}input_ids"], "", 0
    for span in encoded[f"{prefix}spans"]:
        text += template.tokenizer.decode(ids[done : span.start]) + f"<{span.media.kind}>"
        done = span.end
    text = (text + template.tokenizer.decode(ids[done:])).replace("<|im_end|>\n<|im_start|>", "|")
    images = [span.media.sources[0] for span in encoded[f"{prefix}spans"] if span.media.kind == "image"]
    return text.removesuffix("<|im_end|>"), [media.read_image(image).getpixel((0, 0)) for image in images]


@pytest.mark.parametrize("name", CASES)
def test_a_reported_input_is_read(name, check):  # noqa: F811
    """From another folder, so each file is found beside its dataset."""
    training, inference = template_for("keye_vl"), template_for("keye_vl", mode="transformers")
    columns = SHARD_COLUMNS if name.endswith(".tar") else None
    rows, _, errors = load(REPORTS / name, columns=columns)
    assert (len(rows), errors) == (len(CASES[name]), [])
    totals, problems = [], []
    for row, (line, expected) in zip(rows, CASES[name].items(), strict=True):
        if isinstance(expected, str):
            with pytest.raises(RowError, match=rf"(parquet|jsonl):{line}: \[{expected}\]"):
                training.encode(row)
            problems.append((line, "error", expected))
            continue
        encoded = training.encode(row)
        text, colours = shown(training, encoded)
        assert text.endswith(expected[0]) and colours == expected[1]
        totals.append(len(encoded["input_ids"]))
        reply = InferRequest.remove_response(row["messages"])
        assert shown(inference, inference.encode(row)) == (text.removesuffix(reply), colours)
    found = check(REPORTS / name, columns=columns)
    # These files spell one conversation in several ways.
    named = [each for each in found.named if each[2] != "repeated_row"]
    assert (named, [row["total"] for row in found.row_tokens]) == (problems, totals)


@pytest.mark.parametrize("name", ["chosen-rejected", "rejected-messages"])
def test_both_sides_of_a_pair_see_the_image(name, check):  # noqa: F811
    template, path = template_for("keye_vl", mode="rlhf"), REPORTS / name / "rows.jsonl"
    encoded = template.encode(load(path)[0][0])
    assert shown(template, encoded, "chosen_") == (f"<|im_start|>{ASKED}", [RED])
    assert shown(template, encoded, "rejected_") == (f"<|im_start|>{ASKED.replace('Red', 'Blue')}", [RED])
    found = check(path, rlhf_type="dpo")
    assert (found.named, found.tokens["image"]) == ([], 2 * encoded["chosen_spans"][0].length)


def test_a_rate_or_a_span_picks_the_frames(check):  # noqa: F811
    path = REPORTS / "video-options" / "rows.jsonl"
    header = media.video_header(media.resolve(path.with_name("fade.mp4")))
    seconds = header.frames / header.fps
    rows = load(path)[0]
    as_written = [{**json.loads(line), "swift_ext_origin": f"{path}:1"} for line in path.read_text().splitlines()]
    for mode, given in (("train", rows), ("transformers", rows), ("transformers", as_written)):
        spans = [template_for("keye_vl", mode=mode).encode(row)["spans"][0] for row in given]
        assert [len(span.media.frames) for span in spans] == [2 * seconds, 0.4 * seconds, 4, 4]
        assert [(each.media.sources[0].start, each.media.sources[0].end) for each in spans[1:]] == [
            (0, None),
            (2, 4),
            (2, 4),
        ]
    found = check(path)
    assert ([row["video"] for row in found.row_tokens], found.code) == ([span.length for span in spans], 0)
    assert "unused_option" not in found.out
