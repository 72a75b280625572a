"""The environment variables that swift_ext takes. No other module reads one."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from swift_ext.errors import SetupError

LIMIT_VARIABLES = (
    "MIN_PIXELS",
    "MAX_PIXELS",
    "VIDEO_MIN_PIXELS",
    "VIDEO_MAX_PIXELS",
    "VIDEO_TOTAL_PIXELS",
    "FPS",
    "FPS_MIN_FRAMES",
    "FPS_MAX_FRAMES",
    "MIN_NUM",
    "MAX_NUM",
    "IMAGE_MIN_TOKEN_NUM",
    "IMAGE_MAX_TOKEN_NUM",
    "VIDEO_MIN_TOKEN_NUM",
    "VIDEO_MAX_TOKEN_NUM",
)
"""A family reads only those that it has a default for. `swift_ext.limits` resolves them."""
VARIABLES = (
    *LIMIT_VARIABLES,
    "LLAMA_CPP_LAYOUT",
    "PROCESSOR_OPTIONS",
    "QWENVL_BBOX_FORMAT",
    "ROOT_IMAGE_DIR",
    "SWIFT_EXT_ACTIVATION_GB",
    "SWIFT_EXT_CHAT_REUSE",
    "SWIFT_EXT_CHAT_REUSE_GB",
    "SWIFT_EXT_DECODE_TIMEOUT",
    "SWIFT_EXT_FEATURE_CACHE",
    "SWIFT_EXT_FEATURE_CACHE_GB",
    "SWIFT_EXT_FUSED_LAYERS",
    "SWIFT_EXT_LEAN_LAYERS",
    "SWIFT_EXT_LONG_ROWS",
    "SWIFT_EXT_MAX_IMAGE_PIXELS",
    "SWIFT_EXT_MAX_REQUEST_MB",
    "SWIFT_EXT_MAX_REQUEST_PIXELS",
    "SWIFT_EXT_MAX_REQUESTS",
    "SWIFT_EXT_MAX_TEXT_MB",
    "SWIFT_EXT_NO_API_KEY",
    "SWIFT_EXT_SELF_CHECK",
    "SWIFT_EXT_SHARE_PREFIX",
    "SWIFT_EXT_VISION_BUCKETS",
    "SWIFT_MEDIA_ALLOWED_DIRS",
    "SWIFT_TIMEOUT",
    "VLLM_MULTIMODAL_BUCKETS",
    "XDG_CACHE_HOME",
)

OFF_WORDS = ("off", "no", "false", "none")
ON_WORDS = ("on", "yes", "true")

_in_force: ContextVar[Settings | None] = ContextVar("swift_ext_settings", default=None)


@dataclass(frozen=True)
class Settings:
    """A snapshot of the variables. A `Job` holds one, its template gets it, and every part of the job reads that.

    A value is checked when it is first used, so a variable that a job has no use for cannot stop it.
    """

    given: tuple[tuple[str, str], ...] = ()
    """The name and text of each variable that the user has set."""

    @classmethod
    def read(cls) -> Settings:
        """The settings in the environment now. A blank variable counts as unset."""
        texts = ((name, os.environ.get(name, "").strip()) for name in VARIABLES)
        return cls(tuple((name, text) for name, text in texts if text))

    @classmethod
    def current(cls) -> Settings:
        """The running job's settings, or else the environment's, for code that is handed no job or template."""
        return _in_force.get() or cls.read()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Make these the `current` settings within the block."""
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)

    def text(self, name: str) -> str:
        """What the user gave for one of `VARIABLES`, or "" if nothing."""
        return {**dict.fromkeys(VARIABLES, ""), **dict(self.given)}[name]

    @property
    def media_root(self) -> str | None:
        """The folder under which relative media paths are looked for. The variable is ms-swift's."""
        return self.text("ROOT_IMAGE_DIR") or None

    @property
    def share_prefix(self) -> int:
        """How many rows may share one prefix. 1 when sharing is off."""
        text = self.text("SWIFT_EXT_SHARE_PREFIX")
        return 1 if _is_off(text) else positive_integer("SWIFT_EXT_SHARE_PREFIX", text)

    def without_sharing(self) -> Settings:
        """These settings, for a model whose rows may share no prefix."""
        return Settings(tuple({**dict(self.given), "SWIFT_EXT_SHARE_PREFIX": "1"}.items()))

    @property
    def shares_turns(self) -> bool:
        """Whether the sequences of one row share their prefix: unless sharing is switched off in so many words."""
        return self.share_prefix > 1 or not self.text("SWIFT_EXT_SHARE_PREFIX")

    @property
    def lean_layers(self) -> bool:
        """Whether decoder layers get the speed-ups in `modeling.speedups.layers`."""
        return self._is_on("SWIFT_EXT_LEAN_LAYERS")

    @property
    def self_check(self) -> bool:
        """Whether a training job compares its fast paths with the plain one before step 1."""
        return self._is_on("SWIFT_EXT_SELF_CHECK")

    @property
    def fused_layers(self) -> bool | None:
        """Whether decoder layers get the kernels in `modeling.speedups.fused`. None for wherever they pay."""
        return self._is_on_or_auto("SWIFT_EXT_FUSED_LAYERS")

    @property
    def long_rows(self) -> bool | None:
        """Whether the MLP runs in tiles and layers' inputs wait on the host. None for batches that need it."""
        return self._is_on_or_auto("SWIFT_EXT_LONG_ROWS")

    def _is_on_or_auto(self, name: str) -> bool | None:
        return None if self.text(name).lower() in ("", "auto") else self._is_on(name)

    @property
    def activation_bytes(self) -> int | None:
        """How much a checkpointed decoder may keep beyond its layers' inputs. None for as much as there is room for."""
        text = self.text("SWIFT_EXT_ACTIVATION_GB")
        if text.lower() in ("", "auto"):
            return None
        if _is_off(text):
            return 0
        if not 0 <= _number(text) < math.inf:
            raise SetupError(f"SWIFT_EXT_ACTIVATION_GB must be auto, 0 or a number of gigabytes, but is {text!r}.")
        return int(_number(text) * 1e9)

    @property
    def feature_cache(self) -> str:
        """The folder for a frozen tower's outputs. Empty when that cache is off."""
        text = self.text("SWIFT_EXT_FEATURE_CACHE")
        if text.lower() in ("1", *ON_WORDS):
            raise SetupError(f"SWIFT_EXT_FEATURE_CACHE is {text!r}. Set it to the folder that is to hold the cache.")
        return "" if _is_off(text) else text

    @property
    def feature_cache_bytes(self) -> int:
        return self._gigabytes("SWIFT_EXT_FEATURE_CACHE_GB", 50)

    @property
    def prefix_cache_bytes(self) -> int | None:
        """How much of earlier chat turns an engine keeps. None when it keeps nothing."""
        capacity = self._gigabytes("SWIFT_EXT_CHAT_REUSE_GB", 4)
        return capacity if self._is_on("SWIFT_EXT_CHAT_REUSE") else None

    @property
    def decode_timeout(self) -> float | None:
        """Seconds to wait for the video decoder. None for no limit."""
        return self._seconds("SWIFT_EXT_DECODE_TIMEOUT", 300)

    @property
    def network_timeout(self) -> float | None:
        """Seconds to wait for a server. The variable and its default are ms-swift's."""
        return self._seconds("SWIFT_TIMEOUT", 20)

    @property
    def max_text_bytes(self) -> int:
        """The most text in one row or request. The default holds about half a million tokens."""
        return self._megabytes("SWIFT_EXT_MAX_TEXT_MB", 2)

    @property
    def max_request_bytes(self) -> int:
        """The largest body that `deploy` reads."""
        return self._megabytes("SWIFT_EXT_MAX_REQUEST_MB", 100)

    @property
    def max_image_pixels(self) -> int:
        """The largest image or video frame that `deploy` decodes. The default admits a 108-megapixel photo."""
        return self._count("SWIFT_EXT_MAX_IMAGE_PIXELS", 120_000_000)

    @property
    def max_request_pixels(self) -> int:
        """The most pixels that `deploy` decodes for all the images of one conversation."""
        return self._count("SWIFT_EXT_MAX_REQUEST_PIXELS", 1_000_000_000)

    @property
    def serves_without_key(self) -> bool:
        """Whether the operator lets a server listen beyond loopback with no `--api_key`."""
        return bool(self.text("SWIFT_EXT_NO_API_KEY")) and self._is_on("SWIFT_EXT_NO_API_KEY")

    @property
    def cache_home(self) -> Path:
        """The folder for what swift_ext keeps between runs without being asked."""
        return Path(self.text("XDG_CACHE_HOME") or Path.home() / ".cache", "swift_ext")

    def max_requests(self, default: int) -> int:
        """The most requests that `deploy` holds at once, in progress or waiting."""
        return self._count("SWIFT_EXT_MAX_REQUESTS", default)

    def vision_buckets(self, automatic: Sequence[int]) -> tuple[int, ...]:
        """The static sizes that the tower runs at. Empty when they are off, and `automatic` for "auto"."""
        name = "SWIFT_EXT_VISION_BUCKETS" if self.text("SWIFT_EXT_VISION_BUCKETS") else "VLLM_MULTIMODAL_BUCKETS"
        text = self.text(name)
        if _is_off(text):
            return ()
        if text.lower() == "auto":
            return tuple(automatic)
        return tuple(sorted({positive_integer(f"Each bucket in {name}", part) for part in text.split(",")}))

    def _is_on(self, name: str) -> bool:
        return switch(name, self.text(name) or "1")

    def _count(self, name: str, default: int) -> int:
        return positive_integer(name, self.text(name) or default)

    def _megabytes(self, name: str, default: float) -> int:
        return int(positive(name, self.text(name) or default) * 1e6)

    def _gigabytes(self, name: str, default: float) -> int:
        return int(positive(name, self.text(name) or default) * 1e9)

    def _seconds(self, name: str, default: float) -> float | None:
        if self.text(name).lower() in OFF_WORDS:
            return None
        seconds = _number(self.text(name) or default)
        if math.isnan(seconds):
            raise SetupError(f"{name} is {self.text(name)!r}. Set it to a number of seconds, or to 0 for no limit.")
        return seconds if 0 < seconds < 1e9 else None


