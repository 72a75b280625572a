"""`auto_ext` against plain transformers, on architectures that swift_ext has no code for."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from PIL import Image
from swift.arguments import SftArguments
from swift.infer_engine import RequestConfig, TransformersEngine
from swift.model import get_model_info_meta
from transformers import AutoModelForImageTextToText, AutoProcessor

from swift_ext.bridge.templates.encoded import loaded_row
from swift_ext.errors import RowError, SetupError
from swift_ext.families.auto.chat import IMAGE, ChatWriter, Turn
from swift_ext.geometry.plan import IGNORE
from swift_ext.runner import proof
from swift_ext.runner.collate import LoadedRow, collate
from swift_ext.runner.logprobs import score_tokens
from swift_ext.runner.prefixes import Tokens, common_length
from tests.architectures import HOLDS, miniature, tokenizer_with
from tests.support import ODD, ROOT, TALL, WIDE, chat, environment, gradients, load, template_for

OFFICIAL = ROOT.parent / "shared" / "official"
ROWS = [
    chat("<image>Say in a few words what this is.", "Shapes.", images=[WIDE]),
    chat("<image>Say in a few words where this is.", "On a page.", images=[WIDE]),
    chat("<image>How many?", "Three of them.", images=[WIDE]),
    chat("<image><image>Alike?", "No.", images=[TALL, ODD]),
    chat("<image><image>Alike?", "Yes, quite.", images=[TALL, WIDE]),
    chat("Name a colour.", "Teal, a long and winding answer."),
]


def kernel_of(name):
    return "eager" if name == "llava" else None


@cache
def opened(name):
    model, tokenizer = load(None, miniature(name), model_type="auto_ext", attn_impl=kernel_of(name))
    return model, template_for(tokenizer, env={})


def plain_model(name):
    return AutoModelForImageTextToText.from_pretrained(miniature(name), attn_implementation=kernel_of(name))


def plain_inputs(processor, row, with_reply):
    """What transformers' own documentation does with a row. A finished conversation loses its last newline."""
    question, reply = (message["content"] for message in row["messages"])
    images = [Image.open(path).convert("RGB") for path in row.get("images", ())]
    if processor.chat_template is None:
        inputs = processor(text=question, images=[images], suffix=reply if with_reply else None, return_tensors="pt")
        inputs.pop("labels")
        return inputs.to(torch.float32)
    parts = [{"type": "image"}] * len(images) + [{"type": "text", "text": question.replace("<image>", "")}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    text += f"{reply}<end>" if with_reply else ""
    return processor(text=[text], images=[images] if images else None, return_tensors="pt").to(torch.float32)


def rows_for(name):
    """PaliGemma's processor takes no row without an image."""
    return ROWS[:-1] if name == "paligemma" else ROWS


@pytest.mark.parametrize("name", HOLDS)
def test_the_fastest_proved_way_gives_plain_transformers_gradients(name):
    (model, template), plain = opened(name), plain_model(name)
    assert model.verdict.holds == HOLDS[name], model.verdict
    processor, expected, rows, before = AutoProcessor.from_pretrained(miniature(name)), [], [], None
    for row in rows_for(name):
        inputs, ours = plain_inputs(processor, row, with_reply=True), loaded_row(template.encode(row))
        assert ours.plan.ids == inputs["input_ids"][0].tolist()
        taught = len(row["messages"][1]["content"]) + 1
        assert ours.plan.labels == [IGNORE] * (len(ours.plan) - taught) + ours.plan.ids[-taught:]
        logps = plain(**inputs, use_cache=False).logits[0, -taught - 1 : -1].log_softmax(-1)
        expected.append(logps.gather(1, inputs["input_ids"][0, -taught:, None])[:, 0])
        tokens = Tokens.of(ours.plan).shareable()
        rows.append(
            LoadedRow(ours.plan, ours.loaded, common_length(before, tokens) if before and model.verdict.shares else 0)
        )
        before = tokens

    model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = collate(rows, template.preparer, template.pad_id, packed=model.verdict.packs)
    assert (batch["layout"].slots < batch["layout"].tokens) == model.verdict.shares
    logps = score_tokens(model.train(), batch).logps
    torch.testing.assert_close(logps, torch.cat(expected), rtol=0, atol=1e-4)
    found, wanted = gradients(model, logps.mean()), gradients(plain, torch.cat(expected).mean())
    model.eval().gradient_checkpointing_disable()
    largest = max(each.abs().max() for each in wanted.values())
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4 * float(largest))


@pytest.mark.parametrize("name", ["gemma4", "glm4v", "lfm2_vl", "mistral3", "paligemma", "mllama"])
def test_a_batch_of_prompts_gets_transformers_greedy_tokens(name):
    (model, template), plain, rows = opened(name), plain_model(name), rows_for(name)[2:]
    engine = TransformersEngine(model, template=template.for_inference(), max_batch_size=4)
    requests = [{**row, "messages": row["messages"][:1]} for row in rows]
    responses = engine.infer(requests, RequestConfig(max_tokens=4, temperature=0, return_details=True), use_tqdm=False)
    processor = AutoProcessor.from_pretrained(miniature(name))
    for row, response in zip(rows, responses, strict=True):
        inputs = plain_inputs(processor, row, with_reply=False)
        expected = plain.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert response.choices[0].token_ids == expected.tolist()


