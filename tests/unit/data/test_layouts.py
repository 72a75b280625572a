"""Every layout gives the standard row's tokens and pixels, and ms-swift's own give what it makes of them."""

import base64
import copy
import gzip
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from swift.dataset import AlpacaPreprocessor, MessagesPreprocessor, ResponsePreprocessor
from swift.template import Template

from swift_ext import RowError, media
from swift_ext.data import planning
from tests.support import CLIP, EMBED, FRAMES, TALL, WIDE, chat, template_for
from tests.training import write_rows
from tests.unit.data.test_sources import as_csv, as_jsonl, as_tar, load


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def as_base64(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def tokens_and_pixels(template, row):
    encoded = template.encode(row)
    kept = {name: value for name, value in encoded.items() if name.endswith(("input_ids", "labels"))}
    pixels = [each.data for name in sorted(encoded) if name.endswith("loaded") for each in encoded[name]]
    assert not encoded.get("notes") and not encoded.get("chosen_notes")
    return kept, [each.numpy().tobytes() for each in pixels]


def with_parts(question, reply, image_part, text=lambda text: {"type": "text", "text": text}, **columns):
    return {"messages": [turn("user", [image_part, text(question)]), turn("assistant", [text(reply)])], **columns}


def conversation_layouts(question, reply, image):
    """One question about one image, as each tool writes it."""
    tagged, data = f"<image>{question}", as_base64(image)
    uri, bare = f"data:image/png;base64,{data}", {"type": "image", "text": None, "index": 0}
    source = {"type": "base64", "media_type": "image/png", "data": data}
    return {
        "messages": [
            chat(question, reply, images=image),
            chat(tagged, reply, image=image),
            chat(tagged, reply, images=[{"path": image}]),
            chat(f"<img>{image}</img>{question}", reply),
            with_parts(question, reply, {"type": "image"}, images=[image]),
            with_parts(question, reply, bare, lambda text: {"type": "text", "text": text, "index": None}, images=[uri]),
            *(with_parts(question, reply, {"type": "image", key: image}) for key in ("image", "path", "url")),
            with_parts(question, reply, {"type": "image", "base64": data}),
            with_parts(question, reply, {"type": "image", "image": image}, images=[image]),
            with_parts(question, reply, {"type": "image_url", "image_url": {"url": uri, "detail": "auto"}}),
            with_parts(
                question,
                reply,
                {"type": "input_image", "image_url": uri},
                lambda text: {"type": "input_text", "text": text},
            ),
            with_parts(
                question, reply, {"type": "image_url", "value": image}, lambda text: {"type": "text", "value": text}
            ),
            with_parts(question, reply, {"type": "image", "source": source}),
            with_parts(question, reply, {"image": image}, lambda text: {"text": text}),
            {"conversations": [{"from": "human", "value": tagged}, {"from": "gpt", "value": reply}], "image": image},
            {"conversation": [{"human": tagged, "assistant": reply}], "images": [image]},
        ],
        "columns": [
            {"query": tagged, "response": reply, "images": [image]},
            {"question": question, "answers": [reply, "Another."], "image": image},
            {"prompt": question, "completion": reply, "image": image},
            {"prompt": [turn("user", question)], "completion": [turn("assistant", reply)], "images": [image]},
            {
                "prompt": with_parts(question, "", {"type": "image"})["messages"][:1],
                "completion": reply,
                "image": image,
            },
            {"prompt": question, "chosen": reply, "rejected": f"Not {reply}", "image": image},
        ],
        "alpaca": [{"instruction": tagged, "input": "", "output": reply, "images": [image]}],
    }


def write_formats(folder, question, reply, image):
    """The same row in each kind of file or folder."""
    data, row = Path(image).read_bytes(), {"question": question, "answer": reply}
    for name in ("parquets", "pictures", "shards"):
        (folder / name).mkdir()
    shutil.copy(image, folder / "pictures" / "a.png")
    (folder / "pictures" / "metadata.jsonl").write_text(as_jsonl([{**row, "file_name": "a.png"}]))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(as_jsonl([{**row, "image": "pictures/a.png"}]).encode()))
    (folder / "a.csv").write_text(as_csv([{**row, "image": image}]))
    (folder / "b.csv").write_text(as_csv([{"prompt": [turn("user", question)], "completion": reply, "image": image}]))
    pq.write_table(pa.Table.from_pylist([{**row, "image": data}]), folder / "a.parquet")
    typed = datasets.Dataset.from_list([{**row, "images": [{"bytes": data, "path": "a.png"}]}])
    typed.cast_column("images", datasets.List(datasets.Image())).to_parquet(folder / "parquets" / "train-0.parquet")
    (folder / "a.tar").write_bytes(as_tar({"0.png": data, "0.json": json.dumps(chat(question, reply)).encode()}))
    (folder / "shards" / "0.tar").write_bytes(as_tar({"0.png": data, "0.json": json.dumps(row).encode()}))
    return sorted(folder.iterdir())


