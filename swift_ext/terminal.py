"""The job's side of `swift-ext`'s short log and plain errors."""

from __future__ import annotations

import errno
import logging
import re
import sys
import traceback
import warnings
from functools import cache, partial
from pathlib import Path
from types import TracebackType

from swift_ext import settings
from swift_ext.errors import RowError, SetupError
from swift_ext.launch import CACHE_REMEDY, Event, Mode
from swift_ext.logs import tolerate_lost_output
from swift_ext.redaction import redact

LONGEST_INFO = 400
"""ms-swift's longer messages are its dumps of the arguments, the configuration and the model."""
NOISE = re.compile(
    r"trust_remote_code=True|tokenizer has new PAD/BOS/EOS|`torch_dtype` is deprecated|mtime may not be reliable"
    r"|Model config: pad_token_id must be|Setting accelerator to CPU"
)
"""Warnings of the libraries that a sound job gets too, and that no user can act on."""
CHATTER = re.compile(
    r"Successfully (registered|loaded|imported)|rank: |Setting |Because |Global seed"
    r"|(Start|End) time of|[\w.]+: (\S+|`.*`)$"
)
"""The starts of ms-swift's lines that only repeat a setting."""
NOISY_LOGGERS = ("swift", "DeepSpeed", "transformers.configuration_utils", "transformers.modeling_utils")
WORKER_TRACEBACK = re.compile(r"Caught \w+ in DataLoader worker.*\n[\w.]+Error: ", re.DOTALL)


@cache
def attach() -> None:
    """Let the job outlive its output, and report to `swift-ext` if that started this process."""
    tolerate_lost_output()
    if not settings.launch_mode():
        return
    mode = Mode(settings.launch_mode())
    sys.excepthook = partial(report_failure, mode)
    if mode == Mode.RELAYED:
        for name, level in (("swift_ext", logging.INFO), ("swift", logging.WARNING), ("transformers", logging.WARNING)):
            logging.getLogger(name).addHandler(_ToLauncher(level))


def shorten_direct_output() -> None:
    """For a job that shows its own output: hide what nobody needs to read. Call it before ms-swift is imported."""
    if settings.launch_mode() in (Mode.DIRECT, Mode.CALLED) and not settings.verbose():
        hide_noise()
        logging.getLogger("swift").addFilter(_is_worth_reading)


def hide_noise() -> None:
    """Drop the libraries' warnings that a sound job gets too."""
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated", FutureWarning)
    for name in NOISY_LOGGERS:
        logging.getLogger(name).addFilter(_is_no_noise)


def _is_no_noise(record: logging.LogRecord) -> bool:
    return not NOISE.search(record.getMessage())


def say(text: str) -> None:
    """Print `text`, and have it shown in the short log too."""
    print(text, flush=True)
    if settings.launch_mode() == Mode.RELAYED:
        Event("say", text).send()


class _ToLauncher(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _is_worth_reading(record):
            label = "Warning: " if record.levelno >= logging.WARNING else ""
            Event("say", label + record.getMessage()).send()


def _is_worth_reading(record: logging.LogRecord) -> bool:
    if record.name.startswith("swift_ext"):
        return True
    message = record.getMessage()
    if record.levelno >= logging.WARNING:
        return _is_no_noise(record)
    return len(message) <= LONGEST_INFO and "\n" not in message and not CHATTER.match(message)


def report_failure(mode: Mode, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Report the error that ends this process: in one message if the user can mend it, and else with its traceback."""
    plain = explain(error)
    if not plain and mode != Mode.DIRECT and _is_about_flags(error):
        plain = str(error)
    if mode == Mode.RELAYED or not plain or settings.verbose():
        print(redact("".join(traceback.format_exception(kind, error, trace))), end="", file=sys.stderr)
    if mode == Mode.DIRECT:
        if plain:
            print(f"swift-ext: {plain}", file=sys.stderr)
    elif plain:
        Event("error", plain, _row_fields(error)).send()
    else:
        Event("crash", f"{kind.__name__}: {error}").send()


def _is_about_flags(error: BaseException) -> bool:
    """Whether ms-swift has refused the flags or their model, which it does with built-in errors."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, AssertionError | OSError | ValueError) and "parse_args_into_dataclasses" in callers


def _row_fields(error: BaseException) -> dict[str, str]:
    """What rebuilds a row's error in another process. Empty for any other."""
    if not isinstance(error, RowError):
        return _row_fields(error.__cause__) if error.__cause__ and not isinstance(error, SetupError) else {}
    fields = {"cause": error.cause, "detail": WORKER_TRACEBACK.sub("", error.detail).strip(), "remedy": error.remedy}
    fields["origin"] = str(error.origin or "")
    return {name: redact(text) for name, text in fields.items()}


def explain(error: BaseException) -> str | None:
    """The message for a fault that the user can mend without a traceback. None for any other."""
    if isinstance(error, SetupError | RowError):
        return WORKER_TRACEBACK.sub("", str(error)).strip()
    if str(error).startswith("remaining_argv: "):
        words = str(error).removeprefix("remaining_argv: ")
        return f"This command does not take {words}. Add --help for the common flags, or --help-all for every one."
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES) and _is_a_cache(error.filename):
        return f"The cache {error.filename} cannot be used ({error.strerror}). {CACHE_REMEDY}"
    return explain(error.__cause__) if error.__cause__ else None


def _is_a_cache(path: object) -> bool:
    """The libraries keep their caches in hidden folders of the home folder."""
    return str(path).startswith(f"{Path.home()}/.")
