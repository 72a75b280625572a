"""Does the self-check tell faults from rounding? The real SmolVLM-256M in bfloat16, on this machine's device.

Sound fast paths must pass with each of 20 draws of the text and of LoRA's weights, and each planted fault must fail.
"""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from swift.model import get_model_processor
from swift.template import get_template
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import swift_ext
from benchmarks.training import DEVICE
from swift_ext.families.registry import FAMILIES
from swift_ext.modeling import devices
from swift_ext.modeling.speedups.fused_lora import FusedLora
from swift_ext.modeling.speedups.saved_activations import SavedActivations, mixed_choice
from swift_ext.modeling.speedups.selective_recompute import SelectiveRecompute
from swift_ext.runner.probes import DECODER_LIMITS, Layouts, Probes, text_rows
from swift_ext.runner.self_check import Distance, self_check
from swift_ext.swapping import swapped
from tests import faults


class WideProducts(TorchDispatchMode):
    """Multiplies bfloat16 matrices in float32 and rounds the result, as a GPU does. Most CPUs' own way is very slow."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and args[-1].is_cpu:
            return function(*(each.float() for each in args), **(kwargs or {})).to(args[-1].dtype)
        return function(*args, **(kwargs or {}))


def draw_adapter(model: nn.Module, seed: int) -> None:
    """A new adapter for an even seed. For an odd one it changes the model, as that of a resumed run does."""
    torch.manual_seed(seed)
    for module in model.modules():
        if isinstance(module, lora.Linear):
            module.reset_lora_parameters("default", True)
            if seed % 2:
                nn.init.normal_(module.lora_B["default"].weight, std=0.005)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments self_check", description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    with WideProducts():
        return compare(parser.parse_args(argv).seeds)


def compare(seeds: int) -> int:
    swift_ext.register()
    logging.getLogger("swift_ext").setLevel(logging.WARNING)
    options = {"use_hf": True, "torch_dtype": torch.bfloat16, "device_map": DEVICE, "attn_impl": "sdpa"}
    model, processor = get_model_processor(FAMILIES["smolvlm"].hub_id, **options)
    template, decoder, device = get_template(processor), model.get_decoder(), model.device
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules=r".*text_model\..*_proj"))
    mixed = mixed_choice(len(decoder.layers))
    speedups = [FusedLora(decoder), SelectiveRecompute(decoder), SavedActivations(decoder, lambda _: mixed)]
    for speedup in speedups:
        speedup.switch_on()
    autocast = partial(torch.autocast, device.type, torch.bfloat16)
    probes = Probes(model, Layouts.of(packs=True, shares=True), device, torch.bfloat16, autocast)

    noise: list[Distance] = []
    for seed in range(seeds):
        draw_adapter(model, seed)
        whole = probes.of_decoder(template.preparer, text_rows(template.tokenizer, seed), speedups)
        findings = self_check([*probes.of_operators(), whole], device)
        if findings.faults or whole.name not in findings.distances:
            print(f"Seed {seed} raises a false alarm: {findings.faults or 'the decoder is beyond its limits'}")
            return 1
        noise.append(findings.distances[whole.name])
        print(f"Seed {seed}: {noise[-1]}.", flush=True)
    least, most = (Distance(*map(extreme, zip(*noise, strict=True))) for extreme in (min, max))
    print(f"No false alarm in {seeds} seeds. The limits are {DECODER_LIMITS}.\nRounding: from {least}, to {most}.")

    draw_adapter(model, 0)
    # The faults lie in attention by segments, which a GPU's kernel would go round.
    with swapped(devices.ATTENTION_KERNEL, "is_on", False):
        whole = probes.of_decoder(template.preparer, text_rows(template.tokenizer), speedups)
        attention = next(probes.of_operators())
        expected, missed = [whole.plain(), attention.plain()], []
        for fault in faults.IN_ATTENTION:
            with fault():
                in_decoder, alone = whole.fast().distance(expected[0]), attention.fast().distance(expected[1])
            print(f"{fault.__name__}: {in_decoder}. Attention alone: {alone}.")
            if in_decoder.is_within(whole.limits) and alone.is_within(attention.limits):
                missed.append(fault.__name__)
    print(f"Missed: {', '.join(missed)}." if missed else "Every fault is found.")
    return int(bool(missed))
