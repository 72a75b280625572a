"""Lets bfloat16 weights learn as float32 ones do.

A bfloat16 number has 8 significant bits, so a usual update is rounded away. optimi's optimisers keep what rounding
has left over beside each weight, and add it to later updates (Kahan summation). That takes 2 bytes a weight, where a
float32 copy would take 4, and the model that trains is exactly the one that is saved.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from swift_ext.errors import SetupError

REMAINDER = "kahan_comp"
"""optimi's name for what rounding has left over."""
REPLACED = (torch.optim.AdamW, torch.optim.SGD)
LEAST_DECAY = 2**-10
"""Weight decay adds up until it is this share of a weight. One step's would be rounded away, even in the remainder."""


def rounds_updates_away(optimizer: Optimizer) -> bool:
    """Whether `optimizer` trains bfloat16 weights, and neither compensates for rounding nor rounds stochastically."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    if not any(weight.dtype == torch.bfloat16 for weight in weights):
        return False
    # The three that `--optim` can name: optimi's, torchdistx's and torchao's.
    return not (
        optimizer.defaults.get("kahan_sum", False) is not False
        or optimizer.defaults.get("use_kahan_summation")
        or getattr(optimizer, "bf16_stochastic_round", False)
    )


def compensated(optimizer: Optimizer) -> Optimizer:
    """optimi's counterpart of torch's AdamW or SGD, with the same groups of weights. Any other is refused."""
    if type(optimizer) not in REPLACED:
        raise SetupError(
            f"{type(optimizer).__name__} would round most updates of bfloat16 weights away. Use --optim adamw_torch "
            "and no --optimizer, or keep float32 weights with --torch_dtype float32 --bf16 true --fp16 false."
        )
    # It imports Triton, which no other job needs.
    import optimi

    groups = [{name: group[name] for name in ("params", "lr", "weight_decay")} for group in optimizer.param_groups]
    defaults = optimizer.defaults
    # Its Triton kernels are left off, so that a GPU runs the code that is tested.
    if isinstance(optimizer, torch.optim.SGD):
        counterpart = optimi.SGD(groups, defaults["lr"], defaults["momentum"], triton=False)
    else:
        for group in groups:
            group.update(decay_rate=group["weight_decay"], decay_due=0.0, weight_decay=0.0)
        counterpart = optimi.AdamW(groups, defaults["lr"], defaults["betas"], eps=defaults["eps"], triton=False)
        counterpart.register_step_post_hook(_decay)
    counterpart.register_step_post_hook(_dither)
    counterpart.register_load_state_dict_pre_hook(_from_torch)
    return counterpart


def refuse_compensated_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A hook for torch's own optimiser, which cannot load what a run in bfloat16 has saved."""
    if "kahan_sum" in saved["param_groups"][0]:
        raise SetupError(
            "The checkpoint's optimiser has trained bfloat16 weights. Resume with --torch_dtype bfloat16, "
            "or start a new optimiser with --resume_only_model true."
        )


@torch.no_grad()
def _dither(optimizer: Optimizer, *_: object) -> None:
    """Start each remainder at a random place in its weight's rounding interval, the same on all ranks.

    Weights then round stochastically. From the middle, none would move before its updates reach half the interval.
    """
    for seed, (weight, state) in enumerate(optimizer.state.items()):
        if weight.dtype != torch.bfloat16 or REMAINDER not in state or state.get("dithered"):
            continue
        size = weight.abs()
        interval = size - torch.nextafter(size, torch.zeros_like(size))
        generator = torch.Generator(weight.device).manual_seed(seed)
        state[REMAINDER].addcmul_(interval, torch.empty_like(weight).uniform_(-0.5, 0.5, generator=generator))
        state["dithered"] = True


@torch.no_grad()
def _decay(optimizer: Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        stepped = [weight for weight in group["params"] if weight.grad is not None]
        if stepped:
            group["decay_due"] += group["lr"] * group["decay_rate"]
        if group["decay_due"] < LEAST_DECAY:
            continue
        for weight in stepped:
            remainder = optimizer.state[weight][REMAINDER]
            (weight if remainder is None else remainder).sub_(weight, alpha=group["decay_due"])
        group["decay_due"] = 0.0


def _from_torch(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """The state that torch's own optimiser has saved, as optimi's. optimi corrects the bias of Adam's moments."""
    if "kahan_sum" in saved["param_groups"][0]:
        return saved
    groups, states = [], {}
    for group, old in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group = {**group, "kahan_sum": True}
        group.update({name: old[name] for name in ("lr", "initial_lr") if name in old})
        for weight, number in zip(group["params"], old["params"], strict=True):
            if "exp_avg" not in (state := saved["state"].get(number, {})):
                continue
            step = int(state["step"])
            group.update(setup=True, step=torch.tensor(step, dtype=torch.int32))
            states[number] = {
                "exp_avg": state["exp_avg"] / (1 - group["beta1"] ** step),
                "exp_avg_sq": state["exp_avg_sq"] / (1 - group["beta2"] ** step),
                REMAINDER: torch.zeros_like(weight) if weight.dtype == torch.bfloat16 else None,
            }
        groups.append({**group, "params": old["params"]})
    return {"state": states, "param_groups": groups}
