"""Sets a training job's decoder up: lean and fused layers, and which activations it keeps."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch
import torch.distributed as dist
from peft.tuners import lora
from swift.arguments import SftArguments
from swift.tuners.peft import keep_device_forward
from transformers import PreTrainedModel

from swift_ext.bridge.datasets.planned import Rows
from swift_ext.bridge.patches import TrainerMixin
from swift_ext.bridge.training.costs import has_known_layers, setup_of
from swift_ext.geometry.load import Load
from swift_ext.geometry.segments import separate
from swift_ext.modeling.costs.memory import Budget
from swift_ext.modeling.costs.shape import Shape
from swift_ext.modeling.devices import free_memory
from swift_ext.modeling.speedups import fused, recompute
from swift_ext.modeling.speedups.allocator import keep_freed_memory
from swift_ext.modeling.speedups.layers import speed_up_layers

logger = logging.getLogger("swift_ext")

UNPLANNED_TOKENS = 512
"""A guess at a row's length, where none is planned. It decides only whether fusing pays."""


class DecoderSpeed(TrainerMixin):
    """Chooses the decoder's speed-ups, once the job's length and the free memory are known."""

    job: SftArguments
    _base: PreTrainedModel

    def start_decoder(self) -> None:
        settings, decoder = self.template.settings, self._base.get_decoder()
        # ZeRO is there to save memory, and its gathering would fragment a heap that never shrinks.
        if self.args.device.type == "cpu" and not self.is_deepspeed_enabled:
            keep_freed_memory()
        known, wanted = has_known_layers(self.job), settings.fused_layers
        if settings.lean_layers and known:
            _drop_device_moves(decoder)
            speed_up_layers(decoder)
        if wanted and not known:
            logger.warning("SWIFT_EXT_FUSED_LAYERS is 1, but needs LoRA or full tuning, without FSDP or compiling.")
        if wanted is None:
            sizes = len(decoder.layers), decoder.config.intermediate_size
            wanted = fused.pays(self._tokens_to_come(), *sizes, self.args.device.type)
        if is_fused := known and wanted and fused.fuse_layers(decoder):
            logger.info("Norms, SwiGLU and rotations are fused. The first steps compile them.")
        if obstacle := self._must_recompute():
            level = logging.WARNING if settings.activation_bytes else logging.INFO
            logger.log(level, "SWIFT_EXT_ACTIVATION_GB does not apply: %s.", obstacle)
        elif settings.activation_bytes == 0:
            logger.info("SWIFT_EXT_ACTIVATION_GB is 0, so every decoder layer is recomputed.")
        else:
            self._keep_activations(is_fused)

    def _planned(self) -> Rows | None:
        rows = self.train_dataset
        return rows if isinstance(rows, Rows) and rows.is_measured else None

    def _tokens_to_come(self) -> float:
        rows = self._planned()
        length = sum(rows.packed_length) / len(rows) if rows else UNPLANNED_TOKENS
        steps = self.state.max_steps - self.state.global_step
        return length * self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps * steps

    def _must_recompute(self) -> str:
        """Why the decoder's checkpointing stays as it is, or "" if it need not."""
        decoder = self._base.get_decoder()
        variants = (each.lora_variant for each in decoder.modules() if isinstance(each, lora.LoraLayer))
        unbounded = self.args.world_size > 1 and self.job.task_type == "embedding" and not self._planned()
        obstacles = {
            "it needs LoRA or full tuning, without FSDP or compiling": not has_known_layers(self.job),
            "gradient checkpointing is off": not decoder.layers[0].gradient_checkpointing,
            "the memory of this variant of LoRA is not known": any(variants),
            "the ranks cannot foresee their largest batch (set --lazy_tokenize false)": unbounded,
        }
        return next((reason for reason, holds in obstacles.items() if holds), "")

    def _largest_batch(self) -> Load:
        size, job = self.args.per_device_train_batch_size, self.job
        if rows := self._planned():
            return rows.largest_batch(size)
        method = getattr(job, "rlhf_type", None)
        length = max(self.template.max_length, job.packing_length or 0)
        length += job.max_completion_length if method == "grpo" else 0
        return Load.of(separate([length] * size * (1 if method in (None, "grpo") else 2)))

    def _keep_activations(self, is_fused: bool) -> None:
        """One process chooses for each batch. Ranks choose once, for the largest, as ZeRO-3 needs them to agree."""
        args, settings, decoder = self.args, self.template.settings, self._base.get_decoder()
        per_token, given = self.template.preparer.patches_per_token, settings.activation_bytes
        setup = setup_of(self.job, settings, args.world_size, fused=is_fused, on_cpu=args.device.type == "cpu")
        budget = Budget(Shape.of(self._base, per_token), setup)
        # Without DeepSpeed, which may offload them, the weights show the devices that `device_map` has used.
        devices = {args.device} if self.is_deepspeed_enabled else {each.device for each in decoder.layers.parameters()}
        free = min(free_memory(each, self.job.local_world_size) for each in devices)

        def allowed(load: Load) -> float:
            return budget.room(load.at_worst(per_token), free) if given is None else given

        def choose(load: Load) -> Sequence[recompute.Keep]:
            return agreed if args.world_size > 1 else budget.choose(load, allowed(load))

        largest = self._largest_batch()
        agreed = self._least(budget.choose(largest, allowed(largest)))
        recompute.keep_activations(decoder, choose)
        logger.info(
            "Activations (SWIFT_EXT_ACTIVATION_GB=%s): at %s tokens, the most in a batch, %s. That is about %.3g GB.%s",
            settings.text("SWIFT_EXT_ACTIVATION_GB") or "auto",
            f"{largest.tokens:,}",
            recompute.describe(agreed),
            budget.kept(largest, agreed) / 1e9,
            " A smaller batch keeps more." if args.world_size == 1 and agreed[0] != "everything" else "",
        )

    def _least(self, keeps: list[recompute.Keep]) -> list[recompute.Keep]:
        """For each layer, the least that any rank can keep."""
        if not dist.is_initialized():
            return keeps
        levels = torch.tensor([recompute.KEEPS.index(keep) for keep in keeps], device=self.args.device)
        dist.all_reduce(levels, dist.ReduceOp.MIN)
        return [recompute.KEEPS[level] for level in levels.tolist()]


def _drop_device_moves(decoder: PreTrainedModel) -> None:
    """Unwrap LoRA's second products, since lean layers leave a module with a `forward` of its own alone.

    ms-swift wraps each to move its input to its device. That does nothing where the whole layer is on one device.
    """
    for module in decoder.modules():
        if type(module) is not lora.Linear or hasattr(module.base_layer, "_hf_hook"):
            continue
        for second in module.lora_B.values():
            is_wrapped = getattr(second.forward, "__func__", None) is keep_device_forward
            if is_wrapped and not hasattr(second, "_hf_hook") and second.weight.device == module.weight.device:
                del second.forward
