"""Runs a request under the adapter that it names.

ms-swift passes peft's `adapter_names`, which has one name for each row of every layer's input. A tower's rows are
patches or tiles, and beams and batches have more rows than names. The engine batches only requests for one
adapter, so that adapter is simply made the active one.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

import torch
from peft import PeftModel
from torch import nn

BASE = "__base__"
"""Stands for no adapter at all. None stands for the model as it is."""

_locks: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


def exclusive(base_model: nn.Module) -> threading.RLock:
    """The lock to hold while a model answers, because the active adapter is the whole model's."""
    return _locks.setdefault(base_model, threading.RLock())


@contextmanager
def switched(model: PeftModel, name: str | None) -> Iterator[None]:
    """Make the adapter `name` the active one within the block."""
    if name is None:
        yield
        return
    # An adapter that the engine loaded holds inference tensors, whose flags cannot be set outside this mode.
    with torch.inference_mode(), ExitStack() as undo:
        undo.callback(_set_trainable, [(each, each.requires_grad) for each in model.parameters()])
        if name == BASE:
            undo.enter_context(model.disable_adapter())
        elif name != model.active_adapter:
            undo.callback(model.set_adapter, model.active_adapter)
            model.set_adapter(name)
        yield


def _set_trainable(flags: list[tuple[nn.Parameter, bool]]) -> None:
    """peft changes what is trainable whenever it switches."""
    for parameter, flag in flags:
        parameter.requires_grad = flag
