"""Counts the operators of one training step that would each launch a kernel. They run on meta tensors."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from swift.model import get_model_processor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import models
from benchmarks.training import shared_pack, template_of
from benchmarks.workloads import Maker
from swift_ext.modeling.speedups.fused_lora import FusedLora
from swift_ext.modeling.speedups.selective_recompute import SelectiveRecompute
from swift_ext.runner.logprobs import supervised_loss


class Launches(TorchDispatchMode):
    """Counts what writes a tensor on the device. A view or an allocation launches nothing."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        on_device = any(isinstance(each, torch.Tensor) and each.is_meta for each in tree_leaves(result))
        name = function.overloadpacket.__name__
        self.count += on_device and not (function.is_view or "empty" in name or name == "_unsafe_view")
        return result


def _one_kernel(query, key, value, *_, **__):
    """Stands for a fused attention kernel, with one launch each way. On meta tensors torch would spell it out."""
    return _Attention.apply(query, key, value)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value):
        ctx.save_for_backward(key, value)
        return query.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clone(), *map(torch.empty_like, ctx.saved_tensors)


def launches(sizes: models.Sizes, folder: Path, photos: int, questions: int) -> dict[str, int]:
    """LoRA on one pack of shared photos, with every layer recomputed and nothing fused: the most that a step takes."""
    maker = Maker(folder)
    images = [maker.image(*map(int, maker.rng.integers((580, 420), (700, 540)))) for _ in range(photos)]
    rows = [maker.row(maker.text(8, 20), maker.text(2, 12), images=[each]) for each in images for _ in range(questions)]
    checkpoint = models.describe_keye(sizes, folder / "model")
    template = template_of(checkpoint, padding_free=True)
    batch = shared_pack(template, rows)
    with torch.device("meta"):
        model = get_model_processor(str(checkpoint), return_dummy_model=True, torch_dtype=torch.bfloat16)[0].train()
        model.gradient_checkpointing_enable({"use_reentrant": True})
        get_peft_model(model, LoraConfig(r=16, target_modules=r"model\.layers\..*_proj"), autocast_adapter_dtype=False)
    FusedLora(model.get_decoder()).switch_on()
    SelectiveRecompute(model.get_decoder()).switch_on()
    batch = {name: each.to("meta") if isinstance(each, torch.Tensor) else each for name, each in batch.items()}
    batch["targets"] = {name: each.to("meta") for name, each in batch["targets"].items()}

    def step(at_once: bool) -> int:
        with (
            mock.patch("swift_ext.modeling.devices.has_varlen_kernel", lambda _: at_once),
            # Meta tensors have no values to check, and no autocast to switch off.
            mock.patch("swift_ext.modeling.vision.stage._check_counts"),
            mock.patch("torch.autocast", lambda *_, **__: nullcontext()),
            mock.patch("torch.is_autocast_enabled", lambda *_: False),
            mock.patch("torch.nn.functional.scaled_dot_product_attention", _one_kernel),
            Launches() as counter,
        ):
            model.zero_grad()
            supervised_loss(model, batch)[0].backward()
        return counter.count

    return {"a launch for each segment": step(False), "one launch a layer": step(True)}


def at_8b(folder: Path, scale: int, repeats: int) -> dict[str, int]:
    return launches(models.REAL, folder, photos=17, questions=5)
