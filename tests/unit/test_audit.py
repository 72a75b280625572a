"""The record of rows' losses, and `swift-ext audit` on a record or on a model."""

import json
import logging
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import PeftModel

from swift_ext import cli
from swift_ext.audit.ranking import rank
from swift_ext.errors import Origin
from swift_ext.runner.reply import spelled
from swift_ext.runner.row_losses import LOSSES_FILE, RowLosses
from swift_ext.training.batch_info import FILLER, BatchInfo
from swift_ext.training.loss_keeper import LossKeeper
from tests.engines import write_adapter
from tests.support import SMALL_VIDEO, TALL, WIDE, chat, checkpoint, environment, load, template_for
from tests.training import write_rows

ROWS = [
    chat("<image>Which <b>one</b>?", "ab <i>cd</i>", images=[WIDE]),
    chat("<image>And here?", "7", images=[TALL]),
    chat("No image.", "A longer reply, and more."),
]


@pytest.fixture
def audit(tmp_path, capsys, monkeypatch):
    """Runs the command in this process and in `tmp_path`, which holds rows.jsonl and a run with one adapter."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_rows(Path("rows.jsonl"), ROWS)
    write_adapter(Path("out/checkpoint-2"), "keye_vl", 0)
    saved = {"model": str(checkpoint("keye_vl")), "model_type": "keye_vl", "tuner_type": "lora"}
    Path("out/checkpoint-2/args.json").write_text(json.dumps({**saved, "swift_version": "4.6.0"}))

    def run(line):
        output = Path("audit.json")
        output.unlink(missing_ok=True)
        with environment(SMALL_VIDEO):
            code = cli.main(["audit", "--json", str(output), *line.split()])
        printed = capsys.readouterr()
        found = json.loads(output.read_text()) if output.exists() else {}
        return SimpleNamespace(code=code, out=printed.out, err=printed.err, **found)

    return run


def step(keeper, number, file, losses, applied=True):
    """One step of one batch. `losses` has each token's, by line."""
    info = BatchInfo(tuple(Origin(str(file), line) for line in losses), len(losses))
    rows = [row for row, own in enumerate(losses.values()) for _ in own]
    keeper.add_batch(info, torch.tensor(rows), torch.tensor(sum(losses.values(), [])))
    keeper.end_step(number, applied)


def keep_two_epochs():
    keeper, file = LossKeeper(saves=True), Path("rows.jsonl").absolute()
    step(keeper, 1, file, {1: [4.0, 2.0], 2: [1.0], 3: [2.0, 2.0]})
    keeper.epoch = 2
    step(keeper, 2, file, {1: [3.0, 0.0], 2: [0.5], 3: [1.0, 0.0]})
    keeper.save(Path("out/checkpoint-2"))


def test_the_record_holds_each_applied_visit_and_no_secret(tmp_path):
    keeper = LossKeeper(saves=True)
    step(keeper, 1, "https://ann:hunter2@example.com/a.jsonl?sig=secret", {7: [1.0, 3.0], 2: [0.5]})
    step(keeper, 2, "b.jsonl", {9: [float("nan")]}, applied=False)
    keeper.add_batch(FILLER, torch.tensor([0]), torch.tensor([5.0]))
    step(keeper, 3, "b.jsonl", {1: [2.0]})
    keeper.save(tmp_path)
    record = RowLosses.load(tmp_path)
    assert list(record.files) == ["https://example.com/a.jsonl?<hidden>", "b.jsonl"]
    assert record.visits.tolist() == [(0, 7, 1, 1, 2, 4, 3), (0, 2, 1, 1, 1, 0.5, 0.5), (1, 1, 1, 3, 1, 2, 2)]


def test_a_record_that_cannot_be_written_ends_nothing_and_is_in_the_next_checkpoint(tmp_path):
    keeper = LossKeeper(saves=True)
    (tmp_path / "first" / LOSSES_FILE).mkdir(parents=True)
    for number, name in enumerate(["first", "second"], 1):
        step(keeper, number, "a.jsonl", {number: [1.0]})
        keeper.save(tmp_path / name)
    assert RowLosses.load(tmp_path / "second").visits["line"].tolist() == [1, 2]


