"""`auto_ext` against plain transformers, on architectures that swift_ext has no code for."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache
from itertools import groupby

import pytest
import torch
from PIL import Image
from swift.arguments import SftArguments
from swift.infer_engine import RequestConfig, TransformersEngine
from swift.model import get_model_info_meta
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import load_video

from swift_ext.bridge.templates.encoded import loaded_row
from swift_ext.errors import RowError, SetupError
from swift_ext.families.auto.chat import IMAGE, ChatWriter, Turn
from swift_ext.geometry.plan import IGNORE
from swift_ext.runner import proof
from swift_ext.runner.collate import LoadedRow, collate
from swift_ext.runner.logprobs import score_tokens
from swift_ext.runner.media import MediaLoader
from swift_ext.runner.prefixes import Tokens, common_length
from swift_ext.runner.projections import CachedProjections
from tests.architectures import HOLDS, miniature, tokenizer_with
from tests.support import CLIP, FRAMES, ODD, ROOT, TALL, WIDE, chat, environment, gradients, load, template_for

OFFICIAL = ROOT.parent / "shared" / "official"
ROWS = [
    chat("<image>Say in a few words what this is.", "Shapes.", images=[WIDE]),
    chat("<image>Say in a few words where this is.", "On a page.", images=[WIDE]),
    chat("<image>How many?", "Three of them.", images=[WIDE]),
    chat("<image><image>Alike?", "No.", images=[TALL, ODD]),
    chat("<image><image>Alike?", "Yes, quite.", images=[TALL, WIDE]),
    chat("Name a colour.", "Teal, a long and winding answer."),
]
VIDEO_ROWS = [
    chat("<video>Say in a few words what moves.", "Shapes.", videos=[CLIP]),
    chat("<video>Say in a few words how fast.", "Slowly.", videos=[CLIP]),
    chat("<video>And here?", "Nothing.", videos=[FRAMES[:2]]),
    ROWS[2],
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
    media = plain_video(processor, *row["videos"]) if "videos" in row else {"images": [images] if images else None}
    parts = [{"type": kind} for kind in re.findall("<(image|video)>", question)]
    parts.append({"type": "text", "text": re.sub("<(image|video)>", "", question)})
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    text += reply + reply_end(processor, row)[1] if with_reply else ""
    if with_reply:
        text = text.replace(f"Assistant:{reply}", f"Assistant: {reply}")
    return processor(text=[text], **media, return_tensors="pt").to(torch.float32)


def reply_end(processor, row):
    """How many tokens of the row are taught, and the last. SmolVLM2's template for video puts a space first."""
    length = len(row["messages"][1]["content"])
    if "videos" in row and type(processor).__name__ == "SmolVLMProcessor":
        return length + 2, "<end_of_utterance>"
    return length + 1, "<end>"


def plain_video(processor, clip):
    """A file as transformers reads and samples it. Listed frames are two to a second."""
    videos = processor.video_processor
    if isinstance(clip, list):
        frames = [Image.open(path).convert("RGB") for path in clip]
        metadata = {"total_num_frames": len(clip), "fps": 2.0, "duration": len(clip) / 2}
        metadata["frames_indices"] = list(range(len(clip)))
    else:
        samples = videos.do_sample_frames or videos.num_frames or videos.fps
        frames, metadata = load_video(clip, backend="pyav", sample_indices_fn=videos.sample_frames if samples else None)
    return {"videos": [[frames]], "video_metadata": [metadata], "do_sample_frames": False}


def rows_for(name):
    """PaliGemma's processor takes no row without an image."""
    return ROWS[:-1] if name == "paligemma" else ROWS


@pytest.mark.parametrize("name", HOLDS)
def test_the_fastest_proved_way_gives_plain_transformers_gradients(name):
    assert opened(name)[0].verdict.holds == HOLDS[name], opened(name)[0].verdict
    assert_plain_gradients(name, rows_for(name))


def assert_plain_gradients(name, given):
    """The rows, computed in the fastest way that was proved, against each alone in plain transformers."""
    (model, template), plain = opened(name), plain_model(name)
    processor, expected, rows, before = AutoProcessor.from_pretrained(miniature(name)), [], [], None
    for row in given:
        inputs, ours = plain_inputs(processor, row, with_reply=True), loaded_row(template.encode(row))
        assert ours.plan.ids == inputs["input_ids"][0].tolist()
        taught, _ = reply_end(processor, row)
        assert ours.plan.labels == [IGNORE] * (len(ours.plan) - taught) + ours.plan.ids[-taught:]
        if "num_frames_per_video" in inputs:
            # Gemma 4's `forward` does not hand this to its own `get_video_features`.
            clip = [inputs.pop(key) for key in ("pixel_values_videos", "video_position_ids", "num_frames_per_video")]
            inputs["mm_encoder_outputs"] = {"video": plain.model.get_video_features(*clip, return_dict=True)}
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


