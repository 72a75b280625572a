"""Tiles, offloaded inputs, kept attention and spared frozen layers give the plain path's gradients, for less."""

import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from swift_ext.geometry.load import Load
from swift_ext.modeling.costs.sizes import ModelSizes
from swift_ext.modeling.speedups import kept_attention, saved_activations
from swift_ext.modeling.speedups.frozen_layers import FrozenLayers, frozen_layers
from swift_ext.modeling.speedups.saved_activations import Choice, SavedActivations
from tests.fidelity.test_fast_paths import fast_loss, lean_layers
from tests.fidelity.test_layer_speedups import DECODERS, Job
from tests.support import ANSWERING, QWEN, assert_same, chat, collate, gradients, mixed_rows
from tests.varlen import varlen_on_any_device

KINDS = [("lora", True), ("lora", False), ("full", True), ("full", False)]


def relieve(job, tiles=3, offloads=True, attention=True):
    layers = len(job.decoder.layers)
    choice = Choice(["input"] * layers, layers * attention, layers * offloads, tiles)
    saved = SavedActivations(job.decoder, lambda _: choice)
    assert saved.switch_on() == ""
    return saved


def counted(job):
    with FlopCounterMode(display=False) as counter:
        result = job.step()
    return result, counter.get_total_flops()