TEXT = st.text("ab 07.,;\"'\\[]{}\né好", min_size=1, max_size=12).filter(str.strip)


@settings(max_examples=3, phases=[Phase.generate])
@given(question=TEXT, reply=TEXT, image=st.sampled_from([WIDE, TALL]))
def test_one_conversation_in_every_layout_gives_the_same_tokens_and_pixels(tmp_path_factory, question, reply, image):
    template, folder = template_for("keye_vl"), tmp_path_factory.mktemp("layouts")
    expected = tokens_and_pixels(template, chat(f"<image>{question}", reply, images=[image]))
    paths = write_formats(folder, question, reply, image)
    layouts = conversation_layouts(question, reply, image)
    count = len(paths) + sum(map(len, layouts.values()))
    paths += [write_rows(folder / f"{name}.jsonl", rows) for name, rows in layouts.items()]
    rows, _, errors = load(*paths)
    assert (len(rows), errors) == (count, [])
    requests = [row for row in layouts["messages"] if "messages" in row and "image" not in row]
    for row in rows + requests:
        assert tokens_and_pixels(template, row) == expected, row


def test_a_pair_in_every_layout_gives_the_same_tokens_and_pixels(tmp_path):
    template = template_for("keye_vl", mode="rlhf")
    system, asked = turn("system", "Be brief."), turn("user", "<image>How many?")
    good, bad = turn("assistant", "3"), turn("assistant", "0")
    parts = [system, turn("user", [{"type": "image", "path": WIDE}, {"type": "text", "text": "How many?"}])]
    image, columns = {"images": [WIDE]}, {"system": "Be brief.", "images": [WIDE]}
    layouts = [
        {"messages": [system, asked, good], "rejected_response": 0, **image},
        {"messages": [asked, good], "rejected_messages": [asked, bad], **columns},
        {"messages": [*parts, good], "rejected_messages": [*parts, bad]},
        {"messages": [*parts, good], "rejected_messages": [system, asked, bad]},
        {"messages": [*parts, good], "rejected_response": [turn("assistant", [{"type": "text", "text": "0"}])]},
        {"question": "How many?", "chosen": 3, "rejected": 0, **columns},
        {"prompt": parts, "chosen": [good], "rejected": [bad]},
        {"chosen": [system, asked, good], "rejected": [system, asked, bad], **image},
        {
            "prompt": "How many?",
            "messages": [asked, good],
            "chosen": [asked, good],
            "rejected": [asked, bad],
            **columns,
        },
        {"instruction": "How many?", "input": "", "chosen": "3", "rejected": "0", **columns},
        {
            "conversations": [{"from": "human", "value": "How many?"}],
            "chosen": {"from": "gpt", "value": "3"},
            "rejected": {"from": "gpt", "value": "0"},
            **columns,
        },
    ]
    expected = tokens_and_pixels(template, {"messages": [system, asked, good], "rejected_response": "0", **image})
    rows, _, errors = load(*(write_rows(tmp_path / f"{n}.jsonl", [row]) for n, row in enumerate(layouts)))
    assert (len(rows), errors) == (len(layouts), [])
    for row in rows:
        assert tokens_and_pixels(template, row) == expected, row


