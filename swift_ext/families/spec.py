"""What the rest of the package knows about a model family."""

from __future__ import annotations

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from swift_ext import media
from swift_ext.errors import SetupError
from swift_ext.geometry.plan import MediaPlan, RowPlan
from swift_ext.geometry.positions import flat_positions
from swift_ext.json_files import JsonObject
from swift_ext.limits import Limits, chosen_limits
from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.settings import Settings

VideoInput = media.Source | tuple[media.Source, ...]
"""A video file, or a list of frames."""
Pieces = list[str]
"""Text with `{{QUERY}}` and `{{SYSTEM}}` where the turns go."""


@dataclass(frozen=True)
class PromptFormat:
    """A chat format, in ms-swift's notation."""

    prefix: Pieces
    prompt: Pieces
    chat_sep: Pieces | None
    suffix: Pieces
    system_prefix: Pieces | None = None
    default_system: str | None = None
    stop_words: Pieces = field(default_factory=list)
    agent_template: str | None = None


@dataclass(frozen=True)
class ChatFormat:
    """What may differ among the chat templates of one family's checkpoints. It is read from the template."""

    server_system: str | None = None
    """The system prompt that the template adds to a conversation that has none."""
    trims_turns: bool = False
    """Whether it strips the space around each message."""
    thinks: bool = False
    """Whether a reply opens with a `<think>` block, even an empty one. If not, reasoning is text like any other."""
    has_switch: bool = False
    """Whether it reads `enable_thinking`."""
    reasons_by_default: bool = False
    thinking_prefix: str = "<think>\n"
    """What a prompt gives of a reply that is to reason."""
    drops_reasoning: bool = False
    """Whether replies lose their block once the user has spoken again."""
    blocks_every_step: bool = False
    """Whether a tool call without reasoning keeps its empty block after the tool has responded."""
    before_calls: str = ""
    """What stands between a reply's text and its calls, where ms-swift writes nothing."""
    python_literals: bool = False
    """Whether an argument is spelled `True` or `None`, and not `true` or `null`."""

    def with_other_calls(self) -> ChatFormat:
        """The format under an `--agent_template` that writes calls in its own way."""
        return replace(self, before_calls="", python_literals=False)


@dataclass(frozen=True)
class BoxFormat:
    """How a grounding row's objects and boxes are written. The default is ms-swift's."""

    ref: str = "{name}"
    box: str = "[{points}]"
    """`points` is `(x1,y1),(x2,y2)`, and `numbers` is `x1, y1, x2, y2`."""

    def write_name(self, name: str) -> str:
        return self.ref.format(name=name)

    def write_box(self, box: list[int]) -> str:
        """`box` may also be a point."""
        points = ",".join(f"({x},{y})" for x, y in zip(box[::2], box[1::2], strict=True))
        return self.box.format(points=points, numbers=", ".join(map(str, box)))


@dataclass(frozen=True)
class ServerMedia:
    """One image or clip as vLLM takes it: a placeholder that it expands itself."""

    placeholder: list[int]
    data: object
    options: dict[str, Any] = field(default_factory=dict)
    """For vLLM's `mm_processor_kwargs`. Lists have one entry for each clip, and are joined."""


@dataclass(frozen=True)
class LlamaCppSettings:
    """What llama.cpp needs to prepare a model's images as in training."""

    flags: list[str] = field(default_factory=list)
    """For `llama-server`."""
    processor: JsonObject = field(default_factory=dict)
    """Keys of the image processor, as the converter is to read them."""
    differences: list[str] = field(default_factory=list)
    """What no setting mends, each with how to train so that it does not arise."""


