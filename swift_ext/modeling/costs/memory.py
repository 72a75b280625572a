"""The bytes of tensors that a training step holds on one device, and how much its decoder can afford to save.

Each term counts the tensors that torch saves or has alive at that point. `python -m benchmarks predicted_memory` holds
the sum against measured jobs.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import product

from swift_ext.geometry.load import Load
from swift_ext.geometry.segments import SCAN_CHUNK
from swift_ext.modeling.costs.sizes import Layer, ModelSizes
from swift_ext.modeling.loss import CHUNK_LOGITS
from swift_ext.modeling.speedups.memory_guard import CEILING, LAYERS_OF_ROOM
from swift_ext.modeling.speedups.saved_activations import POLICIES, CheckpointPolicy, Choice

FLOAT = 4
RESERVED_SHARE = 0.05
"""What a device needs beyond the tensors, for the allocator's gaps."""
MOST_TILES, LEAST_TILE = 32, 1024
"""More tiles would save little more, and fewer tokens in one would leave a GPU idle."""
TOWER_CALLS = 16
"""For a batch that is all media."""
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

    @property
    def recomputing(self) -> Choice:
        """The choice in which every layer saves only its input."""
        return Choice(["input"] * len(self.sizes.layers))

    def peak(self, load: Load, choice: Choice | None = None) -> Memory:
        """The parts at the fullest moment of a step. Without a `choice`, all is recomputed that can be."""
        return max(self._moments(load, choice or self.recomputing), key=lambda memory: memory.total)

    def _moments(self, load: Load, choice: Choice) -> list[Memory]:
        """In the tower, in the loss, and in the backward pass of the last and of the first layer."""
        sizes, settings = self.sizes, self.settings
        if not settings.checkpointing:
            choice = Choice(["everything"] * len(sizes.layers))
        state = self.state()
        # The first backward pass of a step makes the gradients, unless they live in a wrapper's buckets.
        lasting = settings.accumulation > 1 or settings.ranks > 1 or settings.zero_stage is not None
        early = state if lasting else replace(state, gradients=0)
        stream = self._stream(load)
        inputs = sum(policy != "everything" for policy in choice.policies[max(self._frozen, choice.offloaded) :])
        held = (2 + inputs) * stream + self.saved(load, choice)
        whole, last = self.largest_layer(load, choice.tiles), self._saved_by_layer(load, choice)[-1]
        working = self._working(load, choice.tiles) + (stream if choice.offloaded == len(sizes.layers) else 0)
        in_tower, from_tower = self._vision(load, choice.tower_calls)
        casts = self._casts(choice.policies)
        return [
            replace(state if sizes.tower.weights.learning else early, vision=in_tower, decoder=stream),
            replace(early, vision=from_tower, decoder=held + 2 * stream + casts, logits=self.logits(load)),
            replace(early, vision=from_tower, decoder=held + working + whole - last),
            replace(
                state, vision=from_tower, decoder=2 * stream + (0 if choice.offloaded else stream) + working + whole
            ),
        ]

    def on_host(self, load: Load, choice: Choice) -> float:
        """What the offloaded inputs take of the host's memory."""
        return max(0, choice.offloaded - self._frozen) * self._stream(load)

    def saved(self, load: Load, choice: Choice) -> float:
        """What `choice` holds beyond the layers' inputs."""
        return sum(self._saved_by_layer(load, choice))

    def largest_layer(self, load: Load, tiles: int = 1) -> float:
        """The most that one layer holds while it saves everything, as each does when it is recomputed."""
        return max(self._saved(load, layer, "everything", tiles) for layer in set(self.sizes.layers))

    def relieved(self, load: Load, capacity: float, host_room: float) -> Choice:
        """The mildest choice with which a step fits in `capacity` bytes, or else the strongest.

        Tiles alone cost no copies. In long rows the copies pay, since they make room for attention's output.
        """
        # The decoder is not told which tokens take a loss.
        worst, strongest = replace(load, supervised=load.tokens), self.strongest_relief(load, host_room)

        def fits(moments: list[Memory]) -> bool:
            return (1 + RESERVED_SHARE) * max(each.total for each in moments) <= capacity

        milder = [self.recomputing] if self._is_long(load) else [self.recomputing, replace(strongest, offloaded=0)]
        choice = next((each for each in milder if fits(self._moments(worst, each)[1:])), strongest)
        return replace(choice, tower_calls=1 if fits(self._moments(worst, self.recomputing)[:1]) else TOWER_CALLS)

    def strongest_relief(self, load: Load, host_room: float) -> Choice:
        """The tower and the MLP in parts, and as many layers' inputs on the host as `host_room` bytes hold."""
        layers = self.sizes.layers
        tiles = min(MOST_TILES, max(2, load.tokens // LEAST_TILE)) if layers[0].can_tile else 1
        offloaded = min(len(layers), host_room / self._stream(load) + self._frozen) if host_room else 0
        return replace(self.recomputing, offloaded=int(offloaded), tiles=tiles, tower_calls=TOWER_CALLS)

    def choose(self, load: Load, allowed: float, base: Choice | None = None) -> Choice:
        """`base` with the most that fits in `allowed` bytes, in the order of the FLOPs that a byte spares.

        The last layers go first. The backward pass frees them before it recomputes any other.
        """
        base = base or self.recomputing
        choices = [base, *self._richer(load, base)]
        return choices[bisect_right(choices, allowed, key=partial(self.saved, load)) - 1]

    def _richer(self, load: Load, choice: Choice) -> Iterator[Choice]:
        """Choices that each save a little more: attention's output, matrix multiplications, and then everything."""
        layers = self.sizes.layers
        if self._is_long(load):
            for count in range(1, len(layers) - self._frozen + 1):
                yield (choice := replace(choice, attention=count))
        if choice.offloaded or choice.tiles > 1:
            return
        policies = list(choice.policies)
        for policy, index in product(POLICIES[1:], reversed(range(len(layers)))):
            if policy == "everything" or self._can_save_matmuls(layers[index]):
                policies[index] = policy
                yield replace(choice, policies=list(policies))

    def _is_long(self, load: Load) -> bool:
        """Whether attention's output is the best to keep.

        A value of it spares 4 FLOPs for each key that its token sees, and a product's value twice the width.
        """
        return 2 * load.pairs > self.sizes.width * load.tokens and not self.settings.eager

    def affordable(self, load: Load, free: float, base: Choice | None = None) -> Choice:
        """What `auto` chooses for a batch, whose images and replies the decoder does not see."""
        return self.choose(load, self.room(self._worst(load), free, base), base)

    def guarded(self, load: Load, choice: Choice, capacity: float) -> Choice:
        """What `MemoryGuard` leaves of `choice` on a device with `capacity` bytes."""
        reserved = LAYERS_OF_ROOM * self.largest_layer(load, choice.tiles) + self.logits(self._worst(load))
        used, stream = self.state().total + 2 * self._stream(load), self._stream(load)
        for index, saved in enumerate(self._saved_by_layer(load, choice)):
            if used + reserved > CEILING * capacity:
                stopped = len(choice.policies) - index
                policies = [*choice.policies[:index], *self.recomputing.policies[index:]]
                return replace(choice, policies=policies, attention=max(0, choice.attention - stopped))
            used += saved + (stream if index >= max(choice.offloaded, self._frozen) else 0)
        return choice

    def room(self, load: Load, free: float, base: Choice | None = None) -> float:
        """What a batch may save beyond `base`, if `free` bytes are left once the weights are loaded.

        The margins cover this model's error and the allocator's gaps. Other programs share a CPU's memory too.
        """
        peak = self.peak(load, base)
        needed = peak.total - peak.weights - peak.gradients + self.state().gradients + self._gathered()
        return max(0, (0.5 if self.settings.on_cpu else 0.8) * (free - 1.25 * needed))

    @property
    def _frozen(self) -> int:
        """The first layers, which hold nothing if layers are lean."""
        return self.sizes.frozen if self.settings.selective_recompute else 0

    def _stream(self, load: Load) -> float:
        """One layer's input."""
        return self.settings.weight_bytes * self.sizes.width * load.tokens

    def _saved_by_layer(self, load: Load, choice: Choice) -> list[float]:
        layers, saved = self.sizes.layers, []
        for index, (layer, policy) in enumerate(zip(layers, choice.policies, strict=True)):
            own = self._saved(load, layer, policy)
            if policy != "everything" and layer.query and index >= len(layers) - choice.attention:
                own += (self.settings.compute_bytes * layer.query + FLOAT * layer.heads) * load.tokens
            saved.append(own if index >= self._frozen else 0)
        return saved

    def _working(self, load: Load, tiles: int) -> float:
        """The gradients that are alive at once within one layer."""
        layer, size = self.sizes.layers[-1], self.settings.compute_bytes
        in_mlp = 2 * size * layer.inner * load.tokens / tiles
        # With tiles a norm's backward pass, which is in float32, takes more than the MLP's.
        return 2 * self._stream(load) + in_mlp + (2.5 * FLOAT * self.sizes.width * load.tokens if tiles > 1 else 0)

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

    def _saved(self, load: Load, layer: Layer, policy: CheckpointPolicy, tiles: int = 1) -> float:
        settings, width = self.settings, self.sizes.width
        size, casts = settings.compute_bytes, settings.weight_bytes != settings.compute_bytes
        if policy != "everything":
            return size * layer.matmuls * load.tokens if policy == "matmuls" else 0
        # A plain norm saves its input in float32, and if it learns, the normalised values too.
        trains_norms = self.sizes.decoder.learning == self.sizes.decoder.total
        norm = settings.weight_bytes if settings.fused_layers else FLOAT + settings.weight_bytes * trains_norms
        token: float = norm * (2 * width + layer.normed) + size * width * (5 if casts else 2)
        token += size * (3 * layer.query + 2 * layer.key + (3 if settings.fused_layers else 4) * layer.inner)
        dropout = size + (size if settings.on_cpu else 1)
        token += dropout * layer.dropped
        token += size * layer.adapted if not settings.fused_lora and settings.learning_bytes != size else 0
        if tiles > 1:
            # Two tiles are alive at once, and the MLP's input stays.
            in_mlp = (norm + size) * width + size * (3 if settings.fused_layers else 4) * layer.inner
            in_mlp += dropout * layer.dropped * (2 * width + layer.inner) // (5 * width + layer.query + layer.inner)
            token -= in_mlp * (1 - 2 / tiles) - settings.weight_bytes * width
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

    def _vision(self, load: Load, calls: int) -> tuple[float, float]:
        """The most while the tower runs, and what stays while the decoder does."""
        tower, settings = self.sizes.tower, self.settings
        size, patches = settings.compute_bytes, load.patches
        # The trainer fetches all of a step's batches at once.
        pixels = tower.pixels * patches * settings.accumulation
        scores = (FLOAT + size) * tower.heads * load.patch_pairs if settings.eager else 0
        layer = size * (10 * tower.width + 2 * tower.inner) * patches + scores
        held = pixels + (3 * size * tower.width * patches if self.sizes.projectors.learning else 0)
        # A call holds at least one frame, or whatever else attends to itself.
        in_call = max(self._worst(load).patches / calls, load.patch_pairs / max(patches, 1))
        share = min(1, in_call / max(patches, 1))
        normalising = pixels + 3 * FLOAT * tower.pixels * patches * share
        features = size * (1 + self.sizes.deep_streams) * tower.width * patches
        if not tower.weights.learning:
            # Queries and keys are rotated in float32.
            widest = max(size * (3 * tower.width + 2 * tower.inner), (8 * size + 5 * FLOAT) * tower.width)
            passing = features + (widest * patches + scores) * share
            projected = (1 + self.sizes.deep_streams) * self._stream(load) * patches / self._worst(load).patches
            projecting = 2 * features + 3 * size * tower.width * patches + projected
            return max(normalising, pixels + passing, pixels + projecting), held
        inputs = settings.weight_bytes * tower.width * patches
        held += size * tower.pixels * patches + tower.layers * (inputs if settings.tower_checkpointing else layer)
        return max(normalising, held + (layer + size * tower.inner * patches) * share), held

    def _worst(self, load: Load) -> Load:
        return load.at_worst(self.sizes.patches_per_token)

    def logits(self, load: Load) -> float:
        """What the head and the loss hold at once."""
        sizes, size = self.sizes, self.settings.compute_bytes
        narrow = size if size < FLOAT else 0
        if self.settings.full_logits:
            return load.tokens * sizes.vocabulary * (3 * FLOAT + narrow)
        chunk = min(load.supervised * sizes.vocabulary, CHUNK_LOGITS["cpu" if self.settings.on_cpu else "accelerator"])
        cast = size * sizes.head.total if size != self.settings.weight_bytes else 0
        return chunk * (FLOAT + narrow) + cast + sizes.head.learning * self.settings.weight_bytes
