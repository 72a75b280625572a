"""The bytes of tensors that a training step holds on one device, and how much its decoder can afford to keep.

Each term counts the tensors that torch saves or has alive at that point. `python -m benchmarks predicted_memory` holds
the sum against measured jobs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from swift_ext.geometry.load import Load
from swift_ext.modeling.costs.shape import Layer, Shape
from swift_ext.modeling.loss import CHUNK_LOGITS
from swift_ext.modeling.speedups.recompute import Keep

FLOAT = 4
ZERO_BUCKET = 2e8
"""The gradients that ms-swift's presets for ZeRO-1 and ZeRO-2 reduce at once."""
ZERO_LIVE_WEIGHTS = 1e9
"""The weights that its preset for ZeRO-3 leaves gathered."""


@dataclass(frozen=True)
class Setup:
    """The settings of a job that decide its memory."""

    weight_bytes: int
    compute_bytes: int
    learning_bytes: int
    """Of a weight that learns. peft keeps adapters in float32."""
    optimiser_bytes: int
    """The optimiser's state for such a weight."""
    quantised_bits: int = 0
    ranks: int = 1
    zero_stage: int | None = None
    """None without DeepSpeed. FSDP counts as stage 3."""
    offloads_optimiser: bool = False
    offloads_weights: bool = False
    accumulation: int = 1
    checkpointing: bool = True
    tower_checkpointing: bool = True
    reference_model: bool = False
    full_logits: bool = False
    lean: bool = True
    fused: bool = False
    eager: bool = False
    on_cpu: bool = False


@dataclass(frozen=True)
class Memory:
    """Bytes by part."""

    weights: float = 0
    gradients: float = 0
    optimiser: float = 0
    decoder: float = 0
    vision: float = 0
    logits: float = 0

    @property
    def total(self) -> float:
        return sum(astuple(self))


