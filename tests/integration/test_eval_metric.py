"""`--eval_metric` in real training jobs gives what `swift-ext score` gives for their checkpoints."""

import json

import pytest

from tests.scoring import score  # noqa: F401
from tests.support import EMBED, ODD, TALL, WIDE, chat
from tests.training import FULL, row_of, some_rows, train, write_rows


def test_the_tasks_score_picks_the_best_checkpoint_on_two_ranks(score, tmp_path):  # noqa: F811
    images = (WIDE, TALL, ODD, WIDE, TALL)
    rows = [chat(f"<image>What is {n}?", "aaaa" + "b" * n, images=[image]) for n, image in enumerate(images)]
    objects = {"ref": ["a"], "bbox": [[0, 0, 9, 9]]}
    boxed = chat("<image>Where?", "<ref-object><bbox>", images=[WIDE], objects=objects)
    validation = write_rows(tmp_path / "val.jsonl", [*rows, {**rows[0], "answers": ["a" * 6]}, boxed])
    options = {"val_dataset": validation, "eval_metric": "cer,anls", "max_new_tokens": 6, "learning_rate": 0.3}
    steps = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "per_device_eval_batch_size": 2}
    run = train(tmp_path, "keye_vl", rows, ranks=2, **FULL, **options, **steps)
    found = score(validation, adapters=run.output, metric=["cer", "anls"], max_new_tokens=6)
    for name in ("cer", "anls"):
        assert run.logged(f"eval_{name}") == pytest.approx(
            [each["scores"][name]["value"] for each in found.runs.values()]
        )
    state = json.loads((run.last / "trainer_state.json").read_text())
    assert len(set(run.logged("eval_cer"))) > 1 and state["best_model_checkpoint"].endswith(found.ranking[0])
    assert "replies are cut at 6" in run.log


def test_an_embedder_is_validated_by_retrieval(score, tmp_path):  # noqa: F811
    rows = [row_of(EMBED, kind, number) for number, kind in enumerate(["text", "image", "both", "text", "image"])]
    rows[3]["negative_messages"] = rows[0]["positive_messages"]
    validation = write_rows(tmp_path / "val.jsonl", rows)
    options = {"val_dataset": validation, "eval_metric": "retrieval", "per_device_eval_batch_size": 2}
    run = train(tmp_path, EMBED, some_rows(EMBED, 2), per_device_train_batch_size=2, **options)
    scores = score(validation, adapters=run.last).runs[run.last.name]["scores"]["retrieval"]
    assert run.logged("eval_retrieval")[-1] == pytest.approx(scores["value"])
    assert run.logged("eval_retrieval/mrr")[-1] == pytest.approx(scores["parts"]["mrr"]["value"])
