"""Proves that a model which we have no code for may be packed, and may share prefixes, before it is trained so.

A small twin computes a few rows alone, in plain transformers and from the processor's own output. Each faster way must
then give the same log-probabilities and gradients. So must video and the feature cache.
"""

from __future__ import annotations

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from swift_ext import media
from swift_ext.errors import SetupError
from swift_ext.families.auto.chat import IMAGE, VIDEO, Turn
from swift_ext.families.auto.prepare import AutoPreparer, extent_of
from swift_ext.families.auto.processor import media_arguments, open_processor
from swift_ext.geometry.plan import IGNORE, MediaPlan, RowPlan
from swift_ext.json_files import optional_json, write_json
from swift_ext.limits import Limits
from swift_ext.logs import dispensable
from swift_ext.modeling.any_model.model import AnyModel, adopt
from swift_ext.modeling.any_model.sharding import CallTrace, sharding_fault, unsharded
from swift_ext.modeling.any_model.twin import NARROWINGS, build_twin
from swift_ext.modeling.any_model.verdict import Verdict
from swift_ext.modeling.caches.features import FeatureCache
from swift_ext.outputs import whole_file
from swift_ext.runner.collate import Batch, LoadedRow, collate
from swift_ext.runner.logprobs import score_tokens
from swift_ext.runner.media import MediaLoader
from swift_ext.runner.prefixes import Tokens, common_length
from swift_ext.settings import Settings
from swift_ext.swapping import swapped

logger = logging.getLogger("swift_ext")

TOLERANCE = 1e-3
"""Rounding in float32 stays near 1e-5, and rows that mix are off by 0.01 or far more."""
MOST_TOKENS = 512
"""For a small image, before the proof asks the processor for fewer tiles."""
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
VIDEO_CONVERSATIONS = (
    (f"{VIDEO}{_LONG} what moves.", "All of it.", (3,)),
    (f"{VIDEO}Is it long?", "No, it is short.", (3,)),
    (f"{VIDEO}And this one?", "A little longer.", (4,)),
    (f"{IMAGE}Does it move?", "Not at all.", (2,)),
    (f"{VIDEO}{IMAGE}Is this in it?", "No.", (3, 2)),
)
CLIPS = ((2, (84, 56)), (4, (56, 84)))
"""The frames and the size of each. They are numbered after the images."""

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
    if stored.get("holds") not in WAYS or set(stored) != set(asdict(Verdict("padded"))):
        return None
    return Verdict(**{**stored, "borrowed": tuple(map(tuple, stored["borrowed"]))})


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
    preparer = _with_few_tiles(AutoPreparer(Path(folder), config, open_processor(folder).tokenizer))
    rows = samples(preparer)
    rotary = str(getattr(config.get_text_config(), "rope_parameters", ""))
    if "'dynamic'" in rotary or "'longrope'" in rotary:
        return Verdict("padded", "its rotary frequencies depend on the longest row of a call")
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad(), unsharded():
        torch.default_generator.manual_seed(0)
        try:
            twin, expected = _twin(config, kernel, rows)
        except SetupError:
            raise
        except Exception as error:
            return Verdict("padded", f"no small twin of the model can be built ({_in_short(error)})")
        verdict = _fastest_way(twin, preparer, rows, expected)
        verdict = _with_sharding(twin, preparer, rows, verdict)
        verdict = replace(verdict, cache_fault=_cache_fault(twin, preparer, rows, expected, verdict))
        return _with_video(twin, preparer, verdict)


def _with_few_tiles(preparer: AutoPreparer) -> AutoPreparer:
    """A processor that enlarges the smallest image to many tiles is held to one. The proof would take minutes."""
    tile = getattr(preparer.processor.image_processor, "max_image_size", None)
    if not isinstance(tile, dict) or preparer.dummy().tokens <= MOST_TOKENS:
        return preparer
    return cast(AutoPreparer, preparer.with_limits(Limits(processor_options=json.dumps({"size": tile}))))