@pytest.mark.parametrize("name", ["internvl", "glm4v", "mllama"])
def test_each_of_several_replies_sees_its_own_prompts_images(name):
    model, template = opened(name)
    engine = TransformersEngine(model, template=template.for_inference(), max_batch_size=2)
    requests = [{**row, "messages": row["messages"][:1]} for row in ROWS[2:4]]
    config = RequestConfig(max_tokens=2, temperature=1, top_k=1, logprobs=True)
    one, several = (engine.infer(requests, replace(config, n=count), use_tqdm=False) for count in (1, 2))
    for alone, together in zip(one, several, strict=True):
        expected = alone.choices[0].logprobs["content"][0]["logprob"]
        found = [choice.logprobs["content"][0]["logprob"] for choice in together.choices]
        assert found == pytest.approx([expected] * 2, abs=1e-5)


@pytest.mark.parametrize("name", ["gemma4", "mllama"])
def test_a_padded_batch_has_each_rows_own_logits(name):
    (model, template), processor = opened(name), AutoProcessor.from_pretrained(miniature(name))
    logits = model(**template.data_collator([template.encode(row) for row in ROWS[-2:]])).logits
    for row, found in zip(ROWS[-2:], logits, strict=True):
        expected = plain_model(name)(**plain_inputs(processor, row, with_reply=True)).logits[0]
        torch.testing.assert_close(found[: len(expected)], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["internvl", "mllama"])
def test_a_batch_without_images_gives_a_learning_tower_zero_gradients(name):
    model, template = opened(name)
    text, image = (template.data_collator([template.encode(row)]) for row in (ROWS[-1], ROWS[0]))
    with_image = gradients(model, score_tokens(model, image).logps.sum())
    without = gradients(model, score_tokens(model, text).logps.sum())
    assert without.keys() == with_image.keys()
    assert not any(each.any() for name, each in without.items() if name.startswith(model.tower_name))


def test_a_way_that_failed_its_proof_is_never_computed():
    model, template = opened("paligemma")
    first, second = (loaded_row(template.encode(row)) for row in ROWS[:2])
    batch = collate([first, LoadedRow(second.plan, second.loaded, 17)], template.preparer, 0, packed=True)
    with pytest.raises(SetupError, match="Shared prefixes are off"):
        score_tokens(model, batch)


def test_a_tokenizer_that_puts_a_space_after_special_tokens(tmp_path):
    folder = shutil.copytree(miniature("llava"), tmp_path / "model")
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["pre_tokenizer"]["add_prefix_space"] = True
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    template = template_for(load(None, folder, model_type="auto_ext", load_model=False)[1], env={})
    processor, row = AutoProcessor.from_pretrained(folder), chat("<image> <image>Alike?", "No.", images=[TALL, ODD])
    assert processor.decode(processor.tokenizer.encode("<image>a")) == "<image> a"
    text = "<bos><turn>user\n<image> <image>Alike?<end>\n<turn>assistant\nNo.<end>"
    expected = processor(text=text, images=[Image.open(TALL), Image.open(ODD)])["input_ids"][0]
    assert template.encode(row)["input_ids"] == expected


def test_a_verdict_is_remembered_for_its_configuration(tmp_path, monkeypatch):
    folder, proved = shutil.copytree(miniature("llama4"), tmp_path / "model"), []
    expected = opened("llama4")[0].verdict
    monkeypatch.setattr(proof, "_verdicts", {})
    monkeypatch.setattr(proof, "prove", lambda *given: proved.append(given) or expected)
    assert proof.verdict_for(str(folder), None) == expected and not proved
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("8192", "4096"))
    proof.verdict_for(str(folder), None)
    assert len(proved) == 1


def test_the_processors_options_change_the_lengths():
    tokenizer = load(None, miniature("internvl"), model_type="auto_ext", load_model=False)[1]
    settings = {}, {"PROCESSOR_OPTIONS": '{"max_patches": 1}'}
    assert [template_for(tokenizer, env).encode(ROWS[0])["spans"][0].length for env in settings] == [14, 6]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PROCESSOR_OPTIONS": "max_patches=1"}, "must be a JSON object"),
        ({"PROCESSOR_OPTIONS": '{"max_tiles": 1}'}, "has max_tiles.* max_patches"),
        ({"PROCESSOR_OPTIONS": '{"crop_to_patches": false}'}, "has crop_to_patches"),
        ({"PROCESSOR_OPTIONS": '{"max_patches": "many"}'}, "refuses PROCESSOR_OPTIONS"),
        ({"MAX_PIXELS": "5000"}, "MAX_PIXELS would do nothing"),
    ],
)
def test_a_limit_that_cannot_be_obeyed_is_refused(variables, message):
    with pytest.raises(SetupError, match=message):
        template_for(opened("internvl")[1].processor, variables)


