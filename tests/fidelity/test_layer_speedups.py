"""Saved activations and fused layers give the plain path's gradients, and the model of memory counts what they hold."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from swift_ext.geometry.load import Load
from swift_ext.modeling.costs.memory import MemoryModel, MemorySettings
from swift_ext.modeling.costs.sizes import ModelSizes
from swift_ext.modeling.speedups import fused_layers
from swift_ext.modeling.speedups.fused_layers import FusedLayers
from swift_ext.modeling.speedups.saved_activations import POLICIES, Choice, SavedActivations
from tests.fidelity.test_fast_paths import fast_loss, lean_layers, rewritten, shared_batch
from tests.support import QWEN, SMOL, assert_same, chat, collate, gradients, load, mixed_rows, template_for

DECODERS = ["keye_vl", SMOL, *QWEN]
FLOAT32 = MemorySettings(weight_bytes=4, compute_bytes=4, learning_bytes=4, optimiser_bytes=8, on_cpu=True)


class Job:
    """A model in training, and one shared pack for it."""

    def __init__(self, family, tuning="lora", reentrant=True, dropout=0.0, rows=None):
        self.base, processor = load(family)
        self.model, self.decoder = self.base.train(), self.base.get_decoder()
        self.base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        if tuning == "lora":
            inside = self.base.decoder_name.replace(".", r"\.") + r"\.layers\..*_proj(_\w+)?"
            config = LoraConfig(target_modules=inside, lora_dropout=dropout, init_lora_weights=False)
            self.model = get_peft_model(self.base, config)
        self.template = template_for(processor, padding_free=True)
        self.batch = collate(self.template, rows) if rows else shared_batch(self.template, mixed_rows(family) * 2)[0]

    def loss(self):
        torch.manual_seed(0)
        return fast_loss(self.model, self.template, self.batch)[0]

    def step(self):
        loss = self.loss()
        return loss, gradients(self.model, loss)


@pytest.mark.parametrize(("tuning", "reentrant"), [("lora", True), ("lora", False), ("full", True), ("full", False)])
@pytest.mark.parametrize("family", DECODERS)
def test_whatever_is_kept_the_gradients_are_the_same_and_each_level_saves_work(family, tuning, reentrant):
    job, chosen, flops = Job(family, tuning, reentrant, dropout=0.2), [], []
    expected, layers = job.step(), len(job.decoder.layers)
    lean_layers(job.decoder)
    saved = SavedActivations(job.decoder, lambda _: Choice(chosen[-1]))
    saved.switch_on()
    for keeps in (*([keep] * layers for keep in POLICIES), list(POLICIES[-layers:])):
        chosen.append(keeps)
        with FlopCounterMode(display=False) as counter:
            assert_same(job.step(), expected)
        flops.append(counter.get_total_flops())
    products = sum(layer.matmuls for layer in ModelSizes.of(job.base, 4).layers)
    assert flops[0] - flops[1] == 2 * 64 * products * job.batch["input_ids"].numel()
    assert flops[0] > flops[3] >= flops[2] and flops[1] >= flops[2]
    saved.switch_off()
    with FlopCounterMode(display=False) as counter:
        assert_same(job.step(), expected)
    assert counter.get_total_flops() == flops[0]


def test_two_passes_before_one_backward_each_get_their_own_products():
    job = Job("keye_vl")
    batches = job.batch, collate(job.template, mixed_rows()[:2])

    def step():
        return gradients(job.model, sum(fast_loss(job.model, job.template, batch)[0] for batch in batches))

    expected = step()
    lean_layers(job.decoder)
    SavedActivations(job.decoder, lambda _: Choice(["matmuls"] * 2)).switch_on()
    assert_same(step(), expected)
    # As a trainer does around generation.
    job.base.gradient_checkpointing_disable()
    job.base.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(step(), expected)


@pytest.fixture
def traced(monkeypatch):
    """Traces and partitions as the compiler does, without writing C++. tests/integration runs the real one."""
    torch.compiler.reset()
    compiled = {}

    def compile_once(function):
        return compiled.setdefault(function, torch.compile(function, dynamic=True, backend="aot_eager"))

    monkeypatch.setattr(fused_layers, "_compiled", compile_once)
    fused_layers._with_fused_rotation.cache_clear()
    yield compiled
    fused_layers._with_fused_rotation.cache_clear()


@pytest.mark.parametrize(
    ("family", "tuning"), [("keye_vl", "lora"), (SMOL, "full"), *((each, "full") for each in QWEN)]
)
def test_fused_layers_give_the_same_gradients_and_touch_no_other_model(traced, family, tuning):
    job, other = Job(family, tuning, reentrant=False), Job(family)
    expected = job.step()
    fused, own_forwards = FusedLayers(job.decoder), rewritten(job.model)
    assert fused.switch_on() == ""
    assert_same(job.step(), expected)
    norm = "_norm_around_one" if family == QWEN[2] else "_norm"
    assert {each.__name__ for each in traced} == {norm, "_swiglu", fused_layers.ROTATION}
    with torch.compiler.set_stance("fail_on_recompile"):
        job.batch = collate(job.template, mixed_rows(family))
        job.step()
        torch.compiler.reset()
        other.step()
        job.model.eval()
        job.loss()
        fused.switch_off()
        job.model.train()
        job.step()
    assert rewritten(job.model) == own_forwards


def test_without_a_compiler_one_line_says_so_and_the_layers_stay_plain(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("/nowhere/c++",))
    monkeypatch.setattr("torch._inductor.config.force_disable_caches", True)
    job = Job("keye_vl")
    expected = job.step()
    obstacle = FusedLayers(job.decoder).switch_on()
    assert "Install a C++ compiler" in obstacle and "\n" not in obstacle
    assert_same(job.step(), expected, 0)


def saved_bytes(job):
    """What autograd keeps of a forward pass through the decoder's layers, without their weights."""
    weights, saved, inside = {each.data_ptr() for each in job.model.parameters()}, {}, []
    job.decoder.layers[0].register_forward_pre_hook(lambda *_: inside.append(True))
    job.decoder.norm.register_forward_pre_hook(lambda *_: inside.clear())

    def pack(tensor):
        storage = tensor.untyped_storage()
        if inside and storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        job.loss()
    return sum(saved.values())


