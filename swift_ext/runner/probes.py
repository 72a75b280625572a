"""What the self-check computes: a small pack through the job's own decoder, and single operators on random inputs."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, product

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from swift_ext.families.spec import Preparer
from swift_ext.geometry.plan import IGNORE, RowPlan
from swift_ext.geometry.segments import ancestry, prefix_tree, separate
from swift_ext.modeling.attention import CuSeqLens, attend
from swift_ext.modeling.costs.sizes import TowerSizes
from swift_ext.modeling.devices import ATTENTION_KERNEL, SCAN_KERNEL, Switch
from swift_ext.modeling.loss import Scoring
from swift_ext.modeling.model import GenerativeModel, VisionLanguageModel
from swift_ext.modeling.scan import plain_scan, scan
from swift_ext.modeling.speedups.speedup import LayerSpeedup, Speedup
from swift_ext.runner.collate import Batch, LoadedRow, Way, collate, on_device, unshared
from swift_ext.runner.self_check import Distance, Probe, Reading, Switchable
from swift_ext.swapping import swapped

TREES = ((70, (23, 17)), (37, (19, 13)))
"""The tokens of each prefix, and of the replies that continue it. The first is longer than a chunk of the scan."""
DECODER_LIMITS = Distance(0.08, 0.2)
"""In 16 bits. `python -m experiments self_check` measures how far rounding and each known fault are from them."""
OPERATOR_LIMITS = Distance(0.012, 0.025)
SCAN_LIMITS = Distance(0.03, 0.06)
"""The scan's kernel rounds its state to 16 bits after each chunk."""
FLOAT32_SHARE = 0.25
"""Of those limits. A card may multiply float32 matrices with the 10 bits of float16."""
MOST_WATCHED = 2**27
"""The weights whose gradients are compared: all of a usual LoRA, or the first of a decoder that learns in full."""
TEXT = """The harbour lies on the east side of the island, where the hills keep off the wind. Every morning the boats
go out before it is light, and by noon they are back with whatever the sea has given them. The market opens at one.
People come from the villages with baskets, argue about the price, and leave with more than they meant to buy. In winter
the ferry runs only twice a week, so the shop keeps flour, oil and candles for a month. The school has two rooms and one
teacher, who also repairs the clock in the church tower. What colour is the lighthouse? It is white, with a red band
below the lamp. How many steps lead to the top? There are ninety, and the last ten are made of iron. Visitors who climb
them can see the mainland on a clear day, a thin grey line between the water and the sky. Most of them stay for one
night, eat fish at the inn, and promise to return in the spring, when the cliffs are covered with birds."""

Operator = Callable[[Sequence[Tensor], CuSeqLens], Tensor]
"""From tensors of `[tokens, ...]` to one."""


@dataclass(frozen=True)
class Layouts:
    """Whether a job packs its rows and shares their prefixes."""

    packing: Switch
    sharing: Switch

    @classmethod
    def of(cls, packs: bool, shares: bool) -> Layouts:
        return cls(Switch("Packing", packs), Switch("Sharing prefixes", packs and shares))

    @property
    def way(self) -> Way:
        if not self.packing.is_on:
            return "padded"
        return "shared" if self.sharing.is_on else "packed"


