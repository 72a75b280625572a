"""Recipes: the configs that ship with the package."""

from __future__ import annotations

import argparse
import difflib
import shlex
from collections.abc import Sequence
from pathlib import Path

from swift_ext.config import RECIPES, SUFFIXES, Config
from swift_ext.errors import SetupError
from swift_ext.launch import as_argument
from swift_ext.outputs import OutputFile, add_overwrite_flag

EXAMPLE_DATA = "examples/data/"
EXAMPLE_ROW = (
    '{"messages": [{"role": "user", "content": "<image>What is the total?"}, '
    '{"role": "assistant", "content": "12.50"}], "images": ["receipt.jpg"]}'
)


def shipped() -> dict[str, Path]:
    """Each recipe's file, by its name."""
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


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
    return "rlhf" if "rlhf_type" in Config.of([str(config)]).flags else "sft"


def resolved(words: Sequence[str]) -> list[str]:
    """`words`, with the name of the recipe that they start with replaced by its path."""
    arguments = list(words)
    if arguments and arguments[0] in shipped():
        arguments[0] = str(find(arguments[0]))
    elif arguments and not arguments[0].startswith("-"):
        first = Path(arguments[0])
        if first.suffix.lower() in SUFFIXES and not first.is_file():
            hint = f" For the recipe, give its name alone: {first.stem}." if first.stem in shipped() else ""
            raise SetupError(f"There is no config {first.absolute()}.{hint}")
    _require_data(arguments)
    return arguments


def _require_data(arguments: Sequence[str]) -> None:
    """ms-swift would look for a recipe's missing example rows on the hub."""
    for dataset in Config.of(arguments).values("dataset"):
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
    add_overwrite_flag(parser)
    options = parser.parse_args(argv)
    recipe = find(options.name)
    target = options.output or Path(recipe.name)
    if target.suffix.lower() not in (".yaml", ".yml"):
        raise SetupError(f"--output must end in .yaml, or no command would take {target} for a config.")
    output = OutputFile.claim(target, [recipe], overwrite=options.overwrite)
    output.write(recipe.read_text(encoding="utf-8"))
    print(f"Wrote {output.path}. Put your own file under `dataset:`, then run:")
    print(f"  {shlex.join(['swift-ext', command_for(recipe), as_argument(output.path)])}")
    return 0
