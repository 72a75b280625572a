"""The demo on real weights: SmolVLM-256M learns to answer four questions about each of some generated cards."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from swift_ext.config import RECIPES
from swift_ext.demo import cards, digits, picture
from swift_ext.demo.cards import QUESTIONS, Card
from swift_ext.demo.workspace import Row, ScoredRun, Workspace, chat, exact, inherited

RECIPE = RECIPES / "smolvlm_lora.yaml"
TRAINING_CARDS, HELD_OUT_CARDS = 40, 20
EPOCHS = 5
"""After the recipe's three, the model still gets some of its training cards wrong."""


class OnlineWorkspace(Workspace):
    """Its commands may download, keep the model in the user's own cache, and use every core or one GPU."""

    def environment(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": "0", **inherited(), "USE_HF": "1", "TOKENIZERS_PARALLELISM": "false"}


def run(output: Path, overwrite: bool = False) -> None:
    """Tune a LoRA with the shipped recipe, and score it against the model as it was."""
    space = OnlineWorkspace(output, overwrite)
    print(f"Working in {space.folder}, where each command leaves its log.", flush=True)
    training, held_out = digits.load()
    seen, unseen = (
        cards.draw_cards(training, TRAINING_CARDS, seed=0),
        cards.draw_cards(held_out, HELD_OUT_CARDS, seed=1),
    )
    dataset = space.write_rows("cards", _rows(space, seen))
    adapter = space.train("lora", RECIPE, dataset=dataset, num_train_epochs=EPOCHS, add_version=False, report_to="none")
    report = space.output / "report.html"
    options = {"metric": "exact", "by": "question", "max_new_tokens": 12, "report": report}
    after, before = space.score("held-out", _rows(space, unseen), adapters=adapter, against="base", **options)

    answers = [card.answers[name] for card in unseen for name in QUESTIONS]
    mentioned = sum(map(_mentions, _replies(before), answers)) / len(answers)
    print(f"\nExact answers about {len(unseen)} held-out cards{'before':>12}{'after':>8}")
    for name, question in [*QUESTIONS.items(), (None, "All four")]:
        print(f"  {question:<40}{exact(before, name):>8.0%}{exact(after, name):>8.0%}")
    print(
        f"Part of the gain is brevity: before tuning, {mentioned:.0%} of the replies had the answer somewhere in them."
    )
    space.write_predictions(picture.draw_answers(unseen, _replies(before), _replies(after)))
    figures = {"before_accuracy": exact(before), "before_mentioned": mentioned, "accuracy": exact(after)}
    space.write_results({**figures, "held_out": len(answers)})
    print(f"Wrote {space.output / 'predictions.png'}\nWrote {report}")


def _rows(space: Workspace, drawn: Sequence[Card]) -> list[Row]:
    paths = [space.write_image(card.name, card.image) for card in drawn]
    return [
        {**chat(f"<image>{question}", card.answers[name], images=[path]), "question": name}
        for card, path in zip(drawn, paths, strict=True)
        for name, question in QUESTIONS.items()
    ]


def _replies(scored: ScoredRun) -> list[str]:
    return [reply["response"] for reply in scored["replies"]]


def _mentions(reply: str, answer: str) -> bool:
    return answer in re.findall(r"\w+", reply.lower())