def test_a_rejected_side_keeps_media_of_its_own():
    template = template_for("keye_vl", mode="rlhf")
    pair = chat("Which?", "A", images=[WIDE], rejected_messages=chat("Which?", "B")["messages"])
    for own in ([TALL], []):
        spans = template.plan({**pair, "rejected_images": own})["rejected_spans"]
        assert [span.media.sources[0].path for span in spans] == own


def test_parts_take_their_entries_in_order_or_by_index():
    def paths(*parts, **columns):
        row = chat([{"type": "image", **part} for part in parts], "A", **columns)
        return [span.media.sources[0].path for span in template_for("keye_vl").plan(row)["spans"]]

    assert paths({"index": 1}, {"index": 0}, {"index": 1}, images=[WIDE, TALL]) == [TALL, WIDE, TALL]
    assert paths({}, {"path": TALL}, {}, images=[WIDE, FRAMES[0]]) == [WIDE, TALL, FRAMES[0]]


def test_passages_take_parts():
    template = template_for(EMBED)
    plain = chat("Where?", positive_messages=[chat("<image>Here")["messages"]], positive_images=[[WIDE]])
    parts = chat("Where?", positive_messages=[chat([{"type": "image", "path": WIDE}, "Here"])["messages"]])
    assert tokens_and_pixels(template, parts) == tokens_and_pixels(template, plain)
    assert [template.plan({**plain, "label": text})["labels"] for text in ("0.5", "", "False")] == [[0.5], [1], [0]]


def test_reasoning_calls_and_weights_as_other_tools_write_them(tmp_path):
    call = '{"name": "look", "arguments": {}}'
    reply = [{"type": "reasoning", "value": "Hm."}, {"type": "tool_call", "value": call}]
    found = [turn("user", "Look."), turn("assistant", reply, loss_weight=0.0), turn("tool", [{"type": "row", "id": 1}])]
    [row], _, _ = load(write_rows(tmp_path / "a.jsonl", [{"messages": [*found, turn("assistant", 1.5, weight=1)]}]))
    assert row["messages"] == [
        found[0],
        turn("assistant", "<think>\nHm.\n</think>\n\n", loss=False),
        turn("tool_call", call, loss=False),
        found[2],
        turn("assistant", "1.5"),
    ]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": ["Hi", "Hello"]}, "messages: a list that starts with text"),
        ({"messages": {"role": ["user"], "content": ["Hi"]}}, "messages: an object with role, content"),
        ({"messages": [{"speaker": "A", "text": "Hi"}]}, "starts with an object with speaker, text"),
        (chat([{"type": "file", "file": {}}], "A"), "a part of type 'file'"),
        (chat("Hi", {"colour": "red"}), "holds an object with colour"),
        (chat([{"type": "image", "path": WIDE}], "A", images=[TALL]), "Give each image once"),
        (chat([{"text": "See "}, {"type": "image"}, {"text": " here"}], "A"), "1 without"),
        (chat([{"type": "input_audio", "input_audio": {"data": "AAAA"}}], "A"), "takes no audio"),
        (chat("Hi", "A", objects=["cat"]), "objects is a list"),
        (chat("Hi", "A", rejected_response="A"), "are the same"),
        ({"messages": [*chat("Hi", "A")["messages"], turn("system", "B"), turn("assistant", "C")]}, "out of place"),
        ({"question": "Where?", "answer": [1, 2, 3, 4]}, "The reply is a list"),
        ({"question": "Who?", "answers": {"text": ["A"], "answer_start": [0]}}, "an object with text, answer_start"),
        ({"question": "A?", "prompt": "B?", "answer": "C"}, "question and prompt differ"),
        ({"question": "A?", "answer": "B", "output": "C"}, "None of the columns answer, output is read as the reply"),
        ({"image": WIDE, "caption": "Shapes."}, "caption: text.*--columns"),
        (chat("<image>Hi", "A", picture=WIDE), '"picture": "images"'),
    ],
)
def test_a_layout_that_is_not_taken_is_described(tmp_path, row, words):
    with pytest.raises(RowError, match=f"(?s)a.jsonl:1: .*{words}") as caught:
        template_for("keye_vl").encode(load(write_rows(tmp_path / "a.jsonl", [row]))[0][0])
    assert "Error" not in str(caught.value)


