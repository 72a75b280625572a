"""Runs the Qwen towers' own modules on uint8 patches, with all index work done on the host.

transformers' `forward` also runs the mergers (Qwen's name for its projectors). Here they are a step of their own, so
that the caches can keep the tower's output while a merger trains. Patches arrive in the order of their merge windows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, vision_utils
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision

from swift_ext.geometry.plan import Grid, MediaPlan
from swift_ext.modeling.attention import CuSeqLens, attend, tower_segments
from swift_ext.modeling.devices import send
from swift_ext.modeling.vision.encoder import PatchEncoder, TowerCall
from swift_ext.modeling.vision.tower import interpolate_table, normalise


class PixelScaling(nn.Module):
    """A mixin that gives a tower its processor's normalisation. The defaults are that processor's too."""

    image_mean: Sequence[float] = OPENAI_CLIP_MEAN
    image_std: Sequence[float] = OPENAI_CLIP_STD


class SegmentAttention(nn.Module):
    """A mixin for a tower's attention. Given `segments`, it never reads their borders back from the device."""

    config: PreTrainedConfig
    qkv: nn.Linear
    proj: nn.Linear
    num_heads: int
    scaling: float

    def forward(
        self,
        hidden_states: Tensor,
        cu_seqlens: Tensor | None,
        position_embeddings: tuple[Tensor, Tensor],
        segments: CuSeqLens | Tensor | None = None,
        **keywords: object,
    ) -> Tensor:
        if segments is None:
            return super().forward(hidden_states, cu_seqlens, position_embeddings, **keywords)
        query, key, value = self.qkv(hidden_states).unflatten(-1, (3, self.num_heads, -1)).unbind(1)
        query, key = apply_rotary_pos_emb_vision(query, key, *position_embeddings)
        query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
        output = attend(query, key, value, segments, self.config._attn_implementation or "sdpa", self.scaling, 0.0)
        return self.proj(output[0].flatten(1))


class PatchProduct(nn.Conv3d):
    """The patch convolution. Its kernel covers its whole input, so it is one matrix product."""

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches.flatten(1), self.weight.flatten(1), self.bias)[..., None, None, None]


class QwenEncoder(PatchEncoder):
    """What the two towers share. Attention never leaves one pair of frames."""

    tower: PreTrainedModel

    def blank(self, plan: MediaPlan) -> Tensor:
        side = self.tower.patch_size
        return torch.zeros(plan.patches, 3, 2, side, side, dtype=torch.uint8)

    def tower_tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from super().tower_tensors()
        yield "normalisation", torch.tensor([self.tower.image_mean, self.tower.image_std])

    def embed_patches(self, pixels: Tensor) -> Tensor:
        return self.tower.patch_embed(normalise(pixels.flatten(2, 3), self.tower.image_mean, self.tower.image_std))

    def places(self, grid: Grid) -> Tensor:
        """`[patches, 2]`: each patch's row and column."""
        return vision_utils.get_vision_position_ids(_as_tensor(grid), self.tower.spatial_merge_size)


class WindowEncoder(QwenEncoder):
    """Qwen2.5-VL, most of whose layers attend within square windows. Its features are in the windows' order."""

    def calls(self, pixels: Tensor, grids: Sequence[Grid], buckets: Sequence[int]) -> list[TowerCall]:
        return super().calls(self._by_window(pixels, grids), grids, buckets)

    def patch_geometry(self, grid: Grid) -> list[Tensor]:
        return [self._by_window(self.places(grid), [grid])]

    def segment_lengths(self, grid: Grid) -> list[Tensor]:
        return [*super().segment_lengths(grid), self._windows([grid])[1].diff().long()]

    def run_tower(self, *arguments: Tensor) -> Tensor:
        pixels, places, *lengths = arguments
        tower, hidden = self.tower, self.embed_patches(pixels)
        rotation = tower.rotary_pos_emb(hidden, places)
        frames, windows = (tower_segments(each) for each in lengths)
        for index, block in enumerate(tower.blocks):
            segments = frames if index in tower.fullatt_block_indexes else windows
            hidden = tower.run_layers([block], hidden, None, rotation, segments=segments)
        return hidden

    def project(self, features: Tensor, plans: Sequence[MediaPlan]) -> list[Tensor]:
        tokens = self._windows([grid for plan in plans for grid in plan.grids])[0].argsort()
        merged = _merge(self.projectors[0], features)
        return [merged.index_select(0, send(tokens, merged.device))]

    def _by_window(self, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
        tokens = send(self._windows(grids)[0], patches.device)
        return patches.unflatten(0, (len(tokens), -1)).index_select(0, tokens).flatten(0, 1)

    def _windows(self, grids: Sequence[Grid]) -> tuple[Tensor, Tensor]:
        """The grids' tokens window by window, and the windows' borders in patches."""
        tower = self.tower
        sizes = tower.spatial_merge_size, tower.window_size, tower.patch_size
        return vision_utils.get_vision_window_index(_as_tensor(*grids), *sizes)


class DeepStackEncoder(QwenEncoder):
    """Qwen3-VL and Qwen3.5, which add a learnt table of positions.

    DeepStack sends the outputs of some inner layers through mergers of their own, and adds the results to the pad
    tokens after the decoder's first layers. Qwen3.5 has no such layers.
    """

    def patch_geometry(self, grid: Grid) -> list[Tensor]:
        tower = self.tower
        taps = vision_utils.get_vision_interpolation_indices_and_weights(
            _as_tensor(grid), tower.num_grid_per_side, align_corners=True, spatial_merge_size=tower.spatial_merge_size
        )
        return [*taps, self.places(grid)]

    def run_tower(self, *arguments: Tensor) -> Tensor:
        pixels, taps, weights, places, lengths = arguments
        tower, hidden = self.tower, self.embed_patches(pixels)
        hidden = hidden + interpolate_table(tower.pos_embed, tower.num_grid_per_side, taps, weights).to(hidden.dtype)
        rotation, segments = tower.rotary_pos_emb(hidden, places), tower_segments(lengths)
        inner, tapped = [], getattr(tower, "deepstack_visual_indexes", ())
        for index, block in enumerate(tower.blocks):
            hidden = tower.run_layers([block], hidden, None, rotation, segments=segments)
            if index in tapped:
                inner.append(hidden)
        return torch.cat([hidden, *inner], dim=1)

    def project(self, features: Tensor, plans: Sequence[MediaPlan]) -> list[Tensor]:
        last, *lists = self.projectors
        mergers = [last, *(merger for each in lists for merger in each.children())]
        return [_merge(merger, part) for merger, part in zip(mergers, features.chunk(len(mergers), 1), strict=True)]

    def decoder_inputs(self, mask: Tensor, later: list[Tensor]) -> dict[str, object]:
        return {"visual_pos_masks": mask, "deepstack_visual_embeds": later} if later else {}


def _merge(merger: nn.Module, features: Tensor) -> Tensor:
    return merger(features.to(next(merger.parameters()).dtype).contiguous())


def _as_tensor(*grids: Grid) -> Tensor:
    return torch.tensor([[grid.frames, grid.rows, grid.columns] for grid in grids])
