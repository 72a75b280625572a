"""Every command, flag, variable, recipe and link that the docs name exists, and the reference lacks none of ours."""

import contextlib
import io
import re
from functools import cache
from pathlib import Path

import pytest
import swift

import swift_ext
from swift_ext import settings
from swift_ext.bridge.flags import defaults
from swift_ext.cli import OWN_COMMANDS, SWIFT_COMMANDS, main, recipes, usage
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FLAG = re.compile(r"(?<![\w#-])--[a-z][\w-]*")
VARIABLE = re.compile(r"(?<=[`$ ])[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+(?=[`=/ ])")
COMMAND_LINE = re.compile(r"(?:^|`|=\S+ )swift-ext +([a-z]+)\b([^`#\n]*)", re.MULTILINE)
OTHER_PROGRAMS = re.compile(r"\b(?:vllm serve|pip|pytest|git|curl|wsl|tensorboard) [^`\n]*")
OTHER_FLAGS = {"--chat-template", "--config-format", "--max-model-len", "--mm-processor-kwargs", "--trust-remote-code"}
"""Those of `vllm serve` that a page names on their own."""
OTHER_VARIABLES = {"MODEL_SEQ_LEN", "VLLM_ENV"}
"""One that a page says we do not read, and the Makefile's."""

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def text_of(page):
    return page.read_text().replace("\\\n", " ")


@cache
def flags_of(command):
    """What a command takes. Some pass the flags that are not their own on to ms-swift."""
    passed_to = {"check": ["sft", "rlhf"], "score": ["infer"], "audit": ["infer"], "label": ["infer"]}
    hosts = [command] if command in SWIFT_COMMANDS else passed_to.get(command, [])
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return {"--help", *FLAG.findall(printed.getvalue()), *(f"--{name}" for host in hosts for name in defaults(host))}


@cache
def source(*folders):
    return "\n".join(path.read_text() for folder in folders for path in Path(folder).glob("**/*.py"))


@every_page
def test_each_command_line_has_flags_and_a_recipe_that_exist(page):
    for command, rest in COMMAND_LINE.findall(text_of(page)):
        assert command in (*SWIFT_COMMANDS, *OWN_COMMANDS, "plugin", "megatron")
        assert set(FLAG.findall(rest)) <= flags_of(command), f"swift-ext {command}{rest}"
        first = Path(next(iter(rest.split()), "").partition("+")[0])
        if re.fullmatch(r"configs/\w+\.yaml|[a-z0-9]+(_\w+)+", str(first)) and command != "miniature":
            assert first.stem in recipes.shipped()


@every_page
def test_each_flag_exists(page):
    scripts = re.findall(r'add_argument\(\s*"(--[\w-]+)', source(ROOT / "benchmarks", ROOT / "examples"))
    known = set().union(*map(flags_of, (*SWIFT_COMMANDS, *OWN_COMMANDS)), FLAG.findall(usage.OVERVIEW), scripts)
    assert not set(FLAG.findall(OTHER_PROGRAMS.sub("", text_of(page)))) - known - OTHER_FLAGS


@every_page
def test_each_variable_is_read(page):
    named = set(VARIABLE.findall(text_of(page))) - OTHER_VARIABLES
    ours = {name for name in named if name.startswith("SWIFT_EXT_")}
    assert not {name for name in ours if f'"{name}"' not in Path(settings.__file__).read_text()}
    # A page about the source may also name one of our constants.
    read = source(ROOT / "swift_ext", ROOT / "tests", Path(swift.__file__).parent)
    assert not {name for name in named - ours if not re.search(rf"[\"']{name}[\"']|\n{name}\b", read)}


@every_page
def test_each_link_leads_to_a_file_and_a_heading(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles], target


def test_the_reference_names_the_whole_public_surface():
    reference = (ROOT / "docs" / "reference.md").read_text()
    code = " ".join(re.findall("(?<!`)`([^`\n]+)`", reference))
    surface = {*SWIFT_COMMANDS, *OWN_COMMANDS, *swift_ext.__all__, *settings.VARIABLES, "SWIFT_EXT_VERBOSE"}
    assert not surface - set(re.findall(r"\w+", code))
    in_help = {name for page in usage.PAGES for name in re.findall(r"([A-Z_]+)=", usage.page(page))}
    assert in_help and not in_help - set(re.findall(r"\w+", code))
