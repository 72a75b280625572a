"""Scoring with a model: what runs how often, what fails alone, and what is kept."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from swift.infer_engine import TransformersEngine

from swift_ext import Chat
from swift_ext.bridge.datasets.questions import taught_reply
from swift_ext.bridge.loader import FamilyLoader
from swift_ext.bridge.serving.batches import BatchGenerator
from swift_ext.bridge.templates.question import Question
from swift_ext.bridge.templates.references import reference_of
from swift_ext.metrics import reward
from swift_ext.modeling.vision.encoder import VisionEncoder
from swift_ext.score.folders import find_checkpoints
from swift_ext.score.labels import checkpoint_names
from tests.engines import write_adapter, write_picture, write_undecodable
from tests.forms import SCHEMA
from tests.support import ANSWERING, EMBED, QWEN, WIDE, chat, checkpoint, load, template_for
from tests.training import write_rows

MODEL = {"model": checkpoint("keye_vl"), "torch_dtype": "float32", "max_new_tokens": 4}


@pytest.fixture
def calls(monkeypatch):
    """Counts the models loaded, the patches through a tower and the rows answered."""
    counts = {"get_model": 0, "run_tower": 0, "_generate": 0}

    def count(owner, name, size):
        original = getattr(owner, name)

        def counted(*arguments, **keywords):
            result = original(*arguments, **keywords)
            counts[name] += size(result)
            return result

        monkeypatch.setattr(owner, name, counted)

    count(FamilyLoader, "get_model", lambda _: 1)
    count(VisionEncoder, "run_tower", len)
    count(BatchGenerator, "_generate", len)
    return counts


def pages(count, questions=2):
    images = [write_picture(Path(f"{seed}.png").absolute(), seed) for seed in range(count)]
    return [chat(f"<image>Question {number}?", "A", images=[image]) for number in range(questions) for image in images]


def write_decoder_adapter(folder, seed, saved=None, **options):
    torch.manual_seed(seed)
    options = {"target_modules": r"model\.layers.*(up|down)_proj", "init_lora_weights": False, **options}
    get_peft_model(load("keye_vl")[0], LoraConfig(r=2, task_type="CAUSAL_LM", **options)).save_pretrained(folder)
    Path(folder, "args.json").write_text(json.dumps({"model": MODEL["model"], "tuner_type": "lora", **(saved or {})}))


def plain_replies(model, rows, **flags):
    talk, replies = Chat(model, torch_dtype="float32", **flags), []
    for row in rows:
        talk.reset()
        replies.append(talk.ask(row["messages"][0]["content"], row["images"], max_tokens=4, temperature=0))
    return replies


def test_a_runs_checkpoints_share_one_model_and_one_pass_of_the_tower(score, calls):
    for step in (100, 20):
        write_decoder_adapter(f"out/v0-1/checkpoint-{step}", step, {"model_type": "keye_vl", "swift_version": "4.6.0"})
    rows, calls["get_model"] = pages(3, questions=3), 0
    found = score(rows, **{**MODEL, "model": None}, adapters="out", against="base", control="blank", max_batch_size=2)
    names = ["checkpoint-20", "checkpoint-100", "base", "checkpoint-20 (blank)", "checkpoint-100 (blank)"]
    assert list(found.runs) == names and len({tuple(replies) for replies in found.replies.values()}) == 5
    assert "checkpoint-20 may not use the media" in found.out
    # Three images and one blank, of 24 patches each. On blank images the nine rows are three questions.
    assert calls == {"get_model": 1, "run_tower": 4 * 24, "_generate": 3 * 9 + 2 * 3}
    Image.new("RGB", (84, 56)).save("black.png")
    both = rows + [{**row, "images": ["black.png"]} for row in rows]
    assert plain_replies("out/v0-1/checkpoint-100", both) == found.replies[names[1]] + found.replies[names[4]]


def test_each_checkpoint_keeps_its_own_system_prompt_and_changes_no_others_weights(score):
    write_decoder_adapter("a", 1, {"system": "Be brief."})
    write_decoder_adapter("b", 1)
    write_decoder_adapter("moved", 1, {"external_plugins": ["/elsewhere/plugin.py"]})
    write_decoder_adapter("c", 1, init_lora_weights="pissa")
    rows = pages(2)
    found = score(rows, **MODEL, adapters=[*"abc", "moved"], against="base")
    assert found.replies["a"] != found.replies["b"] == found.replies["moved"]
    assert [found.replies[name] for name in "abc"] == [plain_replies(name, rows) for name in "abc"]
    assert found.replies["base"] == plain_replies(MODEL["model"], rows, system="Be brief.")


def test_runs_are_named_by_their_settings_and_half_written_checkpoints_are_passed_over(tmp_path, caplog):
    for number, rate in enumerate((1e-4, 2e-4, 2e-4)):
        run = tmp_path / f"v{number}-20250101-12000{number}"
        write_decoder_adapter(run / "checkpoint-1", 1, {"learning_rate": rate, "output_dir": str(run)})
    for step in range(2, 6):
        shutil.copytree(run / "checkpoint-1", run / f"checkpoint-{step}")
    (run / "checkpoint-2/args.json").unlink()
    (run / "checkpoint-3/adapter_model.safetensors").unlink()
    os.truncate(run / "checkpoint-4/adapter_model.safetensors", 3000)
    (run / "checkpoint-5/adapter_config.json").write_text("{")
    names = ["learning_rate=0.0001", "v1 learning_rate=0.0002", "v2 learning_rate=0.0002"]
    assert [each.name for each in find_checkpoints([str(tmp_path)], [], None)] == [f"{n}/checkpoint-1" for n in names]
    assert all(f"checkpoint-{step} is passed over" in caplog.text for step in range(2, 6))


def test_an_update_and_its_origin_are_named_by_their_folders(tmp_path):
    old, new = tmp_path / "first/checkpoint-9", tmp_path / "updated/checkpoint-3"
    write_decoder_adapter(old, 1, {"dataset": ["a.jsonl"], "adapters": []})
    write_decoder_adapter(new, 1, {"dataset": ["a.jsonl", "labels.csv"], "adapters": [str(old)]})
    assert checkpoint_names([str(old), str(new)]) == ["first/checkpoint-9", "updated/checkpoint-3"]


def test_adapters_over_different_modules_answer_as_they_do_alone(score):
    write_decoder_adapter("whole", 1, modules_to_save=["mlp_AR"])
    write_decoder_adapter("low_rank", 2, target_modules=r"mlp_AR\.linear_.", lora_alpha=400)
    rows = pages(2)
    alone = {name: plain_replies(name, rows) for name in ("whole", "low_rank")}
    assert alone["low_rank"] != plain_replies(MODEL["model"], rows)
    for order in (list(alone), list(alone)[::-1]):
        assert score(rows, "--fresh", **MODEL, adapters=order, check_model="false").replies == alone


def test_a_whole_checkpoint_is_compared_with_what_it_was_tuned_from(score):
    rows = pages(1)
    shutil.copytree(MODEL["model"], "full")
    assert "names what it was tuned from" in score(rows, **{**MODEL, "model": "full"}, against="base").err
    model = load("keye_vl")[0]
    model.get_output_embeddings().weight.data.neg_()
    model.save_pretrained("full")
    Path("full/args.json").write_text(json.dumps({"model": MODEL["model"], "tuner_type": "full"}))
    found = score(rows, **{**MODEL, "model": "full"}, against="base")
    assert found.replies["full"] != found.replies["base"] == plain_replies(MODEL["model"], rows)


def test_a_row_fails_alone_and_counts_as_wrong(score, monkeypatch):
    rows = pages(2)
    for row, reply in zip(rows, plain_replies(MODEL["model"], rows), strict=True):
        row["messages"][1]["content"] = reply
    rows += [chat("<image>?", "A", images=[name]) for name in ("absent.png", write_undecodable(Path("bad.png")))]
    rows += [chat("Too large for the memory. " * 3, "A"), chat("Too long. " * 30, "A")]
    generate = BatchGenerator._generate

    def within_memory(self, questions, media):
        if max(len(question.plan) for question in questions) > 80:
            raise torch.OutOfMemoryError("Out of memory.")
        return generate(self, questions, media)

    monkeypatch.setattr(BatchGenerator, "_generate", within_memory)
    found = score(rows, **MODEL, max_length=200, metric="exact")
    run = found.runs["checkpoint"]
    assert (found.code, found.rows, run["scores"]["exact"]["value"]) == (0, 8, 0.5)
    assert [each["row"][-1] for each in run["failed"]] == list("5678")
    assert [each["cause"] for each in run["failed"][2:]] == ["not_answered", "too_long"]
    assert score(rows[4:5], **MODEL).code == 1


def test_a_stopped_run_goes_on_and_nothing_stale_is_reused(score, calls, monkeypatch):
    rows, options = pages(3), {**MODEL, "adapters": "tuned", "max_batch_size": 2}
    write_decoder_adapter("tuned", 1)
    decode = BatchGenerator.decode

    def stop_at_the_third(self, prompts):
        if calls["_generate"] == 4:
            raise InterruptedError
        decode(self, prompts)

    def answered(*words, **others):
        calls.update(_generate=0, get_model=0)
        found = score(rows, *words, **{**options, **others})
        return calls["_generate"], found

    with monkeypatch.context() as stopping, pytest.raises(InterruptedError):
        stopping.setattr(BatchGenerator, "decode", stop_at_the_third)
        score(rows, **options)
    count, resumed = answered()
    assert count == 2 and "4 of 6 answers are kept" in resumed.err and "6/6" in resumed.err
    (journal,) = Path("cache/swift_ext/score").iterdir()
    journal.write_bytes(b"damaged" * 1000)
    assert answered()[0] == answered()[0] == 6
    assert answered()[0] == calls["get_model"] == 0
    count, fresh = answered("--fresh")
    assert count == 6 and fresh.replies == resumed.replies
    write_picture("0.png", 7)
    assert answered()[0] == 2 and answered(max_new_tokens=2)[0] == 6
    write_decoder_adapter("tuned", 2)
    assert answered()[0] == 6


@pytest.mark.parametrize("family", dict.fromkeys([*ANSWERING, *QWEN]))
@pytest.mark.parametrize("norm_bbox", ["norm1000", "none"])
def test_a_reference_is_what_training_teaches(family, norm_bbox):
    template = template_for(family, norm_bbox=norm_bbox)
    objects = {"ref": ["cat", "dog"], "bbox": [[3, 5, 40, 30], [20, 10, 60, 50]]}
    row = chat("<image>Find them.", "<ref-object><bbox> and <ref-object><bbox>", images=[WIDE], objects=objects)
    taught = template.tokenizer.decode([label for label in template.plan(row)["labels"] if label >= 0])
    reference = reference_of(template, row)
    assert reference.text in taught and reward("iou", taught, reference) > 0.95


def test_infers_labels_put_stored_boxes_and_clicks_on_the_models_scale(score):
    template = template_for("qwen2_5_vl_ext", mode="transformers")
    boxed = chat(
        "<image>Where?", "<ref-object><bbox>", images=[WIDE], objects={"ref": ["cat"], "bbox": [[3, 5, 40, 30]]}
    )
    call = {"role": "tool_call", "content": '{"name": "click", "arguments": {"at": "<bbox>"}}'}
    clicked = {"messages": [boxed["messages"][0], call], "images": [WIDE], "objects": {"bbox": [[40, 30]]}}
    for row, metric in ((boxed, "iou"), (clicked, "call")):
        taught = taught_reply(template, row)
        assert taught == reference_of(template, row).text
        assert template.tokenizer.decode(Question.of(template, row).plan.ids).endswith(
            "Where?<|im_end|>\n<|im_start|>assistant\n"
        )
        found = score([row], predictions=write_rows(Path("p"), [{"response": taught, "labels": taught}]))
        assert found.runs["p"]["scores"][metric]["value"] == 1


def test_an_embedder_searches_all_the_datasets_passages(score, tmp_path):
    images = [write_picture(tmp_path / f"{seed}.png", seed) for seed in range(5)]
    queries = ["a cat", "two dogs", "a red barn", "the sea"]
    page = [chat("<image>")["messages"]]
    others = {"negative_messages": page, "negative_images": [images[4:]]}
    rows = [
        chat(query, positive_messages=page, positive_images=[[image]], **others)
        for query, image in zip(queries, images, strict=False)
    ]
    adapter = write_adapter(tmp_path / "tuned", EMBED, 1)
    broken = {**rows[0], "positive_images": [["absent.png"]]}
    flags = {"model": checkpoint(EMBED), "torch_dtype": "float32", "adapters": adapter.path}
    found = score([*rows, broken], **flags, against="base", control="blank", report="report.html")

    model, processor = load(EMBED)
    engine = TransformersEngine(model, template=template_for(processor, mode="transformers"))
    requests = [*map(chat, queries), *(chat("passage: <image>", images=[image]) for image in images)]
    for name, request in (("base", None), ("tuned", adapter)):
        vectors = np.array([each.data[0].embedding for each in engine.infer(requests, adapter_request=request)])
        similarities = vectors[:4] @ vectors[4:].T
        ranks = (similarities >= similarities.diagonal()[:, None]).sum(1)
        assert [row["ranks"] for row in found.runs[name]["replies"]] == [*ranks[:, None].tolist(), []]
        parts = found.runs[name]["scores"]["retrieval"]["parts"]
        assert (parts["recall@1"]["value"], parts["mrr"]["value"]) == pytest.approx(
            ((ranks == 1).sum() / 5, (1 / ranks).sum() / 5)
        )
    assert [row["ranks"] for row in found.runs["tuned (blank)"]["replies"]] == [[5]] * 4 + [[]]
    assert "Right passage" in Path("report.html").read_text()


def test_replies_are_held_to_a_form(score):
    rows = pages(2)
    assert set(*score(rows, choices=["A", "a long one"], **MODEL).replies.values()) <= {"A", "a long one"}
    assert all(map(str.isdigit, *score(rows, structured_outputs_regex="[0-9]{2}", **MODEL).replies.values()))
    Path("form.json").write_text(json.dumps(SCHEMA))
    (cut,) = score(rows, schema="form.json", **MODEL).runs.values()
    assert all(each["cut"] and each["response"].startswith("{") for each in cut["replies"])
    (whole,) = score(rows, schema="form.json", **{**MODEL, "max_new_tokens": 500}).replies.values()
    assert all(json.loads(reply).keys() == SCHEMA["properties"].keys() for reply in whole)


def test_an_embedder_also_searches_a_corpus_and_lists_what_it_found(score):
    Path("pages").mkdir()
    write_picture(Path("pages/a.png"), 1)
    rows = [{**chat(f"Where is {name}?"), "positive_messages": [chat(f"{name} is here.")["messages"]]} for name in "ab"]
    write_rows(Path("corpus.jsonl"), [{"text": "Nothing."}, {"image": WIDE}, chat("a is here.")])
    model = {"model": checkpoint(EMBED), "torch_dtype": "float32"}
    result = score(rows, corpus=["corpus.jsonl", "pages"], **model)
    assert result.code == 0, result.err
    (run,) = result.runs.values()
    for name, reply in zip("ab", run["replies"], strict=True):
        found = reply["found"]
        assert len(found) == 5 and found[reply["ranks"][0] - 1]["text"] == f"{name} is here."
        assert [each["similarity"] for each in found] == sorted((each["similarity"] for each in found), reverse=True)
        assert {"Nothing.", ""} < {each["text"] for each in found} and "pages/a.png" in str(found)
    write_undecodable(Path("pages/bad.png"))
    broken = score(rows, corpus="pages", **model)
    assert broken.code == 2 and "bad.png" in broken.err
