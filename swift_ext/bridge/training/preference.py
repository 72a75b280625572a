"""DPO, ORPO, CPO, SimPO and KTO with each prompt computed once. The losses stay ms-swift's and trl's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from swift_ext.bridge.templates.chat import ChatTemplate
from swift_ext.bridge.templates.encoded import Encoded, loaded_row
from swift_ext.bridge.training.sharing import Sharing
from swift_ext.runner.collate import Batch, share_start
from swift_ext.runner.logprobs import RowScores, score_rows, with_tower_outputs
from swift_ext.swapping import swapped

SIDES = ("chosen_", "rejected_")
"""In KTO the second is the same prompt with another row's reply, from which the KL term is estimated."""
KTO_PREFIX = "completion_"


@dataclass(frozen=True)
class PairCollator:
    """Packs a batch pair by pair, each rejected row continuing from what it has in common with its chosen one."""

    template: ChatTemplate

    def __call__(self, items: list[Encoded | list[Encoded]]) -> Batch:
        pairs = [pair for item in items for pair in (item if isinstance(item, list) else [item])]
        sides = SIDES if all("rejected_input_ids" in pair for pair in pairs) else SIDES[:1]
        rows = []
        for pair in pairs:
            rows += share_start([loaded_row(pair, side) for side in sides])
        batch = self.template.lay_out(rows, packed=True)
        if self.template.mode != "kto":
            return batch
        prefixed = {KTO_PREFIX + name: value for name, value in batch.items()}
        return {**prefixed, "label": [pair["label"] for pair in pairs]}


class _Pairs(Sharing):
    def __init__(self, *arguments: object, template: ChatTemplate, **keywords: object) -> None:
        obstacles = {"--use_logits_to_keep false asks for full logits": self.job.args.use_logits_to_keep is False}
        self.decide_sharing(template, "both replies of a pair", obstacles)
        super().__init__(*arguments, template=template, **keywords)
        self._tower: dict[str, Tensor] | None = None

    def _get_data_collator(self, args: TrainingArguments, template: ChatTemplate) -> object:
        return PairCollator(template) if self.shares else super()._get_data_collator(args, template)

    def get_batch_loss_metrics(self, *arguments: object, **keywords: object) -> tuple[Tensor, dict[str, float]]:
        """The policy's pass and the reference's both lie within this call."""
        with swapped(self, "_tower", self.tower_outputs()):
            return super().get_batch_loss_metrics(*arguments, **keywords)

    def score_pairs(self, model: nn.Module, batch: Batch) -> tuple[RowScores, RowScores]:
        """The scores of the chosen replies, and of the rejected ones."""
        scores = score_rows(model, with_tower_outputs(batch, self._tower))
        return scores[0::2], scores[1::2]


class SharedDpo(_Pairs):
    """For ms-swift's `DPOTrainer`."""

    def get_batch_samples(self, batches: Iterator[Batch], *arguments: object) -> tuple[list[Batch], Tensor | None]:
        """ms-swift counts a pack's pairs by the position 0, which a continuation lacks and padding has too."""
        taken, items = super().get_batch_samples(batches, *arguments)
        if self.template.packing and taken:
            pairs = sum(len(batch["layout"].last_segments) for batch in taken) / 2
            items = self.accelerator.gather(torch.tensor(pairs, device=self.args.device)).mean()
        return taken, items

    def concatenated_forward(self, model: nn.Module, batch: Batch, is_ref_model: bool = False) -> dict[str, Tensor]:
        if not self.shares:
            return super().concatenated_forward(model, batch, is_ref_model)
        chosen, rejected = self.score_pairs(model, batch)
        weights: Tensor | float = 1.0
        if self.args.ld_alpha is not None and not is_ref_model:
            # LD-DPO discounts what one reply has beyond the other's length.
            weights = torch.where(chosen.mask & rejected.mask, 1.0, self.args.ld_alpha)
        output = {"nll_loss": -chosen.token_mean(chosen.logps)}
        for name, side in (("chosen", chosen), ("rejected", rejected)):
            output[f"{name}_logps"] = (side.logps * weights).sum(1)
            output[f"mean_{name}_logits"] = side.token_mean(side.mean_logits)
            output[f"{name}_completion_token_counts"] = side.counts
        return output


class SharedWithoutReference(_Pairs):
    """For ms-swift's `ORPOTrainer` and `CPOTrainer`, which also runs SimPO."""

    def concatenated_forward(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ...]:
        if not self.shares:
            return super().concatenated_forward(model, batch)
        sides = self.score_pairs(model, batch)
        is_orpo = self.job.method == "orpo"
        averaged = is_orpo or self.loss_type in ("ipo", "simpo")
        logps = (side.logps.sum(1) / (side.counts if averaged else 1) for side in sides)
        nll = -sides[0].token_mean(sides[0].logps)
        if not is_orpo and self.cpo_alpha == 0:
            nll = torch.zeros_like(nll)
        return (*logps, *(side.token_mean(side.mean_logits) for side in sides), nll)


class SharedKto(_Pairs):
    """For ms-swift's `KTOTrainer`."""

    def forward(self, model: nn.Module, batch: Batch) -> tuple[Tensor | None, ...]:
        if not self.shares:
            return super().forward(model, batch)
        packed = {name.removeprefix(KTO_PREFIX): value for name, value in batch.items() if name.startswith(KTO_PREFIX)}
        scores, kl_logps = score_rows(model, with_tower_outputs(packed, self._tower)), None
        if len(scores.mask) > len(batch["label"]):
            scores, kl_logps = scores[0::2], scores[1::2].logps.sum(1).detach()
        vocabulary = self.base_of(model).get_decoder().config.vocab_size
        logps, logits = scores.logps.sum(1), scores.mean_logits.sum(1) * vocabulary
        desirable = torch.tensor(batch["label"], device=logps.device)
        return logps[desirable], logps[~desirable], logits[desirable], logits[~desirable], kl_logps
