"""Dataset files as people save them, row origins, and a name for every row that is dropped."""

import csv
import gzip
import io
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from swift.dataset import DatasetMeta, RowPreprocessor, load_dataset, register_dataset

from swift_ext.bridge.datasets.skipping import reading
from swift_ext.data import readers, records
from swift_ext.errors import ORIGIN_KEY, Origin, RowError
from tests.support import CLIP, FRAMES, WIDE, chat
from tests.training import write_rows

TEXTS = ["007", "null", "2024-01-02", "1.50", "true", 'Ça, "va"; 好\nmore', "[1, 2]"]
PAIRS = [{"query": "Say it.", "response": text} for text in TEXTS]
both_ways = pytest.mark.parametrize("streaming", [False, True], ids=["whole", "stream"])


def load(*paths, **options):
    """The training and validation rows, without their nulls, and the errors of the rows left out."""
    errors = SkippedRows()
    with reading(errors.add):
        parts = load_dataset([str(path) for path in paths], **options)
        rows = [[{k: v for k, v in row.items() if v is not None} for row in part or ()] for part in parts]
    return *rows, errors.found


class SkippedRows:
    def __init__(self):
        self.found = []

    def add(self, error):
        self.found.append((error.origin.line, error.cause))

    def __deepcopy__(self, memo):
        """`datasets` copies a stream's arguments."""
        return self


def lines(rows):
    return [Origin.of(row).line for row in rows]


def replies(rows):
    return [row["messages"][-1]["content"] for row in rows]


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


