"""How many workers load the rows, and the warning when they are too few."""

from types import SimpleNamespace

import pytest
import torch

from swift_ext.modeling import devices
from swift_ext.training import loader_workers, throughput

CARD = torch.device("cuda")


@pytest.mark.parametrize(
    ("seconds", "cores", "processes", "free_gb", "workers"),
    [(0.07, 64, 1, 500, 1), (2.4, 64, 1, 500, 12), (2.4, 64, 8, 500, 7), (2.4, 64, 1, 9, 4), (2.4, 2, 1, 500, 1)],
    ids=["a page", "a clip", "few cores each", "little memory", "two cores"],
)
def test_the_count_follows_the_rows_and_the_machine(monkeypatch, seconds, cores, processes, free_gb, workers):
    """An 8B on a card of 400 TFLOP/s takes 0.32 seconds over these 4,000 tokens."""
    monkeypatch.setattr(loader_workers, "_load_samples", lambda _: (seconds, 4000, 25e6))
    monkeypatch.setattr(loader_workers, "_flops_per_token", lambda _: 32e9)
    monkeypatch.setattr(devices, "matmul_rate", lambda _: 400e12)
    monkeypatch.setattr(devices, "usable_cores", lambda: cores)
    monkeypatch.setattr(devices, "free_memory", lambda *_: free_gb * 1e9)
    assert loader_workers.size_workers(None, None, CARD, processes) == workers


@pytest.mark.parametrize(("first", "later", "warnings"), [(1, 1, 1), (60, 0, 0), (0, 0.3, 0)])
def test_waiting_is_named_once_and_an_epochs_first_batch_does_not_count(monkeypatch, first, later, warnings):
    clock, said = SimpleNamespace(now=0), []
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(throughput.logger, "warning", lambda message, *values: said.append(message % values))
    args = SimpleNamespace(local_process_index=0, dataloader_num_workers=2)
    timer = throughput.Throughput(SimpleNamespace(patches=0, padding=0))
    for _ in range(2):
        timer.on_epoch_begin(args)
        for wait in [first, *[later] * 60]:
            clock.now += wait
            timer.on_step_begin(args)
            clock.now += 4
            timer.on_step_end(args)
    assert len(said) == warnings
    assert all("for 20% of its time, with 2 loader workers" in each for each in said)
