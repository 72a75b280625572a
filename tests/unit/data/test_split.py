"""`swift-ext split`, and the groups and copies that it keeps together."""

import base64
import json
from pathlib import Path
from random import Random

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from swift_ext import cli, media
from swift_ext.data.groups import Splitter
from swift_ext.data.media_files import MediaFiles
from swift_ext.media import copies
from tests.documents import pdf, written
from tests.pictures import copy_of, form

ROOT = Path(__file__).parents[3]
CARDS = ROOT.parent / "shared" / "data" / "set-cards" / "images"
CLIP = ROOT / "examples" / "media" / "roll.mp4"


@pytest.fixture
def split(tmp_path, monkeypatch):
    """Runs the command on rows or on a file, and gives the rows of both sides."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *words):
        if isinstance(rows, list):
            Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        if cli.main(["split", "rows.jsonl" if isinstance(rows, list) else rows, "--overwrite", *words]):
            return None
        return [list(map(json.loads, Path(f"rows.{side}.jsonl").read_text().splitlines())) for side in ("train", "val")]

    return run


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)).resize((96, 72))


def test_every_row_is_on_one_side_and_the_seed_decides(split):
    rows = [{"query": f"{number:03}", "response": "é"} for number in range(50)]
    training, validation = split(rows, "--val", "0.2")
    assert len(validation) == 10 and sorted(training + validation, key=str) == rows
    assert training == sorted(training, key=str)
    assert split(rows, "--val", "0.2")[1] == validation != split(rows, "--val", "0.2", "--seed", "1")[1]


def test_rows_about_one_file_or_a_copy_of_it_stay_together_in_any_layout(split):
    rows = []
    for number in range(6):
        picture = noise(number)
        picture.save(f"{number}.png")
        Path(f"{number}.jpg").write_bytes(copy_of(picture, 0.6, 70))
        Path(f"{number}.pdf").write_bytes(pdf(written("Cover"), written(number)))
        ways = [
            {"images": [f"./{number}.png"]},
            {"photo": f"{number}.jpg"},
            {"image": base64.b64encode(copy_of(picture, 1.5)).decode()},
            {"messages": [{"role": "user", "content": [{"type": "image", "path": f"{number}.png"}]}]},
            {"conversations": [{"from": "human", "value": f"<img>{number}.png</img>"}]},
            {"images": [f"{number}.png", {"path": f"{number}.pdf", "page": 1}]},
            {"path": f"{number}.pdf", "page": 2},
        ]
        rows += [{**way, "about": number} for way in ways]
    for seed in "01":
        training, validation = ({row["about"] for row in side} for side in split(rows, "--val", "0.5", "--seed", seed))
        assert len(training) == len(validation) == 3 and not training & validation


def test_by_joins_groups_and_must_name_a_column(split, capsys):
    rows = [{"n": n, "meta": {"patient": [n // 4, str(n // 4)][n % 2]}} for n in range(40)]
    _, validation = split(rows, "--by", "meta.patient", "--val", "0.3")
    assert len(validation) == 12 and len({row["n"] // 4 for row in validation}) == 3
    assert split(rows, "--by", "patient") is None and "The columns are n, meta" in capsys.readouterr().err


def test_tables_keep_their_meaning(split):
    Path("rows.csv").write_text("question;answers\n007;['a', 'b']\n1.50;['c']\n")
    assert sorted(sum(split("rows.csv"), []), key=str) == [
        {"question": "007", "answers": ["a", "b"]},
        {"question": "1.50", "answers": ["c"]},
    ]
    files = [copy_of(noise(0)), copy_of(noise(0), quality=80), copy_of(noise(1))]
    pq.write_table(pa.table({"image": [{"bytes": data, "path": "a.png"} for data in files]}), "rows.parquet")
    assert [[media.resolve(row["image"]).data for row in side] for side in split("rows.parquet")] == [
        files[:2],
        files[2:],
    ]


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ('{"a": 1}\n{"a": \n', [], "rows.jsonl:2: [bad_json]"),
        ("", [], "has no rows"),
        ('{"a": 1}\n{"a": 2}\n', ["--val", "10"], "such as 0.1"),
        ("".join(json.dumps({"videos": [{"path": str(CLIP), "start": n}]}) + "\n" for n in (0, 1)), [], "would leak"),
    ],
    ids=["broken row", "empty", "percent", "one clip"],
)
def test_what_cannot_be_split_writes_nothing(split, capsys, text, words, cause):
    Path("rows.jsonl").write_text(text)
    assert split("rows.jsonl", *words) is None and cause in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("rows.jsonl")]


def copies_among(contents):
    files = MediaFiles(None, decode=True)
    numbers = {files.keys({"images": [content]})[0]: number for number, content in enumerate(contents)}
    return {tuple(sorted(map(numbers.get, pair))) for pair in files.copies(numbers)}


def test_copies_of_forms_are_found_and_other_forms_are_not_copies():
    forms = [form(number) for number in range(8)]
    ways = [(1, 40), (0.5, None), (0.5, None), (0.7, 70), (0.7, 70), (0.6, None, Image.Resampling.NEAREST), (1.5, 85)]
    contents = [*map(copy_of, forms), *(copy_of(picture, *way) for picture, way in zip(forms, ways, strict=False))]
    assert copies_among(contents) == {(number, 8 + number) for number in range(len(ways))}


def test_a_clip_that_is_encoded_again_is_a_copy(tmp_path):
    clip = media.resolve(CLIP)
    frames = list(media.read_frames(clip, range(media.video_header(clip).frames)))
    for name, order in (("again.mkv", frames), ("backwards.mkv", frames[::-1])):
        with av.open(str(tmp_path / name), "w") as container:
            stream = container.add_stream("mpeg4", 10, width=frames[0].shape[1], height=frames[0].shape[0])
            for frame in order:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            container.mux(stream.encode())
    assert copies_among([CLIP, tmp_path / "again.mkv", tmp_path / "backwards.mkv"]) == {(0, 1)}


def test_plain_colours_are_not_copies():
    assert not copies_among([copy_of(Image.new("RGB", (32, 32), (red, 0, 0))) for red in range(9)])


@pytest.mark.skipif(not CARDS.is_dir(), reason="needs the SET cards")
def test_no_card_is_a_copy_of_another_and_each_copy_is_found():
    paths = sorted(CARDS.iterdir())
    shrunk = [copy_of(Image.open(path), 0.5, 60) for path in paths]
    assert copies_among([*paths, *shrunk]) == {(number, len(paths) + number) for number in range(len(paths))}


def test_the_trees_find_the_pairs_that_comparing_all_finds(monkeypatch):
    generator = np.random.default_rng(0)
    originals = generator.integers(8, 248, (300, 384))
    sketches = np.concatenate([originals, originals + generator.integers(-4, 5, originals.shape)]).astype(np.uint8)
    for leaf in (64, 600):
        monkeypatch.setattr(copies, "LEAF", leaf)
        found = copies.near_pairs(sketches, np.arange(600))
        assert found == set(map(tuple, copies.look_alikes(sketches))) == {(n, 300 + n) for n in range(300)}


@given(st.lists(st.lists(st.sampled_from("abcdefghij"), max_size=2), min_size=1), st.integers(1, 9), st.integers())
def test_no_key_is_ever_on_both_sides(keys_by_row, wanted, seed):
    splitter = Splitter()
    held_out = splitter.hold_out(keys_by_row, wanted, Random(seed))
    validation = {key for row in held_out for key in keys_by_row[row]}
    training = {key for row, keys in enumerate(keys_by_row) if row not in held_out for key in keys}
    assert not validation & training and len(held_out) < len(keys_by_row)
    later = sorted(validation | training)
    assert {later[row] for row in splitter.hold_out([[key] for key in later], wanted, Random(seed))} == validation
