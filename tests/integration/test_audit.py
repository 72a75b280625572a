"""Training keeps each row's own loss for each epoch, in shared packs, on two ranks and across a resume."""

import json

import pytest

from swift_ext import cli
from swift_ext.runner.row_losses import RowLosses
from tests.support import SMALL_VIDEO, TALL, WIDE, chat, environment
from tests.training import train, write_rows


def test_the_kept_losses_are_those_of_each_row_alone(tmp_path):
    rows = [chat(f"<image>Question {n}?", "ab " * (n % 3) + str(n), images=[(WIDE, TALL)[n % 2]]) for n in range(13)]
    dataset = write_rows(tmp_path / "rows.jsonl", rows)
    # The weights stand still, so every visit must give the loss that the last checkpoint gives.
    options = {"learning_rate": 1e-12, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
    options.update(packing=True, max_length=200, train_dataloader_shuffle=True, env={"SWIFT_EXT_SHARE_PREFIX": 3})
    two = train(tmp_path / "two", "keye_vl", dataset, ranks=2, max_steps=1, **options)
    first = RowLosses.load(two.last).visits
    assert 2 < len(first) < len(rows) and "Sharing prefixes" in two.log
    assert first["total"].sum() / first["tokens"].sum() == pytest.approx(two.logged("loss")[0], abs=1e-4)

    one = train(tmp_path / "one", "keye_vl", dataset, resume_from_checkpoint=two.last, val_dataset=dataset, **options)
    visits = RowLosses.load(one.last).visits
    lines = range(1, len(rows) + 1)
    assert sorted(visits[["epoch", "line"]].tolist()) == [(epoch, line) for epoch in (1, 2) for line in lines]

    def audited(*words):
        with environment(SMALL_VIDEO):
            assert cli.main(["audit", *map(str, words), "--json", str(tmp_path / "audit.json")]) == 0
        return {(row["file"], row["line"]): row for row in json.loads((tmp_path / "audit.json").read_text())["rows"]}

    kept, alone = audited(one.output), audited("--adapters", one.last, "--dataset", dataset)
    assert kept.keys() == alone.keys() == {(str(dataset), line) for line in lines}
    wanted = [alone[str(dataset), line]["suspicion"] for line in visits["line"]]
    assert visits["worst"].tolist() == pytest.approx(wanted, abs=1e-4)