def verbose() -> bool:
    """Whether `swift-ext` shows all that a job prints. It is no part of `Settings`, as it changes no result."""
    return switch("SWIFT_EXT_VERBOSE", os.environ.get("SWIFT_EXT_VERBOSE", "").strip())


def overwrite() -> bool:
    """Whether a `swift` command may replace an output that exists. `swift-ext` sets the variable for `--overwrite`."""
    return switch("SWIFT_EXT_OVERWRITE", os.environ.get("SWIFT_EXT_OVERWRITE", "").strip())


def form_flags() -> tuple[list[str], str | None]:
    """`--choices` and `--schema` of `swift-ext infer`, which sets the variable since ms-swift lacks the flags."""
    choices, schema = json.loads(os.environ.get("SWIFT_EXT_FORM_FLAGS") or "[[], null]")
    return choices, schema


def api_key() -> str:
    """What `score --endpoint` sends to a server. It is no part of `Settings`, which may be printed."""
    return os.environ.get("OPENAI_API_KEY", "").strip()


def is_vllm_trial() -> bool:
    """Whether this process tries out an untested vLLM, for the one that started it."""
    return bool(os.environ.get("SWIFT_EXT_VLLM_TRIAL"))


def launch_mode() -> str:
    """How `swift-ext` shows this job's output (see `launch.Mode`). It sets the variable itself; bare `swift` has ""."""
    return os.environ.get("SWIFT_EXT_LAUNCH_MODE", "")


def positive(name: str, given: object) -> float:
    """`given` as a number above 0, or a `SetupError` that calls it `name`."""
    if not 0 < (value := _number(given)) < math.inf:
        raise SetupError(f"{name} must be a number above 0, but is {given!r}.")
    return value


def positive_integer(name: str, given: object) -> int:
    """`given` as a whole number above 0, or a `SetupError` that calls it `name`."""
    if not ((value := _number(given)) > 0 and value.is_integer()):
        raise SetupError(f"{name} must be a whole number above 0, but is {given!r}.")
    return int(value)


def _is_off(text: str) -> bool:
    return text.lower() in ("", "0", *OFF_WORDS)


def switch(name: str, text: str) -> bool:
    """`text` as on or off, or a `SetupError` that calls it `name`."""
    if not _is_off(text) and text.lower() not in ("1", *ON_WORDS):
        raise SetupError(f"{name} must be 0 or 1, but is {text!r}.")
    return not _is_off(text)


def _number(given: object) -> float:
    try:
        return float(str(given))
    except ValueError:
        return math.nan
