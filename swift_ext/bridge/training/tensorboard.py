"""TensorBoard's record of a job is a log, and so no reason to end the job."""

from __future__ import annotations

from transformers import Trainer
from transformers.integrations import TensorBoardCallback

from swift_ext.bridge.patches import extend
from swift_ext.logs import dispensable

RECORD = "TensorBoard's record"


def tolerate_lost_record(trainer: Trainer) -> None:
    """Let training go on if the trainer's TensorBoard files cannot be written."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback):
            extend(callback, _DispensableTensorBoard)


class _DispensableTensorBoard(TensorBoardCallback):
    def on_train_begin(self, *arguments: object, **keywords: object) -> None:
        with dispensable(RECORD):
            super().on_train_begin(*arguments, **keywords)

    def on_log(self, *arguments: object, **keywords: object) -> None:
        with dispensable(RECORD):
            super().on_log(*arguments, **keywords)

    def on_train_end(self, *arguments: object, **keywords: object) -> None:
        with dispensable(RECORD):
            super().on_train_end(*arguments, **keywords)