@dataclass(frozen=True)
class Probes:
    """Makes the probes of one model. `dtype` is what it computes in, within `autocast`."""

    model: VisionLanguageModel
    layouts: Layouts
    device: torch.device
    dtype: torch.dtype
    autocast: Callable[[], AbstractContextManager]

    def of_operators(self) -> Iterator[Probe]:
        """Attention and the scan. They call no module, so a sharded model needs no care."""
        # The configurations of other models differ too much to be read, so they get usual sizes.
        heads, key_heads, size = 8, 2, 128
        if not self.model.runs_own_forward:
            config = self.model.get_decoder().config
            heads, key_heads = config.num_attention_heads, config.num_key_value_heads
            size = getattr(config, "head_dim", None) or config.hidden_size // heads
        key, kernel = (key_heads, size), self.model.get_decoder().config._attn_implementation or "sdpa"
        if self.layouts.packing.is_on:
            causal = isinstance(self.model, GenerativeModel)
            yield self._attention("the decoder's attention", [(heads, size), key, key], kernel, causal, self.layouts)
        if self.model.runs_own_forward:
            return
        tower = TowerSizes.of(self.model.tower)
        shapes = [(tower.heads, tower.width // tower.heads)] * 3
        yield self._attention("the tower's attention", shapes, kernel, False, None)
        for layer in self.model.get_decoder().layers:
            if hasattr(layer, "linear_attn"):
                yield self._scan(layer.linear_attn)
                break

    def of_layer_operators(self, speedup: LayerSpeedup) -> Probe:
        """The operators of a speed-up alone, for a model whose own modules cannot be called."""

        def read() -> Reading:
            torch.default_generator.manual_seed(0)
            hidden = self._random((speedup.decoder.config.hidden_size,)).requires_grad_()
            with self.autocast():
                return _reading(speedup.exercise(hidden), [hidden])

        return Probe("a layer's arithmetic", read, read, [speedup], self._limits(OPERATOR_LIMITS))

    def of_decoder(self, preparer: Preparer, rows: Sequence[LoadedRow], speedups: Sequence[Speedup]) -> Probe:
        """The `rows` as one batch, against each alone."""

        def read(batches: Sequence[Sequence[LoadedRow]], packed: bool) -> Reading:
            with _as_in_training(self.model), _stand_ins(self.model) as watched:
                states = [self._step(preparer, batch, packed) for batch in batches]
            gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in watched]
            return Reading(torch.cat(states), gradients)

        def fast() -> Reading:
            way = self.layouts.way
            return read([rows if way == "shared" else unshared(rows)], packed=way != "padded")

        plain = partial(read, [[row] for row in unshared(rows)], packed=False)
        switches: list[Switchable] = [self.layouts.packing, self.layouts.sharing, ATTENTION_KERNEL, SCAN_KERNEL]
        return Probe("the decoder", plain, fast, [*switches, *speedups], self._limits(DECODER_LIMITS))

    def _step(self, preparer: Preparer, rows: Sequence[LoadedRow], packed: bool) -> Tensor:
        """One forward and backward pass. Returns the states that the head reads, or else the rows' embeddings."""
        batch: Batch = {**on_device(collate(rows, preparer, 0, packed=packed), self.device), "labels": None}
        taken: list[Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(self.autocast())
            if self.model.runs_own_forward and not packed:
                stack.enter_context(swapped(self.model, "verdict", replace(self.model.verdict, holds="padded")))
            # `forward` goes past the template's hook, which would wait for other ranks.
            if isinstance(self.model, GenerativeModel):
                head = self.model.get_output_embeddings()
                stack.enter_context(head.register_forward_pre_hook(lambda _, arguments: taken.append(arguments[0])))
                loss = -self.model.forward(**batch, scoring=Scoring()).logps.sum()
            else:
                taken.append(self.model.forward(**batch).last_hidden_state)
                loss = taken[0][:, ::2].sum()
        loss.backward()
        return taken[-1].detach()

    def _attention(
        self, name: str, shapes: Sequence[tuple[int, int]], kernel: str, causal: bool, layouts: Layouts | None
    ) -> Probe:
        def ours(inputs: Sequence[Tensor], segments: CuSeqLens) -> Tensor:
            query, key, value = (each.transpose(0, 1)[None] for each in inputs)
            return attend(query, key, value, segments, kernel, query.shape[-1] ** -0.5, 0.0)[0]

        def alone(inputs: Sequence[Tensor]) -> Tensor:
            query, key, value = (each.transpose(0, 1) for each in inputs)
            return F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True).transpose(0, 1)

        inputs = [self._random(shape, seed) for seed, shape in enumerate(shapes)]
        return self._over_rows(name, inputs, ours, alone, causal, layouts, ATTENTION_KERNEL, OPERATOR_LIMITS)

    def _scan(self, layer: Qwen3_5GatedDeltaNet) -> Probe:
        def alone(inputs: Sequence[Tensor]) -> Tensor:
            return plain_scan(*(each[None] for each in inputs), use_qk_l2norm_in_kernel=True)[0][0]

        heads = layer.num_v_heads
        shapes = [(heads, layer.head_k_dim), (heads, layer.head_k_dim), (heads, layer.head_v_dim), (heads,), (heads,)]
        *vectors, decay, beta = (self._random(shape, seed) for seed, shape in enumerate(shapes))
        # With this decay a state lasts for dozens of tokens, so a wrong prefix shows.
        inputs = [*vectors, -0.03 * decay.float().abs(), beta.sigmoid()]
        return self._over_rows("linear attention", inputs, scan, alone, True, self.layouts, SCAN_KERNEL, SCAN_LIMITS)

    def _over_rows(
        self,
        name: str,
        inputs: Sequence[Tensor],
        ours: Operator,
        alone: Callable[[Sequence[Tensor]], Tensor],
        causal: bool,
        layouts: Layouts | None,
        kernel: Switch,
        limits: Distance,
    ) -> Probe:
        """An operator over the prefix trees, against each row `alone` in float32. Without `layouts` it always packs."""
        segments, last_segments = prefix_tree(*zip(*_row_sizes(), strict=True))
        places = torch.arange(len(inputs[0]), device=self.device).split([each.length for each in segments])
        rows = [torch.cat([places[index] for index in ancestry(segments, last)]) for last in last_segments]

        def plain() -> Reading:
            leaves = [each.detach().float().requires_grad_() for each in inputs]
            return _reading(torch.cat([alone([each[row] for each in leaves]) for row in rows]), leaves)

        def side_by_side(leaves: Sequence[Tensor], chosen: Sequence[Tensor]) -> Tensor:
            slots = torch.cat(list(chosen))
            return ours([each[slots] for each in leaves], CuSeqLens(separate(map(len, chosen)), causal))

        def fast() -> Reading:
            leaves, way = [each.detach().requires_grad_() for each in inputs], layouts.way if layouts else "packed"
            with self.autocast():
                if way == "shared":
                    output = ours(leaves, CuSeqLens(segments, causal))[torch.cat(rows)]
                elif way == "packed":
                    output = side_by_side(leaves, rows)
                else:
                    output = torch.cat([side_by_side(leaves, [row]) for row in rows])
            return _reading(output, leaves)

        switches = [layouts.packing, layouts.sharing, kernel] if layouts else [kernel]
        return Probe(name, plain, fast, switches, self._limits(limits))

    def _random(self, shape: tuple[int, ...], seed: int = 0) -> Tensor:
        tokens = sum(length - shared for length, shared in _row_sizes())
        return torch.randn(tokens, *shape, generator=torch.Generator().manual_seed(seed)).to(self.device, self.dtype)

    def _limits(self, limits: Distance) -> Distance:
        return limits if self.dtype.itemsize == 2 else Distance(*(FLOAT32_SHARE * each for each in limits))


def text_rows(tokenizer: PreTrainedTokenizerBase, seed: int = 0) -> list[LoadedRow]:
    """Rows that form `TREES`, with a loss on their replies."""
    words = tokenizer.encode(" ".join(TEXT.split()), add_special_tokens=False)
    stream = islice(cycle(words), random.Random(seed).randrange(len(words)) if seed else 0, None)
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    rows = []
    for length, replies in TREES:
        prefix = [*start, *islice(stream, length - len(start))]
        for place, count in enumerate(replies):
            reply = list(islice(stream, count))
            rows.append(LoadedRow(RowPlan(prefix + reply, [IGNORE] * length + reply), [], length if place else 0))
    return rows


def _row_sizes() -> Iterator[tuple[int, int]]:
    """Each row's length, and how much of it the row before has too."""
    for length, replies in TREES:
        for place, count in enumerate(replies):
            yield length + count, length if place else 0


def _reading(output: Tensor, leaves: Sequence[Tensor]) -> Reading:
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(len(leaves) + 1))
    output.backward(weights.to(output))
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in leaves]
    return Reading(output.detach().flatten(1), gradients)


