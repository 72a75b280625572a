"""Reads a config: a YAML or JSON file of `flag: value` lines, whose section `ENV` sets environment variables."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from swift_ext.errors import RowError, SetupError
from swift_ext.nesting import parse_nested
from swift_ext.settings import OFF_WORDS, ON_WORDS

RECIPES = Path(__file__).with_name("configs")
"""The configs that ship with the package. In a checkout it is a link to the folder at the top."""
SUFFIXES = (".yaml", ".yml", ".json")
FILE_VARIABLE = "SWIFT_CONFIG_FILE"
"""Tells ms-swift which config to keep a copy of."""

# ms-swift takes seconds to import, so the flags that are no switches are named here. A test compares.
SPELLINGS_OF_OFF = {"save_strategy": "no", "eval_strategy": "no", "logging_strategy": "no", "report_to": "none"}
OFF_WHEN_UNSET = (
    *("adapters", "ref_adapters", "ref_model", "resume_from_checkpoint", "val_dataset", "cached_val_dataset"),
    *("deepspeed", "fsdp", "quant_method", "rope_scaling", "eval_metric", "external_plugins", "modules_to_save"),
    *("save_total_limit", "early_stop_interval", "neftune_noise_alpha", "split_dataset_ratio", "result_path"),
)
TEXT_FLAGS = (
    *("system", "response_prefix", "stop_words", "new_special_tokens", "model_name", "model_author"),
    *("model", "dataset", "output_dir", "logging_dir", "run_name", "served_model_name", "api_key"),
)

Flags = Mapping[str, tuple[str, ...]]
"""Each flag's name, without dashes in front and with underscores within, and its values."""


@dataclass(frozen=True)
class Config:
    """A command line, with the config that it starts with. Without a config, all but `typed` is empty."""

    typed: tuple[str, ...] = ()
    """The words after the config."""
    path: Path | None = None
    flags: Flags = field(default_factory=dict)
    """The file's flags. One that it leaves blank has no values."""
    variables: Mapping[str, str | None] = field(default_factory=dict)
    """The file's `ENV`, as written. One that it leaves blank is None."""

    @classmethod
    def of(cls, words: Sequence[str]) -> Config:
        """Read the config that `words` start with, or raise a `SetupError` that says what is wrong with it."""
        if not words or words[0].startswith("-") or not words[0].lower().endswith(SUFFIXES):
            return cls(tuple(words))
        path = Path(words[0])
        try:
            content = _load(path)
            variables = _variables(content.pop("ENV", None))
            flags = _once_each((_flag_name(key), value) for key, value in content.items())
            values = {name: _values(name, value) for name, value in flags.items()}
        except RowError as error:
            raise SetupError(f"The config {path} cannot be read. {error.message}") from error
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise SetupError(f"The config {path} cannot be read: {error}") from error
        return cls(tuple(words[1:]), path, values, variables)

    @property
    def words(self) -> list[str]:
        """The whole command line as flags. The typed ones come last, and so override the file's."""
        words = []
        for name, values in self.flags.items():
            if len(values) == 1 and values[0].startswith("-"):
                words.append(f"--{name}={values[0]}")
            elif values:
                words += [f"--{name}", *values]
        return [*words, *self.typed]

    @property
    def environment(self) -> dict[str, str]:
        """The variables that the file sets, and the one that names it."""
        if not self.path:
            return {}
        return {**_without_blanks(self.variables), FILE_VARIABLE: str(self.path)}

    def job_environment(self) -> dict[str, str]:
        """The variables that the job sees: the shell's, and beneath them the file's."""
        return _without_blanks({**self.environment, **os.environ})

    def values(self, name: str) -> list[str]:
        """The values that one flag ends up with."""
        for spelling, values in reversed(flags_in(self.words).items()):
            # argparse also takes the start of a name, as in `--external_plugin`.
            if name in (spelling, f"{spelling}s"):
                return list(values)
        return []


