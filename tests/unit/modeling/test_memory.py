"""The choice of what to keep, and the memory that is free for it."""

import resource
from dataclasses import replace

import psutil
import torch
from hypothesis import given
from hypothesis import strategies as st

from swift_ext.geometry.load import Load
from swift_ext.geometry.segments import separate
from swift_ext.modeling import devices
from swift_ext.modeling.costs.memory import MemoryModel, MemorySettings
from swift_ext.modeling.costs.sizes import Layer, ModelSizes, TowerSizes, Weights
from swift_ext.modeling.speedups.memory_guard import MemoryGuard
from swift_ext.modeling.speedups.saved_activations import Choice

LAYER = Layer(193 * 10**6, 12 * 10**5, 12288, 32, 4096, 1024, 5120, 0, 34816, 36864, 0)
TOWER = TowerSizes(Weights(411 * 10**6, 0), 27, 27, 1152, 4304, 16, 588)
LORA, HEAD = 44 * 10**6, Weights(622 * 10**6, 0)
SHAPE = ModelSizes(
    Weights(87 * 10**8, LORA), 4096, (LAYER,) * 36, Weights(7 * 10**9, LORA), 151936, HEAD, TOWER, HEAD, 4
)
CPU = torch.device("cpu")


@given(st.integers(1, 20000), st.integers(0, 80), st.booleans())
def test_a_choice_stays_in_its_budget_and_takes_what_spares_most_first(tokens, gigabytes, fused):
    budget, load = MemoryModel(SHAPE, MemorySettings(2, 2, 4, 8, fused_layers=fused)), Load.of(separate([tokens]))
    choice, attention = budget.choose(load, gigabytes * 1e9), 36 * (tokens >= 4096)
    assert budget.saved(load, choice) <= gigabytes * 1e9
    assert not {"input", "everything"} <= set(choice.policies)
    assert "input" not in choice.policies or budget.saved(load, Choice(["matmuls"] * 36, attention)) > gigabytes * 1e9
    assert choice.attention == attention or set(choice.policies) == {"input"}


@given(st.integers(1, 300_000), st.integers(20, 140), st.integers(0, 100))
def test_only_a_batch_that_would_not_fit_is_relieved_and_never_past_the_hosts_room(tokens, card, host):
    model, load = MemoryModel(SHAPE, MemorySettings(2, 2, 4, 8)), Load.of(separate([tokens])).at_worst(4)
    choice = model.relieved(load, card * 1e9, host * 1e9)
    assert choice.is_relieved == (1.05 * model.peak(load).total > card * 1e9)
    assert model.on_host(load, choice) <= host * 1e9
    if choice.offloaded and tokens < 4096:
        assert 1.05 * model.peak(load, replace(choice, offloaded=0)).total > card * 1e9
    richer = model.affordable(load, card * 1e9 - model.state().weights, choice)
    assert richer == choice or model.peak(load, richer).total < card * 1e9


@given(st.integers(1, 40000), st.integers(1, 70), st.booleans())
def test_auto_overfills_no_device_that_holds_the_job_at_zero(tokens, free_gigabytes, fused):
    budget, load = (
        MemoryModel(SHAPE, MemorySettings(2, 2, 4, 8, fused_layers=fused)),
        Load.of(separate([tokens])).at_worst(4),
    )
    at_zero, free = budget.peak(load), free_gigabytes * 1e9
    chosen = budget.peak(load, budget.choose(load, budget.room(load, free)))
    assert chosen.total - chosen.weights <= max(0.85 * free, at_zero.total - at_zero.weights)


def test_a_cpus_free_memory_heeds_limits_and_neighbours(tmp_path, monkeypatch):
    (tmp_path / "limit").write_text("5000\n")
    (tmp_path / "used").write_text("1000\n")
    monkeypatch.setattr(devices, "CONTAINER_MEMORY", [(tmp_path / "limit", tmp_path / "used")])
    assert devices.free_memory(CPU, processes=2) == 2000
    (tmp_path / "limit").write_text("max\n")
    assert devices.free_memory(CPU) > 10**8
    monkeypatch.setattr(resource, "getrlimit", lambda _: (psutil.Process().memory_info().vms + 10**7, -1))
    assert 0 < devices.free_memory(CPU) < 2 * 10**7


def test_the_guard_goes_by_the_layers_that_it_sees(monkeypatch):
    """Each layer takes 10 of a card's 100, though 1 was predicted."""
    used, guard = [20], MemoryGuard()
    monkeypatch.setattr(devices, "used_memory", lambda _: used[0])
    monkeypatch.setattr(devices, "free_memory", lambda *_: 100 - used[0])
    for later_bytes, peak in ((0, 60), (20, 40)):
        used[0] = 20
        guard.begin(1, later_bytes)
        for _ in range(36):
            used[0] += 0 if guard.is_near_ceiling(CPU) else 10
        assert used[0] == peak
