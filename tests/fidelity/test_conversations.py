"""Random conversations give the same answers with reuse as without, and compute only what is new."""

import random
from collections import Counter
from itertools import takewhile

import pytest

from swift_ext.runner.adapters import exclusive
from tests.engines import NO_REUSE, Rig, assert_same_answer, greedy, write_adapter, write_picture
from tests.support import ANSWERING, CLIP, FOLDERS, FRAMES, NO_VIDEO, QWEN, chat

CHATTING = [*ANSWERING, *QWEN]
EVENTS = (
    *("text", "image", "video", "swap image", "edit", "system", "drop reasoning", "regenerate"),
    *("adapter", "other conversation", "stop word", "penalty", "stream", "interrupt", "batch", "beams", "samples"),
)


class Conversation:
    def __init__(self):
        self.system, self.turns, self.media = "Be brief.", [], {"images": [], "videos": []}
        self.options = {}

    def row(self):
        messages = [{"role": "system", "content": self.system}, *chat(*self.turns)["messages"]]
        return {"messages": messages, **self.media, "chat_template_kwargs": dict(self.options)}

    def change(self, event, rng, pictures):
        """Apply the event, and end on a question."""
        question = "".join(rng.choices("abc é?", k=rng.randint(1, 8))) + "?"
        if event in ("image", "video") or (event == "swap image" and not self.media["images"]):
            kind = "video" if event == "video" else "image"
            self.media[f"{kind}s"].append(rng.choice([CLIP, FRAMES] if kind == "video" else pictures))
            question = rng.choice([f"<{kind}>{question}", f"{question}<{kind}>"])
        elif event == "swap image":
            place = rng.randrange(len(self.media["images"]))
            self.media["images"][place] = rng.choice([each for each in pictures if each != self.media["images"][place]])
        elif event == "edit" and self.turns:
            self.turns[rng.randrange(len(self.turns))] += " Or not."
        elif event == "system":
            self.system = f"Be {question}"
        elif event == "drop reasoning" and self.turns:
            self.options["preserve_thinking"] = False
            self.turns[-1] = f"{self.turns[-1]}</think>So."
        if event == "regenerate" and self.turns:
            self.turns.pop()
        else:
            self.turns.append(question)


class Expected:
    """What should be known, worked out apart from the history. A prompt is a list of tokens and whole spans."""

    def __init__(self, template):
        self.template, self.kept, self.seen = template, [], set()
        self.recurrent = template.family.name == "qwen3_5_ext"

    def units(self, row):
        planned = self.template.plan(row)
        units = [(token, 1) for token in planned["input_ids"]]
        for span in reversed(planned["spans"]):
            units[span.start : span.end] = [(span.media, span.length)]
        return units

    def reusable(self, adapter, units):
        if self.recurrent:
            states = [state for name, _, states in self.kept if name == adapter for state in states]
            known = [state for state in states if units[:-1][: len(state)] == state]
            return max((sum(size for _, size in state) for state in known), default=0)
        known = [prompt + reply for name, prompt, reply in self.kept if name == adapter]
        shared = [list(takewhile(lambda pair: pair[0] == pair[1], zip(units[:-1], k, strict=False))) for k in known]
        return max((sum(unit[1] for unit, _ in pairs) for pairs in shared), default=0)

    def add(self, adapter, units, fed):
        whole = units + [(token, 1) for (token,) in fed[1:]]
        entry = adapter, units, whole[len(units) :]
        if self.recurrent:
            # States are kept after the last image or clip, before the empty reasoning block, and at the end.
            opened = units[: -len(self.template.tokenizer.encode("<think>\n\n</think>\n\n"))]
            ends = [index + 1 for index, (unit, _) in enumerate(units) if not isinstance(unit, int)]
            wanted = [*(units[:end] for end in ends[-1:]), opened]
            start = self.reusable(adapter, units)
            known = [state for name, _, states in self.kept if name == adapter for state in states]
            states = [state for state in wanted if state in known or sum(size for _, size in state) > start]
            entry = adapter, states[-1] if states else units, [*states, whole]
        self.kept = [k for k in self.kept if k[0] != adapter or whole[: len(k[1])] != k[1]]
        self.kept.append(entry)
        self.seen |= {(adapter, plan) for plan in media_of(units)}


def media_of(units):
    return [unit for unit, _ in units if not isinstance(unit, int)]


