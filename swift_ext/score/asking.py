"""Asks every checkpoint every prompt, one shared model at a time."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from swift_ext.bridge.serving.batches import BatchGenerator, Output
from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel
from swift_ext.bridge.templates.question import Question
from swift_ext.errors import RowError
from swift_ext.runner.prompts import in_batches
from swift_ext.score.journal import Journal

Outputs = dict[str, Output | RowError]
"""By the prompts' keys."""


@dataclass(frozen=True)
class Asking:
    """How to go through the prompts."""

    batch_size: int
    fresh: bool
    """Whether to pass over what earlier runs have kept."""

    def ask(
        self, shared: SharedModel, prompts: Mapping[CheckpointSettings, Sequence[Question]], most_tokens: int = 0
    ) -> dict[CheckpointSettings, Outputs]:
        """Each member's outputs for its own prompts. The model is loaded only if some are not yet known."""
        request = shared.request(most_tokens)
        journals = {member: Journal(shared, member, request, self.fresh) for member in prompts}
        keys = {member: {prompt.key for prompt in own} for member, own in prompts.items()}
        missing = {member: keys[member] - journals[member].outputs.keys() for member in prompts}
        results: dict[CheckpointSettings, Outputs] = {member: dict(journals[member].outputs) for member in prompts}
        total, left = sum(map(len, keys.values())), sum(map(len, missing.values()))
        if left < total:
            print(f"Resuming: {total - left:,} of {total:,} answers are kept from an earlier run.", file=sys.stderr)
        if not left:
            return results
        waiting = {each.key: each for member, own in prompts.items() for each in own if each.key in missing[member]}
        generator = BatchGenerator(shared, request)
        with tqdm(desc="Answering", total=total, initial=total - left, unit="row", dynamic_ncols=True) as bar:
            for batch in in_batches(waiting.values(), self.batch_size):
                generator.decode(batch)
                for member, journal in journals.items():
                    found = generator.answer(member, [prompt for prompt in batch if prompt.key in missing[member]])
                    results[member].update({prompt.key: output for prompt, output in found.items()})
                    journal.add({prompt.key: output for prompt, output in found.items() if isinstance(output, Output)})
                    bar.update(len(found))
        return results
