"""Answers a dataset's rows in batches, for several checkpoints that share one model.

Each image is decoded once, and the tower runs once on it for all adapters that leave the tower alone.
"""

from __future__ import annotations

import base64
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from swift.infer_engine import AdapterRequest, RequestConfig
from torch import Tensor

from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel
from swift_ext.bridge.templates.question import Question
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.errors import RowError
from swift_ext.geometry.plan import MediaPlan
from swift_ext.runner.adapters import switched
from swift_ext.runner.collate import LoadedRow, collate
from swift_ext.runner.generate import generate
from swift_ext.runner.logprobs import with_tower_outputs
from swift_ext.runner.media import Loaded, MediaLoader, MediaStore
from swift_ext.runner.prompts import REMEDY, overlong
from swift_ext.runner.reply import Reply, spelled


@dataclass(frozen=True)
class Output:
    """A reply, or an embedding as base64."""

    text: str
    cut: bool = False
    """Whether the limit on new tokens ended it."""
    tokens: Sequence[tuple[str, float]] = ()
    """Each token's text and log-probability, if they were asked for."""
    first_token: Mapping[str, float] = field(default_factory=dict)
    """With those, the log-probabilities of the likeliest first tokens."""
    probabilities: Sequence[float] = ()
    """Each choice's, if the reply is one of some."""
    prompt_tokens: int | None = None
    """The prompt's length, as another program's server counted it."""

    @classmethod
    def of(cls, template: MediaTemplate, question: Question, reply: Reply) -> Output:
        ids = [token for token in reply.ids if token != template.pad_id]
        text, decode = template.decode_generate_ids(ids, template_inputs=question.inputs), template.tokenizer.decode
        tokens = spelled(reply.ids, reply.logprobs, decode) if reply.logprobs else ()
        first_token = {decode([token]): value for token, value in reversed(list(reply.first_token.items()))}
        return cls(text, not reply.ended, tokens, first_token, reply.probabilities)

    @property
    def vector(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.text), np.float32)


Outputs = dict[Question, Output | RowError]


class BatchGenerator:
    """Runs the members of `shared` on one batch after another. Only the latest batch's media is kept."""

    def __init__(self, shared: SharedModel, request: RequestConfig | None) -> None:
        self.shared, self.template, self.request = shared, shared.template, request
        self.engine = shared.engine
        self.base = self.template.get_base_model(self.engine.model)
        self._loader = MediaLoader(self.template.preparer)
        self._media: dict[str, Loaded | RowError] = {}
        self._tower_outputs: defaultdict[str | None, dict[str, Tensor]] = defaultdict(dict)
        """By the adapter that changes the tower, if one does."""

    def decode(self, questions: Sequence[Question]) -> None:
        """Start on a batch: read its media, and forget all other."""
        wanted = {}
        for question in questions:
            for key, span in zip(question.media_keys, question.plan.spans, strict=True):
                wanted[key] = span.media, question.blank
        for key in self._media.keys() - wanted.keys():
            del self._media[key]
            for outputs in self._tower_outputs.values():
                outputs.pop(key, None)
        new = [key for key in wanted if key not in self._media]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._media.update(zip(new, pool.map(lambda key: self._read(key, *wanted[key]), new), strict=True))

    def _read(self, key: str, plan: MediaPlan, blank: bool) -> Loaded | RowError:
        if blank and self.base.runs_own_forward:
            return Loaded("pixels", torch.zeros(len(plan.frames), 3, *plan.sizes[0][::-1], dtype=torch.uint8), key)
        if blank:
            encoder = self.base.vision_encoder()
            smallest = encoder.blank(self.template.preparer.dummy())
            return Loaded("pixels", smallest.new_zeros(encoder.pixel_count(plan.grids), *smallest.shape[1:]), key)
        try:
            return MediaStore(self._loader).load(plan, key)
        except RowError as error:
            return error

    @torch.inference_mode()
    def answer(self, member: CheckpointSettings, questions: Sequence[Question]) -> Outputs:
        """What `member` gives for some questions of the batch. Each fails alone."""
        results: Outputs = {question: fault for question in questions if (fault := self._fault(question))}
        if sound := [question for question in questions if question not in results]:
            adapter = self.shared.adapter_name(member)
            with switched(self.engine.model, adapter):
                results.update(self._in_halves(sound, self._store(adapter)))
        return results

    def _fault(self, question: Question) -> RowError | None:
        for key in question.media_keys:
            if isinstance(fault := self._media[key], RowError):
                return fault
        return None if self.request is None else overlong(question, self.engine.max_model_len)

    def _store(self, adapter: str | None) -> MediaStore:
        loaded = {key: media for key, media in self._media.items() if isinstance(media, Loaded)}
        if self.base.runs_own_forward:
            return MediaStore(self._loader, loaded, None)
        changes_tower = any(adapter in name.split(".") for name, _ in self.base.vision_encoder().tower_tensors())
        return MediaStore(self._loader, loaded, self._tower_outputs[adapter if changes_tower else None])

    def _in_halves(self, questions: Sequence[Question], media: MediaStore) -> Outputs:
        """A batch that is too large for the memory is tried in halves."""
        try:
            outputs = self._embed(questions, media) if self.request is None else self._generate(questions, media)
            return dict(zip(questions, outputs, strict=True))
        except torch.OutOfMemoryError:
            if len(questions) == 1:
                return {questions[0]: RowError("not_answered", "The model runs out of memory on the row.", REMEDY)}
        middle = len(questions) // 2
        return {**self._in_halves(questions[:middle], media), **self._in_halves(questions[middle:], media)}

    def _embed(self, questions: Sequence[Question], media: MediaStore) -> list[Output]:
        rows = [LoadedRow(each.plan, [media.loaded[key] for key in each.media_keys]) for each in questions]
        batch = collate(rows, self.template.preparer, self.template.pad_id, pad_left=True)
        _, batch = self.template.pre_forward_hook(self.engine.model, None, batch)
        vectors = self.engine.model(**with_tower_outputs(batch, media.tower_outputs))["last_hidden_state"]
        return [Output(base64.b64encode(vector.tobytes()).decode()) for vector in vectors.float().cpu().numpy()]

    def _generate(self, questions: Sequence[Question], media: MediaStore) -> list[Output]:
        decoding = self.engine.decoding(self.request, questions)
        replies = generate(self.engine.model, self.template, questions, decoding, media)
        return [Output.of(self.template, *pair) for pair in zip(questions, replies, strict=True)]


class VllmGenerator:
    """The same on vLLM, for one checkpoint. It prepares and batches the media by itself."""

    def __init__(self, shared: SharedModel, request: RequestConfig | None) -> None:
        self.shared, self.request = shared, request

    def decode(self, questions: Sequence[Question]) -> None:
        """There is nothing to share among checkpoints."""

    def answer(self, member: CheckpointSettings, questions: Sequence[Question]) -> Outputs:
        adapter = AdapterRequest("tuned", member.adapter) if member.adapter else None
        results: Outputs = {}
        for question, reply in zip(
            questions, self.shared.engine.replies(questions, self.request, adapter), strict=True
        ):
            results[question] = (
                reply if isinstance(reply, RowError) else Output.of(self.shared.template, question, reply)
            )
        return results
