"""Training's datasets: lengths from headers, packs and shared prefixes, and a name for every row left out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch.distributed as dist
from swift.arguments import SftArguments
from swift.utils import is_local_master
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from swift_ext.bridge.datasets.skipping import skipped_on_all_ranks
from swift_ext.bridge.templates.encoded import Encoded, row_plan
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.training.loss import needs_full_logits
from swift_ext.data.schedule import Options, schedule
from swift_ext.data.skipped import SkippedRows, is_fatal
from swift_ext.errors import RowError, SetupError
from swift_ext.families.spec import media_key
from swift_ext.geometry import packing
from swift_ext.geometry.packing import Signature

logger = logging.getLogger("swift_ext")

CHUNK_ROWS = 32
MOST_REPLACEMENTS = 100


@dataclass(frozen=True)
class Entry:
    """One thing to train on: a row, or under `--truncation_strategy split` one piece of it."""

    index: int
    piece: int = 0
    lengths: tuple[int, ...] = ()
    """A preference or embedding row has several sequences."""
    signature: Signature | None = None
    cut: bool = False


class _Planning(Dataset[list[Entry | RowError]]):
    """Plans this rank's share of the rows, a chunk at a time."""

    def __init__(self, template: MediaTemplate, rows: Any, share: range, signatures: bool) -> None:
        self.template, self.rows, self.share, self.signatures = template, rows, share, signatures

    def __len__(self) -> int:
        return -(-len(self.share) // CHUNK_ROWS)

    def __getitem__(self, chunk: int) -> list[Entry | RowError]:
        indices = self.share[chunk * CHUNK_ROWS : (chunk + 1) * CHUNK_ROWS]
        rows = self.rows.__getitems__(list(indices))
        return [outcome for index, row in zip(indices, rows, strict=True) for outcome in self._plan(index, row)]

    def _plan(self, index: int, row: dict[str, Any]) -> Iterator[Entry | RowError]:
        try:
            for piece, planned in enumerate(_pieces(self.template, row)):
                with self.template.naming(row):
                    signature = Signature.of(row_plan(planned), media_key) if self.signatures else None
                cut = self.template.truncation_strategy != "split" and any(key.endswith("cut_from") for key in planned)
                yield Entry(index, piece, tuple(planned["lengths"]), signature, cut)
        except RowError as error:
            yield error


def _pieces(template: MediaTemplate, row: dict[str, Any]) -> list[Encoded]:
    planned = template.plan(row, return_length=True)
    return planned if isinstance(planned, list) else [planned]


def plan_rows(template: MediaTemplate, rows: Any, args: SftArguments, signatures: bool = False) -> list[Entry]:
    """Every rank plans a share and learns the whole, so all drop the same rows or stop at the same one."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    share = range(len(rows) * rank // ranks, len(rows) * (rank + 1) // ranks)
    workers = args.dataset_num_proc if (args.dataset_num_proc or 1) > 1 else 0
    chunks = DataLoader(_Planning(template, rows, share, signatures), None, num_workers=workers, collate_fn=list)
    outcomes: list[Entry | RowError] = []
    for chunk in tqdm(chunks, desc="Planning rows", unit="chunk", delay=2, disable=not is_local_master()):
        outcomes += chunk
        if any(isinstance(each, RowError) and is_fatal(each, args.strict) for each in chunk):
            break
    if ranks > 1:
        shares: list[Any] = [None] * ranks
        dist.all_gather_object(shares, outcomes)
        outcomes = list(chain.from_iterable(shares))
    skipped = skipped_on_all_ranks(args)
    for error in (each for each in outcomes if isinstance(each, RowError)):
        skipped.skip(error)
    entries = [each for each in outcomes if isinstance(each, Entry)]
    if cut := sum(entry.cut for entry in entries):
        logger.info("Rows cut to max_length by --truncation_strategy %s: %d.", args.truncation_strategy, cut)
    return entries


class Rows(Dataset[Any]):
    """Encodes entries on demand. One that fails stops the run under `--strict`; otherwise another stands in."""

    def __init__(self, template: MediaTemplate, rows: Any, entries: list[Entry], skipped: SkippedRows) -> None:
        self.template, self.rows, self.entries, self.skipped = template, rows, entries, skipped

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int | str) -> Any:
        if isinstance(index, str):
            return [list(entry.lengths) for entry in self.entries] if index == "lengths" else self.rows[index]
        if index >= len(self):
            raise IndexError(index)
        for tried in range(min(len(self), MOST_REPLACEMENTS)):
            if encoded := self.fetch((index + tried) % len(self)):
                return encoded
        raise SetupError(f"{tried + 1} rows in a row cannot be trained on. {self.skipped.path} says why.")

    @property
    def packed_length(self) -> list[int]:
        """For ms-swift's statistics."""
        return [max(entry.lengths) for entry in self.entries]

    def fetch(self, index: int) -> Any:
        return self.encode(index, "replaced by the next one")

    def encode(self, index: int, action: str, shared: int = 0) -> Encoded | None:
        entry = self.entries[index]
        row = self.rows[entry.index]
        try:
            encoded = _pieces(self.template, row)[entry.piece]
            encoded["shared"] = shared
            with self.template.naming(row):
                self.template.load(encoded)
        except RowError as error:
            self.skipped.skip(error, action)
            return None
        return encoded


class Packs(Rows):
    """Each item is a pack of rows. A row that fails is left out of its pack."""

    def pack(self, options: Options) -> Packs:
        self.template.packing = self.template.padding_free = True
        self.lengths = [sum(entry.lengths) for entry in self.entries]
        signatures = [entry.signature for entry in self.entries if entry.signature]
        planned = schedule(self.lengths, signatures, options)
        self.packs = planned.packs
        if planned.sharing > 1:
            logger.info(packing.sharing_summary(signatures, self.lengths, planned.saved, planned.sharing))
        return self

    def __len__(self) -> int:
        return len(self.packs)

    @property
    def packed_length(self) -> list[int]:
        return [sum(group.cost(self.lengths) for group in pack) for pack in self.packs]

    def __getitem__(self, index: int | str) -> Any:
        return self.packed_length if index == "lengths" else super().__getitem__(index)

    def fetch(self, index: int) -> list[Encoded]:
        pack: list[Encoded] = []
        for group in self.packs[index]:
            start = len(pack)
            for row in group.rows:
                if encoded := self.encode(row, "left out of its pack", group.prefix if len(pack) > start else 0):
                    pack.append(encoded)
        return pack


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


def prepare(template: MediaTemplate, rows: Any, args: SftArguments, options: Options, name: str) -> Rows:
    """The "training" or "validation" set, as `name` says."""
    skipped = SkippedRows(args.output_dir, args.strict)
    if args.lazy_tokenize and args.truncation_strategy != "split":
        entries = [Entry(index) for index in range(len(rows))]
    else:
        entries = plan_rows(template, rows, args, signatures=options.sharing > 1)
    if not entries:
        raise SetupError(f"No {name} row can be trained on. {skipped.path} says why.")
    ranks = options.ranks
    dataset = Rows(template, rows, entries, skipped)
    if args.packing:
        dataset = Packs(template, rows, entries, skipped).pack(options)
    if len(dataset) < ranks:
        raise SetupError(f"There are {len(dataset)} training rows for {ranks} ranks. Add rows or use fewer ranks.")
    if spare := len(dataset) % ranks:
        logger.info("ms-swift gives every rank as many rows, so each epoch leaves out %d of %d.", spare, len(dataset))
    return dataset


def lengths_from_headers(original: Callable[..., Any], self: Any, row: dict[str, Any]) -> Any:
    """For `swift export --to_cached_dataset`."""
    if not isinstance(self.template, MediaTemplate):
        return original(self, row)
    return {**row, "lengths": self.template.plan(row, return_length=True)["lengths"]}
