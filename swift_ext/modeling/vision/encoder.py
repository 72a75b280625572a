"""A vision encoder: how one family's tower and projector turn pixels into features for its decoder.

Shapes: `patches` counts the tower's positions over all of a batch's media, and `tokens` the pad tokens that they
become. `width` is the tower's feature size and `hidden` the decoder's.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.fsdp import is_fsdp_managed_module

from swift_ext.geometry.buckets import cover, smallest_fit
from swift_ext.geometry.plan import Grid, MediaPlan
from swift_ext.modeling.caches.features import tower_fingerprint
from swift_ext.modeling.devices import send


@dataclass(frozen=True)
class TowerCall:
    """The arguments of one `forward`: tensors whose shapes depend only on the bucket, if there is one."""

    arguments: tuple[Tensor, ...]
    patches: int
    """How many of the output's rows, from the first, are real."""
    padding: int = 0
    static: bool = False


class VisionEncoder(ABC):
    """Calls a model's vision modules, and owns no weights.

    The work has two steps, so that the caches can keep what lies between them: the tower, which is large and usually
    frozen, and the projectors, which are small and often trained. Each step must call the same modules in the same
    order whatever the media is.
    """

    one_call: ClassVar[bool] = True
    """Whether `calls` always gives one, buckets or not."""

    def __init__(self, tower: nn.Module, projectors: Sequence[nn.Module]) -> None:
        self.tower, self.projectors = tower, projectors

    @abstractmethod
    def pixel_count(self, grids: Sequence[Grid]) -> int:
        """How many entries of `pixel_values` these grids take."""

    @abstractmethod
    def blank(self, plan: MediaPlan) -> Tensor:
        """The `pixel_values` of a black image with this plan."""

    @abstractmethod
    def calls(self, pixels: Tensor, grids: Sequence[Grid], buckets: Sequence[int]) -> list[TowerCall]:
        """The calls of `run_tower` that together cover the uint8 `pixels`."""

    def parts(self, grids: list[Grid], most_patches: int | None) -> list[list[Grid]]:
        """`grids` in runs of about `most_patches`, cut only where no attention crosses."""
        if most_patches is None:
            return [grids]
        runs: dict[int, list[Grid]] = defaultdict(list)
        before = 0
        for piece in (piece for grid in grids for piece in self.pieces(grid)):
            runs[before // most_patches].append(piece)
            before += piece.patches
        return list(runs.values())

    def pieces(self, grid: Grid) -> list[Grid]:
        """The smallest grids that give the features of `grid`, one after another."""
        return [grid]

    def run_tower(self, *arguments: Tensor) -> Tensor:
        """`[patches, width]` for one call. Outputs of several of the tower's layers lie side by side in `width`."""
        return self.tower(*arguments)

    @abstractmethod
    def project(self, features: Tensor, plans: Sequence[MediaPlan]) -> list[Tensor]:
        """The tower's features as `[tokens, hidden]`: first for the pad tokens, then for any later decoder layers."""

    def decoder_inputs(self, mask: Tensor, later: list[Tensor]) -> dict[str, object]:
        """The decoder's keyword arguments for what `project` gave beyond the first. `mask` marks the pad tokens."""
        return {}

    def tower_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The weights and buffers that decide the tower's output, without any projector that lies inside it."""
        inner = tuple(f"{name}." for name, module in self.tower.named_modules() if module in self.projectors)
        return (item for item in self.tower.state_dict(keep_vars=True).items() if not item[0].startswith(inner))

    def tower_is_trainable(self) -> bool:
        projecting = {id(parameter) for module in self.projectors for parameter in module.parameters()}
        return any(each.requires_grad and id(each) not in projecting for each in self.tower.parameters())

    def why_not_frozen(self, others: Sequence[VisionEncoder] = ()) -> str:
        """Why the tower's output cannot be computed once and reused, or "" if it can. All ranks must ask together.

        `others` are the encoders of models that would get that output too, such as a reference model.
        """
        if self.tower_is_trainable():
            return "the tower is trainable (set --freeze_vit true to use it)"
        if any(".base_layer." in name or ".original_module." in name for name, _ in self.tower_tensors()):
            return "the tower has an adapter, which may be switched off"
        if getattr(self.tower.config, "attention_dropout", 0):
            return "the tower has dropout"
        if any(map(is_fsdp_managed_module, self.tower.modules())):
            return "FSDP shards the tower"
        if others and len({tower_fingerprint(each.tower_tensors(), "") for each in (self, *others)}) > 1:
            return "the reference model or the teacher has another tower"
        return ""

    def projector_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The weights and buffers that decide the projectors' output."""
        return iter(nn.ModuleList(self.projectors).state_dict(keep_vars=True).items())

    def projectors_are_frozen(self, others: Sequence[VisionEncoder] = ()) -> bool:
        """Whether their output too can be reused, by `others` as well. All ranks must ask together."""
        for name, tensor in self.projector_tensors():
            if tensor.requires_grad or ".base_layer." in name or ".original_module." in name:
                return False
        return not others or len({tower_fingerprint(each.projector_tensors(), "") for each in (self, *others)}) == 1

    def values_per_token(self) -> tuple[int, int]:
        """How many values the projectors read for one pad token, and how many they write."""
        read = written = 0
        for module in self.projectors:
            for projector in module if isinstance(module, nn.ModuleList) else [module]:
                linears = [each for name, each in projector.named_modules() if _is_base_linear(name, each)]
                read, written = read + linears[0].in_features, written + linears[-1].out_features
        return read, written

    def trainable_parameters(self) -> Iterator[nn.Parameter]:
        """Of the tower and the projectors."""
        return (each for module in (self.tower, *self.projectors) for each in module.parameters() if each.requires_grad)

    def project_windows(self, features: Tensor, plans: Sequence[MediaPlan], column_major: bool = False) -> Tensor:
        """Join each `merge` x `merge` window of row-major patches into one vector, and run the first projector."""
        merge, projector = plans[0].merge, self.projectors[0]
        index = window_index([grid for plan in plans for grid in plan.grids], merge, column_major)
        windows = features.index_select(0, send(index, features.device))
        return projector(windows.view(-1, merge**2 * features.shape[1]).to(next(projector.parameters()).dtype))


class PatchEncoder(VisionEncoder):
    """For a tower that takes grids of any shape, as one sequence of patches. Its buckets count a batch's patches.

    `run_tower` gets the pixels, then each tensor of `patch_geometry`, then each of `segment_lengths`.
    """

    tower: PreTrainedModel

    @abstractmethod
    def patch_geometry(self, grid: Grid) -> list[Tensor]:
        """What the tower must know of each patch's place: tensors with a row for each patch."""

    def segment_lengths(self, grid: Grid) -> list[Tensor]:
        """For each pattern of attention in the tower, the lengths of the runs of patches that attend to each other."""
        return [torch.full((grid.frames,), grid.rows * grid.columns)]

    def pieces(self, grid: Grid) -> list[Grid]:
        frames_are_apart = len(self.segment_lengths(grid)[0]) == grid.frames
        return [replace(grid, frames=1)] * grid.frames if frames_are_apart else [grid]

    def pixel_count(self, grids: Sequence[Grid]) -> int:
        return sum(grid.patches for grid in grids)

    def calls(self, pixels: Tensor, grids: Sequence[Grid], buckets: Sequence[int]) -> list[TowerCall]:
        geometry = (send(each, pixels.device) for each in _joined(self.patch_geometry, grids))
        tensors, lengths = [pixels, *geometry], _joined(self.segment_lengths, grids)
        bucket = smallest_fit(len(pixels), buckets)
        if bucket is None:
            return [TowerCall((*tensors, *lengths), len(pixels))]
        # Padding repeats real patches, so it is no likelier to overflow than they are.
        index = torch.arange(bucket, device=pixels.device) % len(pixels)
        padding = bucket - len(pixels)
        most = bucket // self.tower.config.spatial_merge_size**2
        lengths = [F.pad(F.pad(each, (0, 1), value=padding), (0, most - len(each))) for each in lengths]
        return [TowerCall((*(each[index] for each in tensors), *lengths), len(pixels), padding, static=True)]


def _is_base_linear(name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and "lora_" not in name


def _joined(describe: Callable[[Grid], list[Tensor]], grids: Sequence[Grid]) -> list[Tensor]:
    """Each of the tensors that describe a grid, for all `grids` one after another."""
    described = {grid: describe(grid) for grid in set(grids)}
    return [torch.cat(parts) for parts in zip(*(described[grid] for grid in grids), strict=True)]


class TileEncoder(VisionEncoder):
    """For a tower that sees square tiles of one size, `[tiles, 3, side, side]`. Its buckets count tiles."""

    one_call = False

    def blank(self, plan: MediaPlan) -> Tensor:
        return torch.zeros(1, 3, *plan.sizes[0], dtype=torch.uint8)

    def pixel_count(self, grids: Sequence[Grid]) -> int:
        return len(grids)

    def calls(self, pixels: Tensor, grids: Sequence[Grid], buckets: Sequence[int]) -> list[TowerCall]:
        each = grids[0].patches
        if not buckets:
            return [TowerCall((pixels,), len(pixels) * each)]
        calls, done = [], 0
        for bucket in cover(len(pixels), buckets):
            real = min(bucket, len(pixels) - done)
            # Padding repeats real tiles, so it overflows only if they do.
            index = torch.arange(done, done + bucket, device=pixels.device) % len(pixels)
            calls.append(TowerCall((pixels[index],), real * each, (bucket - real) * each, static=True))
            done += real
        return calls


def window_index(grids: Sequence[Grid], merge: int, column_major: bool = False) -> Tensor:
    """The index that puts row-major patches in the order of their merge windows."""
    order = (0, 3, 1, 2, 4) if column_major else (0, 1, 3, 2, 4)
    parts, done = [], 0
    for grid in grids:
        patches = torch.arange(done, done + grid.patches)
        parts.append(patches.view(grid.frames, grid.rows // merge, merge, -1, merge).permute(order).flatten())
        done += grid.patches
    return torch.cat(parts)
