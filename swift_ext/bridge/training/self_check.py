"""Runs the self-check on a trainer's model before step 1, and lays out its batches by the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from transformers import Trainer

from swift_ext.job import Job
from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.modeling.speedups.saved_activations import SavedActivations, mixed_choice
from swift_ext.modeling.speedups.speedup import LayerSpeedup, Speedup
from swift_ext.runner.probes import Layouts, Probes, text_rows
from swift_ext.runner.rows import Rows
from swift_ext.runner.self_check import self_check
from swift_ext.swapping import swapped


def check_fast_paths(trainer: Trainer, job: Job, model: VisionLanguageModel, speedups: Sequence[Speedup]) -> None:
    """Switch off those of the `speedups`, kernels and layouts that do not give the plain path's results."""
    if not job.settings.self_check:
        return
    template, args, layouts = trainer.template, trainer.args, _layouts(trainer, job)
    planned = layouts.way
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else model.dtype
    probes = Probes(model, layouts, args.device, dtype, trainer.accelerator.autocast)
    chosen = list(probes.of_operators())
    if trainer.is_fsdp_enabled or any(hasattr(weight, "ds_id") for weight in model.parameters()):
        # A pass through sharded modules would gather weights and reduce gradients.
        chosen += [probes.of_layer_operators(each) for each in speedups if isinstance(each, LayerSpeedup)]
    elif speedups or planned != "padded":
        chosen.append(probes.of_decoder(template.preparer, text_rows(template.tokenizer), speedups))
    with ExitStack() as stack:
        for saved in (each for each in speedups if isinstance(each, SavedActivations)):
            # So small a pack would save everything.
            mixed = mixed_choice(len(saved.decoder.layers))
            stack.enter_context(swapped(saved, "choose", lambda _, mixed=mixed: mixed))
            stack.enter_context(swapped(saved, "guard", None))
        self_check(chosen, args.device)

    if layouts.way != planned:
        template.fastest_way = layouts.way
        template.padding_free = template.padding_free and layouts.way != "padded"
        if model.runs_own_forward:
            model.verdict = replace(model.verdict, holds=layouts.way, reason="the self-check has failed")


def _layouts(trainer: Trainer, job: Job) -> Layouts:
    rows = trainer.train_dataset
    if job.is_rlhf:
        shares = trainer.shares
    else:
        shares = isinstance(rows, Rows) and (rows.options.sharing > 1 or bool(rows.options.turns))
    return Layouts.of(packs=shares or bool(trainer.template.padding_free), shares=shares)