@dataclass(frozen=True)
class Budget:
    """The memory of one model under one job's settings."""

    shape: Shape
    setup: Setup

    def peak(self, load: Load, keeps: Sequence[Keep] = ()) -> Memory:
        """The parts at the fullest moment of a step. Without `keeps`, all is recomputed that can be."""
        shape, setup = self.shape, self.setup
        keeps = self._in_force(keeps)
        state = self._state()
        # The first backward pass of a step makes the gradients, unless they live in a wrapper's buckets.
        lasting = setup.accumulation > 1 or setup.ranks > 1 or setup.zero_stage is not None
        early = state if lasting else replace(state, gradients=0)
        stream = setup.weight_bytes * shape.width * load.tokens
        held = 2 * stream + sum(self._kept(load, *each) + stream for each in zip(shape.layers, keeps, strict=True))
        held -= stream * keeps.count("everything")
        whole, last = (self._kept(load, shape.layers[-1], keep) for keep in ("everything", keeps[-1]))
        working = 2 * stream + 2 * setup.compute_bytes * shape.layers[-1].inner * load.tokens
        in_tower, from_tower = self._vision(load)
        moments = (
            replace(state if shape.tower.weights.learning else early, vision=in_tower, decoder=stream),
            replace(early, vision=from_tower, decoder=held + 2 * stream, logits=self._logits(load)),
            replace(early, vision=from_tower, decoder=held + working + whole - last),
            replace(state, vision=from_tower, decoder=3 * stream + working + whole),
        )
        return max(moments, key=lambda memory: memory.total)

    def kept(self, load: Load, keeps: Sequence[Keep]) -> float:
        """What `keeps` holds beyond the layers' inputs."""
        return sum(self._kept(load, *each) for each in zip(self.shape.layers, keeps, strict=True))

    def choose(self, load: Load, allowed: float) -> list[Keep]:
        """The most that fits in `allowed` bytes: products first, since they save most for their size, then layers.

        The last layers go first. The backward pass frees them before it recomputes any other.
        """
        layers = self.shape.layers
        keeps: list[Keep] = ["input"] * len(layers)
        backwards = range(len(layers))[::-1]
        steps: list[tuple[int, Keep]] = [(index, "products") for index in backwards if self._keeps(layers[index])]
        steps += [(index, "everything") for index in backwards]
        for index, keep in steps:
            allowed -= self._kept(load, layers[index], keep) - self._kept(load, layers[index], keeps[index])
            if allowed < 0:
                break
            keeps[index] = keep
        return keeps

    def room(self, load: Load, free: float) -> float:
        """What a batch may keep, if `free` bytes are left once the weights are loaded.

        The margins cover this model's error and the allocator's gaps. Other programs share a CPU's memory too.
        """
        peak = self.peak(load)
        needed = peak.total - peak.weights - peak.gradients + self._state().gradients + self._gathered()
        return max(0, (0.5 if self.setup.on_cpu else 0.8) * (free - 1.25 * needed))

    def _in_force(self, keeps: Sequence[Keep]) -> list[Keep]:
        default: Keep = "input" if self.setup.checkpointing else "everything"
        return list(keeps) if keeps and self.setup.checkpointing else [default] * len(self.shape.layers)

    def _keeps(self, layer: Layer) -> bool:
        return bool(layer.products) and self.setup.lean and not self.setup.quantised_bits

    def _state(self) -> Memory:
        """Weights, gradients and the optimiser's state."""
        shape, setup = self.shape, self.setup
        learning, stage = shape.weights.learning, setup.zero_stage
        weights: float = (shape.weights.total - learning) * setup.weight_bytes + learning * setup.learning_bytes
        if setup.quantised_bits:
            # A 4-bit weight has an eighth of a bit more, for its block's scale.
            saved = setup.weight_bytes - (setup.quantised_bits + 1 / 8) / 8
            weights -= saved * sum(layer.weights for layer in shape.layers)
        weights *= 2 if setup.reference_model else 1
        gradients, optimiser = learning * setup.learning_bytes, learning * setup.optimiser_bytes
        if stage is None:
            # DDP copies the gradients into its buckets.
            return Memory(weights, gradients * min(setup.ranks, 2), optimiser)
        if stage == 3:
            weights = (0 if setup.offloads_weights else weights / setup.ranks) + self._gathered()
        bucket = min(learning, ZERO_BUCKET) * setup.learning_bytes
        if setup.offloads_optimiser:
            return Memory(weights, bucket)
        # Each rank also has float32 copies of its share of the weights and, during the step, of their gradients.
        optimiser += learning * 2 * FLOAT
        return Memory(
            weights, gradients / (setup.ranks if stage > 1 else 1) + bucket, optimiser / (setup.ranks if stage else 1)
        )

    def _gathered(self) -> float:
        sharded = self.setup.zero_stage == 3
        return min(self.shape.weights.total, ZERO_LIVE_WEIGHTS) * self.setup.weight_bytes if sharded else 0

    def _kept(self, load: Load, layer: Layer, keep: Keep) -> float:
        setup, width = self.setup, self.shape.width
        size, casts = setup.compute_bytes, setup.weight_bytes != setup.compute_bytes
        if keep != "everything":
            return size * layer.products * load.tokens if keep == "products" else 0
        # A plain norm saves its input in float32, and if it learns, the normalised values too.
        trains_norms = self.shape.decoder.learning == self.shape.decoder.total
        norm = setup.weight_bytes if setup.fused else FLOAT + setup.weight_bytes * trains_norms
        token = norm * (2 * width + layer.normed) + size * width * (5 if casts else 2)
        token += size * (3 * layer.query + 2 * layer.key + (3 if setup.fused else 4) * layer.inner)
        if layer.recurrent:
            # Counted from what transformers' chunked linear attention saves, much of it in float32.
            token += (12 * FLOAT + 16 * size) * layer.recurrent + 300 * FLOAT * layer.heads
        token += (size + (size if setup.on_cpu else 1)) * layer.dropped
        token += size * layer.adapted if not setup.lean and setup.learning_bytes != size else 0
        total = token * load.tokens + (size * layer.weights if casts else 0)
        # Each continuation has a copy of its prefix's keys and values: on a CPU, one for each query head.
        total += 2 * size * (layer.query if setup.on_cpu or setup.eager else layer.key) * load.repeated
        return total + ((FLOAT + size) * layer.heads * 2 * load.pairs if setup.eager and layer.query else 0)

    def _vision(self, load: Load) -> tuple[float, float]:
        """The most while the tower runs, and what stays while the decoder does."""
        tower, setup = self.shape.tower, self.setup
        size, patches = setup.compute_bytes, load.patches
        # The trainer fetches all of a step's batches at once.
        pixels = tower.pixels * patches * setup.accumulation
        scores = (FLOAT + size) * tower.heads * load.patch_pairs if setup.eager else 0
        layer = size * (10 * tower.width + 2 * tower.inner) * patches + scores
        held = pixels + (3 * size * tower.width * patches if self.shape.projectors.learning else 0)
        normalising = pixels + 3 * FLOAT * tower.pixels * patches
        if not tower.weights.learning:
            passing = size * (4 * tower.width + 2 * tower.inner) * patches + scores
            return max(normalising, pixels + passing), held
        inputs = setup.weight_bytes * tower.width * patches
        held += size * tower.pixels * patches + tower.layers * (inputs if setup.tower_checkpointing else layer)
        return max(normalising, held + layer + size * tower.inner * patches), held

    def _logits(self, load: Load) -> float:
        shape, size = self.shape, self.setup.compute_bytes
        narrow = size if size < FLOAT else 0
        if self.setup.full_logits:
            return load.tokens * shape.vocabulary * (3 * FLOAT + narrow)
        chunk = min(load.supervised * shape.vocabulary, CHUNK_LOGITS["cpu" if self.setup.on_cpu else "accelerator"])
        cast = size * shape.head.total if size != self.setup.weight_bytes else 0
        return chunk * (FLOAT + narrow) + cast + shape.head.learning * self.setup.weight_bytes
