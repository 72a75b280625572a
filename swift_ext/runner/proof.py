"""Proves that a model which we have no code for may be packed, and may share prefixes, before it is trained so.

A small twin computes a few rows alone, in plain transformers and from the processor's own output. Each faster way must
then give the same log-probabilities and gradients.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from swift_ext import media
from swift_ext.errors import SetupError
from swift_ext.families.auto.chat import IMAGE, Turn
from swift_ext.families.auto.prepare import AutoPreparer, open_processor
from swift_ext.geometry.plan import IGNORE, RowPlan
from swift_ext.json_files import optional_json, write_json
from swift_ext.logs import dispensable
from swift_ext.modeling.any_model.model import AnyModel, Verdict, adopt
from swift_ext.modeling.any_model.twin import NARROWINGS, build_twin
from swift_ext.outputs import whole_file
from swift_ext.runner.collate import LoadedRow, collate
from swift_ext.runner.logprobs import score_tokens
from swift_ext.runner.media import MediaLoader
from swift_ext.runner.prefixes import Tokens, common_length
from swift_ext.settings import Settings

logger = logging.getLogger("swift_ext")

TOLERANCE = 1e-3
"""Rounding in float32 stays near 1e-5, and rows that mix are off by 0.01 or far more."""
WAYS = ("shared", "packed", "padded")
DECIDING_FILES = ("config.json", "*processor_config.json", "chat_template.*", "tokenizer_config.json")

_LONG = "Look closely, and then tell me in a few plain words"
CONVERSATIONS = (
    ("Name a colour that goes well with the sea.", "Teal, I would say.", ()),
    (f"{IMAGE}{_LONG} what it shows.", "Noise, and nothing else.", (0,)),
    (f"{IMAGE}{_LONG} where it was taken.", "Nowhere at all.", (0,)),
    (f"{IMAGE}Is it large?", "No, it is small.", (0,)),
    (f"{IMAGE}{IMAGE}Are they alike?", "Hardly, if at all.", (1, 0)),
    (f"{IMAGE}{IMAGE}Which is wider?", "The second one.", (1, 0)),
    (f"{IMAGE}{IMAGE}And these two?", "They differ too.", (1, 2)),
)
"""A question, its reply and its images. Shared, they form trees of three levels, with an image in a branch."""
IMAGE_SIZES = ((112, 84), (56, 112), (84, 84))

_verdicts: dict[str, Verdict] = {}


def verdict_for(folder: str, kernel: str | None) -> Verdict:
    """What holds for the checkpoint in `folder`. It is remembered for these files and versions."""
    key = _key(Path(folder), kernel)
    if key in _verdicts:
        return _verdicts[key]
    path = Settings.current().cache_home / "verdicts" / f"{key}.json"
    verdict = _remembered(path)
    if verdict is None:
        logger.info("Comparing packed rows with rows alone, on a small twin of the model. This is done once.")
        verdict = prove(folder, kernel)
        with dispensable(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(path) as new:
                write_json(new, asdict(verdict))
    _verdicts[key] = verdict
    return verdict


def _remembered(path: Path) -> Verdict | None:
    try:
        stored = optional_json(path)
    except SetupError:
        return None
    return Verdict(stored["holds"], str(stored.get("reason"))) if stored.get("holds") in WAYS else None


def _key(folder: Path, kernel: str | None) -> str:
    state = hashlib.sha256(repr((kernel, version("torch"), version("transformers"))).encode())
    package = Path(__file__).parent.parent
    paths = [path for pattern in DECIDING_FILES for path in sorted(folder.glob(pattern))]
    paths += [Path(__file__), *sorted(package.glob("modeling/**/*.py")), *sorted(package.glob("families/auto/*.py"))]
    for path in paths:
        state.update(hashlib.sha256(path.read_bytes()).digest())
    return state.hexdigest()


@dataclass(frozen=True)
class Sample:
    """A row as we plan it, and as the checkpoint's processor alone encodes it."""

    plan: RowPlan
    plain: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """The log-probabilities of the supervised tokens, and the gradients of their sum."""

    logps: Tensor
    gradients: dict[str, Tensor]

    @classmethod
    def of(cls, model: AnyModel, logps: Tensor) -> Outcome:
        model.zero_grad(set_to_none=True)
        logps.sum().backward()
        learning = {name: each for name, each in model.named_parameters() if each.requires_grad}
        gradients = {
            name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in learning.items()
        }
        return cls(logps.detach(), gradients)

    def distance(self, expected: Outcome) -> float:
        """The largest error, as a share of the size of what is compared. NaN if there is any."""
        errors = [(self.logps - expected.logps).abs().max() / expected.logps.std()]
        floor = max(each.norm() for each in expected.gradients.values()) / 100
        for name, gradient in expected.gradients.items():
            errors.append((self.gradients[name] - gradient).norm() / (gradient.norm() + floor))
        return float(torch.stack(errors).max())


