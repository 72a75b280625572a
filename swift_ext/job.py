"""What one command has been asked to do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from swift_ext.settings import Settings

Method: TypeAlias = Literal["supervised", "dpo", "kto", "cpo", "orpo", "grpo"]
"""SimPO is "cpo" with another loss, as in ms-swift."""
Task: TypeAlias = Literal["causal_lm", "embedding"]
SwiftArguments: TypeAlias = Any
"""One of ms-swift's classes of parsed flags, which only the bridge may import."""


@dataclass(frozen=True, eq=False)
class Job:
    """The flags and environment variables that swift_ext decides by. `bridge.job` makes one for each command."""

    settings: Settings
    family: str | None = None
    """The model type. None if the job has no model of ours."""
    task: Task = "causal_lm"
    method: Method | None = None
    """None if the job trains nothing."""
    tuner: str = "lora"
    checkpoints: tuple[str, ...] = ()
    """The checkpoint to resume, or else the adapters. The first that remembers its training decides the template."""
    resumes: bool = False
    """Whether it goes on with a run, and does not only start from that run's weights."""
    output_dir: str | None = None
    ranks: int = 1
    """How many processes each take their own share of the rows."""
    workers: int = 1
    """How many processes read rows for each rank."""
    strict: bool = False
    """Whether a broken row ends the job."""
    seed: int = 0
    data_seed: int = 0
    streaming: bool = False
    max_length: int | None = None
    truncation: str | None = None
    """What becomes of a row above `max_length`: "delete", "left", "right" or "split"."""
    packing: bool = False
    pack_length: int | None = None
    """The most tokens in a pack."""
    packs_in_order: bool = False
    full_logits: bool = False
    """Whether the flags ask for a supervised loss that needs every logit."""
    proof: str = ""
    """For a training job of `auto_ext`: a line on which ways to compute a batch hold for its model."""
    args: SwiftArguments = field(default=None, repr=False)
    """All the flags, for the bridge to hand back to ms-swift."""
    words: tuple[str, ...] = field(default=(), repr=False)
    """The command line, of a job that was read in this process."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """What such a job's config and flags add to the environment. ms-swift and plugins see it only while they load."""

    @property
    def trains(self) -> bool:
        return self.method is not None

    @property
    def embeds(self) -> bool:
        return self.task == "embedding"

    @property
    def is_rlhf(self) -> bool:
        """Whether it trains on preferences or rewards."""
        return self.method not in (None, "supervised")

    @property
    def teaches_replies(self) -> bool:
        """Whether it is supervised fine-tuning of a generative model."""
        return self.method == "supervised" and not self.embeds

    @property
    def has_reference_model(self) -> bool:
        """Whether its loss compares the model with the one that it started from."""
        return self.method in ("dpo", "kto", "grpo")
