"""Recipes: the configs that ship with the package."""

from __future__ import annotations

import argparse
import difflib
import hashlib
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from swift_ext.cli.methods import METHODS, combine, title
from swift_ext.config import RECIPES, SUFFIXES, Config
from swift_ext.errors import SetupError
from swift_ext.launch import CACHE_REMEDY, as_argument
from swift_ext.outputs import OutputFile, add_overwrite_flag, whole_file
from swift_ext.settings import Settings

SMALLEST_CARD = re.compile(r"^# Smallest card: (?P<size>\d+ GB)(, for each of (?P<count>\d+))?", re.MULTILINE)
EXAMPLE_DATA = "examples/data/"
EXAMPLE_ROW = (
    '{"messages": [{"role": "user", "content": "<image>What is the total?"}, '
    '{"role": "assistant", "content": "12.50"}], "images": ["receipt.jpg"]}'
)


def shipped() -> dict[str, Path]:
    """Each recipe's file, by its name."""
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


def find(name: str) -> Path:
    """The file of the recipe `name`, which may be RECIPE+METHOD, or a `SetupError` that suggests others."""
    recipes = shipped()
    recipe, *methods = name.split("+")
    if recipe not in recipes:
        close = difflib.get_close_matches(Path(recipe).stem, recipes)
        suggestion = f" Did you mean {' or '.join(close)}?" if close else ""
        raise SetupError(f"There is no recipe {recipe!r}.{suggestion} `swift-ext recipes` lists them.")
    return _stored(name, combine(recipes[recipe], methods)) if methods else recipes[recipe]


def _stored(name: str, text: str) -> Path:
    """Put a combined recipe in the cache, since each rank reads its config, and the run keeps a copy."""
    path = Settings.read().cache_home / "recipes" / hashlib.sha256(text.encode()).hexdigest()[:16] / f"{name}.yaml"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as partial:
            partial.write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(f"{path} cannot be written ({error.strerror}). {CACHE_REMEDY}") from error
    return path


def command_for(config: Path) -> str:
    """The command that trains with a config."""
    return "rlhf" if "rlhf_type" in Config.of([str(config)]).flags else "sft"


def resolved(words: Sequence[str]) -> list[str]:
    """`words`, with the name of the recipe that they start with replaced by its path."""
    arguments = list(words)
    if arguments and _names_a_recipe(arguments[0]):
        arguments[0] = str(find(arguments[0]))
    elif arguments and not arguments[0].startswith("-"):
        first = Path(arguments[0])
        if first.suffix.lower() in SUFFIXES and not first.is_file():
            hint = f" For the recipe, give its name alone: {first.stem}." if first.stem in shipped() else ""
            raise SetupError(f"There is no config {first.absolute()}.{hint}")
    _require_data(arguments)
    return arguments


def _names_a_recipe(word: str) -> bool:
    if word.startswith("-") or word.lower().endswith(SUFFIXES):
        return False
    return word in shipped() or "+" in word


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
    groups: dict[str, list[str]] = {}
    for name in sorted(recipes, key=_place_in_list):
        path = recipes[name]
        model, _, purpose = title(path).partition(": ")
        line = f"  {name:<{width}}  {command_for(path):<4}  {smallest_card(path):>9}  {purpose}"
        groups.setdefault("Demos" if name.startswith("demo") else model, []).append(line)
    demos = groups.pop("Demos")
    groups["Methods, to add to a recipe's name"] = [
        f"  {'+' + name:<{width}}  {command_for(path):<4}  {'':>9}  {title(path)}" for name, path in METHODS.items()
    ]
    groups["The jobs of `swift-ext demo`"] = demos
    for heading, lines in groups.items():
        print(heading, *lines, sep="\n")
    print(
        "\nThe GB are those of the smallest card that fits, computed and not measured. For your own rows, or with a\n"
        "method, `swift-ext check NAME --dataset train.jsonl --gpu_memory GB` computes it.\n"
        "Run one with `swift-ext sft qwen3_vl_image+qlora --dataset train.jsonl`, or write it out with "
        "`swift-ext init NAME`."
    )
    return 0


def smallest_card(recipe: Path) -> str:
    """The GPUs that a recipe's comment says it needs by the plan, such as "8 x 24 GB". Empty if it has no plan."""
    card = SMALLEST_CARD.search(recipe.read_text(encoding="utf-8"))
    if not card:
        return ""
    return f"{card['count']} x {card['size']}" if card["count"] else card["size"]


def _place_in_list(name: str) -> tuple[bool, bool, str]:
    """The models that most people tune come first."""
    return not name.startswith("qwen"), not name.startswith("smolvlm"), name


def init_main(argv: Sequence[str]) -> int:
    """Write a recipe out, to edit."""
    parser = argparse.ArgumentParser("swift-ext init", description=init_main.__doc__)
    parser.add_argument("name", metavar="NAME", help="one that `swift-ext recipes` lists, or NAME+METHOD")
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