@pytest.mark.parametrize("name", ["smolvlm", "gemma4", "glm4v", "llava_onevision", "qwen3_5_moe"])
def test_video_gives_plain_transformers_tokens_gradients_and_replies(name):
    assert_plain_gradients(name, VIDEO_ROWS)
    assert_plain_replies(name, VIDEO_ROWS[1:])


@pytest.mark.parametrize("name", ["gemma4", "glm4v", "smolvlm"])
def test_stored_features_give_the_scores_and_replies_of_pixels(name, tmp_path):
    (model, template), rows = opened(name), [ROWS[0], VIDEO_ROWS[0], ROWS[4], ROWS[5]]
    loader, plans = MediaLoader(template.preparer), [loaded_row(template.encode(row)).plan for row in rows]

    def results(some):
        loaded = [LoadedRow(plan, [loader.load(span.media) for span in plan.spans]) for plan in some]
        logps = score_tokens(model, collate(loaded, template.preparer, template.pad_id, packed=True)).logps
        batch = collate(loaded, template.preparer, template.pad_id, pad_left=True)
        asking = {name: batch[name] for name in ("input_ids", "attention_mask", "media")}
        beams = model.generate(
            **asking, num_beams=2, max_new_tokens=2, output_scores=True, return_dict_in_generate=True
        )
        return logps, beams.sequences_scores, [each.payload for row in loaded for each in row.loaded]

    *expected, _ = results(plans)
    cache = CachedProjections(model, loader, str(tmp_path), 10**9)
    assert "is trainable" in cache.obstacle()
    model.requires_grad_(False)
    assert not cache.switch_on()
    try:
        results(plans[:2])
        loader.feature_cache.flush()
        *found, payloads = results(plans)
    finally:
        cache.switch_off()
        model.requires_grad_(True)
    assert payloads == ["features", "features", "pixels", "features"]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    loader.preparer = template_for(
        template.processor, {"PROCESSOR_OPTIONS": '{"do_normalize": true, "image_std": 2}'}
    ).preparer
    assert cache.fingerprint() != CachedProjections(model, MediaLoader(template.preparer), "", 0).fingerprint()


def test_the_proof_finds_what_the_cache_and_zero_3_would_get_wrong():
    verdicts = {name: opened(name)[0].verdict for name in HOLDS}
    assert {name for name, each in verdicts.items() if each.cache_fault} == {
        "qwen3_vl_moe",
        "llava_onevision",
        "mllama",
    }
    assert {name for name, each in verdicts.items() if each.sharding_fault} == {"lfm2_vl", "llama4", "mllama"}
    assert ("Gemma4Model", "language_model.embed_tokens.weight") in verdicts["gemma4"].borrowed


@pytest.mark.parametrize("name", ["gemma4", "glm4v", "lfm2_vl", "mistral3", "paligemma", "mllama"])
def test_a_batch_of_prompts_gets_transformers_greedy_tokens(name):
    assert_plain_replies(name, rows_for(name)[2:])


def assert_plain_replies(name, rows):
    (model, template), plain = opened(name), plain_model(name)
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
        ({"PROCESSOR_OPTIONS": '{"video_processor": 8}'}, "must be a JSON object"),
        ({"PROCESSOR_OPTIONS": '{"video_processor": {"frames": 8}}'}, "has frames.* num_frames"),
        ({"MAX_PIXELS": "5000"}, "MAX_PIXELS would do nothing"),
    ],
)
def test_a_limit_that_cannot_be_obeyed_is_refused(variables, message):
    with pytest.raises(SetupError, match=message):
        template_for(opened("internvl")[1].processor, variables)


