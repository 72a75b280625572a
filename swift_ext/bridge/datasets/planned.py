"""Training's datasets: lengths from headers, packs and shared prefixes, and a name for every row left out."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import datasets
from swift.arguments import SftArguments
from swift.dataset import AddLengthPreprocessor
from swift.utils import is_master
from torch.utils.data import Dataset

from swift_ext.bridge.datasets.survey import from_all_ranks, survey
from swift_ext.bridge.templates.encoded import Encoded, row_plan, size_of
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.training.loss import needs_full_logits
from swift_ext.data.records import Record
from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import ORIGIN_KEY, Origin, RowError, SetupError
from swift_ext.families.spec import media_key
from swift_ext.geometry import packing
from swift_ext.geometry.load import Load, RowSize, batch_load, largest_batch
from swift_ext.geometry.packing import Group, Pack, Signature
from swift_ext.runner.schedule import Options, same_prefix, schedule
from swift_ext.runner.signatures import SignatureFile

logger = logging.getLogger("swift_ext")

MOST_FAILING_IN_A_ROW = 100
MOST_HASHED_BYTES = 16_384
"""A column with more than this for each row holds the media itself, which would take too long to hash."""


@dataclass(frozen=True, slots=True)
class Entry(RowSize):
    """One thing to train on: a row, or under `--truncation_strategy split` one piece of it."""

    index: int = 0
    piece: int = 0


@dataclass(frozen=True)
class _Piece:
    size: RowSize
    cut: bool = False
    signature: Signature | None = None


def _pieces(template: MediaTemplate, row: Record) -> list[Encoded]:
    planned = template.plan(row, return_length=True)
    return planned if isinstance(planned, list) else [planned]


def _examine(template: MediaTemplate, signatures: bool, decode: bool, row: Record) -> list[_Piece]:
    pieces = []
    for planned in _pieces(template, row):
        with template.naming(row):
            signature = Signature.of(row_plan(planned), media_key) if signatures else None
            if decode:
                template.load(planned)
        cut = template.truncation_strategy != "split" and any(key.endswith("cut_from") for key in planned)
        pieces.append(_Piece(size_of(planned, template.preparer.joined_frames), cut, signature))
    return pieces


def _size(template: MediaTemplate, row: Record) -> RowSize:
    """A row that fails counts as one token. It is named when training reaches it."""
    try:
        return size_of(_pieces(template, row)[0], template.preparer.joined_frames)
    except RowError:
        return RowSize((1,))


@lru_cache(maxsize=4096)
def _shared(count: int) -> int:
    """One object for each common count, so that millions of entries do not each hold their own."""
    return count


def _entry(size: RowSize, index: int, piece: int = 0) -> Entry:
    return Entry(size.lengths, _shared(size.supervised), _shared(size.patches), _shared(size.patch_pairs), index, piece)


def plan_rows(
    template: MediaTemplate,
    rows: datasets.Dataset,
    args: SftArguments,
    signatures: SignatureFile | None = None,
    decode: bool = False,
    split: str = "",
) -> list[Entry]:
    """The usable rows, from their headers or with `decode` from all their pixels. The others are skipped.

    On the first rank, `signatures` gets one for each entry.
    """
    entries, cut = [], 0
    for index, pieces in survey(rows, partial(_examine, template, signatures is not None, decode), args, split):
        for number, piece in enumerate(pieces):
            entries.append(_entry(piece.size, index, number))
            cut += piece.cut
            if signatures is not None and piece.signature and is_master():
                signatures.append(piece.signature)
    if cut:
        logger.info("Rows cut to max_length by --truncation_strategy %s: %d.", args.truncation_strategy, cut)
    return entries


class Rows(Dataset[object]):
    """Encodes entries on demand. Each item is one row."""

    def __init__(
        self,
        template: MediaTemplate,
        rows: datasets.Dataset,
        entries: list[Entry],
        skipped: SkippedRows,
        options: Options,
    ) -> None:
        self.template, self.rows, self.entries, self.skipped, self.options = template, rows, entries, skipped, options

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int | str) -> object:
        """For ms-swift and transformers, which must get an item whatever happens."""
        if isinstance(index, str):
            return self.packed_length if index == "lengths" else self.rows[index]
        if index >= len(self):
            raise IndexError(index)
        return self.first_from(index)

    def first_from(self, index: int) -> Encoded | list[Encoded]:
        """The first item from `index` on that loads."""
        for tried in range(min(len(self), MOST_FAILING_IN_A_ROW)):
            if item := self.fetch(self.pack((index + tried) % len(self))):
                return item
        raise self.too_many_failures(tried + 1)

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

    def largest_batch(self, size: int) -> Load:
        """The largest that any order of the items can put in a batch of `size`."""
        packs, per_token = map(self.pack, range(len(self))), self.template.preparer.patches_per_token
        return largest_batch(packs, self.entries, size, not self.template.padding_free, per_token)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the entries' content and order. It does not depend on where the dataset's files lie."""
        table = self.rows.data
        small = (name for name in table.column_names if table[name].nbytes <= MOST_HASHED_BYTES * len(table))
        own = sorted(name for name in small if name != "dataset" and not name.startswith("swift_ext"))
        state = hashlib.sha256()
        for batch in self.rows.select_columns(own).with_format("arrow").iter(256) if own else ():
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

    def fetch(self, pack: Pack, action: str = "skipped") -> Encoded | list[Encoded]:
        """The item with its pixels, or nothing if it fails. `action` is what the record then says became of it."""
        return next(iter(self._encode(pack[0], action)), {})

    def _encode(self, group: Group, action: str) -> list[Encoded]:
        """The group's rows that load, in an order in which each follows the row whose prefix it shares."""
        families: list[list[Encoded]] = []
        for entry in (self.entries[index] for index in group.rows):
            row = self.rows[entry.index]
            try:
                with self.template.naming(row):
                    self._join(self._plan(entry, row), families, group.prefix)
            except RowError as error:
                self.skipped.skip(error, action)
                self.skipped.check_share(len(self.rows))
        return [encoded for family in families for encoded in family]

    def _plan(self, entry: Entry, row: Record) -> Encoded:
        pieces = _pieces(self.template, row)[entry.piece :]
        if not pieces or (self.options.packing and sum(pieces[0]["lengths"]) > sum(entry.lengths)):
            detail = "One of the row's files has changed since training began, and the row no longer fits its place."
            raise RowError("changed_file", detail, "Leave the files as they are during a run, or start it again.")
        return {**pieces[0], "origin": Origin.of(row)}

    def _join(self, encoded: Encoded, families: list[list[Encoded]], prefix: int) -> None:
        """Load a row, and add it to the rows that begin as it does. Only a replaced file makes a second such family."""
        plan = row_plan(encoded)
        family = next((each for each in families if same_prefix(row_plan(each[0]), plan, prefix)), None)
        encoded["shared"] = prefix if family else 0
        self.template.load(encoded)
        if family:
            family.append(encoded)
            return
        if families:
            logger.warning(
                "%s and %s no longer begin alike, since a file has changed during the run. Each trains on its own.",
                families[0][0]["origin"],
                encoded["origin"],
            )
        families.append([encoded])