SAVED = {
    "plain.jsonl": as_jsonl(PAIRS).encode(),
    "windows.JSONL": as_jsonl(PAIRS).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.jsonl": as_jsonl(PAIRS).encode("utf-16"),
    "unmarked.jsonl": as_jsonl(PAIRS).encode("utf-16-be"),
    "lines.json": as_jsonl(PAIRS).encode(),
    "array.jsonl": json.dumps(PAIRS).encode(),
    "array.json": json.dumps(PAIRS, indent=2).encode("utf-8-sig"),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in PAIRS).encode(),
    "packed.jsonl.gz": gzip.compress(as_jsonl(PAIRS).encode()),
    "packed.json": gzip.compress(json.dumps(PAIRS).encode("utf-16")),
    "packed.csv.gz": gzip.compress(as_csv(PAIRS).encode()),
    "plain.csv": as_csv(PAIRS).encode(),
    "excel.csv": ("sep=;\n" + as_csv(PAIRS, delimiter=";") + ";\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": ("\n" + as_csv(PAIRS, delimiter=";", quoting=csv.QUOTE_ALL)).encode(),
    "unicode.tsv": as_csv(PAIRS, delimiter="\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_records(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(SAVED[name])
    assert list(readers.read(str(path))) == [{**row, ORIGIN_KEY: f"{path}:{n}"} for n, row in enumerate(PAIRS, 1)]


@pytest.mark.parametrize(
    ("name", "content", "line", "cause", "words"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": 2,}\n{"a": 3}', 3, "bad_json", "column"),
        ("a.jsonl", b'{"a": "cut\n{"a": 2}\n', 1, "bad_json", "Unterminated string"),
        ("a.jsonl", b'[1]\n{"a": 2}\n', 1, "malformed_row", "no JSON object"),
        ("a.jsonl", b'{"a": 1}\n{"a": "caf\xe9"}', 2, "bad_encoding", "0xE9"),
        ("a.csv", b"a,b\n1,2\n1,2,3\n", 2, "bad_csv", "3 cells"),
        ("a.csv", b"Title,\nquery,response\nalone,\n", 1, "bad_csv", "no title above it"),
        ("a.jsonl", b'```json\n{"a": 1}\n', 1, "bad_json", "'```json'"),
        ("a.csv", b"a,b\ncaf\xe9,2\n1,2\n", 1, "bad_encoding", "CSV UTF-8"),
    ],
)
def test_one_broken_record_is_one_error(tmp_path, name, content, line, cause, words):
    (tmp_path / name).write_bytes(content)
    outcomes = list(readers.read(str(tmp_path / name)))
    [error] = [each for each in outcomes if isinstance(each, RowError)]
    assert (error.origin.line, error.cause) == (line, cause)
    assert words in error.message and len(outcomes) > 1


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", b'[\n{"a": 1},\n{"a": }\n]', r"a.json:2: .*Line 3"),
        ("a.json", b'[\n{"a": 1},\n', "ends before its array"),
        ("a.csv", b'a,b\n1,"2\n3,4\n', "quotes"),
        ("a.csv", b"a,a\n1,2\n", "'a' twice"),
        ("a.csv", b"PK\x03\x04....", "Excel workbook"),
        ("a.parquet", b"PAR1 and no more", "not whole Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("a.jsonl.gz", gzip.compress(as_jsonl(PAIRS).encode())[:-20], "damaged or cut short"),
        ("a.tar", as_tar({"0.txt": b"A", "1.txt": b"B"})[:2048], "damaged or cut short"),
        ("a.tar", as_tar({"0.txt": b"A" * 2000})[:2048], "damaged or cut short"),
        ("a.jsonl.zst", b"....", "Give JSONL, JSON, CSV or TSV"),
        ("a.json", b'{"images": [], "annotations": [], "categories": []}', "swift-ext convert coco"),
        ("a.jsonl", b"\n\n", "no usable record"),
        ("a.jsonl", b'{"data": [1]}', "No row of the dataset is usable.*data: a list that starts with a number"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(records.FileError, match=words):
        load(tmp_path / name)


@both_ways
def test_text_stays_text_across_formats_and_files(tmp_path, streaming):
    pq.write_table(pa.Table.from_pylist(PAIRS), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_bytes(SAVED["plain.csv"])
    dates = write_rows(tmp_path / "c.jsonl", [chat("2024-01-02", "2024-01-03", channel="007")])
    rows, _, errors = load(tmp_path / "a.parquet", tmp_path / "b.csv", dates, streaming=streaming)
    assert (replies(rows), errors) == ([*TEXTS, *TEXTS, "2024-01-03"], [])
    assert [rows[n][ORIGIN_KEY] for n in (0, 8)] == [f"{tmp_path}/a.parquet:1", f"{tmp_path}/b.csv:2"]
    assert rows[-1]["channel"] == "007"


@both_ways
def test_one_file_mixes_every_row_shape(tmp_path, streaming):
    tool = {"name": "f", "parameters": {"x": {"default": 0.30000000000000004, "maximum": 2**70}}}
    shapes = [
        chat("<video>", "File.", videos=[CLIP]),
        chat("<video>", "Frames.", videos=[FRAMES]),
        chat("<image>", "<bbox>", images=[{"bytes": None, "path": WIDE}], objects={"bbox": [[0.123456789012, 1]]}),
        chat("Call.", "Done.", tools=[tool]),
        chat("Query", positive_messages=[chat("<image>")["messages"]], positive_images=[[WIDE]]),
        chat("Pick.", "1.50", rejected_response="007"),
    ]
    given = [chat("Text.", "Yes.")] * 1001 + shapes
    rows, _, errors = load(write_rows(tmp_path / "a.jsonl", given), streaming=streaming, shuffle=True)
    rows.sort(key=lambda row: Origin.of(row).line)
    assert [{k: v for k, v in row.items() if k not in (ORIGIN_KEY, "dataset")} for row in rows] == given
    assert errors == []


def test_cells_spell_out_lists_and_parquet_holds_bytes(tmp_path):
    picture = Path(WIDE).read_bytes()
    turns = chat("<image>", "A.")["messages"]
    cells = [{"chat": json.dumps(turns), "pics": each} for each in (json.dumps([WIDE]), str([WIDE]), WIDE, "")]
    (tmp_path / "a.csv").write_text(as_csv(cells))
    weighted = [turns[0], {**turns[1], "loss": False}]
    pq.write_table(pa.Table.from_pylist([{"chat": weighted, "pics": [{"bytes": picture}]}]), tmp_path / "b.parquet")
    rows, _, _ = load(tmp_path / "a.csv", tmp_path / "b.parquet", columns={"chat": "messages", "pics": "images"})
    assert [row.get("images") for row in rows] == [*[[{"bytes": None, "path": WIDE}]] * 3, None, [{"bytes": picture}]]
    assert [row["messages"] for row in rows] == [turns] * 4 + [weighted]


def test_origins_survive_sampling_and_splitting(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("".join("\n" + json.dumps(chat("Line?", str(line))) + "\n" for line in range(2, 42, 2)))
    rows, held_out, _ = load(f"{path}#12", split_dataset_ratio=0.25, shuffle=True)
    assert (len(rows), len(held_out)) == (9, 3)
    assert lines(rows + held_out) == [int(reply) for reply in replies(rows + held_out)]


class Doubling(RowPreprocessor):
    def preprocess(self, row):
        return None if row["n"] == 1 else [chat("Share?", str(6 // row["n"])), chat("Again?", "Yes.")]


@both_ways
def test_a_custom_preprocessor_keeps_origins_and_names_what_it_drops(tmp_path, streaming):
    path = write_rows(tmp_path / f"custom-{streaming}.jsonl", [{"n": n} for n in (2, 1, 0, 3)])
    register_dataset(DatasetMeta(dataset_path=str(path), dataset_name=path.stem, preprocess_func=Doubling()))
    for _ in ("cold", "warm"):
        rows, _, errors = load(path.stem, streaming=streaming, load_from_cache_file=True)
        assert (lines(rows), replies(rows)) == ([1, 1, 4, 4], ["3", "Yes.", "2", "Yes."])
        assert errors == [(2, "filtered"), (3, "malformed_row")]


@both_ways
def test_a_folder_is_named_by_its_files(tmp_path, streaming):
    write_rows(tmp_path / "set" / "train.jsonl", [chat("A?", "a"), chat("B?", "b")])
    rows, _, _ = load(tmp_path / "set", streaming=streaming)
    assert [row[ORIGIN_KEY] for row in rows] == [f"{tmp_path}/set/train.jsonl:1", f"{tmp_path}/set/train.jsonl:2"]
    assert replies(rows) == ["a", "b"]


def test_an_edited_file_is_read_again(tmp_path):
    for reply in ("old", "new"):
        assert replies(load(write_rows(tmp_path / "a.jsonl", [chat("Which?", reply)]))[0]) == [reply]


def test_other_models_load_as_before(tmp_path):
    rows, _ = load_dataset(str(write_rows(tmp_path / "a.jsonl", [chat("A?", "a")])))
    assert rows.column_names == ["messages", "dataset"]


@both_ways
def test_a_shard_may_mix_its_files_and_each_bad_record_is_named(tmp_path, streaming):
    files = {"a/0.png": b"P", "a/._0.png": b"", "a/0.txt": b"007", "1.JPG": b"J", "1.txt": b"One", "2.json": b"{"}
    files |= {"2.png": b"P", "3.txt": b"caf\xe9", "4.9.png": b"9", "4.10.png": b"10", "4.txt": b"Two"}
    (tmp_path / "a.tar").write_bytes(as_tar(files))
    rows, _, errors = load(tmp_path / "a.tar", streaming=streaming)
    assert (lines(rows), replies(rows)) == ([1, 2, 5], ["007", "One", "Two"])
    assert [[image["bytes"] for image in row["images"]] for row in rows] == [[b"P"], [b"J"], [b"9", b"10"]]
    assert errors == [(3, "bad_json"), (4, "bad_encoding")]


def test_columns_may_map_two_names_to_one(tmp_path):
    given = [{"Pic": "a.png", "text": "A"}, {"photo": "b.png", "text": "B"}, {"images": "c.png", "text": "C"}]
    rows, _, _ = load(write_rows(tmp_path / "a.jsonl", given), columns={"pic": "images", "photo": "images"})
    assert [row["images"][0]["path"] for row in rows] == ["a.png", "b.png", "c.png"]


class Labelled(RowPreprocessor):
    def preprocess(self, row):
        return chat(row["detected_objects"], row["label"])


def test_only_the_standard_columns_are_parsed(tmp_path):
    path = write_rows(tmp_path / "labelled.jsonl", [{"label": "0", "detected_objects": "[cat, dog]"}])
    register_dataset(DatasetMeta(dataset_path=str(path), dataset_name=path.stem, preprocess_func=Labelled()))
    assert load(path.stem)[0][0]["messages"] == chat("[cat, dog]", "0")["messages"]


@both_ways
def test_a_row_keeps_its_own_columns_for_scoring_and_rewards(tmp_path, streaming):
    solutions = [None] * 101 + ["007", [1, 2], {"a": 1}]
    own = {"label": "1", "my_objects": "[a]"}
    given = [chat("Which?", **own, **({"solution": each} if each else {})) for each in solutions]
    rows, _, errors = load(write_rows(tmp_path / "a.jsonl", given), streaming=streaming, remove_unused_columns=False)
    assert ([row.get("solution") for row in rows], errors) == (solutions, [])
    assert own.items() <= rows[-1].items()

    for number, extra in enumerate(
        [{"answers": ["a", "b"]}, {"answer": "a", "answers": ["a", "b"]}, {"solution": "a"}]
    ):
        path = write_rows(tmp_path / f"{number}.jsonl", [{"question": "Which?", **extra}])
        [row], _, _ = load(path, streaming=streaming, remove_unused_columns=False)
        assert row["messages"] == chat("Which?", "a")["messages"] and extra.items() <= row.items()


def test_a_solution_that_is_no_text_is_no_reply(tmp_path):
    solutions = [[1, 2, 3, 4], {"box": [1, 2]}]
    path = write_rows(tmp_path / "a.jsonl", [{"problem": "Where?", "solution": each} for each in solutions])
    rows, _, _ = load(path, remove_unused_columns=False)
    assert [(row["messages"], row["solution"]) for row in rows] == [(chat("Where?")["messages"], s) for s in solutions]


@both_ways
def test_a_file_in_an_image_folder_is_not_decoded_while_loading(tmp_path, streaming):
    (tmp_path / "a.png").write_text("<html>")
    write_rows(tmp_path / "metadata.jsonl", [{"file_name": "a.png", "text": "A page."}])
    [row], _, _ = load(tmp_path, streaming=streaming)
    assert (row["images"], row[ORIGIN_KEY]) == ([{"bytes": None, "path": f"{tmp_path}/a.png"}], f"{tmp_path}:1")