class Host(Template):
    """ms-swift's own encoding, with one token for each image or clip."""

    def replace_tag(self, media_type, index, inputs):
        self.seen.append(getattr(inputs, f"{media_type}s")[index])
        return [[planning.PLACEHOLDER_IDS[media_type]]]


TOOLS = json.dumps([{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}])
CALL = turn("tool_call", '{"name": "look", "arguments": {"at": "sky"}}')
OPENAI_CALL = turn("assistant", None, tool_calls=[{"function": {"name": "look", "arguments": '{"at": "sky"}'}}])
BOXES = {"ref": ["a box", "a bar"], "bbox": [[1, 2, 30, 20], [5.5, 6]]}
TWO_TURNS = [turn("system", "Be brief."), *chat("1 + 1?", "2", "And 1?", "3")["messages"]]
DOCUMENTED = {
    "messages": {"messages": TWO_TURNS},
    "sharegpt": {"system": "Be brief.", "conversation": [{"human": "A?", "assistant": "a"}] * 2},
    "from and value": {"conversations": [{"from": "human", "value": "A?"}, {"from": "gpt", "value": "a"}]},
    "alpaca": {"system": "Be brief.", "instruction": "Add.", "input": "1 + 1", "output": "2"},
    "query": {"system": "Be brief.", "query": "B?", "response": "b", "history": [["A?", "a"]]},
    "pre-training": {"messages": [turn("assistant", "Some text.")]},
    "pre-training with media": {
        "messages": [turn("assistant", "<image>a, <video>b")],
        "images": [WIDE],
        "videos": [CLIP],
    },
    "caption": {"image": WIDE, "text": "Shapes."},
    "loss": {"messages": [*TWO_TURNS[:2], turn("assistant", "2", loss=False), *TWO_TURNS[3:]]},
    "loss scale": {"messages": [turn("user", "A?"), turn("assistant", "a", loss_scale=2.0), turn("assistant", "b")]},
    "channel": chat("A?", "a", channel="maths"),
    "images": chat("<image><image>Alike?", "No.", images=[WIDE, TALL]),
    "untagged": chat("Alike?", "No.", images=[WIDE, TALL]),
    "base64 and bytes": chat("<image>?", "A", images=[{"bytes": None, "path": WIDE}], videos=[]),
    "data uri": chat("<image>?", "A", images=f"data:image/png;base64,{as_base64(WIDE)}"),
    "img tag": chat(f"A <img>{WIDE}</img>?", "A", f"<img>{TALL}</img>", "B"),
    "frames": chat("<video>?", "A", videos=[FRAMES]),
    "parts": chat(
        [{"type": "text", "text": "A"}, {"type": "image", "image": WIDE}, {"type": "video", "video": CLIP}], "A"
    ),
    "text to image": chat("Draw.<start-image>", "<image>", images=[WIDE]),
    "grounding": chat("<image>Describe.", "<ref-object><bbox> and <ref-object><bbox>", images=[WIDE], objects=BOXES),
    "grounding from 0 to 1": chat(
        "<image><image><bbox>?",
        "A",
        images=[WIDE, TALL],
        objects={"bbox": [[0.5, 0.1, 0.9, 1]], "bbox_type": "norm1", "image_id": [1]},
    ),
    "grounding in text": chat("<image>Find.", "<|box_start|>(1,2),(3,4)<|box_end|>", images=[WIDE]),
    "agent": {
        "tools": TOOLS,
        "messages": [
            turn("user", "Sky?"),
            CALL,
            CALL,
            *[turn("tool_response", '{"sky": "<image>"}')] * 2,
            TWO_TURNS[2],
        ],
        "images": [WIDE, TALL],
    },
    "openai calls": {
        "tools": TOOLS,
        "messages": [turn("user", "Sky?"), OPENAI_CALL, turn("tool", "Blue"), TWO_TURNS[2]],
    },
    "dpo": chat("<image>?", "A", images=[WIDE], rejected_response="B", margin=0.5),
    "dpo with calls": chat("Sky?", "A", tools=TOOLS, rejected_response=[CALL]),
    "dpo with messages": chat(
        "<image>?", "A", images=[WIDE], rejected_messages=chat("<image>!", "B")["messages"], rejected_images=[TALL]
    ),
    "dpo with another image": chat("<image>?", "A", images=[WIDE], rejected_images=[TALL]),
    "kto": chat("<image>?", "A", images=[WIDE], label=False),
    "prompt only": chat("<image>?", images=[WIDE], solution="A"),
    "prompt for an image": chat("Draw.<start-image>"),
}