@pytest.mark.parametrize(
    ("flags", "variables", "named"),
    [
        ({"deepspeed": "zero3"}, {}, "ZeRO-3"),
        ({"agent_template": "hermes"}, {}, "--agent_template"),
        ({"loss_scale": "hermes"}, {}, "--loss_scale hermes"),
        ({"gradient_checkpointing_kwargs": '{"use_reentrant": true}'}, {}, "use_reentrant"),
        ({}, {"SWIFT_EXT_FEATURE_CACHE": "features"}, "SWIFT_EXT_FEATURE_CACHE"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused_by_name(flags, variables, named, tmp_path):
    common = {"model": str(miniature("gemma3")), "dataset": ["rows.jsonl"], "output_dir": str(tmp_path)}
    with environment(variables), pytest.raises(SetupError, match=f"^{named} .*is not supported for auto_ext"):
        SftArguments(model_type="auto_ext", **common, **flags)


def test_it_is_chosen_only_where_nobody_has_a_type():
    assert get_model_info_meta(str(miniature("lfm2_vl")))[1].model_type == "auto_ext"
    assert get_model_info_meta(str(miniature("gemma3")))[1].model_type == "gemma3_vision"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<video>What moves?", "Boxes.", videos=[[WIDE, WIDE]]), "takes no video"),
        ({**chat("Call it.", "Done."), "tools": [{"name": "f"}]}, "takes no tools"),
        (chat("What is <soft>?", "A token."), "<soft> as text"),
        ({**chat("Hello.", "Hi."), "chat_template_kwargs": {"mood": "sad"}}, "has mood"),
    ],
)
def test_a_row_that_cannot_be_written_is_refused(row, message):
    with pytest.raises(RowError, match=message):
        opened("gemma3")[1].encode(row)


def test_captions_system_prompts_and_untaught_turns():
    template = opened("gemma3")[1]

    def taught(row):
        return template.tokenizer.decode([each for each in template.encode(row)["labels"] if each != IGNORE])

    assert taught({"messages": [{"role": "assistant", "content": "A page."}], "images": [WIDE]}) == "A page.<end>"
    row = chat("One?", "1", "<image>Two?", "2", "Three?", "3", images=[WIDE])
    row["messages"][3]["loss"] = False
    row["messages"].insert(0, {"role": "system", "content": "Count."})
    assert taught(row) == "1<end>3<end>"
    assert template.tokenizer.decode(template.encode(row)["input_ids"]).startswith("<bos><turn>system\nCount.<end>")


CLOSINGS = {
    "gemma-3-4b-it": "<end_of_turn>",
    "gemma-4-e2b-it": "<turn|>",
    "glm-4.1v-9b-thinking": "<|user|>",
    "llama-3.2-11b-vision-instruct": "<|eot_id|>",
}


@pytest.mark.parametrize("path", sorted(OFFICIAL.glob("*/chat_template.*")), ids=lambda path: path.parent.name)
def test_labels_under_a_published_template(path):
    source = json.loads(path.read_text())["chat_template"] if path.suffix == ".json" else path.read_text()
    closing = CLOSINGS.get(path.parent.name, "<|im_end|>")
    writer = ChatWriter(source, tokenizer_with(closing))
    replies = "Two cats.", "One sleeps."
    turns = [Turn("user", f"{IMAGE}What is here?"), Turn("assistant", replies[0], taught=True)]
    turns += [Turn("user", "And then?"), Turn("assistant", replies[1], taught=True)]
    text, taught = writer.write(turns, finished=True)
    assert writer.closing == closing and taught[-1].stop == len(text)
    for reply, characters in zip(replies, taught, strict=True):
        # All that may come before a reply is what the model must write of an empty block of reasoning.
        assert re.fullmatch(rf"(\s|</?think>)*{re.escape(reply + closing)}", text[characters.start : characters.stop])
    assert text[: taught[-1].start] == writer.write(turns[:-1], finished=False)[0]


@pytest.mark.skipif(not OFFICIAL.is_dir(), reason="needs the published templates")
def test_reasoning_is_taught_or_refused_but_never_dropped():
    writer = ChatWriter((OFFICIAL / "qwen3.5-9b" / "chat_template.jinja").read_text(), tokenizer_with("<|im_end|>"))
    turns = [Turn("user", "Sum?"), Turn("assistant", "<think>\nAdd them.\n</think>\n\nFour.", taught=True)]
    text, (taught,) = writer.write(turns, finished=True)
    assert text[taught.start :] == "Add them.\n</think>\n\nFour.<|im_end|>"
    with pytest.raises(RowError, match="leaves out some"):
        writer.write([*turns, Turn("user", "Sure?"), Turn("assistant", "Yes.", taught=True)], finished=True)