@pytest.mark.parametrize(("tuning", "reentrant"), KINDS)
@pytest.mark.parametrize("family", DECODERS)
def test_the_gradients_are_the_same_and_each_weight_gets_one(family, tuning, reentrant):
    job, arrived, widths = Job(family, tuning, reentrant), [], []
    expected = job.step()
    lean_layers(job.decoder)
    _, flops = counted(job)
    relieve(job)
    learning = [each for each in job.decoder.layers.parameters() if each.requires_grad]
    for weight in learning:
        weight.register_post_accumulate_grad_hook(lambda weight: arrived.append(id(weight)))
    job.decoder.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: widths.append(len(inputs[0])))
    found, tiled_flops = counted(job)
    assert_same(found, expected)
    assert sorted(arrived) == sorted(map(id, learning))
    assert max(widths) == -(-job.batch["input_ids"].numel() // 3)
    assert tiled_flops <= 1.01 * flops


@pytest.mark.parametrize("reentrant", [True, False])
def test_more_tiles_than_tokens_and_two_passes_before_one_backward(reentrant):
    """Under DeepSpeed, a rank with a short row takes as many tiles as the one with the longest."""
    job = Job("keye_vl", reentrant=reentrant, rows=[chat("A?", "B")])
    batches = job.batch, collate(job.template, mixed_rows()[:2])

    def step():
        return gradients(job.model, sum(fast_loss(job.model, job.template, batch)[0] for batch in batches))

    expected = step()
    relieve(job, tiles=job.batch["input_ids"].numel() + 2)
    assert_same(step(), expected)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_tiles_are_recomputed_with_their_own_dropout_and_autocast(reentrant, dtype):
    job = Job("keye_vl", reentrant=reentrant, dropout=0.5)
    layer, seen = job.decoder.layers[0], []
    relieve(job)
    layer.mlp.up_proj.register_forward_hook(lambda _, __, output: seen.append(output.detach()))
    with torch.autocast("cpu", dtype) if dtype else nullcontext():
        loss = job.loss()
    state = torch.get_rng_state()
    loss.backward()
    assert len(seen) == 6 and seen[0].dtype == (dtype or torch.float32)
    assert_same(seen[3:], seen[:3], 0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("offloads", [True, False])
def test_nothing_else_keeps_an_offloaded_input_on_the_device(monkeypatch, reentrant, offloads):
    """A copy stands in for the host, which on a CPU is the device."""
    job, inputs = Job(QWEN[1], reentrant=reentrant), []
    expected = job.step()
    copying = partial(torch.autograd.graph.saved_tensors_hooks, lambda each: each.detach().clone(), lambda each: each)
    monkeypatch.setattr(saved_activations, "save_on_cpu", copying)
    relieve(job, offloads=offloads)
    job.decoder.layers[-1].register_forward_pre_hook(
        lambda _, own: inputs.append(weakref.ref(own[0].untyped_storage()))
    )
    loss = job.loss()
    assert (inputs[0]() is None) == offloads
    assert_same((loss, gradients(job.model, loss)), expected)


def test_a_pass_that_fails_between_tiles_leaves_nothing_for_the_next():
    job = Job("keye_vl")
    expected = job.step()
    relieve(job)
    outputs = []

    def fail(_):
        raise torch.OutOfMemoryError

    def watch(_, __, output):
        if output.requires_grad and not outputs:
            outputs.append(output.register_hook(fail))

    job.decoder.layers[-1].mlp.register_forward_hook(watch)
    with pytest.raises(torch.OutOfMemoryError):
        job.loss().backward()
    job.model.zero_grad()
    assert_same(job.step(), expected)


@pytest.mark.parametrize("layout", ["by segment", "one launch", "padded"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_kept_attention_runs_once(layout, reentrant):
    job = Job(QWEN[1], reentrant=reentrant, rows=[chat("Say it.", "A reply. " * count) for count in (20, 9)])
    if layout == "padded":
        job.template.padding_free = False
        job.batch = collate(job.template, [chat("Say it.", "A reply. " * count) for count in (20, 9)])

    def step():
        with varlen_on_any_device() if layout == "one launch" else nullcontext(), Counting() as kernels:
            return job.step(), kernels.count

    expected, twice = step()
    relieve(job, tiles=1, offloads=False)
    found, once = step()
    assert_same(found, expected, 0)
    assert twice == 2 * once > 0


class Counting(torch.utils._python_dispatch.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.name() in kept_attention.KERNELS
        return function(*args, **(kwargs or {}))


def test_torchs_kernels_have_the_names_and_arguments_that_are_kept():
    for name in (each.removeprefix("aten::") for each in kept_attention.KERNELS if each.startswith("aten::")):
        assert "log" in getattr(torch.ops.aten, name).default._schema.returns[1].name.replace("lse", "log")
    arguments = torch.ops.aten._scaled_dot_product_efficient_attention.default._schema.arguments
    assert arguments[4].name == "compute_log_sumexp"


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("family", DECODERS)
def test_no_backward_pass_runs_below_the_first_layer_that_learns(family, reentrant):
    job = Job(family, reentrant=reentrant)
    job.decoder.layers[:-1].requires_grad_(False)
    (expected, flops), calls = counted(job), []
    FrozenLayers(job.base).switch_on()
    job.decoder.layers[0].register_forward_hook(lambda _, __, output: calls.append(output.grad_fn))
    found, fewer = counted(job)
    assert_same(found, expected, 0)
    assert calls == [None] and fewer < 0.85 * flops
    assert all(layer.gradient_checkpointing for layer in job.decoder.layers)
    relieve(job)
    assert_same(job.step(), expected)


@pytest.mark.parametrize("part", ["embeddings", "tower", "projector"])
def test_it_does_run_if_anything_before_them_learns(part):
    job = Job(QWEN[1])
    job.decoder.layers[:-1].requires_grad_(False)
    assert frozen_layers(job.base) == len(job.decoder.layers) - 1
    parts = {"embeddings": job.base.get_input_embeddings(), "tower": job.base.tower.blocks[0]}
    parts.get(part, job.base.projectors[-1]).requires_grad_()
    expected = job.step()
    FrozenLayers(job.base).switch_on()
    assert_same(job.step(), expected, 0)


def test_the_model_counts_no_backward_flops_for_frozen_layers():
    job = Job("keye_vl", rows=[chat("Say it.", "A long reply. " * 20)])
    job.base.gradient_checkpointing_disable()
    job.decoder.layers[0].requires_grad_(False)
    FrozenLayers(job.base).switch_on()
    load = Load(tokens=job.batch["input_ids"].numel(), supervised=len(job.batch["targets"]["ids"]))
    with FlopCounterMode(display=False) as counter:
        job.step()
    products = sum(count for name, count in counter.get_flop_counts()["Global"].items() if "attention" not in str(name))
    assert ModelSizes.of(job.base, 4).flops(load) == pytest.approx(products, rel=0.02)


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_a_tower_in_parts_gives_the_same_gradients(family):
    job, calls = Job(family, "full", reentrant=False, rows=mixed_rows(family)), []
    stage, expected = job.base.vision_stage, job.step()
    whole, stage.most_patches = stage.call_tower, 1
    stage.call_tower = lambda *arguments: calls.append(1) or whole(*arguments)
    assert_same(job.step(), expected)
    grids = [grid for item in job.batch["media"].items for grid in item.span.media.grids]
    assert 2 < len(calls) <= sum(grid.frames for grid in grids)