def _fastest_way(twin: AnyModel, preparer: AutoPreparer, rows: Sequence[Sample], expected: Outcome) -> Verdict:
    def fault_of(way: Verdict) -> str:
        return _fault(partial(outcome, twin, preparer, rows, way), expected)

    if fault := fault_of(Verdict("padded")):
        raise SetupError(
            f"auto_ext cannot train {twin.config.model_type}: for a row alone, {fault}. "
            "Use one of ms-swift's own model types, if it has one for this model."
        )
    packed = Verdict("packed")
    if fault := fault_of(packed):
        packed = replace(packed, images_apart=True)
        if fault_of(packed):
            return Verdict("padded", f"in a pack, {fault}")
    shared = replace(packed, holds="shared")
    if fault := fault_of(shared):
        return replace(packed, reason=f"with one, {fault}")
    return shared


def _with_sharding(twin: AnyModel, preparer: AutoPreparer, rows: Sequence[Sample], way: Verdict) -> Verdict:
    """`way`, and whether a row with one image and a pack with several call the same modules in the same order."""
    if not way.packs or way.images_apart:
        return replace(way, sharding_fault="it takes each row's images alone, so its calls depend on a rank's rows")
    traces = []
    twin.verdict = way
    for some in (rows[1:2], [rows[0], rows[-1]]):
        batch, trace = _batch(MediaLoader(preparer), some, way), CallTrace(twin)
        with torch.no_grad(), trace.recording():
            score_tokens(twin, batch)
        traces.append(trace)
    borrowed = tuple(sorted({each for trace in traces for each in trace.borrowed}))
    return replace(way, sharding_fault=sharding_fault(twin, traces), borrowed=borrowed)


def _cache_fault(
    twin: AnyModel, preparer: AutoPreparer, rows: Sequence[Sample], expected: Outcome, way: Verdict
) -> str:
    """How the rows fail with some images' features stored. They are stored under other embeddings, which may learn."""

    def from_cache(store: FeatureCache) -> Outcome:
        loader, table = MediaLoader(preparer, store), cast(Tensor, twin.get_input_embeddings().weight)
        with swapped(twin.vision_stage, "store", store):
            filling = _batch(loader, rows[-2:-1], way)["media"]
            table.neg_()
            try:
                twin.with_features(filling.processed)
            finally:
                table.neg_()
            store.flush()
            return outcome(twin, preparer, rows, way, loader)

    of_decoder = {name: each for name, each in expected.gradients.items() if name.startswith(twin.decoder_name)}
    with tempfile.TemporaryDirectory() as folder:
        store = FeatureCache(folder, "twin", cap_bytes=2**40)
        fault = _fault(partial(from_cache, store), Outcome(expected.logps, of_decoder))
        store.flush()
    return fault and f"with stored features, {fault}"


def _with_video(twin: AnyModel, preparer: AutoPreparer, way: Verdict) -> Verdict:
    """`way`, and whether it also holds for clips: beside an image if possible, and joined as images are if possible."""
    if "video" not in preparer.placeholders:
        return way
    for encodes_first, mixes_kinds in product((False, True), (True, False)):
        twin.verdict = plain_way = replace(way, encodes_clips_first=encodes_first, mixes_kinds=mixes_kinds)
        try:
            rows = samples(preparer, VIDEO_CONVERSATIONS if mixes_kinds else VIDEO_CONVERSATIONS[:-1])
            _require_seen(twin, rows[1])
            expected = plain_outcome(twin, rows)
        except Exception as error:
            fault = f"a plain clip fails ({_in_short(error)})"
            continue
        for clips_apart in (False, True):
            tried = replace(plain_way, clips_apart=clips_apart)
            fault = _fault(partial(outcome, twin, preparer, rows, tried), expected)
            if not fault:
                return tried
    return replace(way, video_fault=fault)


@torch.no_grad()
def _require_seen(twin: AnyModel, row: Sample) -> None:
    """A model that drops its pixels would agree with itself in every way."""
    other = {name: -each if name.startswith("pixel_values") else each for name, each in row.plain.items()}
    first, second = (twin(**inputs, use_cache=False, logits_to_keep=1).logits for inputs in (row.plain, other))
    if torch.equal(first, second):
        raise ValueError("the model does not look at its pixels")


