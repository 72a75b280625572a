"""Puts our mixins in front of whichever trainer ms-swift chooses."""

from __future__ import annotations

from collections.abc import Callable

from swift.arguments import SftArguments
from swift.trainers import Seq2SeqTrainer

from swift_ext.bridge.patches import family_of
from swift_ext.bridge.training.guards import Guards
from swift_ext.bridge.training.loss import SupervisedLoss
from swift_ext.bridge.training.preference import SharedDpo, SharedKto, SharedWithoutReference
from swift_ext.bridge.training.speed import Speed
from swift_ext.bridge.training.task_metrics import metric_mixins

PREFERENCE = {"dpo": SharedDpo, "orpo": SharedWithoutReference, "cpo": SharedWithoutReference, "kto": SharedKto}
"""ms-swift runs SimPO as "cpo"."""


def extend_trainer(original: Callable[..., type], factory: type, args: SftArguments) -> type:
    """The trainer's class for a run."""
    trainer = original(factory, args)
    if not family_of(args):
        return trainer
    # ms-swift tells some trainers apart by their class's name.
    return type(
        trainer.__name__, (*metric_mixins(args), Speed, Guards, *_method(trainer, args), trainer), {"job": args}
    )


def _method(trainer: type, args: SftArguments) -> tuple[type, ...]:
    """The mixin for the run's training method, if it has one."""
    method = getattr(args, "rlhf_type", None)
    if method == "grpo":
        # It imports trl, which no other command needs.
        from swift_ext.bridge.training.grpo import Grpo

        return (Grpo,)
    if method in PREFERENCE:
        return (PREFERENCE[method],)
    return (SupervisedLoss,) if issubclass(trainer, Seq2SeqTrainer) else ()