class Preparer(ABC):
    """Turns media into plans, tokens and pixels for one checkpoint. It is small, and pickles with each batch."""

    pad_ids: tuple[int, ...]
    marker_ids: tuple[int, ...]
    """Every token that only media may produce, pads included."""
    defaults: Limits
    limits: Limits
    auto_buckets: ClassVar[tuple[int, ...]]
    untagged: ClassVar[str] = "{tag}"
    """What goes in front of a row for media that has no tag."""
    resizable: ClassVar[tuple[str, ...]] = ()
    """Which of "image" and "video" take a row's `resized_width` and `resized_height`."""
    rate_options: ClassVar[tuple[str, ...]] = ()
    """The options that give a list of frames its rate, where the model knows time. The first one given holds."""
    writes_times: ClassVar[bool] = False
    """Whether a prompt shows the `times` of a video file's plan."""
    joined_frames: ClassVar[bool] = False
    """Whether the frames of one grid attend to each other in the tower."""
    has_llama_cpp_layout: ClassVar[bool] = False
    """Whether it obeys `LLAMA_CPP_LAYOUT`."""
    runs_own_forward: ClassVar[bool] = False
    """Whether it is an `AutoPreparer`, whose `pixels` are whole images for the checkpoint's processor."""

    @abstractmethod
    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None: ...

    @abstractmethod
    def plan_image(self, source: media.Source) -> MediaPlan:
        """What the image becomes under the limits, from its header alone."""

    @abstractmethod
    def plan_video(self, clip: VideoInput) -> MediaPlan:
        """Which frames the clip gives, and at what size. Raises a `RowError` if the model takes no video."""

    @abstractmethod
    def tokens(self, plan: MediaPlan) -> tuple[list[int], tuple[int, ...]]:
        """The span's ids, and where in them each grid's features begin."""

    @abstractmethod
    def frames(self, plan: MediaPlan) -> Iterator[Tensor]:
        """What the tower sees, one frame or tile at a time, as uint8 `[3, height, width]`."""

    @abstractmethod
    def pixels(self, plan: MediaPlan) -> Tensor:
        """The same, as the tower's uint8 input."""

    @abstractmethod
    def dummy(self) -> MediaPlan:
        """The smallest image that the tower and projector accept."""

    @abstractmethod
    def server_settings(self) -> dict[str, JsonObject]:
        """For each file from which servers read media limits, the limits in force under that file's keys."""

    def for_server(self, plan: MediaPlan) -> ServerMedia:
        """The media as vLLM's own model must get it, for a family whose decoder swift_ext's plugin does not run."""
        raise SetupError("This model cannot be served as trained on vLLM. Use --infer_backend transformers.")

    def serving_notes(self, has_video: bool) -> list[str]:
        """Where a server differs from training whatever its settings, a sentence for each."""
        return []

    def on_llama_cpp(self) -> LlamaCppSettings:
        """How llama.cpp comes closest to training, and where it still differs."""
        return LlamaCppSettings(differences=["This model's images were not compared with training's on llama.cpp."])

    @property
    def patches_per_token(self) -> int:
        return self.dummy().merge ** 2

    def positions(self, row: RowPlan) -> np.ndarray:
        """The row's rotary positions, `[axes, length]`."""
        return flat_positions(row)

    def chosen_limits(self, settings: Settings, max_pixels: int | None) -> dict[str, float]:
        """The limits that the user sets now, by the names of `Limits`. `max_pixels` is the flag."""
        return chosen_limits(self.defaults, settings, max_pixels)

    def is_set(self, name: str) -> bool:
        """Whether the limit `name` comes from the user or a row, and not from the checkpoint's defaults."""
        return name in self.limits.given or getattr(self.limits, name) != getattr(self.defaults, name)

    def with_limits(self, limits: Limits) -> Preparer:
        """A copy that plans under `limits`."""
        other = copy.copy(self)
        other.limits = limits
        return other


@dataclass(frozen=True)
class Family:
    """Everything that the rest of the package knows about one model type."""

    name: str
    """ms-swift's model type and template name."""
    hub_id: str
    model: type[VisionLanguageModel]
    preparer: type[Preparer]
    prompt: PromptFormat
    miniature: Callable[[Tokenizer, JsonObject, JsonObject], dict[str, JsonObject]] | None = None
    """Adds the special tokens to a tokenizer, and gives the JSON files of a checkpoint with these decoder and tower
    sizes."""
    task: Literal["causal_lm", "embedding"] = "causal_lm"
    chat_format: ChatFormat = ChatFormat()
    """That of a checkpoint without a chat template."""
    image_text: str = "<image>"
    """What a chat template writes for an image."""
    trims_tools: bool = False
    """Whether a system prompt of tools alone starts without the blank line that ms-swift puts before them."""
    spaces_turns: bool = False
    """Whether each turn begins with a space, unless it opens with an image. A reply's is generated, and taught."""
    pad_token: str | None = None
    """The token to pad with where the tokenizer names none."""
    norm_bbox: Literal["norm1000", "none"] = "norm1000"
    """The default of `--norm_bbox`: boxes count thousandths of the image, or pixels of the resized image."""
    box_formats: Mapping[str, BoxFormat] = field(default_factory=lambda: {"plain": BoxFormat()})
    """By the value of `QWENVL_BBOX_FORMAT` that chooses each. The first is the default."""
    builtin_type: str | None = None
    """ms-swift's own model type for these checkpoints. That stays the default, and this family needs `--model_type`."""
    claims_architecture: bool = True
    """Whether every checkpoint with the model's class name is this family's. If not, `recognises` decides."""
    recognises: Callable[[JsonObject], bool] | None = None
    """Tells from a config.json that a checkpoint is this family's, where the class name cannot."""
    look_alikes: Mapping[str, str] = field(default_factory=dict)
    """Other models that users take for this one, by architecture. They are refused by name."""

    @property
    def opt_in(self) -> bool:
        """Whether it is used only when `--model_type` names it."""
        return self.builtin_type is not None


def media_key(plan: MediaPlan, digest: Callable[[media.Source], str] = media.digest) -> str:
    """A hex hash of the media's content and its preprocessing: equal only where the tower's input is."""
    described = replace(plan, sources=tuple(map(digest, plan.sources)))
    return hashlib.sha256(described.describe().encode()).hexdigest()


def token_id(tokenizer: PreTrainedTokenizerBase, token: str) -> int:
    """The id of `token`, or a `SetupError` if the tokenizer lacks it."""
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1:
        raise SetupError(
            f"The tokenizer in {tokenizer.name_or_path} has no token {token}. "
            "Restore the tokenizer files of the original checkpoint."
        )
    return int(ids[0])
