"""`swift_ext.Chat` and interactive `swift infer`."""

import json
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image
from swift.pipelines import infer_main

import swift_ext
from swift_ext.modeling.model import GenerativeModel
from tests import jobs
from tests.engines import NO_REUSE, Rig, write_adapter
from tests.support import CLIP, EMBED, FRAMES, GENERATIVE, SMALL_VIDEO, TALL, WIDE, chat, checkpoint, environment

CPU = {"torch_dtype": "float32", "device_map": "cpu"}
GREEDY = {"max_tokens": 6, "temperature": 0}


@pytest.fixture
def prompts():
    """How many tokens each reply's first call of the decoder computed."""
    counts, decode = [], GenerativeModel.decode

    def counted(self, embeds, *arguments, **keywords):
        counts.extend([embeds.shape[1]] * (embeds.shape[1] > 1))
        return decode(self, embeds, *arguments, **keywords)

    with environment(SMALL_VIDEO), mock.patch.object(GenerativeModel, "decode", counted):
        yield counts


@pytest.mark.parametrize("family", GENERATIVE)
def test_chat_answers_as_fresh_requests_do(family, prompts, tmp_path):
    adapter = write_adapter(tmp_path / "tuned", family, 0)
    talk = swift_ext.Chat(checkpoint(family), adapter.path, **CPU)
    fresh = Rig(family, NO_REUSE, adapters=[adapter.path])
    gap = "\n" * (family == "nemotron_nano_vl")
    turns, media, before = [], {"images": [], "videos": []}, 0
    for text, given, tagged, added in [
        ("What moves?", {"videos": [FRAMES]}, f"<video>{gap}What moves?", {"videos": [FRAMES]}),
        ("And here?", {"images": Image.open(WIDE)}, f"<image>{gap}And here?", {"images": [WIDE]}),
        ("Like <image>?", {"images": [Path(TALL)]}, "Like <image>?", {"images": [TALL]}),
        ("Why?", {}, "Why?", {}),
    ]:
        reply = talk.ask(text, **given, **GREEDY)
        computed = prompts[-1]
        media = {kind: [*known, *added.get(kind, [])] for kind, known in media.items()}
        wanted = fresh.ask(chat(*turns, tagged, **media))
        assert reply == wanted.choices[0].message.content
        assert computed <= wanted.usage.prompt_tokens - before
        turns, before = [*turns, tagged, reply], wanted.usage.prompt_tokens
    assert talk.messages == chat(*turns)["messages"]

    talk.reset()
    assert talk.ask("What moves?", videos=[FRAMES], max_tokens=6, temperature=0) == turns[1]
    assert prompts[-1] == prompts[0]


def test_a_failed_turn_leaves_the_conversation_as_it_was():
    talk = swift_ext.Chat(checkpoint("keye_vl"), **CPU)
    reply = talk.ask("What is it?", images=[WIDE], **GREEDY)
    with pytest.raises(swift_ext.RowError, match="missing_file"):
        talk.ask("And this?", images=["nowhere.png"])
    with pytest.raises(swift_ext.RowError, match="more_tags_than_media"):
        talk.ask("<image><image>", images=[TALL])
    with pytest.raises(ValueError, match="one whole reply"):
        talk.ask("And?", stream=True)
    assert (talk.messages, len(talk.images)) == (chat("<image>What is it?", reply)["messages"], 1)


def test_an_adapter_folder_brings_its_model_and_system_prompt(tmp_path):
    adapter = write_adapter(tmp_path / "tuned", "keye_vl", 0)
    saved = {"model": checkpoint("keye_vl"), "system": "Answer in French.", "swift_version": "4.6.0"}
    saved["model_type"] = "keye_vl"
    Path(adapter.path, "args.json").write_text(json.dumps(saved))
    row = {"messages": [{"role": "system", "content": saved["system"]}, *chat("Who?")["messages"]]}
    wanted = Rig("keye_vl", NO_REUSE, adapters=[adapter.path]).ask(row)
    assert swift_ext.Chat(adapter.path, **CPU).ask("Who?", **GREEDY) == wanted.choices[0].message.content


def test_the_embedder_cannot_chat():
    with pytest.raises(swift_ext.SetupError, match="Chat takes"):
        swift_ext.Chat(checkpoint(EMBED), **CPU)


def test_interactive_infer_reuses_unless_switched_off(prompts):
    def converse(env):
        prompts.clear()
        typed = ["<video>What moves?", CLIP, "Where to?", "<image>Like this?", WIDE, "exit"]
        options = {"model": checkpoint("keye_vl_1_5"), "max_new_tokens": 6, "temperature": 0, **CPU}
        with environment(env), mock.patch("builtins.input", side_effect=typed):
            return [turn["response"] for turn in infer_main(jobs.flags(options))], list(prompts)

    (replies, computed), (wanted, lengths) = converse({}), converse(NO_REUSE)
    assert replies == wanted
    assert computed[0] == lengths[0]
    assert all(computed[turn] <= lengths[turn] - lengths[turn - 1] for turn in (1, 2))