def samples(
    preparer: AutoPreparer, conversations: Sequence[tuple[str, str, Sequence[int]]] = CONVERSATIONS
) -> list[Sample]:
    """The rows of the proof. Raises a `SetupError` unless our tokens are the processor's."""
    plans = _noise(preparer, with_clips=any(VIDEO in question for question, _, _ in conversations))
    rows = []
    for question, reply, numbers in conversations:
        turns, shown = [Turn("user", question), Turn("assistant", reply, taught=True)], [plans[n] for n in numbers]
        if preparer.takes_suffix and not shown:
            continue
        plan = preparer.plan_row(turns, shown, training=True)
        text, _ = preparer.writer_for(turns).write(turns, finished=True)
        inputs = media_arguments([*map(extent_of, shown)], [*map(preparer.pixels, shown)])
        inputs.update(text=[text])
        if preparer.takes_suffix:
            inputs.update(text=[question.replace(IMAGE, preparer.image_token)], suffix=[reply])
        elif text.startswith(preparer.tokenizer.bos_token or IMAGE):
            inputs.update(add_special_tokens=False)
        plain = dict(preparer.processor(**inputs, return_tensors="pt").to(torch.float32))
        plain.pop("labels", None)
        if plan.ids != plain["input_ids"][0].tolist():
            raise SetupError(
                f"{type(preparer.processor).__name__} changes a conversation's text by more than its media, which "
                "auto_ext cannot follow. Use one of ms-swift's own model types, if it has one for this model."
            )
        rows.append(Sample(plan, plain))
    return rows


def _noise(preparer: AutoPreparer, with_clips: bool) -> list[MediaPlan]:
    """The plans of the images, and then of the clips."""
    random = np.random.default_rng(0)

    def picture(size: tuple[int, int]) -> media.Source:
        return media.resolve(Image.fromarray(random.integers(0, 256, (*size[::-1], 3), np.uint8)))

    plans = [preparer.plan_image(picture(size)) for size in IMAGE_SIZES]
    if with_clips:
        plans += [preparer.plan_video(tuple(picture(size) for _ in range(count))) for count, size in CLIPS]
    return plans


def plain_outcome(model: AnyModel, rows: Sequence[Sample]) -> Outcome:
    """Each row alone, through transformers' own `forward`."""
    logps = []
    for row in rows:
        labels = torch.tensor(row.plan.labels)
        labels = labels[int((labels != IGNORE).nonzero()[0]) :]
        logits = model(**row.plain, use_cache=False, logits_to_keep=len(labels) + 1).logits[0, -len(labels) - 1 : -1]
        logps.append(logits.log_softmax(-1).gather(1, labels[:, None])[:, 0])
    return Outcome.of(model, torch.cat(logps))


def outcome(
    model: AnyModel, preparer: AutoPreparer, rows: Sequence[Sample], way: Verdict, loader: MediaLoader | None = None
) -> Outcome:
    """The rows as training would compute them if `way` held."""
    model.verdict = way
    return Outcome.of(model, score_tokens(model, _batch(loader or MediaLoader(preparer), rows, way)).logps)


def _batch(loader: MediaLoader, rows: Sequence[Sample], way: Verdict) -> Batch:
    loaded, before = [], None
    for row in rows:
        tokens = Tokens.of(row.plan).shareable()
        shared = common_length(before, tokens) if way.shares and before is not None else 0
        loaded.append(LoadedRow(row.plan, [loader.load(span.media) for span in row.plan.spans], shared))
        before = tokens
    return collate(loaded, loader.preparer, 0, packed=way.packs)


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


def _fault(compute: Callable[[], Outcome], expected: Outcome) -> str:
    """How `compute` fails, or "" if it holds. Unknown code may fail in any manner, and each is a verdict."""
    try:
        distance = compute().distance(expected)
    except SetupError:
        raise
    except Exception as error:
        return f"the model fails ({_in_short(error)})"
    return "" if distance <= TOLERANCE else f"the results are off by {distance:.2g} of their size"


def _in_short(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