@contextmanager
def _as_in_training(model: VisionLanguageModel) -> Iterator[None]:
    """The decoder checkpoints and fuses, and nothing draws random numbers or updates its statistics."""
    training = set(model.get_decoder().modules()) - set(model.get_input_embeddings().modules())
    with ExitStack() as stack:
        # Rows alone take transformers' own convolution, whose advice to install a kernel is of no use to training.
        stack.enter_context(swapped(logging.getLogger("transformers.integrations.hub_kernels"), "disabled", True))
        for module in model.modules():
            stack.enter_context(swapped(module, "training", module in training and not isinstance(module, nn.Dropout)))
        for module, name in product(training, ("dropout", "attention_dropout")):
            if isinstance(vars(module).get(name), float):
                stack.enter_context(swapped(module, name, 0.0))
        yield


@contextmanager
def _stand_ins(model: VisionLanguageModel) -> Iterator[list[Tensor]]:
    """Replaces each learning weight by a view of it, so that no gradient reaches it or the hooks of DDP and ZeRO.

    Yields the views that take a gradient. A vector always does, or its fused norm would be compiled once more.
    """
    in_layers = [module for module in model.get_decoder().modules() if not isinstance(module, nn.Embedding)]
    weights = [weight for module in in_layers for weight in module.parameters(recurse=False)]
    chosen, room = set(), MOST_WATCHED
    for weight in (each for each in weights if each.requires_grad):
        room -= weight.numel()
        if room >= 0 or weight.ndim == 1:
            chosen.add(weight)
    chosen = chosen or {next(each for each in weights if each.ndim == 1 and each.is_floating_point())}
    watched: list[Tensor] = []
    with ExitStack() as stack:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.requires_grad or weight in chosen:
                    view = nn.Parameter(weight.detach(), requires_grad=weight in chosen)
                    stack.callback(setattr, module, name, weight)
                    setattr(module, name, view)
                    watched += [view] * view.requires_grad
        yield watched
