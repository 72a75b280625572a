"""What `swift-ext check` finds, prints and exits with."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image

from swift_ext.families.registry import FAMILIES
from tests.architectures import IN_RECIPES, miniature
from tests.samples import blank_packets, numbered_frames, picture, write_image, write_video
from tests.support import CLIP, EMBED, FRAMES, ROOT, TALL, WIDE, chat, checkpoint
from tests.training import write_rows

TEXT = chat("Name a colour.", "Teal.")


def about(image, question="<image>What?"):
    return chat(question, "That.", images=[str(image)])


def plain(name, size, colour="teal"):
    Image.new("RGB", size, colour).save(name)
    return name


def test_tokens_are_counted_by_kind(check):
    frames = [plain("frame.png", (56, 56))] * 2
    found = check([TEXT, about(plain("a.png", (112, 84))), chat("<video>What?", "That.", videos=[frames])])
    # 4 x 3 tokens, and 2 frames of 2 x 2, each between two markers.
    assert [(row["image"], row["video"]) for row in found.row_tokens] == [(0, 0), (14, 0), (0, 10)]
    assert found.row_tokens[1]["text"] == found.row_tokens[2]["text"]
    assert found.tokens["total"] == found.tokens["text"] + 24
    assert (found.code, found.problems) == (0, []) and "All 3 rows can be trained on." in found.out


def test_every_bad_row_is_named_with_its_line(check):
    Path("empty.png").touch()
    rows = [
        about("gone.png"),
        about("empty.png"),
        chat("<image><image>", "Two.", images=[WIDE]),
        chat("Say nothing.", ""),
        chat("Only a question."),
        chat("Long " * 400, "Yes."),
        chat("<image>", "<bbox>", images=[WIDE], objects={"bbox": [[0, 0, 9000, 9]]}),
        {"messages": [{"role": "robot\x1b[2J", "content": "x"}]},
        TEXT,
    ]
    path = write_rows(Path("rows.jsonl"), rows)
    path.write_text('{"messages": [\n\n' + path.read_text())
    found = check(path, max_length=300, strict=True, workers=2)
    causes = "missing_file empty_file more_tags_than_media empty_reply no_supervised_tokens too_long box_outside_image"
    expected = {1: "bad_json", **dict(enumerate(causes.split(), 3)), 10: "malformed_row"}
    assert found.named == [(line, "error", cause) for line, cause in expected.items()]
    assert (found.code, found.rows, found.usable_rows) == (1, 10, 1)
    assert all(f"rows.jsonl:{line}: error: [{cause}]" in found.out for line, cause in expected.items())


def test_many_errors_with_one_cause_are_summed_up_with_their_fix(check):
    Path("pictures").mkdir()
    found = check([about(Path(plain(f"pictures/{n}.png", (56, 56))).name) for n in range(25)])
    assert len(found.problems) == 25 and "and 5 more [missing_file] errors" in found.out
    [summary] = found.summaries
    assert summary in found.out and summary.startswith("25 rows") and f"ROOT_IMAGE_DIR={Path.cwd()}/pictures" in summary


def test_warnings_do_not_fail_the_check(check):
    rows = [
        about(plain("large.png", (1000, 1000))),
        about(plain("small.png", (20, 20))),
        chat("Long " * 400, "Yes."),
        chat("What does <image> mean here?", "A tag."),
    ]
    found = check(rows, max_length=300, truncation_strategy="left", max_pixels=112 * 112)
    causes = ["image_shrunk", "image_enlarged", "truncated", "tag_as_text"]
    assert (found.code, found.named) == (0, [(line, "warning", cause) for line, cause in enumerate(causes, 1)])
    assert "large.png goes from 1000 x 1000 to 112 x 112" in found.out
    assert found.row_tokens[2]["total"] == 300


def test_enlarged_frames_name_the_limit_that_keeps_their_size(check):
    case = ROOT / "tests" / "cases" / "small-frames"
    found = check(case / "rows.jsonl", env={"ROOT_IMAGE_DIR": case})
    assert found.named == [(1, "warning", "frames_enlarged")] and "VIDEO_MIN_PIXELS to 65536" in found.out
    kept = check(case / "rows.jsonl", env={"ROOT_IMAGE_DIR": case, "VIDEO_MIN_PIXELS": 256 * 256})
    assert kept.named == [] and kept.tokens["video"] < found.tokens["video"]


def test_decode_finds_what_headers_hide(check):
    content = bytearray(write_image(Path("bad.png"), picture(56, 56)).read_bytes())
    content[100:140] = bytes(40)
    Path("bad.png").write_bytes(content)
    write_video(Path("short.mp4"), numbered_frames(12))
    blank_packets(Path("short.mp4"), [10, 11])
    rows = [about("bad.png"), chat("<video>", "Short.", videos=["short.mp4"])]
    assert check(rows).named == []
    found = check(rows, "--decode")
    assert (found.code, found.named) == (1, [(1, "error", "damaged_file"), (2, "warning", "short_video")])


def test_media_in_both_sets_is_found_by_content(check):
    shutil.copy(WIDE, "copy.png")
    pages = [Image.new("RGB", (200, 200), "white") for _ in range(2)]
    pages[1].putpixel((100, 50), (0, 0, 0))
    for number, page in enumerate(pages):
        page.save(f"{number}.bmp")
    validation = write_rows(Path("val.jsonl"), [about(TALL), about("copy.png"), about("1.bmp")])
    found = check([TEXT, about(WIDE), about("0.bmp")], val_dataset=validation)
    [leak] = [each for each in found.problems if each["cause"] == "shared_with_training"]
    assert (Path(leak["file"]).name, leak["line"], found.code) == ("val.jsonl", 2, 0)
    assert "rows.jsonl:2" in leak["message"]


def test_packing_and_sharing_are_estimated(check):
    image = plain("a.png", (280, 280))
    found = check([TEXT, about(image)], per_device_train_batch_size=2)
    short, long = (row["total"] for row in found.row_tokens)
    assert (found.packing["padding"], found.packing["packs"]) == (long - short, 1)

    first = check([about(image, f"<image>{letter}?") for letter in "abc"])
    assert first.sharing["saved"] > 2 * 102 and first.sharing["more_with_media_first"] == 0
    assert "SWIFT_EXT_SHARE_PREFIX=32" in first.out
    last = check([about(image, f"{letter}?<image>") for letter in "abc"])
    assert (last.sharing["saved"], last.sharing["more_with_media_first"]) == (0, 2 * 102)
    pairs = check([about(image, f"<image>{each}?") for each in "abc"], env={"SWIFT_EXT_SHARE_PREFIX": 2}, packing=True)
    assert (pairs.sharing["saved"], pairs.sharing["enabled"]) == (first.sharing["saved"] // 2, True)


def test_settings_that_a_server_would_not_use(check):
    limit, system = check([chat("<video>", "A.", videos=[FRAMES])], env={"FPS": 1}).serving
    assert "FPS is 1.0 here and 2.0 by default" in limit
    assert "--system 'You are a helpful assistant.'" in system
    assert check([TEXT], env={}, system="You are a helpful assistant.").serving == []
    assert check([chat("<video>", "A.", videos=[CLIP])], env={}, family="keye_vl_1_5").serving == []
    [system] = check([TEXT], env={}, family="nemotron_nano_vl", system="Be brief.").serving
    assert "train with 'Be brief.', and a server adds none" in system


def test_preference_rows_count_both_replies(check):
    alone = check([TEXT]).tokens["total"]
    found = check([{**TEXT, "rejected_response": "Pink."}, TEXT], rlhf_type="dpo")
    assert found.named == [(2, "error", "malformed_row")]
    assert found.tokens["total"] == alone + check([chat("Name a colour.", "Pink.")]).tokens["total"]
    assert check([{**TEXT, "label": False}, TEXT], rlhf_type="kto").named == [(2, "error", "malformed_row")]


def test_grpo_rows_are_prompts_with_an_answer_for_the_reward(check):
    rows = [chat("Name a colour.", solution="Teal."), TEXT, chat("Name a colour.")]
    found = check(rows, rlhf_type="grpo", reward_funcs="exact")
    assert found.named == [(3, "error", "no_reference")] and (found.packing, found.sharing) == (None, None)
    assert found.row_tokens[0]["total"] == found.row_tokens[1]["total"] and found.tokens["supervised"] == 0


def test_embedding_rows_may_differ_in_their_negatives(check):
    pair = {**chat("Where?"), "positive_messages": [chat("Here.")["messages"]]}
    found = check([pair, {**pair, "negative_messages": [chat("No.")["messages"]] * 2}, chat("Alone.")], family=EMBED)
    assert found.named == [(3, "error", "malformed_row")]
    assert found.row_tokens[0]["total"] < found.row_tokens[1]["total"]


def test_an_unreadable_file_leaves_the_others_checked(check):
    Path("bad.json").write_text('[\n{"query": "a", "response": "b"},\n{"query": ]')
    Path("table.csv").write_text("query;response;images\nWhat?;That.;\n<image>;Gone.;gone.png\n")
    found = check(None, dataset=["bad.json", "table.csv"])
    assert (found.code, found.rows, found.named) == (1, 2, [(2, "error", "bad_json"), (2, "error", "missing_file")])
    assert check([about("gone.png")], report="none.html").usable_rows == 0


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        ([], {"dataset": "gone.jsonl"}, "There is no dataset"),
        ([], {"dataset": None}, "Give --dataset"),
        ([], {"model": None}, "--model"),
        (["gone.yaml"], {}, "There is no config"),
        ([], {"max_lenght": 5}, "--max_lenght"),
        ([], {"json": "rows.jsonl"}, "would be overwritten"),
        ([], {"report": "."}, "cannot be written"),
        ([], {"rlhf_type": "ppo"}, "not supported"),
        ([], {"env": {"MAX_PIXELS": "many"}}, "MAX_PIXELS"),
    ],
)
def test_wrong_usage_exits_with_2(check, words, options, message):
    found = check([TEXT], *words, **options)
    assert found.code == 2 and message in found.err


RECIPES = [path for path in sorted(ROOT.glob("configs/*.yaml")) if not path.stem.startswith("demo")]


@pytest.mark.parametrize("config", RECIPES, ids=lambda path: path.stem)
def test_each_shipped_config_passes_on_its_example_data(check, config):
    recipe = yaml.safe_load(config.read_text())
    family = recipe.get("model_type") or next(name for name, each in FAMILIES.items() if each.hub_id == recipe["model"])
    Path("examples").symlink_to(ROOT / "examples")
    model = miniature(IN_RECIPES[recipe["model"]]) if family == "auto_ext" else checkpoint(family)
    found = check(None, config, model=model, env={})
    assert found.code == 0 and found.usable_rows > 0


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "swift_ext", "check", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0 and "--decode" in result.stdout and "torch" not in result.stderr
