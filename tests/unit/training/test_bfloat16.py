"""bfloat16 weights follow float32 ones, also across a resume from either kind of optimiser."""

import copy

import pytest
import torch

from swift_ext.errors import SetupError
from swift_ext.training.bfloat16 import compensated, refuse_compensated_state, rounds_updates_away

START = (0.02 * torch.randn(4000, generator=torch.Generator().manual_seed(0))).bfloat16()
ADAMW = {"lr": 1e-5, "betas": (0.9, 0.95), "weight_decay": 0.1}


def optimizer_of(dtype, kind=torch.optim.AdamW, **options):
    return kind([torch.nn.Parameter(START.to(dtype, copy=True))], **options)


def moved(optimizer, steps, scale=1.0):
    """How far the weights are from the start after `steps`, whose gradients do not depend on them."""
    (weight,) = optimizer.param_groups[0]["params"]
    for step in steps:
        noise = torch.randn(len(START), generator=torch.Generator().manual_seed(step))
        weight.grad = (scale * (noise + 1)).to(weight.dtype)
        optimizer.step()
    return weight.detach().float() - START.float()


@pytest.mark.parametrize(("kind", "options"), [(torch.optim.AdamW, ADAMW), (torch.optim.SGD, {"lr": 1e-5})])
def test_small_updates_add_up_as_in_float32(kind, options):
    exact = moved(optimizer_of(torch.float32, kind, **options), range(200))
    plain = optimizer_of(torch.bfloat16, kind, **options)
    ours = compensated(optimizer_of(torch.bfloat16, kind, **options))
    assert rounds_updates_away(plain) and not rounds_updates_away(ours)
    assert not rounds_updates_away(optimizer_of(torch.float32, kind, **options))
    assert moved(plain, range(200)).mean() / exact.mean() < 0.5
    found = moved(ours, range(200))
    assert found.mean().item() == pytest.approx(exact.mean().item(), rel=0.01)
    assert (found - exact).abs().max() <= START.abs().max() * 2**-7


def test_even_the_first_steps_move_the_weights_by_the_right_mean():
    exact = moved(optimizer_of(torch.float32, **ADAMW), range(4))
    found = moved(compensated(optimizer_of(torch.bfloat16, **ADAMW)), range(4))
    assert found.mean().item() == pytest.approx(exact.mean().item(), rel=0.15)


def test_weight_decay_is_not_rounded_away():
    options = {**ADAMW, "lr": 1e-3}
    exact = moved(optimizer_of(torch.float32, **options), range(500), scale=0)
    found = moved(compensated(optimizer_of(torch.bfloat16, **options)), range(500), scale=0)
    assert found.abs().mean().item() == pytest.approx(exact.abs().mean().item(), rel=0.03)


def test_a_state_that_torchs_adamw_saved_goes_on():
    options = {**ADAMW, "lr": 1e-3}
    exact = optimizer_of(torch.float32, **options)
    moved(exact, range(3))
    resumed = compensated(optimizer_of(torch.bfloat16, **options))
    resumed.load_state_dict(copy.deepcopy(exact.state_dict()))
    before = moved(exact, [])
    # Gradients of another size show whether the moments came along.
    wanted = moved(exact, range(3, 8), scale=0.1) - before
    assert moved(resumed, range(3, 8), scale=0.1).mean().item() == pytest.approx(wanted.mean().item(), rel=0.02)


def test_float32_cannot_go_on_from_a_compensated_state():
    saved = compensated(optimizer_of(torch.bfloat16, **ADAMW)).state_dict()
    plain = optimizer_of(torch.float32, **ADAMW)
    plain.register_load_state_dict_pre_hook(refuse_compensated_state)
    with pytest.raises(SetupError, match="--torch_dtype bfloat16"):
        plain.load_state_dict(saved)


def test_another_optimiser_is_refused():
    with pytest.raises(SetupError, match=r"RMSprop would round .* --torch_dtype float32"):
        compensated(optimizer_of(torch.bfloat16, torch.optim.RMSprop))
