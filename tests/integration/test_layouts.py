"""Real jobs on rows in other tools' layouts."""

import json

from tests import jobs
from tests.support import SMALL_VIDEO, WIDE, chat, checkpoint
from tests.training import PLAIN, Run, assert_same_weights, train
from tests.unit.data.test_reports import REPORTS

RED = str(REPORTS / "img-tag" / "red.png")
COLUMNS = {"file_name": "images"}
LAYOUTS = [
    "img-tag/rows.jsonl",
    "prompt-completion/rows.jsonl",
    "parquet-bytes/rows.parquet",
    "unread-column/metadata.jsonl",
    "caption-rows/rows.jsonl",
]


def test_layouts_train_and_are_answered_as_their_standard_rows(tmp_path):
    """The config's blank `system` must add no prompt."""
    caption = {"messages": [{"role": "assistant", "content": "<image>A red square."}], "images": [RED]}
    standard = [*[chat("<image>Which colour?", "Red.", images=[RED])] * 4, caption]
    expected = train(tmp_path / "standard", "keye_vl", standard)
    options = json.loads((expected.output / "args.json").read_text())
    assert options["system"] is None

    config, datasets = tmp_path / "a.yaml", [REPORTS / name for name in LAYOUTS]
    config.write_text("system:\n")
    folder = tmp_path / "layouts"
    result = jobs.job(
        "sft",
        config,
        folder=folder,
        env=SMALL_VIDEO,
        model=checkpoint("keye_vl"),
        dataset=datasets,
        columns=COLUMNS,
        output_dir=folder / "out",
        **PLAIN,
    )
    run = Run(folder / "out", result)
    assert_same_weights(run, expected, tolerance=0)

    results = tmp_path / "results.jsonl"
    both = [*datasets, tmp_path / "standard" / "rows.jsonl"]
    sampling = {"max_new_tokens": 4, "temperature": 0, "stream": False, "columns": COLUMNS}
    jobs.job("infer", folder=tmp_path, adapters=run.last, val_dataset=both, result_path=results, **sampling)
    answered = [json.loads(line) for line in results.read_text().splitlines()]
    assert [row["response"] for row in answered[:5]] == [row["response"] for row in answered[5:]]
    assert len(answered) == 10 and not any(row.get("error") or "swift_ext_notes" in row for row in answered)


def test_kto_reads_labels_in_words_and_keeps_rows_whose_replies_are_alike(tmp_path):
    def run(name, labels):
        rows = [chat(f"<image>Is it {n}?", "Yes.", images=[WIDE], label=label) for n, label in enumerate(labels)]
        return train(tmp_path / name, "keye_vl", rows, command="rlhf", rlhf_type="kto", per_device_train_batch_size=2)

    spelled = run("spelled", ["yes", -1, "0", 1])
    assert_same_weights(spelled, run("plain", [True, False, False, True]), tolerance=0)
    assert "Rows not trained on: 0." in spelled.log
