"""A user's plugin for the tests. It plants FAULT on the ranks in FAULT_RANKS, or makes the job run out of memory."""

import os

import torch

from swift_ext.bridge.training import speedups
from swift_ext.modeling import devices
from swift_ext.modeling.speedups import saved_activations
from tests import faults

RANK = os.environ.get("RANK", "0")
IS_FAULTY = RANK in os.environ.get("FAULT_RANKS", "0").split()
if IS_FAULTY and (name := os.environ.get("FAULT")):
    planted = getattr(faults, name)()
    planted.__enter__()


def on_train_begin(callback, *arguments, original=speedups.Speedups.on_train_begin, **keywords):
    """From its second pass on, a first layer that saves everything fails once the later ones have their gradients."""
    original(callback, *arguments, **keywords)
    layer, passes = callback.model.get_decoder().layers[0], []

    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def watch(_, __, output):
        if os.environ["OUT_OF_MEMORY"] == "always":
            fail(output)
        if os.environ["OUT_OF_MEMORY"] == "unless tiled":
            return fail(output) if not layer._gradient_checkpointing_func.in_tiles else None
        if output.requires_grad and torch._C._current_graph_task_id() == -1:
            passes.append(True)
            if len(passes) > 1:
                output.register_hook(fail)

    layer.register_forward_hook(watch)


def affordable(checkpoint, device, original=saved_activations._Checkpoint._affordable):
    policy, keeps_attention = original(checkpoint, device)
    print(f"Rank {RANK} saves {policy}.", flush=True)
    return policy, keeps_attention


if os.environ.get("OUT_OF_MEMORY"):
    speedups.Speedups.on_train_begin = on_train_begin
if os.environ.get("FULL_CARD"):
    saved_activations._Checkpoint._affordable = affordable
    if IS_FAULTY:
        devices.free_memory = lambda *_: 0