class Packs(Rows):
    """Each item is a pack of rows. A row that fails is left out of its pack."""

    def fill(self, signatures: Sequence[Signature]) -> Packs:
        """Put the entries in packs. The first rank, which has the signatures, decides for all."""
        self.template.packing = self.template.padding_free = True
        self.lengths = [sum(entry.lengths) for entry in self.entries]
        self.packs = from_all_ranks(self._decide(signatures) if is_master() else [])
        return self

    def _decide(self, signatures: Sequence[Signature]) -> list[Pack]:
        planned = schedule(self.lengths, signatures, self.options)
        if planned.sharing > 1:
            logger.info(packing.sharing_summary(signatures, self.lengths, planned.saved, planned.sharing))
        logger.info("%d rows fill %d packs.", len(self.entries), len(planned.packs))
        return planned.packs

    def __len__(self) -> int:
        return len(self.packs)

    @property
    def packed_length(self) -> list[int]:
        return [sum(group.cost(self.lengths) for group in pack) for pack in self.packs]

    def pack(self, index: int) -> Pack:
        return self.packs[index]

    def fetch(self, pack: Pack, action: str = "skipped") -> list[Encoded]:
        return [encoded for group in pack for encoded in self._encode(group, "left out of its pack")]


def options_of(args: SftArguments, template: MediaTemplate, ranks: int) -> Options:
    """What the flags and variables say about the training rows' packs."""
    # Preference trainers share within each row, and never between rows.
    supervised = not hasattr(args, "rlhf_type")
    return Options(
        packing=args.packing,
        capacity=args.packing_length or template.max_length,
        in_order=args.packing_strategy == "sequential",
        share=template.settings.share_prefix if supervised else 1,
        seed=args.data_seed or 0,
        ranks=ranks,
        streaming=args.streaming,
        generative=supervised and args.task_type == "causal_lm",
        full_logits=needs_full_logits(args),
    )


def prepare(
    template: MediaTemplate,
    rows: datasets.Dataset,
    args: SftArguments,
    options: Options,
    name: str,
    decode: bool = False,
) -> Rows:
    """The "training" or "validation" set, as `name` says. With `decode`, only rows that are known to load are kept."""
    skipped, signatures = SkippedRows(args.output_dir, args.strict, split=name), SignatureFile()
    lazy = args.lazy_tokenize and args.truncation_strategy != "split" and not decode
    if lazy and options.ranks > 1 and args.train_dataloader_shuffle and args.task_type != "embedding":
        logger.info("Rows are measured first, to give the ranks equal work. --train_dataloader_shuffle false skips it.")
        entries = [_entry(size, index) for index, size in survey(rows, partial(_size, template), args)]
    elif lazy:
        entries = [Entry(index=index) for index in range(len(rows))]
    else:
        entries = plan_rows(template, rows, args, signatures if options.sharing > 1 else None, decode, name)
    if not entries:
        raise SetupError(f"No {name} row can be trained on. {skipped.path} says why.")
    if len(entries) < options.ranks:
        raise SetupError(
            f"There are {len(entries)} {name} rows for {options.ranks} ranks. Add rows or use fewer ranks."
        )
    if options.packing:
        return Packs(template, rows, entries, skipped, options).fill(signatures)
    return Rows(template, rows, entries, skipped, options)


def lengths_from_headers(
    original: Callable[[AddLengthPreprocessor, Record], Record], self: AddLengthPreprocessor, row: Record
) -> Record:
    """For `swift export --to_cached_dataset`."""
    if not isinstance(self.template, MediaTemplate):
        return original(self, row)
    return {**row, "lengths": self.template.plan(row, return_length=True)["lengths"]}
