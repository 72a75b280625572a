"""What every family's model does alike: embed, see, place and decode; load strictly; save as published."""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from swift_ext.geometry.plan import IGNORE
from swift_ext.modeling import checkpoint
from swift_ext.modeling.attention import CuSeqLens
from swift_ext.modeling.inputs import BatchLayout, MediaBatch
from swift_ext.modeling.loss import ChunkedHead, supervised_loss
from swift_ext.modeling.vision.stage import VisionStage


class Float32Frequencies(nn.Module):
    """For rotary embeddings. Casting a whole model, as DeepSpeed does, must not round their frequencies."""

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        exact = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in exact.items():
            if (moved := getattr(self, name)).dtype != buffer.dtype:
                setattr(self, name, buffer.to(moved.device))
        return self


class VisionLanguageModel(PreTrainedModel):
    """A tower, a projector and a transformers decoder, each under the publisher's name for it."""

    tower_name: ClassVar[str]
    projector_name: ClassVar[str]
    decoder_name: ClassVar[str]
    unused_names: ClassVar[tuple[str, ...]] = ()
    """Modules that the publisher stores and never runs. They are kept, and stay frozen."""
    renames: ClassVar[dict[str, str]] = {}
    """Other prefixes under which tensors may be stored, each with the official one."""
    column_major = False
    """Whether merge windows are read column by column."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_attention_backend = True
    _skip_keys_device_placement = ["past_key_values"]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vision_stage = VisionStage()

    @property
    def tower(self) -> Any:
        return self.get_submodule(self.tower_name)

    @property
    def projector(self) -> nn.Module:
        return self.get_submodule(self.projector_name)

    @property
    def projector_dtype(self) -> torch.dtype:
        return next(self.projector.parameters()).dtype

    def get_decoder(self) -> Any:
        return self.get_submodule(self.decoder_name)

    def get_input_embeddings(self) -> nn.Module:
        return self.get_decoder().embed_tokens

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.get_decoder().embed_tokens = value

    def freeze_unused(self) -> None:
        """They get no gradient, and DDP waits for one from every parameter that asks for it."""
        for name, parameter in self.named_parameters():
            if name.startswith(self.unused_names):
                parameter.requires_grad_(False)

    def decode(
        self, embeds: Tensor, attention_mask: Tensor | None, cu_seqlens: CuSeqLens | None, **keywords: Any
    ) -> Any:
        if cu_seqlens is not None:
            # transformers passes a 4-D mask on as it is, so an empty one keeps it from building a dense one.
            attention_mask = embeds.new_empty(0, 0, 0, 0)
            keywords.update(cu_seqlens=cu_seqlens, use_cache=False)
        elif attention_mask is None:
            # Without a mask it would look for packed rows in the positions, which repeat within an image.
            past = keywords.get("past_key_values")
            length = embeds.shape[1] + (0 if past is None else past.get_seq_length())
            attention_mask = embeds.new_ones(len(embeds), length, dtype=torch.long)
        return self.get_decoder()(inputs_embeds=embeds, attention_mask=attention_mask, **keywords)

    @classmethod
    def adapt_config(cls, config: Any, folder: Path, stored: checkpoint.Shapes) -> None:
        """Add to `config` what only the checkpoint's other files say, such as which optional tensors it has."""

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str], *, config: Any = None, **keywords: Any) -> Any:
        """Load from a local folder. A missing, misshapen or unknown tensor is an error."""
        folder = Path(path)
        config = cls.config_class.from_pretrained(folder) if config is None else copy.deepcopy(config)
        stored = checkpoint.stored_shapes(folder)
        for other, official in cls.renames.items():
            if not any(name.startswith(official) for name in stored):
                stored = {official + n[len(other) :] if n.startswith(other) else n: s for n, s in stored.items()}
                keywords["key_mapping"] = {f"^{other}".replace(".", r"\."): official}
        cls.adapt_config(config, folder, stored)
        if "quantization_config" not in config.official:
            with torch.device("meta"):
                outline = cls(copy.deepcopy(config))
            expected = {name: tuple(tensor.shape) for name, tensor in outline.state_dict().items()}
            checkpoint.check_tensors(folder, stored, expected, outline.all_tied_weights_keys)
        keywords.update(trust_remote_code=False, output_loading_info=True)
        # Only under ZeRO-3 does building the model draw random numbers, which would shift LoRA's initial values.
        with torch.random.fork_rng(devices=[]):
            model, report = super().from_pretrained(str(folder), config=config, **keywords)
        missing = set(report["missing_keys"]) - set(model.all_tied_weights_keys)
        checkpoint.refuse(folder, [f"{name} is missing" for name in sorted(missing)])
        model.freeze_unused()
        return model

    def save_pretrained(self, save_directory: str | os.PathLike[str], **keywords: Any) -> None:
        super().save_pretrained(save_directory, **{**keywords, "save_original_format": False})
        if self.name_or_path and keywords.get("is_main_process", True):
            checkpoint.copy_files(Path(self.name_or_path), Path(save_directory), checkpoint.COMPANIONS)


@dataclass
class SupervisedOutput(CausalLMOutputWithPast):
    """`loss` is the weighted sum over the targets, and `correct` says which of them were predicted."""

    correct: Tensor | None = None


class GenerativeModel(VisionLanguageModel, GenerationMixin):
    head_name: ClassVar[str]

    def get_output_embeddings(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    def set_output_embeddings(self, head: nn.Module) -> None:
        if type(head) is nn.Linear:
            head.__class__ = ChunkedHead
        self.set_submodule(self.head_name, head)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        media: MediaBatch | None = None,
        pixel_values: Tensor | None = None,
        tower_features: Tensor | None = None,
        layout: BatchLayout | None = None,
        targets: dict[str, Tensor] | None = None,
        supervised_only: bool = False,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        """Full logits, and with `labels` their mean loss. `supervised_only` gives the loss of `targets` instead."""
        if inputs_embeds is None:
            start = 0 if past_key_values is None else past_key_values.get_seq_length()
            if media is not None and input_ids is not None and (not start or media.reaches(start)):
                inputs_embeds = self.vision_stage.embed(
                    self, input_ids, media, pixel_values, tower_features, start=start
                )
            else:
                inputs_embeds = self.get_input_embeddings()(input_ids)
        decoded = self.decode(
            inputs_embeds,
            attention_mask,
            CuSeqLens(layout.segments, True, inputs_embeds.device) if layout and layout.packed else None,
            position_ids=position_ids,
            past_key_values=past_key_values,
            use_cache=False if supervised_only else use_cache,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
        )
        hidden, head = decoded.last_hidden_state, self.get_output_embeddings()
        if supervised_only and targets is not None:
            hidden = hidden.flatten(0, 1).index_select(0, targets["index"].to(hidden.device))
            total, correct = supervised_loss(head, hidden, targets["ids"], targets["weights"])
            return SupervisedOutput(loss=total, correct=correct)

        logits = head(hidden[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep])
        loss = None
        if labels is not None:
            following = F.pad(labels[:, 1:], (0, 1), value=IGNORE).to(logits.device)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), following.flatten(), ignore_index=IGNORE)
        return CausalLMOutputWithPast(loss, logits, decoded.past_key_values, decoded.hidden_states, decoded.attentions)

    def _expand_inputs_for_generation(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, dict[str, Any]]:
        """Beams and samples repeat the rows. The stage repeats their features, so the tower still runs once."""
        once = {name: keywords.pop(name) for name in ("pixel_values", "tower_features") if name in keywords}
        input_ids, repeated = super()._expand_inputs_for_generation(*arguments, **keywords)
        return input_ids, {**repeated, **once}