def prove(folder: str, kernel: str | None) -> Verdict:
    """Step down from shared to packed to padded. Raises a `SetupError` if even a row alone would be wrong."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    preparer = AutoPreparer(Path(folder), config, open_processor(folder).tokenizer)
    rows = samples(preparer)
    rotary = str(getattr(config.get_text_config(), "rope_parameters", ""))
    if "'dynamic'" in rotary or "'longrope'" in rotary:
        return Verdict("padded", "its rotary frequencies depend on the longest row of a call")
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            twin, expected = _twin(config, kernel, rows)
        except SetupError:
            raise
        except Exception as error:
            return Verdict("padded", f"no small twin of the model can be built ({_in_short(error)})")
        if fault := _fault(twin, preparer, rows, expected, Verdict("padded")):
            raise SetupError(
                f"auto_ext cannot train {config.model_type}: for a row alone, {fault}. "
                "Use one of ms-swift's own model types, if it has one for this model."
            )
        if fault := _fault(twin, preparer, rows, expected, Verdict("packed")):
            return Verdict("padded", f"in a pack, {fault}")
        if fault := _fault(twin, preparer, rows, expected, Verdict("shared")):
            return Verdict("packed", f"with one, {fault}")
    return Verdict("shared")


def samples(preparer: AutoPreparer) -> list[Sample]:
    """The rows of the proof. Raises a `SetupError` unless our tokens are the processor's."""
    noise = np.random.default_rng(0)
    images = [Image.fromarray(noise.integers(0, 256, (height, width, 3), np.uint8)) for width, height in IMAGE_SIZES]
    plans = [preparer.plan_image(media.resolve(image)) for image in images]
    rows = []
    for question, reply, shown in CONVERSATIONS:
        turns = [Turn("user", question), Turn("assistant", reply, taught=True)]
        if preparer.takes_suffix and not shown:
            continue
        text, _ = preparer.writer.write(turns, finished=True)
        inputs: dict[str, Any] = {"text": [text], "images": [[images[each] for each in shown]] if shown else None}
        if preparer.takes_suffix:
            inputs.update(text=[question.replace(IMAGE, preparer.image_token)], suffix=[reply])
        elif text.startswith(preparer.tokenizer.bos_token or IMAGE):
            inputs.update(add_special_tokens=False)
        plain = dict(preparer.processor(**inputs, return_tensors="pt").to(torch.float32))
        plain.pop("labels", None)
        plan = preparer.plan_row(turns, [plans[each] for each in shown], training=True)
        if plan.ids != plain["input_ids"][0].tolist():
            raise SetupError(
                f"{type(preparer.processor).__name__} changes a conversation's text by more than its images, which "
                "auto_ext cannot follow. Use one of ms-swift's own model types, if it has one for this model."
            )
        rows.append(Sample(plan, plain))
    return rows


def plain_outcome(model: AnyModel, rows: Sequence[Sample]) -> Outcome:
    """Each row alone, through transformers' own `forward`."""
    logps = []
    for row in rows:
        labels = torch.tensor(row.plan.labels)
        labels = labels[int((labels != IGNORE).nonzero()[0]) :]
        logits = model(**row.plain, use_cache=False, logits_to_keep=len(labels) + 1).logits[0, -len(labels) - 1 : -1]
        logps.append(logits.log_softmax(-1).gather(1, labels[:, None])[:, 0])
    return Outcome.of(model, torch.cat(logps))


def outcome(model: AnyModel, preparer: AutoPreparer, rows: Sequence[Sample], way: Verdict) -> Outcome:
    """The rows as training would compute them if `way` held."""
    loader, loaded, before = MediaLoader(preparer), [], None
    for row in rows:
        tokens = Tokens.of(row.plan).shareable()
        shared = common_length(before, tokens) if way.shares and before is not None else 0
        loaded.append(LoadedRow(row.plan, [loader.load(span.media) for span in row.plan.spans], shared))
        before = tokens
    model.verdict = way
    batch = collate(loaded, preparer, 0, packed=way.packs)
    return Outcome.of(model, score_tokens(model, batch).logps)


def _twin(config: PreTrainedConfig, kernel: str | None, rows: Sequence[Sample]) -> tuple[AnyModel, Outcome]:
    """A narrow twin where the model allows one, and what it gives in plain transformers."""

    def attempt(narrow: Sequence[str]) -> tuple[AnyModel, Outcome]:
        twin = adopt(build_twin(config, kernel, narrow), Verdict("padded"))
        # The gradients of these are large, and show nothing that the others do not.
        for module in (twin.tower, twin.get_input_embeddings(), twin.get_output_embeddings()):
            module.requires_grad_(False)
        expected = plain_outcome(twin, rows)
        if twin.supports_gradient_checkpointing:
            twin.gradient_checkpointing_enable({"use_reentrant": False})
            twin.disable_input_require_grads()
        twin.get_decoder().train()
        return twin, expected

    for narrow in NARROWINGS[:-1]:
        with suppress(Exception):
            return attempt(narrow)
    return attempt(NARROWINGS[-1])


def _fault(twin: AnyModel, preparer: AutoPreparer, rows: Sequence[Sample], expected: Outcome, way: Verdict) -> str:
    """How `way` fails, or "" if it holds. Unknown code may fail in any manner, and each is a verdict."""
    try:
        distance = outcome(twin, preparer, rows, way).distance(expected)
    except SetupError:
        raise
    except Exception as error:
        return f"the model fails ({_in_short(error)})"
    return "" if distance <= TOLERANCE else f"the results are off by {distance:.2g} of their size"


def _in_short(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