def as_the_host_loads(row):
    preprocessor = ResponsePreprocessor()
    if {"messages", "conversation", "conversations"} & set(row):
        preprocessor = MessagesPreprocessor()
    elif "input" in row:
        preprocessor = AlpacaPreprocessor()
    names = preprocessor.safe_rename_columns(datasets.Dataset.from_list([dict.fromkeys(row, 0)]), preprocessor.columns)
    batch = {name: [value] for name, value in zip(names.column_names, copy.deepcopy(row).values(), strict=True)}
    return preprocessor.batched_to_rows(
        preprocessor.batched_preprocess(batch, strict=True, ignore_max_length_error=False)
    )[0]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_each_row_shape_of_ms_swift_encodes_as_it_does_there(tmp_path, name):
    mode = {"dpo": "rlhf", "kto": "kto", "prompt": "transformers"}.get(name.split()[0], "train")
    ours = template_for("keye_vl", mode=mode, is_binary_loss_scale=False)
    host = Host(ours.processor, ours.template_meta, is_binary_loss_scale=False)
    host.set_mode(mode)
    host.seen = []
    expected = host.encode(as_the_host_loads(DOCUMENTED[name]))
    encoded = ours.plan(load(write_rows(tmp_path / "a.jsonl", [DOCUMENTED[name]]))[0][0])

    plans = []
    for prefix in [key.removesuffix("spans") for key in encoded if key.endswith("spans")]:
        spans = encoded[f"{prefix}spans"]
        inside = {index for span in spans for index in range(span.start + 1, span.end)}
        for span in spans:
            encoded[f"{prefix}input_ids"][span.start] = planning.PLACEHOLDER_IDS[span.media.kind]
        for key in {f"{prefix}{each}" for each in ("input_ids", "labels", "loss_scale")} & set(encoded):
            encoded[key] = [value for index, value in enumerate(encoded[key]) if index not in inside]
        plans += sorted((span.media for span in spans), key=lambda plan: plan.kind)
    expected = {key: value for key, value in expected.items() if not key.endswith("length")}
    assert {key: encoded.get(key) for key in expected} == expected
    for plan, seen in zip(plans, host.seen, strict=True):
        if plan.kind == "image":
            assert np.array_equal(media.read_image(plan.sources[0]), seen)
        else:
            assert [source.path for source in plan.sources] == (seen if plan.listed else [seen])
