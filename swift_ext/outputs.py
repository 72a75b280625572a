"""The one way to write an output: whole or not at all, never over an input, and over another file only when told to."""

from __future__ import annotations

import argparse
import json
import logging
import os
import re
import shlex
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from swift_ext.errors import SetupError

GENERATOR = "swift-ext"
REPORT_MARKS = (f'{{\n  "generator": "{GENERATOR}",', f"<!doctype html>\n<!-- generator: {GENERATOR} -->")
"""How our JSON and HTML reports begin."""
STAGING = ".swift-ext-partial"
"""The ending of what is still being written."""
LOCK_FILE = ".swift-ext-lock"
BEST_LINK = "best-checkpoint"
OWN_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/")

logger = logging.getLogger("swift_ext")

Inputs = Iterable[str | Path]
"""Files and folders that a command reads. A name that leads nowhere is passed over."""


def add_overwrite_flag(parser: argparse.ArgumentParser) -> None:
    """Give a command `--overwrite`, which may be followed by true or false as ms-swift's flags are."""

    def boolean(word: str) -> bool:
        return bool(("false", "true").index(word.lower()))

    text = "replace an output that exists; an input is never replaced"
    parser.add_argument("--overwrite", nargs="?", const=True, default=False, type=boolean, metavar="true", help=text)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a new name to write to. It becomes `path` if the block ends well, and is removed if not.

    This asks no questions, so by itself it is only for our own state, such as caches and a checkpoint's files.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}{STAGING}")
    try:
        yield partial
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class OutputFile:
    """A file that the user asked for. `claim` it before the work starts, and write it afterwards."""

    path: Path
    overwrite: bool = False
    is_report: bool = False
    """A report replaces an earlier one of ours unasked."""

    @classmethod
    def claim(
        cls, path: str | Path, inputs: Inputs = (), *, overwrite: bool = False, is_report: bool = False
    ) -> OutputFile:
        """Raise a `SetupError` now if writing `path` would fail, or would destroy something."""
        output = cls(Path(path).expanduser(), overwrite, is_report)
        with _writing(output.path):
            if output.path.is_dir():
                raise SetupError(f"{output.path} cannot be written: it is a folder. Name a file.")
            output.spare(inputs)
            output._refuse_to_replace()
            if not output._is_stream():
                _require_writable(output.path, _real(output.path).parent)
        return output

    def spare(self, inputs: Inputs) -> None:
        """Raise a `SetupError` if the file is one of `inputs` under any name, or is a part of a folder among them."""
        if not self.path.is_file():
            return
        places = [self.path]
        if not self._is_earlier_report():
            places += [*self.path.absolute().parents, *_real(self.path).parents]
        _refuse_inputs(self.path, places, inputs)

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Yield the file for UTF-8 text. Until the block ends well, whatever was at the path stays as it was."""
        with _writing(self.path):
            if self._is_stream():
                with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    yield file
                return
            target = _real(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(target) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
                # Another program may have written it since the claim.
                self._refuse_to_replace()

    @contextmanager
    def growing(self) -> Iterator[Path]:
        """Yield NAME.partial, for lines that are costly to make. It becomes the file, or stays if the block fails."""
        if self._is_stream():
            yield self.path
            return
        target = _real(self.path)
        partial, lock_file = target.with_name(f"{target.name}.partial"), target.with_name(f".{target.name}{LOCK_FILE}")
        with _writing(self.path):
            lock = _lock(lock_file, self.path)
            partial.unlink(missing_ok=True)
            partial.touch()
        try:
            yield partial
            self._refuse_to_replace()
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            partial.replace(target)
        except BaseException:
            logger.warning("%s is not written. The lines so far are in %s.", self.path, partial)
            raise
        finally:
            lock_file.unlink(missing_ok=True)
            lock.close()

    def write(self, text: str) -> None:
        with self.open() as file:
            file.write(text)

    def write_json_report(self, content: Mapping[str, object]) -> None:
        """Write `content` with the mark by which a later run knows the file."""
        self.write(json.dumps({"generator": GENERATOR, **content}, indent=2) + "\n")

    def _refuse_to_replace(self) -> None:
        if self.overwrite or self._is_stream() or not self.path.exists():
            return
        if self.path.stat().st_size and not self._is_earlier_report():
            raise SetupError(f"{self.path} exists, and would be overwritten. Name another file, or add --overwrite.")

    def _is_stream(self) -> bool:
        """A pipe or a terminal, which holds nothing to lose and cannot be replaced."""
        return str(self.path).startswith(OWN_STREAMS) or (self.path.exists() and not self.path.is_file())

    def _is_earlier_report(self) -> bool:
        if not self.is_report or self._is_stream():
            return False
        with self.path.open(encoding="utf-8", errors="replace") as file:
            return file.read(100).startswith(REPORT_MARKS)


@dataclass(frozen=True)
class OutputFolder:
    """A folder that the user asked for. `claim` it before the work starts, and fill it inside `open`."""

    path: Path
    inputs: tuple[str | Path, ...] = ()
    overwrite: bool = False

    @classmethod
    def claim(cls, path: str | Path, inputs: Inputs = (), *, overwrite: bool = False) -> OutputFolder:
        """Raise a `SetupError` now if writing into `path` would fail, or would destroy something."""
        output = cls(Path(path).expanduser(), tuple(inputs), overwrite)
        with _writing(output.path):
            _refuse_inputs(output.path, [output.path], output.inputs)
            output._refuse_to_replace()
            _require_writable(output.path, _real(output.path))
        return output

    @contextmanager
    def open(self, outdated: Sequence[str] = ()) -> Iterator[Path]:
        """Yield an empty folder, whose content moves to the path if the block ends well.

        It replaces what has the same name, and what matches a pattern in `outdated`. Other files there stay.
        """
        target = _real(self.path)
        # An existing folder may be a mount point or the working folder, so it is filled and not replaced.
        staging = target / STAGING if target.exists() else target.with_name(f".{target.name}{STAGING}")
        with _writing(self.path), _lock(staging / LOCK_FILE, self.path):
            # What a killed command left.
            shutil.rmtree(staging / "new", ignore_errors=True)
            shutil.rmtree(staging / "old", ignore_errors=True)
            try:
                (staging / "new").mkdir()
                yield staging / "new"
                self._refuse_to_replace()
                self._move_in(staging, target, outdated)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    @staticmethod
    def destination(folder: Path) -> Path:
        """Where the content of a folder that `open` has yielded will end up. Any other folder is its own."""
        staging = folder.parent
        if not staging.name.endswith(STAGING):
            return folder
        return staging.parent / staging.name.removesuffix(STAGING).removeprefix(".")

    def _move_in(self, staging: Path, target: Path, outdated: Sequence[str]) -> None:
        if not target.exists():
            (staging / "new").rename(target)
            return
        new = list((staging / "new").iterdir())
        old = {target / entry.name for entry in new if os.path.lexists(target / entry.name)}
        for pattern in outdated:
            old.update(target.glob(pattern))
        _refuse_to_remove(old, self.inputs)
        # All that is old goes before anything new comes, so that a kill cannot leave a mixture that loads.
        (staging / "old").mkdir()
        for entry in old:
            entry.rename(staging / "old" / entry.name)
        for entry in new:
            entry.rename(target / entry.name)

    def _refuse_to_replace(self) -> None:
        if self.path.exists() and set(os.listdir(self.path)) - {STAGING} and not self.overwrite:
            raise SetupError(f"{self.path} holds files already. Name another folder, or add --overwrite.")


@dataclass(frozen=True)
class RunFolder:
    """The folder of a job that writes as it goes. One job at a time has it."""

    path: Path
    earlier_checkpoints: tuple[Path, ...] = ()
    """Those of another job, which this one has been told to replace."""

    @classmethod
    def claim(
        cls,
        path: str | Path,
        inputs: Sequence[str] = (),
        files: Sequence[str] = (),
        *,
        resumed: str | None = None,
        overwrite: bool = False,
    ) -> RunFolder:
        """Raise a `SetupError` if the job would destroy something. `files` are the names that it writes anew."""
        folder = Path(path)
        _refuse_inputs(folder, [folder], inputs)
        checkpoints = [each for each in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", each.name)]
        held_a_job = bool(checkpoints) or (folder / LOCK_FILE).exists() or _records_itself(folder)
        for name in files:
            OutputFile.claim(folder / name, filter(os.path.isfile, inputs), overwrite=overwrite or held_a_job)
        if resumed and _real(resumed) in map(_real, checkpoints):
            return cls(folder)
        if checkpoints and not overwrite:
            # A job that was killed may have left its last one unfinished.
            finished = [each for each in checkpoints if (each / "trainer_state.json").is_file()]
            last = max(finished or checkpoints, key=lambda each: int(each.name.removeprefix("checkpoint-")))
            raise SetupError(
                f"{folder} holds another job's checkpoints, which this one would replace or delete. Name another "
                f"--output_dir, go on with {shlex.join(['--resume_from_checkpoint', str(last)])}, or add --overwrite "
                "to delete them."
            )
        _refuse_to_remove(checkpoints, [*inputs, resumed or ""])
        return cls(folder, tuple(checkpoints))

    def lock(self) -> BinaryIO:
        """Hold the folder against other jobs, until what is returned is closed."""
        with _writing(self.path):
            return _lock(self.path / LOCK_FILE, self.path)

    def link_best(self, checkpoint: str) -> None:
        """Point `best-checkpoint` at one of the folder's checkpoints. Some file systems have no links."""
        link = self.path / BEST_LINK
        if link.is_symlink() or not link.exists():
            with suppress(OSError), whole_file(link) as partial:
                partial.symlink_to(os.path.relpath(checkpoint, self.path))

    def remove_earlier_checkpoints(self) -> None:
        if self.earlier_checkpoints and (self.path / BEST_LINK).is_symlink():
            (self.path / BEST_LINK).unlink()
        for checkpoint in self.earlier_checkpoints:
            if checkpoint.is_symlink():
                checkpoint.unlink()
            else:
                shutil.rmtree(checkpoint)


