"""Asks every checkpoint every prompt, one shared model at a time."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property

from tqdm import tqdm

from swift_ext.bridge.serving.batches import BatchGenerator, Output, VllmGenerator
from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel
from swift_ext.bridge.serving.sampling import Sampling
from swift_ext.bridge.templates.question import Question
from swift_ext.errors import RowError
from swift_ext.runner.prompts import in_batches
from swift_ext.score.journal import Journal

Outputs = dict[str, Output | RowError]
"""By the prompts' keys."""
Prompts = Mapping[CheckpointSettings, Sequence[Question]]


class Asking:
    """Goes through prompts with the members of `shared`. With `fresh` it passes over what earlier runs have kept."""

    def __init__(self, shared: SharedModel, request: Sampling | None, batch_size: int, fresh: bool) -> None:
        self.shared, self.request, self.batch_size, self.fresh = shared, request, batch_size, fresh
        self.journals = {member: Journal.of_checkpoint(shared, member, request) for member in shared.members}
        self.kept = 0
        """How many answers so far have come from an earlier run."""

    @cached_property
    def _generator(self) -> BatchGenerator | VllmGenerator:
        """Making it loads the model."""
        return (VllmGenerator if self.shared.is_on_vllm else BatchGenerator)(self.shared, self.request)

    def ask(self, prompts: Prompts, quiet: bool = False) -> dict[CheckpointSettings, Outputs]:
        """Each member's outputs for its own prompts. The model is loaded only if some are not yet known."""
        results: dict[CheckpointSettings, Outputs] = {}
        missing = {}
        for member, own in prompts.items():
            keys = {prompt.key for prompt in own}
            results[member] = {} if self.fresh else dict(self.journals[member].get(keys))
            missing[member] = keys - results[member].keys()
        kept, left = sum(map(len, results.values())), sum(map(len, missing.values()))
        self.kept += kept
        if kept and not quiet:
            say_resuming(kept, kept + left)
        if not left:
            return results
        waiting = {each.key: each for member, own in prompts.items() for each in own if each.key in missing[member]}
        generator = self._generator
        with tqdm(
            desc="Answering", total=kept + left, initial=kept, unit="row", dynamic_ncols=True, disable=quiet
        ) as bar:
            for batch in in_batches(waiting.values(), self.batch_size):
                generator.decode(batch)
                for member in prompts:
                    found = generator.answer(member, [prompt for prompt in batch if prompt.key in missing[member]])
                    outputs = {prompt.key: output for prompt, output in found.items()}
                    results[member].update(outputs)
                    self.journals[member].add({key: each for key, each in outputs.items() if isinstance(each, Output)})
                    bar.update(len(found))
        return results


def say_resuming(kept: int, total: int) -> None:
    print(f"Resuming: {kept:,} of {total:,} answers are kept from an earlier run.", file=sys.stderr)
