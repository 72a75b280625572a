"""The bytes of tensors that a training step holds on one device, and how much its decoder can afford to save.

Each term counts the tensors that torch saves or has alive at that point. `python -m benchmarks predicted_memory` holds
the sum against measured jobs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from swift_ext.geometry.load import Load
from swift_ext.geometry.segments import SCAN_CHUNK
from swift_ext.modeling.costs.sizes import Layer, ModelSizes
from swift_ext.modeling.loss import CHUNK_LOGITS
from swift_ext.modeling.speedups.memory_guard import CEILING, LAYERS_OF_ROOM
from swift_ext.modeling.speedups.saved_activations import CheckpointPolicy

FLOAT = 4
ZERO_BUCKET = 2e8
"""The gradients that ms-swift's presets for ZeRO-1 and ZeRO-2 reduce at once."""
ZERO_LIVE_WEIGHTS = 1e9
"""The weights that its preset for ZeRO-3 leaves gathered."""


@dataclass(frozen=True)
class MemorySettings:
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
    fused_lora: bool = True
    selective_recompute: bool = True
    fused_layers: bool = False
    eager: bool = False
    on_cpu: bool = False
    varlen_kernel: bool = True
    """Whether a GPU's attention takes a whole pack in one call. Otherwise it runs segment by segment."""
    scan_kernel: bool = False
    """Whether linear attention runs on flash-linear-attention."""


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
class MemoryModel:
    """The memory of one model under one job's settings."""

    sizes: ModelSizes
    settings: MemorySettings

    def peak(self, load: Load, policies: Sequence[CheckpointPolicy] = ()) -> Memory:
        """The parts at the fullest moment of a step. Without `policies`, all is recomputed that can be."""
        sizes, settings = self.sizes, self.settings
        policies = self._in_force(policies)
        state = self.state()
        # The first backward pass of a step makes the gradients, unless they live in a wrapper's buckets.
        lasting = settings.accumulation > 1 or settings.ranks > 1 or settings.zero_stage is not None
        early = state if lasting else replace(state, gradients=0)
        stream = settings.weight_bytes * sizes.width * load.tokens
        held = 2 * stream + sum(self._saved(load, *each) + stream for each in zip(sizes.layers, policies, strict=True))
        held -= stream * policies.count("everything")
        whole, last = self.largest_layer(load), self._saved(load, sizes.layers[-1], policies[-1])
        working = 2 * stream + 2 * settings.compute_bytes * sizes.layers[-1].inner * load.tokens
        in_tower, from_tower = self._vision(load)
        moments = (
            replace(state if sizes.tower.weights.learning else early, vision=in_tower, decoder=stream),
            replace(
                early, vision=from_tower, decoder=held + 2 * stream + self._casts(policies), logits=self.logits(load)
            ),
            replace(early, vision=from_tower, decoder=held + working + whole - last),
            replace(state, vision=from_tower, decoder=3 * stream + working + whole),
        )
        return max(moments, key=lambda memory: memory.total)

    def saved(self, load: Load, policies: Sequence[CheckpointPolicy]) -> float:
        """What `policies` holds beyond the layers' inputs."""
        return sum(self._saved(load, *each) for each in zip(self.sizes.layers, policies, strict=True))

    def largest_layer(self, load: Load) -> float:
        """The most that one layer holds while it saves everything, as each does when it is recomputed."""
        return max(self._saved(load, layer, "everything") for layer in set(self.sizes.layers))

    def choose(self, load: Load, allowed: float) -> list[CheckpointPolicy]:
        """The most that fits in `allowed` bytes: matrix multiplications first, which spare most for their size.

        The last layers go first. The backward pass frees them before it recomputes any other.
        """
        layers = self.sizes.layers
        policies: list[CheckpointPolicy] = ["input"] * len(layers)
        backwards = range(len(layers))[::-1]
        steps: list[tuple[int, CheckpointPolicy]] = [
            (index, "matmuls") for index in backwards if self._can_save_matmuls(layers[index])
        ]
        steps += [(index, "everything") for index in backwards]
        for index, policy in steps:
            allowed -= self._saved(load, layers[index], policy) - self._saved(load, layers[index], policies[index])
            if allowed < 0:
                break
            policies[index] = policy
        return policies

    def affordable(self, load: Load, free: float) -> list[CheckpointPolicy]:
        """What `auto` chooses for a batch, whose images and replies the decoder does not see."""
        return self.choose(load, self.room(load.at_worst(self.sizes.patches_per_token), free))

    def guarded(self, load: Load, policies: Sequence[CheckpointPolicy], capacity: float) -> list[CheckpointPolicy]:
        """What `MemoryGuard` leaves of `policies` on a device with `capacity` bytes."""
        stream = self.settings.weight_bytes * self.sizes.width * load.tokens
        reserved = LAYERS_OF_ROOM * self.largest_layer(load) + self.logits(load.at_worst(self.sizes.patches_per_token))
        used = self.state().total + 2 * stream
        left: list[CheckpointPolicy] = []
        for layer, policy in zip(self.sizes.layers, self._in_force(policies), strict=True):
            left.append("input" if used + reserved > CEILING * capacity else policy)
            used += stream + self._saved(load, layer, left[-1])
        return left

    def room(self, load: Load, free: float) -> float:
        """What a batch may save, if `free` bytes are left once the weights are loaded.

        The margins cover this model's error and the allocator's gaps. Other programs share a CPU's memory too.
        """
        peak = self.peak(load)
        needed = peak.total - peak.weights - peak.gradients + self.state().gradients + self._gathered()
        return max(0, (0.5 if self.settings.on_cpu else 0.8) * (free - 1.25 * needed))

    def _in_force(self, policies: Sequence[CheckpointPolicy]) -> list[CheckpointPolicy]:
        default: CheckpointPolicy = "input" if self.settings.checkpointing else "everything"
        return list(policies) if policies and self.settings.checkpointing else [default] * len(self.sizes.layers)

    def _can_save_matmuls(self, layer: Layer) -> bool:
        return bool(layer.matmuls) and self.settings.selective_recompute and not self.settings.quantised_bits

    def state(self) -> Memory:
        """Weights, gradients and the optimiser's state."""
        sizes, settings = self.sizes, self.settings
        learning, stage = sizes.weights.learning, settings.zero_stage
        weights: float = (sizes.weights.total - learning) * settings.weight_bytes + learning * settings.learning_bytes
        if settings.quantised_bits:
            # A 4-bit weight has an eighth of a bit more, for its block's scale.
            saved = settings.weight_bytes - (settings.quantised_bits + 1 / 8) / 8
            weights -= saved * sum(layer.weights for layer in sizes.layers)
        weights *= 2 if settings.reference_model else 1
        gradients, optimiser = learning * settings.learning_bytes, learning * settings.optimiser_bytes
        if stage is None:
            # DDP copies the gradients into its buckets.
            return Memory(weights, gradients * min(settings.ranks, 2), optimiser)
        if stage == 3:
            weights = (0 if settings.offloads_weights else weights / settings.ranks) + self._gathered()
        bucket = min(learning, ZERO_BUCKET) * settings.learning_bytes
        if settings.offloads_optimiser:
            return Memory(weights, bucket)
        # Each rank also has float32 copies of its share of the weights and, during the step, of their gradients.
        optimiser += learning * 2 * FLOAT
        return Memory(
            weights,
            gradients / (settings.ranks if stage > 1 else 1) + bucket,
            optimiser / (settings.ranks if stage else 1),
        )

    def _casts(self, policies: Sequence[CheckpointPolicy]) -> float:
        """Autocast keeps its copy of each learning weight through the forward pass, also in a recomputed layer."""
        if self.settings.weight_bytes == self.settings.compute_bytes:
            return 0
        recomputed = 1 - policies.count("everything") / len(policies)
        return self.settings.compute_bytes * self.sizes.decoder.learning * recomputed

    def _gathered(self) -> float:
        sharded = self.settings.zero_stage == 3
        return min(self.sizes.weights.total, ZERO_LIVE_WEIGHTS) * self.settings.weight_bytes if sharded else 0

    def _saved(self, load: Load, layer: Layer, policy: CheckpointPolicy) -> float:
        settings, width = self.settings, self.sizes.width
        size, casts = settings.compute_bytes, settings.weight_bytes != settings.compute_bytes
        if policy != "everything":
            return size * layer.matmuls * load.tokens if policy == "matmuls" else 0
        # A plain norm saves its input in float32, and if it learns, the normalised values too.
        trains_norms = self.sizes.decoder.learning == self.sizes.decoder.total
        norm = settings.weight_bytes if settings.fused_layers else FLOAT + settings.weight_bytes * trains_norms
        token = norm * (2 * width + layer.normed) + size * width * (5 if casts else 2)
        token += size * (3 * layer.query + 2 * layer.key + (3 if settings.fused_layers else 4) * layer.inner)
        token += (size + (size if settings.on_cpu else 1)) * layer.dropped
        token += size * layer.adapted if not settings.fused_lora and settings.learning_bytes != size else 0
        total = token * load.tokens + (size * layer.weights if casts else 0)
        return total + (self._linear_attention(load, layer) if layer.recurrent else self._attention(load, layer))

    def _attention(self, load: Load, layer: Layer) -> float:
        """What attention saves beyond one query, key and value for each token."""
        settings, size = self.settings, self.settings.compute_bytes
        if settings.varlen_kernel and not settings.on_cpu and not settings.eager:
            # Each continuation has a copy of its prefix's keys and values.
            return 2 * size * layer.key * load.repeated
        # Segment by segment that copy has a head for each query head. On a GPU, so have a segment's own keys.
        copies = 2 * size * layer.query * load.repeated
        if not settings.on_cpu:
            copies += 2 * size * (layer.query - layer.key) * load.tokens
        return copies + ((FLOAT + size) * layer.heads * 2 * load.pairs if settings.eager else 0)

    def _linear_attention(self, load: Load, layer: Layer) -> float:
        """What the convolution, the scan and the gated norm save."""
        size = self.settings.compute_bytes
        around = (4 * FLOAT + 5 * size) * layer.recurrent * load.tokens
        if self.settings.scan_kernel:
            token = size * (3 * layer.recurrent + SCAN_CHUNK * layer.heads)
            return around + token * load.tokens + FLOAT * layer.state * load.continuations
        # Counted from transformers' chunked scan, much of which is in float32. It saves a state for each chunk.
        token = (6 * FLOAT + 9 * size) * layer.recurrent + 300 * FLOAT * layer.heads
        return around + (token + (FLOAT + size % FLOAT) * layer.state / SCAN_CHUNK) * load.chunked

    def _vision(self, load: Load) -> tuple[float, float]:
        """The most while the tower runs, and what stays while the decoder does."""
        tower, settings = self.sizes.tower, self.settings
        size, patches = settings.compute_bytes, load.patches
        # The trainer fetches all of a step's batches at once.
        pixels = tower.pixels * patches * settings.accumulation
        scores = (FLOAT + size) * tower.heads * load.patch_pairs if settings.eager else 0
        layer = size * (10 * tower.width + 2 * tower.inner) * patches + scores
        held = pixels + (3 * size * tower.width * patches if self.sizes.projectors.learning else 0)
        normalising = pixels + 3 * FLOAT * tower.pixels * patches
        if not tower.weights.learning:
            passing = size * (4 * tower.width + 2 * tower.inner) * patches + scores
            return max(normalising, pixels + passing), held
        inputs = settings.weight_bytes * tower.width * patches
        held += size * tower.pixels * patches + tower.layers * (inputs if settings.tower_checkpointing else layer)
        return max(normalising, held + layer + size * tower.inner * patches), held

    def logits(self, load: Load) -> float:
        """What the head and the loss hold at once."""
        sizes, size = self.sizes, self.settings.compute_bytes
        narrow = size if size < FLOAT else 0
        if self.settings.full_logits:
            return load.tokens * sizes.vocabulary * (3 * FLOAT + narrow)
        chunk = min(load.supervised * sizes.vocabulary, CHUNK_LOGITS["cpu" if self.settings.on_cpu else "accelerator"])
        cast = size * sizes.head.total if size != self.settings.weight_bytes else 0
        return chunk * (FLOAT + narrow) + cast + sizes.head.learning * self.settings.weight_bytes
