"""A file that is replaced between planning and loading."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from swift_ext.bridge.checking import load_training_data, read_training_job
from swift_ext.bridge.datasets import planned
from swift_ext.errors import RowError
from swift_ext.runner import rows
from swift_ext.runner.media import MediaLoader
from swift_ext.runner.schedule import Options
from tests.support import chat, checkpoint
from tests.training import write_rows


@pytest.fixture
def packs(tmp_path, monkeypatch):
    """One pack of three rows that share an image, each under a name of its own."""
    monkeypatch.chdir(tmp_path)
    for number in range(3):
        Image.new("RGB", (112, 112), "red").save(f"{number}.png")
    write_rows(Path("rows.jsonl"), [chat(f"<image>{n}?", "Red.", images=[f"{n}.png"]) for n in range(3)])
    job = read_training_job(["--model", checkpoint("keye_vl"), "--dataset", "rows.jsonl", "--packing", "true"])
    data = load_training_data(job)
    options = Options(packing=True, capacity=500, share=4)
    packs = planned.prepare(
        data.template,
        data.splits["training"],
        replace(job, output_dir=tmp_path, strict=False),
        options,
        "training",
        MediaLoader(data.template.preparer),
    )
    assert [row["shared"] > 0 for row in packs[0]] == [False, True, True]
    return packs


def pixels_by_line(pack):
    """The image that each row trains on, which is that of the last row before it that has loaded one."""
    found = {}
    for row in pack:
        if row["loaded"][0].data is not None:
            pixels = row["loaded"][0].data
        found[row["origin"].line] = pixels
    return found


@pytest.mark.parametrize("size", [(112, 112), (56, 56)])
@pytest.mark.parametrize("place", [0, 1])
def test_a_row_trains_on_its_own_new_pixels(packs, caplog, size, place):
    before = pixels_by_line(packs[0])
    line = list(before)[place]
    Image.new("RGB", size, "blue").save(f"{line - 1}.png")
    pack = packs[0]
    alone = packs.template.encode(chat("<image>?", "Blue.", images=[f"{line - 1}.png"]))["loaded"][0].data
    after = pixels_by_line(pack)
    assert all(torch.equal(after[each], alone if each == line else before[each]) for each in (1, 2, 3))
    assert len(packs.template.data_collator([pack])["media"].items) == 2 + place
    assert f"rows.jsonl:{line}" in caplog.text


@pytest.mark.parametrize("hashed_bytes", [rows.MOST_HASHED_BYTES, 0], ids=["by content", "by line"])
def test_the_fingerprint_follows_the_order_of_the_rows(packs, monkeypatch, hashed_bytes):
    monkeypatch.setattr(rows, "MOST_HASHED_BYTES", hashed_bytes)
    same, turned = (
        rows.Rows(packs.template, packs.rows.select(order), packs.entries, packs.skipped, packs.options, packs.media)
        for order in ([0, 1, 2], [2, 1, 0])
    )
    assert packs.fingerprint == same.fingerprint != turned.fingerprint


def test_a_row_that_outgrows_its_pack_is_named(packs):
    Image.new("RGB", (280, 280), "blue").save("1.png")
    assert sorted(pixels_by_line(packs[0])) == [1, 3] and packs.skipped.counts() == {"changed_file": 1}
    packs.skipped.strict = True
    with pytest.raises(RowError, match=r"rows.jsonl:2: \[changed_file\]"):
        packs[0]
