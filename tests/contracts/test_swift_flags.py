"""`swift_ext.api` has a list of ms-swift's flags. `python -m tests.contracts.test_swift_flags` writes it anew."""

import textwrap
from collections import defaultdict

import yaml

from swift_ext.api.keywords import SWIFT_FLAGS, flags_of, variables_of
from swift_ext.bridge.flags import defaults

COMMANDS = ("sft", "pt", "rlhf", "infer", "export")


def by_commands():
    flags = {command: defaults(command) for command in COMMANDS}
    groups = defaultdict(list)
    for name in sorted(set().union(*flags.values())):
        groups[" ".join(command for command in COMMANDS if name in flags[command])].append(name)
    return {commands: " ".join(names) for commands, names in sorted(groups.items())}


def test_the_list_is_ms_swifts():
    assert yaml.safe_load(SWIFT_FLAGS.read_text()) == by_commands()


def test_no_keyword_has_two_meanings():
    for command in (*COMMANDS, "check", "score", "audit", "label"):
        assert flags_of(command) & {*variables_of(command), "env"} == {"max_pixels"}


if __name__ == "__main__":
    lines = ["# ms-swift's flags, by the commands that take them. tests/contracts/test_swift_flags.py writes this."]
    for commands, names in by_commands().items():
        lines += [f"{commands}:", textwrap.indent(textwrap.fill(names, 118), "  ")]
    SWIFT_FLAGS.write_text("\n".join(lines) + "\n")