@pytest.mark.parametrize(
    ("flags", "variables", "named"),
    [
        ({"deepspeed": "zero3", "quant_method": "bnb", "quant_bits": 4}, {}, "ZeRO-3"),
        ({"quant_method": "fp8"}, {}, "Quantising with fp8"),
        ({"agent_template": "hermes"}, {}, "--agent_template"),
        ({"loss_scale": "hermes"}, {}, "--loss_scale hermes"),
        ({"gradient_checkpointing_kwargs": '{"use_reentrant": true}'}, {}, "use_reentrant"),
        ({}, {"SWIFT_EXT_FUSED_LAYERS": "1"}, "SWIFT_EXT_FUSED_LAYERS"),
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
        (
            {"messages": [*chat("Call it.")["messages"], {"role": "tool_call", "content": '{"name": "f"}'}]},
            "does not write tool calls",
        ),
        (chat("What is <soft>?", "A token."), "<soft> as text"),
        ({**chat("Hello.", "Hi."), "chat_template_kwargs": {"mood": "sad"}}, "has mood"),
    ],
)
def test_a_row_that_cannot_be_written_is_refused(row, message):
    with pytest.raises(RowError, match=message):
        opened("gemma3")[1].encode(row)


def test_a_clip_that_the_model_cannot_take_is_refused():
    template = opened("smolvlm")[1]
    with pytest.raises(RowError, match="no images in the same row"):
        template.encode(chat("<video><image>Alike?", "No.", videos=[CLIP], images=[WIDE]))
    greedy = template_for(
        opened("gemma4")[1].processor, {"PROCESSOR_OPTIONS": '{"video_processor": {"num_frames": 999}}'}
    )
    with pytest.raises(RowError, match="cannot choose the frames"):
        greedy.encode(VIDEO_ROWS[0])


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
@pytest.mark.parametrize(
    ("name", "opening", "handing_over"),
    [
        ("gemma-4-e2b-it", "<|tool_call>", "<tool_call|><|tool_response>"),
        ("qwen3.5-9b", "<tool_call>", "</tool_call><|im_end|>"),
    ],
)
def test_tool_calls_are_taught_and_their_responses_are_not(name, opening, handing_over, tmp_path):
    folder, closing = shutil.copytree(miniature("gemma4"), tmp_path / "model"), CLOSINGS.get(name, "<|im_end|>")
    processor = AutoProcessor.from_pretrained(folder)
    processor.tokenizer.add_tokens([closing, "<|tool_response>", "<|tool_call>", "<tool_call|>"], special_tokens=True)
    processor.chat_template = (OFFICIAL / name / "chat_template.jinja").read_text()
    processor.save_pretrained(folder)
    template = template_for(load(None, folder, model_type="auto_ext", load_model=False)[1], env={})
    row = json.loads((ROOT / "examples/data/tools.jsonl").read_text().splitlines()[1])
    question, call, response, reply = (message["content"] for message in row["messages"])

    def taught_runs(messages):
        labels = template.encode({**row, "messages": messages})["labels"]
        return [
            processor.decode([*run]) for is_taught, run in groupby(labels, lambda each: each != IGNORE) if is_taught
        ]

    calling, answering = taught_runs(row["messages"])
    assert re.fullmatch(rf"(\s|</?think>)*{re.escape(opening)}.*USD.*{re.escape(handing_over)}", calling, re.DOTALL)
    assert re.fullmatch(rf"(\s|</?think>)*{re.escape(reply + closing)}", answering) and "13" not in calling
    assert taught_runs(row["messages"][:2]) == [calling]
    messages = [
        {"role": "user", "content": question},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "a", "type": "function", "function": json.loads(call)}],
        },
        {"role": "tool", "tool_call_id": "a", "name": "convert", "content": response},
        {"role": "assistant", "content": reply},
    ]
    expected = processor.apply_chat_template(messages, tools=json.loads(row["tools"]))
    assert processor.decode(template.encode(row)["input_ids"]) == expected.rstrip()


@pytest.mark.skipif(not OFFICIAL.is_dir(), reason="needs the published templates")
def test_reasoning_is_taught_or_refused_but_never_dropped():
    writer = ChatWriter((OFFICIAL / "qwen3.5-9b" / "chat_template.jinja").read_text(), tokenizer_with("<|im_end|>"))
    turns = [Turn("user", "Sum?"), Turn("assistant", "<think>\nAdd them.\n</think>\n\nFour.", taught=True)]
    text, (taught,) = writer.write(turns, finished=True)
    assert text[taught.start :] == "Add them.\n</think>\n\nFour.<|im_end|>"
    with pytest.raises(RowError, match="leaves out some"):
        writer.write([*turns, Turn("user", "Sure?"), Turn("assistant", "Yes.", taught=True)], finished=True)
