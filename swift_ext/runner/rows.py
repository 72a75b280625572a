"""Training's datasets: rows measured from their headers, alone or in packs, and loaded when they are asked for."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial

import datasets
from torch.utils.data import Dataset

from swift_ext.data.records import Record
from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import ORIGIN_KEY, Origin, RowError, SetupError
from swift_ext.geometry.load import Load, RowSize, batch_load, largest_batch
from swift_ext.geometry.packing import Group, Pack
from swift_ext.runner.media import MediaLoader
from swift_ext.runner.prefixes import Tokens, TokensFile, common_length
from swift_ext.runner.schedule import Options, schedule
from swift_ext.runner.survey import Survey, from_all_ranks, is_first_rank
from swift_ext.runner.template import Example, Item, Template
from swift_ext.runner.trees import saved_by_media_first, sharing_summary

logger = logging.getLogger("swift_ext")

MOST_FAILING_IN_A_ROW = 100
MOST_HASHED_BYTES = 16_384
"""A column with more than this for each row holds the media itself, which would take too long to hash."""


@dataclass(frozen=True, slots=True)
class Entry(RowSize):
    """An example's size and its place: the index of its row, and which piece of that row it is."""

    index: int = 0
    piece: int = 0

    @classmethod
    def at(cls, index: int, piece: int, size: RowSize) -> Entry:
        counts = map(_interned, (size.supervised, size.patches, size.patch_pairs, size.leading_text))
        supervised, patches, patch_pairs, leading_text = counts
        return cls(size.lengths, supervised, patches, patch_pairs, leading_text, index, piece)


@lru_cache(maxsize=4096)
def _interned(count: int) -> int:
    """One object for each common count, so that millions of entries do not each hold their own."""
    return count


@dataclass(frozen=True)
class _Measured:
    """What a worker reports of one example."""

    size: RowSize
    truncated: bool
    shareable: Tokens | None


def _measure(template: Template, with_tokens: bool, decode: bool, row: Record) -> list[_Measured]:
    measured = []
    for example in template.examples(row):
        with template.adding_origin(row):
            shareable = Tokens.of(example.sequences[0]).shareable() if with_tokens else None
            if decode:
                template.loaded(example, MediaLoader(template.preparer))
        measured.append(_Measured(example.size, example.truncated, shareable))
    return measured


def plan_rows(
    template: Template, rows: datasets.Dataset, survey: Survey, tokens: TokensFile | None = None, decode: bool = False
) -> list[Entry]:
    """The usable rows, from their headers or with `decode` from all their pixels. The others are skipped.

    On the first rank, `tokens` gets what each entry may share.
    """
    entries, truncated = [], 0
    for index, pieces in survey.usable(rows, partial(_measure, template, tokens is not None, decode)):
        for number, piece in enumerate(pieces):
            entries.append(Entry.at(index, number, piece.size))
            truncated += piece.truncated
            if tokens is not None and piece.shareable is not None and is_first_rank():
                tokens.append(piece.shareable)
    if truncated:
        logger.info("Rows cut to max_length by --truncation_strategy: %d.", truncated)
    return entries


def size_rows(template: Template, rows: datasets.Dataset, survey: Survey) -> list[Entry]:
    """An entry for every row. One that fails counts as one token, and is named when training reaches it."""
    return [Entry.at(index, 0, size) for index, size in survey.usable(rows, partial(_size, template))]


def _size(template: Template, row: Record) -> RowSize:
    try:
        return template.examples(row)[0].size
    except RowError:
        return RowSize((1,))