@pytest.mark.parametrize(("tuning", "dropout"), [("lora", 0.0), ("lora", 0.1), ("full", 0.0)])
@pytest.mark.parametrize("family", DECODERS)
def test_the_model_counts_what_a_whole_layer_keeps(family, tuning, dropout):
    job = Job(family, tuning, dropout=dropout, rows=[chat("Say it.", "A long reply. " * count) for count in (20, 9)])
    job.base.gradient_checkpointing_disable()
    lean_layers(job.decoder)
    budget, keeps = MemoryModel(ModelSizes.of(job.base, 4), FLOAT32), Choice(["everything"] * len(job.decoder.layers))
    assert budget.saved(Load.of(job.batch["layout"].segments), keeps) == pytest.approx(saved_bytes(job), rel=0.15)


def test_the_model_counts_the_flops_of_a_step():
    job = Job("keye_vl", rows=[chat("Say it.", "A long reply. " * 20)])
    job.base.gradient_checkpointing_disable()
    targets = len(job.batch["targets"]["ids"])
    # The counter takes causal attention for the whole square, so attention is left out of both.
    load = replace(Load.of(job.batch["layout"].segments), supervised=targets, pairs=0)
    with FlopCounterMode(display=False) as counter:
        job.step()
    products = sum(count for name, count in counter.get_flop_counts()["Global"].items() if "attention" not in str(name))
    assert ModelSizes.of(job.base, 4).flops(load) == pytest.approx(products, rel=0.02)
