"""Recipes: the configs that ship with the package. `configs` here is a link to the checkout's folder."""

from __future__ import annotations

import argparse
import difflib
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from swift_ext.errors import SetupError
from swift_ext.launch import CONFIG_SUFFIXES, read_config, read_options

FOLDER = Path(__file__).with_name("configs")
EXAMPLE_DATA = "examples/data/"
EXAMPLE_ROW = (
    '{"messages": [{"role": "user", "content": "<image>What is the total?"}, '
    '{"role": "assistant", "content": "12.50"}], "images": ["receipt.jpg"]}'
)


def shipped() -> dict[str, Path]:
    """Each recipe's file, by its name."""
    return {path.stem: path for path in sorted(FOLDER.glob("*.yaml"))}


def find(name: str) -> Path:
    """The file of the recipe `name`, or a `SetupError` that suggests others."""
    recipes = shipped()
    if name not in recipes:
        close = difflib.get_close_matches(Path(name).stem, recipes)
        suggestion = f" Did you mean {' or '.join(close)}?" if close else ""
        raise SetupError(f"There is no recipe {name!r}.{suggestion} `swift-ext recipes` lists them.")
    return recipes[name]


def command_for(config: Path) -> str:
    """The command that trains with a config."""
    return "rlhf" if "rlhf_type" in read_config([str(config)]) else "sft"


@contextmanager
def resolved(words: Sequence[str]) -> Iterator[list[str]]:
    """`words`, with the recipe or config that they start with as a path that ms-swift takes."""
    arguments = list(words)
    first = Path(arguments[0] if arguments and not arguments[0].startswith("-") else "")
    with tempfile.TemporaryDirectory(prefix="swift-ext-") as folder:
        if arguments and arguments[0] in shipped():
            arguments[0] = str(find(arguments[0]))
        elif first.suffix.lower() in CONFIG_SUFFIXES and not first.is_file():
            hint = f" For the recipe, give its name alone: {first.stem}." if first.stem in shipped() else ""
            raise SetupError(f"There is no config {first.absolute()}.{hint}")
        elif first.suffix.lower() in CONFIG_SUFFIXES and first.suffix not in CONFIG_SUFFIXES:
            # ms-swift knows a config only by a suffix in lower case.
            link = Path(folder, first.stem + first.suffix.lower())
            link.symlink_to(first.absolute())
            arguments[0] = str(link)
        _require_data(arguments)
        yield arguments


def _require_data(arguments: Sequence[str]) -> None:
    """ms-swift would look for a recipe's missing example rows on the hub."""
    for dataset in read_options(arguments)["dataset"]:
        if dataset.startswith(EXAMPLE_DATA) and not Path(dataset.partition("#")[0]).exists():
            raise SetupError(
                f"{dataset} is not in this folder: the recipes' example rows come only with swift_ext's source. "
                f"Give your own with --dataset train.jsonl, one row to a line. For `sft`, a row is:\n{EXAMPLE_ROW}"
            )


def list_main(argv: Sequence[str]) -> int:
    """List the recipes: ready-made configs, which any command takes by name in place of a YAML file."""
    argparse.ArgumentParser("swift-ext recipes", description=list_main.__doc__).parse_args(argv)
    recipes = shipped()
    width = max(map(len, recipes))
    for name, path in recipes.items():
        description = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<{width}}  {command_for(path):<4}  {description}")
    print("\nRun one with `swift-ext sft NAME --dataset train.jsonl`, or write it out with `swift-ext init NAME`.")
    return 0


def init_main(argv: Sequence[str]) -> int:
    """Write a recipe out, to edit."""
    parser = argparse.ArgumentParser("swift-ext init", description=init_main.__doc__)
    parser.add_argument("name", metavar="NAME", help="one that `swift-ext recipes` lists")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: NAME.yaml")
    options = parser.parse_args(argv)
    recipe = find(options.name)
    target = options.output or Path(recipe.name)
    if target.suffix.lower() not in (".yaml", ".yml"):
        raise SetupError(f"--output must end in .yaml, or no command would take {target} for a config.")
    try:
        with target.open("xb") as file:
            file.write(recipe.read_bytes())
    except OSError as error:
        raise SetupError(f"{target} cannot be written ({error.strerror}). Name another with --output.") from error
    print(f"Wrote {target}. Put your own file under `dataset:`, then run:")
    print(f"  swift-ext {command_for(recipe)} {shlex.quote(str(target))}")
    return 0
