"""Options for one clip, what goes unused, where files are found, boxes, labels, and flags that would change a row."""

import json
import shutil
from pathlib import Path

import pytest
from swift.arguments import InferArguments
from swift.cli.main import parse_yaml_args
from swift.utils import JsonlWriter, parse_args

from swift_ext import RowError, SetupError, media
from swift_ext.bridge.datasets.preprocessing import with_kto_labels
from swift_ext.bridge.datasets.skipping import reading
from swift_ext.data import summary
from swift_ext.errors import Origin
from swift_ext.families.spec import media_key
from tests.checking import check  # noqa: F401
from tests.samples import number_of, numbered_frames, write_video
from tests.support import CLIP, FRAMES, GENERATIVE, TALL, WIDE, chat, checkpoint, template_for
from tests.training import write_rows
from tests.unit.data.test_layouts import as_base64, turn
from tests.unit.data.test_sources import SkippedRows, load, load_dataset


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Eight seconds at ten frames a second, each of which shows its number."""
    path = tmp_path_factory.mktemp("clips") / "long.mp4"
    write_video(path, numbered_frames(80), 10)
    return str(path)


def in_each_place(file, options):
    return [
        chat("<video>", "A", videos=[{"path": file, **options}]),
        chat([{"type": "video", "video": file, **options}], "A"),
        chat([{"type": "video", **options}], "A", videos=[file]),
        chat("<video>", "A", videos=[file], chat_template_kwargs=options),
    ]


def causes(encoded):
    return [note.cause for note in encoded.get("notes", [])]


@pytest.mark.parametrize(
    ("options", "count", "first", "last"),
    [
        ({"start": 2, "end": 4, "nframes": 2}, 2, 20, 39),
        ({"video_start": "6", "fps": 3}, 6, 60, 79),
        ({"video_end": 3, "fps": 10, "max_frames": 6}, 6, 0, 29),
        ({"nframes": 40}, 40, 0, 79),
    ],
)
@pytest.mark.parametrize("family", GENERATIVE)
def test_options_choose_a_clips_frames(family, clip, options, count, first, last):
    template = template_for(family)
    encoded = [template.plan(row) for row in in_each_place(clip, options)]
    [plan] = {each["spans"][0].media for each in encoded}
    numbers = [number_of(frame) for frame in media.read_frames(plan.sources[0], plan.frames)]
    assert (len(numbers), numbers[0], numbers[-1]) == (count, first, last)
    assert not any(map(causes, encoded))


def test_each_span_has_its_own_identity_and_a_clips_options_hold_over_the_rows(clip):
    videos = [{"path": clip, "start": 2, "end": 4}, {"path": clip, "video_start": 4, "end": 6, "fps": 2}, clip]
    row = chat("<video>" * 3, "A", videos=videos, chat_template_kwargs={"start": 6, "nframes": 2})
    plans = [span.media for span in template_for("keye_vl").plan(row)["spans"]]
    assert [(plan.sources[0].start, len(plan.frames)) for plan in plans] == [(2, 2), (4, 4), (6, 2)]
    assert len(set(map(media_key, plans))) == 3


@pytest.mark.parametrize("family", GENERATIVE)
def test_a_list_of_frames_takes_a_count_and_refuses_the_rest(family):
    template = template_for(family)
    for row in in_each_place(FRAMES * 2, {"nframes": 2}):
        assert template.plan(row)["spans"][0].media.frames == (0, 5)
    for row in in_each_place(FRAMES * 2, {"nframes": 2, "start": 1, "fps": 1}):
        with pytest.raises(RowError, match=r"unused_option.*start, fps"):
            template.plan(row)


def test_max_pixels_holds_for_one_entry():
    row = chat("<image><image><video>", "A", images=[{"path": WIDE, "max_pixels": 3136}, WIDE])
    encoded = template_for("keye_vl", {}).plan({**row, "videos": [{"path": CLIP, "max_pixels": 6272}]})
    small, large, frame = (width * height for span in encoded["spans"] for width, height in span.media.sizes[:1])
    assert small <= 3136 < large and frame <= 6272 * 1.05 and not causes(encoded)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fps": 0}, "bad_media_option"),
        ({"nframes": 2.5}, "bad_media_option"),
        ({"max_frames": 10**9}, "bad_media_option"),
        ({"fps": "nan"}, "bad_media_option"),
        ({"start": "00:02"}, "bad_time_span"),
        ({"start": 4, "end": 2}, "bad_time_span"),
        ({"start": 2, "end": 4000}, "span_past_end"),
    ],
)
def test_a_bad_option_is_refused(clip, options, cause):
    with pytest.raises(RowError) as caught:
        template_for("keye_vl").plan(in_each_place(clip, options)[0])
    assert caught.value.cause == cause


def test_whatever_matters_and_goes_unused_is_the_rows_error(check, clip):  # noqa: F811
    image, video = chat("<image>", "A", images=[WIDE]), chat("<video>", "A", videos=[clip])
    embedded = chat("<image>", "A", images=[as_base64(WIDE)])
    used = [
        {**image, "file_name": "wide.png", "id": "7", "image_id": "x9", "fps": 2, "comment": "Two\nlines.png"},
        {**image, "flickr_url": "https://example.com/1_z.jpg", "has_image": "true", "_mask": TALL},
        {**embedded, "source": "2017/COCO_1.jpg"},
        {**image, "chat_template_kwargs": {"fps": 1}},
        chat("Which file?", "a.png", solution="a.png", source="report.pdf", note="See figure a.png"),
        chat("<image>As HTML?", f"<img>{TALL}</img>", images=[{"path": WIDE, "width": 9, "detail": "high"}]),
        in_each_place(clip, {"nframes": 4, "fps": 1})[0],
        {**video, "source_video": "abc", "end": "The end.", "start": ""},
    ]
    unused_media = [
        chat("Hi", "A", image_path="photos/1"),
        chat("Hi", "A", meta={"shots": ["https://example.com/a.JPG?size=2"]}),
        chat("Hi", "A", blob=as_base64(TALL)),
        {**image, "image": TALL},
        {**image, "mask": TALL},
        {**embedded, "image_2": "https://example.com/b.png"},
        {"messages": [turn("user", "Hi", images=[WIDE]), turn("assistant", "A")]},
        chat(f"<image> or <img>{TALL}</img>", "A", images=[WIDE]),
    ]
    unused_options = [
        {**video, "start": 0},
        {**video, "startTime": "00:02"},
        {**video, "timestamps": [2, 4]},
        {**video, "fps": 1},
        {**video, "chat_template_kwargs": {"max_pixels": 3136}},
        {**image, "chat_template_kwargs": {"total_pixels": 3136}},
        chat([{"type": "image", "image": WIDE, "resized_height": 28}], "A"),
        in_each_place(clip, {"stride": 2})[0],
    ]
    expected = [None] * len(used) + ["unused_media"] * len(unused_media) + ["unused_option"] * len(unused_options)
    found = check(used + unused_media + unused_options)
    errors = [(line, cause) for line, severity, cause in found.named if severity == "error"]
    assert errors == [(line, cause) for line, cause in enumerate(expected, 1) if cause]


def test_a_count_of_frames_that_the_model_rounds_is_a_warning(clip):
    assert causes(template_for("keye_vl").plan(in_each_place(clip, {"nframes": 5})[0])) == ["other_frame_count"]


def test_a_path_is_tried_beside_its_dataset_last(tmp_path, monkeypatch):
    def found(env):
        encoded = template_for("keye_vl", env).plan(row)
        return Path(encoded["spans"][0].media.sources[0].path).parent.name, causes(encoded)

    monkeypatch.chdir(tmp_path)
    [row], _, _ = load(write_rows(Path("set/a.jsonl"), [chat("<image>", "A", images=["a.png"])]))
    Path("root").mkdir()
    shutil.copy(WIDE, "set/a.png")
    assert found({"ROOT_IMAGE_DIR": "root"}) == ("set", [])
    JsonlWriter("split.jsonl").append([row])
    assert json.loads(Path("split.jsonl").read_text())["images"][0]["path"] == str(tmp_path / "set" / "a.png")
    shutil.copy(WIDE, "root/a.png")
    assert found({"ROOT_IMAGE_DIR": "root"}) == ("root", [])
    shutil.copy(TALL, "root/a.png")
    with pytest.raises(RowError, match=r"a.jsonl:1: \[ambiguous_path\].*root/a.png.*set/a.png"):
        found({"ROOT_IMAGE_DIR": "root"})


@pytest.mark.parametrize(
    ("spelling", "fix"),
    [
        ("train/{}.png", "set ROOT_IMAGE_DIR={}/media."),
        ("/home/ann/train/{}.png", "replace /home/ann/ in the paths with {}/media/."),
        ("train\\{}.png", "write / for \\ in the paths, and set ROOT_IMAGE_DIR={}/media."),
        ("{}.jpg", None),
    ],
)
def test_many_missing_files_are_summed_up_with_the_fix(tmp_path, spelling, fix):
    folder, errors = tmp_path / "project" / "data", []
    (folder / "media" / "train").mkdir(parents=True)
    for number in range(1, 9):
        (folder / "media" / "train" / f"{number}.png").touch()
        with pytest.raises(RowError) as caught:
            row = chat("<image>", "A", images=[spelling.format(number)], swift_ext_origin=f"{folder}/a.jsonl:{number}")
            template_for("keye_vl").plan(row)
        errors.append(caught.value)
    [paragraph] = summary.sum_up([*errors, RowError("bad_json", "Alone.", "", Origin("a.jsonl", 9))])
    assert paragraph.startswith(f"8 rows have the cause missing_file, between {folder}/a.jsonl:1 and line 8.")
    assert paragraph.endswith(fix.format(folder)) if fix else not summary.likely_fix(errors)


def test_the_fix_for_long_rows_keeps_them_all():
    rows, errors = [chat("Long " * count, "A") for count in (20, 40, 30)], []
    for row in rows:
        with pytest.raises(RowError) as caught:
            template_for("keye_vl", max_length=30).plan(row)
        errors.append(caught.value)
    longest = len(template_for("keye_vl").plan(rows[1])["input_ids"])
    assert summary.likely_fix(errors) == f"--max_length {longest} would keep them all."


@pytest.mark.parametrize("streaming", [False, True])
def test_a_file_with_many_reversed_boxes_has_no_usable_box(tmp_path, streaming):
    def refused_lines(boxes):
        rows = [chat("<image>", "<bbox>", images=[WIDE], objects={"bbox": [box]}) for box in boxes]
        lines = []
        for row in load(write_rows(tmp_path / f"{len(boxes)}.jsonl", [chat("Hi", "A"), *rows]), streaming=streaming)[0]:
            try:
                template_for("keye_vl").plan(row)
            except RowError as error:
                assert error.cause == "boxes_look_like_xywh"
                lines.append(error.origin.line)
        return lines

    in_order, turned = [1, 1, 9, 9], [20, 10, 8, 12]
    assert refused_lines([in_order, turned, turned, [3, 3]]) == [2, 3, 4]
    assert refused_lines([turned]) == [2]
    assert refused_lines([in_order, turned]) == refused_lines([*[in_order] * 99, turned]) == []


def test_a_kto_label_means_the_same_to_training_and_the_checker(check):  # noqa: F811
    labels = [True, "yes", 1, "1", False, "No", "0", -1, "maybe", 2, None]
    assert check([chat("Hi", "A", label=label) for label in labels], rlhf_type="kto").named == [
        (line, "error", "malformed_row") for line in (9, 10, 11)
    ]
    errors = SkippedRows()
    with reading(errors.add):
        dataset = with_kto_labels(load_dataset("rows.jsonl")[0])
    expected, template = [True] * 4 + [False] * 4, template_for("keye_vl", mode="kto")
    assert (
        list(dataset["label"])
        == expected
        == [template.plan(chat("Hi", "A", label=each))["label"] for each in labels[:8]]
    )
    assert errors.found == [(line, "malformed_row") for line in (9, 10, 11)]


def test_a_blank_key_in_a_config_is_unset(check):  # noqa: F811
    def tokens(config):
        Path("a.yaml").write_text(config)
        return check([chat("Hi", "A")], "a.yaml").tokens["total"]

    assert tokens("seed: 1") == tokens("system:\nresponse_prefix:\nval_dataset:") < tokens("system: 'None'")


def test_a_blank_system_leaves_inference_the_trained_one(tmp_path):
    folder = shutil.copytree(checkpoint("keye_vl"), tmp_path / "model")
    (folder / "args.json").write_text('{"system": "Be brief."}')
    (tmp_path / "a.yaml").write_text(f"model: {folder}\nsystem:\nresult_path: {tmp_path}/a.jsonl")
    words = [str(tmp_path / "a.yaml")]
    parse_yaml_args(words)
    assert parse_args(InferArguments, words)[0].system == "Be brief."


def test_the_jinja_backend_trains_only_where_every_token_is_meant_to():
    with pytest.raises(SetupError, match="--template_backend jinja"):
        template_for("keye_vl", template_backend="jinja")
    row = chat("Hi", "A")
    assert (
        -100 not in template_for("nemotron_nano_vl", template_backend="jinja", loss_scale="all").plan(row)["labels"][1:]
    )
    asked = chat("<image>Hi", images=[WIDE])
    served, own = (
        template_for("nemotron_nano_vl", mode="transformers", template_backend=each) for each in ("jinja", "swift")
    )
    assert served.plan(asked)["input_ids"] == own.plan(asked)["input_ids"]
