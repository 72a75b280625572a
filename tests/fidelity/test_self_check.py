"""The self-check passes sound fast paths, and switches off the one that a planted fault lies in."""

from contextlib import nullcontext
from functools import cache
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from swift_ext.modeling import devices
from swift_ext.modeling.speedups.fused_lora import FusedLora
from swift_ext.modeling.speedups.saved_activations import SavedActivations, mixed_choice
from swift_ext.modeling.speedups.selective_recompute import SelectiveRecompute
from swift_ext.runner.probes import Layouts, Probes, text_rows
from swift_ext.runner.self_check import self_check
from tests import faults, varlen
from tests.support import EMBED, MOE, QWEN, SMOL, load, template_for

CPU = torch.device("cpu")


@cache
def tuned(family, dtype):
    model, processor = load(family, torch_dtype=dtype)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    torch.manual_seed(0)
    inside = model.decoder_name.replace(".", r"\.") + r"\.layers\..*(q|k|v|o|up|out)_proj"
    get_peft_model(model, LoraConfig(target_modules=inside, lora_dropout=0.3))
    return model.train(), template_for(processor)


def checked(family=SMOL, dtype=torch.float32, sharded=False):
    """What the self-check finds in a job with packing, sharing and lean layers."""
    model, template = tuned(family, dtype)
    decoder, layouts = model.get_decoder(), Layouts.of(packs=True, shares=family != EMBED)
    lean = [FusedLora(decoder), SelectiveRecompute(decoder)]
    speedups = [*lean, SavedActivations(decoder, lambda _: mixed_choice(len(decoder.layers)))]
    autocast = nullcontext if dtype == torch.float32 else lambda: torch.autocast("cpu", dtype)
    probes = Probes(model, layouts, CPU, dtype, autocast)
    chosen = list(probes.of_operators())
    if sharded:
        chosen += map(probes.of_layer_operators, lean)
    else:
        chosen.append(probes.of_decoder(template.preparer, text_rows(template.tokenizer), speedups))
    switches = [layouts.packing, layouts.sharing, devices.ATTENTION_KERNEL, devices.SCAN_KERNEL, *speedups]
    for each in speedups:
        each.switch_on()
    on = [each for each in switches if each.is_on]
    try:
        findings = self_check(chosen, CPU)
        assert {each.name for each in on if not each.is_on} == set(findings.faults)
        return findings
    finally:
        for each in speedups:
            each.switch_off()
        devices.ATTENTION_KERNEL.switch_on()
        devices.SCAN_KERNEL.switch_on()


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(QWEN[2], torch.bfloat16), (SMOL, torch.bfloat16), (MOE[0], torch.float32), (EMBED, torch.float32)],
)
def test_sound_paths_pass_and_nothing_is_touched(family, dtype, caplog):
    model = tuned(family, dtype)[0]
    weights = [(each, each.detach().clone(), each.requires_grad) for each in model.parameters()]
    caplog.clear()
    random_state = torch.get_rng_state()
    findings = checked(family, dtype)
    assert not findings.faults and "WARNING" not in caplog.text
    assert {"the decoder", "the decoder's attention", "the tower's attention"} <= set(findings.distances)
    assert ("linear attention" in findings.distances) == (family == QWEN[2])
    assert torch.equal(torch.get_rng_state(), random_state) and all(each.training for each in model.modules())
    for now, (before, values, learns) in zip(model.parameters(), weights, strict=True):
        assert now is before and torch.equal(now, values) and now.grad is None and now.requires_grad == learns


@pytest.mark.parametrize(("fault", "culprit"), {**faults.IN_ATTENTION, **faults.IN_LAYERS}.items())
def test_each_fault_switches_off_its_own_fast_path(fault, culprit, caplog):
    with fault():
        assert set(checked().faults) == {culprit}
    assert f"{culprit} is off, since the self-check found that with it, the decoder" in caplog.text


@pytest.mark.parametrize(("fault", "culprit"), [*faults.IN_ATTENTION.items(), *faults.IN_LAYERS.items()][1:])
def test_the_operators_alone_show_it_in_bfloat16(fault, culprit):
    with fault():
        assert set(checked(dtype=torch.bfloat16, sharded=True).faults) == {culprit}


def test_a_faulty_kernel_is_blamed_and_not_the_packs():
    def ignores_the_scale(*arguments, sound=varlen.reference):
        return sound(*arguments[:-1], 1.0)

    with varlen.varlen_on_any_device():
        assert not checked().faults
        with mock.patch.object(varlen, "reference", ignores_the_scale):
            assert set(checked().faults) == {devices.ATTENTION_KERNEL.name}


def test_a_scan_kernel_that_refuses_to_run_is_switched_off(caplog):
    refusing = mock.Mock(side_effect=RuntimeError("Triton 3.5 gives wrong gradients on Hopper"))
    with mock.patch.object(devices, "scan_kernel", lambda _: refusing):
        assert set(checked(QWEN[2], torch.bfloat16).faults) == {"flash-linear-attention"}
    assert "linear attention fails (RuntimeError: Triton 3.5" in caplog.text