@pytest.mark.parametrize("family", CHATTING)
def test_random_conversations_match_fresh_requests(family, tmp_path):
    rng = random.Random(CHATTING.index(family))
    pictures = [write_picture(tmp_path / f"{seed}.png", seed) for seed in range(4)]
    adapters = [None, *(write_adapter(tmp_path / name, family, seed) for seed, name in enumerate("ab"))]
    rig, fresh = Rig(family, max_batch_size=2), Rig(family, NO_REUSE, max_batch_size=2)
    tokenizer = rig.template.tokenizer
    end_of_turn = tokenizer.convert_tokens_to_ids(rig.template.template_meta.suffix[0])

    def choose(length):
        if length % 13 == 0:
            return end_of_turn
        # These miniatures hardly ever write text that encodes to the same tokens again, so some replies are given.
        return tokenizer.convert_tokens_to_ids("a") if family in QWEN and length // 13 % 3 == 0 else None

    for each in (rig, fresh):
        each.steer(choose)
        for adapter in adapters:
            each.ask(chat("Load."), adapter, max_tokens=1)
    rig.engine.prefix_cache.clear()
    ledger, happened = Expected(fresh.template), Counter()

    for _ in range(2 if family in QWEN else 3):
        conversations, adapter = [Conversation(), Conversation()], None
        for event in rng.sample(EVENTS, len(EVENTS)):
            event = "image" if event == "video" and family in NO_VIDEO else event
            if event == "other conversation":
                conversations.reverse()
            if event == "adapter":
                adapter = rng.choice([each for each in adapters if each is not adapter])
            conversation = conversations[0]
            conversation.change(event, rng, pictures)
            row, name = conversation.row(), adapter and adapter.name
            units = ledger.units(row)
            length = sum(size for _, size in units)

            if event in ("batch", "beams", "samples"):
                rows = [row, chat("<image>And?", images=pictures[:1])] if event == "batch" else [row]
                # ms-swift's log-probabilities fail where the best beam ends before the others, as on some miniatures.
                beams = {"num_beams": 2, "logprobs": family in FOLDERS}
                # With top_k 1, sampling is greedy.
                options = {"beams": beams, "samples": {"n": 2, "temperature": 1, "top_k": 1}}.get(event, {})
                rig.start_counting()
                found, wanted = (e.engine.infer(rows, greedy(**options), adapter_request=adapter) for e in (rig, fresh))
                for pair in zip(found, wanted, strict=True):
                    assert_same_answer(*pair)
                assert len(rig.fed[0]) >= length
                if event == "batch":
                    ledger.seen |= {(name, plan) for each in rows for plan in media_of(ledger.units(each))}
                conversation.turns.append(found[0].choices[0].message.content)
                continue

            options = {"repetition_penalty": 5.0} if event == "penalty" else {}
            if event == "stop word":
                said = [tokenizer.decode(token) for token in fresh.ask(row, adapter).choices[0].token_ids]
                options["stop"] = said[1:2]
            wanted = fresh.ask(row, adapter, **options)
            assert len(fresh.fed[0]) == length == wanted.usage.prompt_tokens
            if event == "interrupt":
                stream = rig.ask(row, adapter, stream=True, max_tokens=40)
                reply = next(stream).choices[0].delta.content
                stream.close()
            elif event == "stream":
                chunks = list(rig.ask(row, adapter, stream=True))
                reply = "".join(chunk.choices[0].delta.content for chunk in chunks)
                assert reply == "".join(c.choices[0].delta.content for c in fresh.ask(row, adapter, stream=True))
                assert chunks[-1].usage.prompt_tokens == length
            else:
                found = rig.ask(row, adapter, **options)
                assert_same_answer(found, wanted)
                choice = found.choices[0]
                reply = choice.message.content
                ended = choice.token_ids[-1] == end_of_turn
                happened["end of turn" if ended else choice.finish_reason] += 1
                written = reply.removeprefix(rig.template.template_meta.non_thinking_prefix)
                drifted = (
                    tokenizer.encode(written, add_special_tokens=False) != choice.token_ids[: -1 if ended else None]
                )
                happened["drift" if drifted else "no drift"] += 1
            conversation.turns.append(reply)

            with exclusive(rig.model):
                assert len(rig.fed[0]) == length - ledger.reusable(name, units), event
                unseen = [plan for plan in media_of(units) if (name, plan) not in ledger.seen]
                assert Counter(rig.decoded) == Counter(unseen), event
                assert rig.patches == sum(plan.patches for plan in unseen), event
                ledger.add(name, units, rig.fed)
                happened.update(asked=length, computed=len(rig.fed[0]))

    assert all(happened[kind] for kind in ("end of turn", "length", "stop", "drift", "no drift")), happened
    # A recurrent model starts again after an edit, where the others go on from the edited token.
    assert happened["computed"] < happened["asked"] * (0.7 if ledger.recurrent else 0.5)
