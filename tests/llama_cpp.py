"""llama.cpp's converter and programs, where `make llama-cpp` puts them."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.listening import listening

FOLDER = Path(__file__).parent.parent / ".llama-cpp"
SOURCE, PROGRAMS = FOLDER / "source", FOLDER / "programs" / "bin"


@contextmanager
def export_and_serve(flags, folder, server_flags=()):
    """Run `export --to gguf` and the server command that it prints. Gives the server's URL, and what was printed."""
    command = [sys.executable, "-m", "swift_ext", "export", "--to", "gguf", *map(str, flags)]
    path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    printed = subprocess.check_output(command, env={**os.environ, "PATH": path}, text=True)
    program, *words = shlex.split(re.search("^ +(llama-server .*)", printed, re.MULTILINE)[1])
    with listening([PROGRAMS / program, *words, *server_flags], folder / "llama-server.log") as post:
        yield post.url, printed