class Rows(Dataset[object]):
    """Loads entries on demand. Each item is one row."""

    def __init__(
        self,
        template: Template,
        rows: datasets.Dataset,
        entries: list[Entry],
        skipped: SkippedRows,
        options: Options,
        media: MediaLoader,
    ) -> None:
        self.template, self.rows, self.entries, self.skipped, self.options = template, rows, entries, skipped, options
        self.media = media

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int | str) -> object:
        """For ms-swift and transformers, which must get an item whatever happens."""
        if isinstance(index, str):
            return self.packed_length if index == "lengths" else self.rows[index]
        if index >= len(self):
            raise IndexError(index)
        return self.first_from(index)

    def first_from(self, index: int) -> Item | list[Item]:
        """The first item from `index` on that loads."""
        tries = min(len(self), MOST_FAILING_IN_A_ROW)
        for tried in range(tries):
            if item := self.fetch(self.pack((index + tried) % len(self))):
                return item
        raise self.too_many_failures(tries)

    def too_many_failures(self, count: int) -> SetupError:
        return SetupError(f"{count} rows in a row cannot be trained on. {self.skipped.path} says why.")

    @property
    def packed_length(self) -> list[int]:
        """Each item's length, for ms-swift's statistics and for `--group_by_length`."""
        return [max(entry.lengths) for entry in self.entries]

    @property
    def is_measured(self) -> bool:
        """Whether the entries' sizes are known."""
        return bool(self.entries[0].lengths)

    def loads(self) -> Iterator[Load]:
        """Each item's load, as a batch of its own."""
        per_token = self.template.preparer.patches_per_token
        return (batch_load(self.pack(index), self.entries, False, per_token) for index in range(len(self)))

    def largest_batch(self, size: int, padded: bool) -> Load:
        """The largest that any order of the items can put in a batch of `size`."""
        packs = map(self.pack, range(len(self)))
        return largest_batch(packs, self.entries, size, padded, self.template.preparer.patches_per_token)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the entries' content and order. It does not depend on where the dataset's files lie."""
        table = self.rows.data
        small = (name for name in table.column_names if table[name].nbytes <= MOST_HASHED_BYTES * len(table))
        own = sorted(name for name in small if name != "dataset" and not name.startswith("swift_ext"))
        state = hashlib.sha256()
        if own:
            for batch in self.rows.select_columns(own).with_format("arrow").iter(256):
                state.update(ascii(batch.to_pydict()).encode())
        if "messages" not in own and ORIGIN_KEY in table.column_names:
            # The rows' lines still tell their order.
            state.update(ascii([str(origin).rpartition(":")[2] for origin in self.rows[ORIGIN_KEY]]).encode())
        for entry in self.entries:
            state.update(b"%d," % entry.index)
        return state.hexdigest()

    def pack(self, index: int) -> Pack:
        """The entries of an item."""
        return [Group((index,))]

    def fetch(self, pack: Pack) -> Item | list[Item]:
        """The item with its pixels, or nothing if it fails."""
        return next(iter(self._load(pack[0], "skipped")), {})

    def _load(self, group: Group, action: str) -> list[Item]:
        """The group's rows that load. Each shares what was planned with the one before, as far as it still can."""
        items: list[Item] = []
        before: Tokens | None = None
        planned = 0
        examples_of = cache(lambda index: self.template.examples(self.rows[index]))
        for place, index in enumerate(group.rows):
            if place:
                planned = min(planned, group.shared[place - 1])
            entry = self.entries[index]
            row = self.rows[entry.index]
            try:
                with self.template.adding_origin(row):
                    example = self._piece(entry, examples_of(entry.index))
                    tokens = Tokens.of(example.sequences[0]).shareable() if group.shared else None
                    shared = 0 if before is None or tokens is None else common_length(before.first(planned), tokens)
                    item = self.template.loaded(example, self.media, shared)
            except RowError as error:
                self.skipped.skip(error, action)
                self.skipped.check_share(len(self.rows))
                continue
            if shared < planned:
                message = "%s and %s no longer begin alike, since a file has changed during the run. They share less."
                logger.warning(message, items[-1]["origin"], Origin.of(row))
            items.append({**item, "origin": Origin.of(row)})
            before, planned = tokens, len(example.sequences[0])
        return items

    def _piece(self, entry: Entry, of_its_row: list[Example]) -> Example:
        """The entry's example, unless that has outgrown its place."""
        examples = of_its_row[entry.piece :]
        if not examples or (self.options.packing and sum(examples[0].size.lengths) > sum(entry.lengths)):
            detail = "One of the row's files has changed since training began, and the row no longer fits its place."
            raise RowError("changed_file", detail, "Leave the files as they are during a run, or start it again.")
        return examples[0]


class Packs(Rows):
    """Each item is a pack of rows. A row that fails is left out of its pack."""

    def fill(self, tokens: Sequence[Tokens]) -> Packs:
        """Put the entries in packs. The first rank, which has their `tokens`, decides for all."""
        self.lengths = [sum(entry.lengths) for entry in self.entries]
        self.packs = from_all_ranks(self._decide(tokens) if is_first_rank() else [])
        return self

    def _decide(self, tokens: Sequence[Tokens]) -> list[Pack]:
        planned = schedule(self.lengths, tokens, self.options)
        if planned.sharing > 1 and (planned.saved or saved_by_media_first(tokens, planned.sharing)):
            logger.info(sharing_summary(tokens, self.lengths, planned.saved, planned.sharing))
        if self.options.turns:
            logger.info(
                "%d rows have %d sequences, whose shared prefixes save %d of %d tokens.",
                *(len(self.options.turns), len(self.entries), planned.saved, sum(self.lengths)),
            )
        if self.options.packing:
            logger.info("%d rows fill %d packs.", len(self.options.turns or self.entries), len(planned.packs))
        return planned.packs

    def __len__(self) -> int:
        return len(self.packs)

    @property
    def packed_length(self) -> list[int]:
        return [sum(group.cost(self.lengths) for group in pack) for pack in self.packs]

    def pack(self, index: int) -> Pack:
        return self.packs[index]

    def fetch(self, pack: Pack) -> list[Item]:
        return [item for group in pack for item in self._load(group, "left out of its pack")]
