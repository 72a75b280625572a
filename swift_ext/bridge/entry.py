"""One process of a job: `python -m swift_ext.bridge.entry COMMAND FLAGS` runs ms-swift's script for the command."""

import gc
import runpy
import sys

from swift_ext import terminal

if __name__ == "__main__":
    terminal.shorten_direct_output()
    # Collections would walk the libraries again and again as they are imported. The plugin turns them back on.
    gc.disable()
    runpy.run_module(f"swift.cli.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
