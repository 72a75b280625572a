"""What preference training and GRPO have in common: rows that share a prompt, scored with one run of the tower."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import cached_property

from torch import Tensor, nn

from swift_ext.bridge.patches import TrainerMixin
from swift_ext.bridge.templates.chat import ChatTemplate
from swift_ext.job import Job
from swift_ext.modeling.model import GenerativeModel

logger = logging.getLogger("swift_ext")


class Sharing(TrainerMixin):
    """The base of trainers that can compute a prompt once for several replies."""

    job: Job
    shares: bool

    def decide_sharing(self, template: ChatTemplate, among: str, obstacles: Mapping[str, object]) -> None:
        """Set `shares`, and say why if sharing was asked for in vain. `obstacles` maps reasons to whether they hold."""
        self.shares = template.settings.share_prefix > 1
        if not self.shares:
            return
        obstacles = {**obstacles, "--tuner_type longlora pads every row": self.job.tuner == "longlora"}
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            self.shares = False
            logger.warning("SWIFT_EXT_SHARE_PREFIX is set, but no prompt is shared: %s.", reason)
        else:
            logger.info("Each prompt is computed once for %s.", among)

    def base_of(self, model: nn.Module) -> GenerativeModel:
        """The model within its tuner's and DDP's or DeepSpeed's wrappers."""
        return self.template.get_base_model(self.accelerator.unwrap_model(model))

    def tower_outputs(self) -> dict[str, Tensor] | None:
        """An empty store for one step's passes, if they can share one. All ranks must first ask at the same point."""
        return {} if self.shares and self._tower_is_fixed else None

    @cached_property
    def _tower_is_fixed(self) -> bool:
        """Whether the tower gives the same output in every pass, the reference's included."""
        if self.base_of(self.model).runs_own_forward:
            return False
        others = [] if self.ref_model is None else [self.base_of(self.ref_model).vision_encoder()]
        return not self.base_of(self.model).vision_encoder().why_not_frozen(others)