def _records_itself(folder: Path) -> bool:
    """Whether ms-swift has run a job in `folder`. A model's copy of args.json names another folder."""
    try:
        return folder.samefile(json.loads((folder / "args.json").read_bytes())["output_dir"])
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _lock(lock_file: Path, output: Path) -> BinaryIO:
    """The system lets go when the file is closed or the process ends, however it ends. No child inherits the lock."""
    # Windows lacks it, and must get as far as the message that says so.
    import fcntl

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    file = lock_file.open("ab")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.close()
        raise SetupError(f"Another command is writing {output}. Wait for it to end, or name another output.") from None
    except OSError:
        # Some network file systems have no locks, and must still be usable.
        pass
    return file


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error}") from error


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _require_writable(path: Path, folder: Path) -> None:
    """`folder` is where new entries will be made. It need not exist yet."""
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if not nearest.is_dir():
        raise SetupError(f"{path} cannot be written: {nearest} is not a folder.")
    for place in (nearest, path):
        if place.exists() and not os.access(place, os.W_OK):
            raise SetupError(f"{path} cannot be written: {place} is read-only.")


def _identity(path: str | Path) -> tuple[int, int] | None:
    """What all names of one file have in common, through symbolic and hard links."""
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _refuse_to_remove(entries: Iterable[Path], inputs: Sequence[str | Path]) -> None:
    """An input may be one of `entries`, or lie inside one."""
    guarded = list(inputs)
    for each in filter(os.path.exists, inputs):
        guarded += _real(each).parents
    for entry in entries:
        _refuse_inputs(entry, [entry], guarded)


def _refuse_inputs(output: Path, places: Sequence[Path], inputs: Inputs) -> None:
    identities = set(map(_identity, places)) - {None}
    for each in inputs:
        if _identity(each) in identities:
            raise SetupError(f"{output} is an input ({each}), and would be overwritten. Name another output.")
