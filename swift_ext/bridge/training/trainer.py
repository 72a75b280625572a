"""Puts our mixins in front of whichever trainer ms-swift chooses."""

from __future__ import annotations

from collections.abc import Callable

from swift.arguments import SftArguments
from swift.trainers import Seq2SeqTrainer

from swift_ext.bridge.patches import family_of
from swift_ext.bridge.training.guards import Guards
from swift_ext.bridge.training.loss import SupervisedLoss
from swift_ext.bridge.training.speed import Speed


def extend_trainer(original: Callable[..., type], factory: type, args: SftArguments) -> type:
    """The trainer's class for a run."""
    trainer = original(factory, args)
    if not family_of(args):
        return trainer
    loss = (SupervisedLoss,) if issubclass(trainer, Seq2SeqTrainer) else ()
    # ms-swift tells some trainers apart by their class's name.
    return type(trainer.__name__, (Speed, Guards, *loss, trainer), {})