def test_a_resume_forgets_only_the_file_that_has_changed(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("swift_ext"), "propagate", True)
    changed, same = (write_rows(tmp_path / name, ROWS) for name in ("a.jsonl", "b.jsonl"))
    first, second = LossKeeper(saves=True), LossKeeper(saves=True)
    step(first, 1, changed, {1: [1.0]})
    step(first, 2, same, {2: [1.0]})
    first.save(tmp_path / "first")
    write_rows(changed, ROWS[::-1])
    second.resume(tmp_path / "first")
    step(second, 3, changed, {3: [1.0]})
    second.save(tmp_path / "second")
    record = RowLosses.load(tmp_path / "second")
    assert list(record.files) == [str(same), str(changed)] and not record.changed_files()
    assert record.visits[["file", "line"]].tolist() == [(0, 2), (1, 3)]
    assert "a.jsonl has changed" in caplog.text


def test_a_run_is_ranked_by_its_record_and_shown_with_the_models_answers(audit):
    keep_two_epochs()
    before = Path("rows.jsonl").read_bytes()
    found = audit("out --max_new_tokens 3 --report audit.html --top 2 --torch_dtype float32")
    assert [row["line"] for row in found.rows] == [1, 3, 2]
    assert found.rows[0]["file"] == str(Path("rows.jsonl").absolute())
    assert found.rows[0]["losses"] == [{"epoch": 1, "loss": 3.0}, {"epoch": 2, "loss": 1.5}]
    page = Path("audit.html").read_text()
    assert page.count("<article>") == 2 and page.count("data:image/jpeg") == 1 and 'class="missing"' not in page
    assert "ab &lt;i&gt;cd&lt;/i&gt;" in page and "<b>one" not in page and '<mark title="loss' in page
    assert Path("rows.jsonl").read_bytes() == before

    assert "is an input" in audit("out --json rows.jsonl --overwrite").err
    assert "would do nothing" in audit("out --torch_dtype float32").err
    write_rows(Path("rows.jsonl"), ROWS[1:])
    assert "has changed" in audit("out").cautions[0]
    assert "has changed" in audit("out --report audit.html").err


def test_a_record_that_is_absent_damaged_or_newer_names_the_other_way(audit):
    other_way = "swift-ext audit --adapters out/checkpoint-2 --dataset FILE"
    path = Path("out/checkpoint-2", LOSSES_FILE)
    assert f"holds no losses from training. Rank the rows by the checkpoint itself: {other_way}" in audit("out").err
    keep_two_epochs()
    path.write_bytes(path.read_bytes()[:200])
    assert "is damaged" in (err := audit("out").err) and other_way in err
    np.savez(path, format=2)
    assert "is not in format 1" in audit("out").err


def test_any_rows_are_ranked_by_the_losses_of_full_logits(audit):
    write_rows(Path("rows.jsonl"), [*ROWS, chat("<image>Gone?", "Yes", images=["gone.png"])])
    found = audit("--torch_dtype float32 --adapters out --dataset rows.jsonl --report audit.html --max_new_tokens 2")
    assert [(row["line"], row["cause"]) for row in found.failures] == [(4, "missing_file")]
    assert Path("audit.html").read_text().count("<article>") == 3

    model, tokenizer = load("keye_vl")
    model, template = PeftModel.from_pretrained(model, "out/checkpoint-2"), template_for(tokenizer)
    wanted = {}
    for line, row in enumerate(ROWS, 1):
        batch = template.data_collator([template.encode(row)])
        logits = model(**{**batch, "labels": None}).logits[0, :-1]
        wanted[line] = torch.nn.functional.cross_entropy(logits, batch["labels"][0, 1:], reduction="none").max().item()
    assert [row["line"] for row in found.rows] == sorted(wanted, key=wanted.get, reverse=True)
    assert {row["line"]: row["suspicion"] for row in found.rows} == pytest.approx(wanted, abs=1e-4)


def test_the_bytes_of_one_character_are_shown_together():
    found = spelled(list("a猫b".encode()), [1, 2, 5, 3, 4], lambda ids: bytes(ids).decode(errors="replace"))
    assert found == [("a", 1), ("猫", 10), ("b", 4)]


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_row_is_not_suspect_for_coming_early(tmp_path, epochs):
    keeper = LossKeeper(saves=True)
    for number in range(200 * epochs):
        keeper.epoch, line = number // 200 + 1, number % 200 + 1
        step(keeper, number + 1, "a.jsonl", {line: [6 * 0.98**number + 2 * (line == 150)]})
    keeper.save(tmp_path)
    assert rank(RowLosses.load(tmp_path))[0].origin.line == 150