def flags_in(words: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The flags of a command line. Of a repeated one, the last holds."""
    flags: dict[str, tuple[str, ...]] = {}
    name = None
    for word in words:
        flag, equals, value = word.partition("=")
        # As in argparse, a word with a space in it is a value.
        if flag.startswith("--") and " " not in flag:
            name = _flag_name(flag)
            flags[name] = (value,) if equals else ()
        elif name:
            flags[name] += (word,)
    return flags


def _flag_name(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


def _without_blanks(variables: Mapping[str, str | None]) -> dict[str, str]:
    kept = {}
    for name, value in variables.items():
        # An empty CUDA_VISIBLE_DEVICES is how one hides every GPU.
        if value is not None and (value.strip() or name.endswith("_VISIBLE_DEVICES")):
            kept[name] = value
    return kept


class _Switch(str):
    """A word such as `no` or `on`, without quotes. Only its place says whether it is text or a truth value."""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and keeps as written what YAML would silently turn into something else."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        lines: dict[str, int] = {}
        for key in keys:
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ValueError(f"{key.value} is repeated, on lines {lines[key.value]} and {line}. Keep one.")
            if key.tag != "tag:yaml.org,2002:merge":
                lines[key.value] = line
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        """YAML takes 007 for octal and 12:30 for base 60."""
        if re.fullmatch(r"[-+]?0\d+|.*:.*", node.value):
            return str(node.value)
        if node.tag.endswith("int"):
            return self.construct_yaml_int(node)
        number = _Float(self.construct_yaml_float(node))
        number.spelling = node.value
        return number


class _Float(float):
    """Remembers its spelling, since a folder named 2025.10 is not 2025.1."""

    spelling = ""


_Loader.add_constructor("tag:yaml.org,2002:bool", lambda _, node: _Switch(node.value))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
# YAML 1.1 takes 1e-6 for text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789"))


def _load(path: Path) -> dict[str, object]:
    with path.open("rb") as file:
        if path.suffix.lower() == ".json":
            content = parse_nested(lambda source: json.load(source, object_pairs_hook=_once_each), file)
        else:
            content = parse_nested(lambda source: yaml.load(source, _Loader), file)
    if not isinstance(content, dict):
        raise ValueError("it must hold `flag: value` lines.")
    return content


def _once_each(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    content: dict[str, object] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"{key} is repeated. Keep one.")
        content[key] = value
    return content


def _variables(section: object) -> dict[str, str | None]:
    if not isinstance(section, dict | None):
        raise ValueError("ENV must hold `VARIABLE: value` lines.")
    variables: dict[str, str | None] = {}
    for name, value in (section or {}).items():
        if isinstance(value, list):
            raise ValueError(f"{name} under ENV is a list. Write it as a shell would, such as 0,1.")
        variables[name] = None if value is None else _word(value)
    return variables


def _values(name: str, value: object) -> tuple[str, ...]:
    """The words that follow a flag. There are none if it is unset."""
    if value is None:
        return ()
    if isinstance(value, list):
        return tuple(_word(each) for each in value if each is not None)
    word = _word(value)
    is_off = word.lower() in OFF_WORDS
    if is_off and name in SPELLINGS_OF_OFF:
        return (SPELLINGS_OF_OFF[name],)
    if is_off and name in OFF_WHEN_UNSET:
        return ()
    if not isinstance(value, _Switch | bool):
        return (word,)
    if is_off and name == "system":
        raise ValueError(f'write `system: ""` for no system prompt, or `system: "{word}"` for that word as the prompt.')
    if name in TEXT_FLAGS:
        return (word,)
    return ("false",) if is_off else ("true",)


def _word(value: object) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(_with_truth_values(value), ensure_ascii=False, default=str)
    if isinstance(value, _Float) and not value.spelling.lower().endswith((".inf", ".nan")):
        return value.spelling
    return str(value)


def _with_truth_values(value: object) -> object:
    """Within a flag's JSON value, such as a DeepSpeed configuration, a switch is true or false."""
    if isinstance(value, dict):
        return {key: _with_truth_values(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_truth_values(each) for each in value]
    if isinstance(value, _Switch):
        return value.lower() in ON_WORDS
    return value
