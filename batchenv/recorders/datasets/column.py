"""Reads any records of one column of an archive."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from batchenv.core.snapshot import copy_rows
from batchenv.errors import RecordingError
from batchenv.recorders.datasets.archive import Block, read_frame
from batchenv.recorders.episode_file import DamagedFileError, untrusted_file
from batchenv.system.plain_pickle import NotPlainError

_LARGEST_RESULT_BYTES = 1 << 36


class MemoryBudget:
    """How much a dataset may still keep of its small values, once it has unpacked them."""

    left = 1 << 30


class DamagedChunkError(DamagedFileError):
    records: range


class ColumnReader:
    """Small values stay in memory as they are met, since unpacking a chunk for the sake of a few
    would take most of a sample's time. Pictures and objects are unpacked each time."""

    def __init__(
        self, path: Path, blocks: list[Block], name: str, trusted: bool, budget: MemoryBudget
    ) -> None:
        self._path = path
        self._name = name
        self._trusted = trusted
        self._blocks = blocks
        codings = {block.codings[name] for block in blocks if name in block.codings}
        lacks_some = any(name not in block.codings for block in blocks)
        if len({coding.shape for coding in codings}) > 1 or (lacks_some and name != "info"):
            raise RecordingError(f"the blocks of {path} do not agree on the column {name}")
        self._dtype = np.result_type(*({x.numpy_dtype for x in codings} or [object]))
        self._shape = next((coding.shape for coding in codings), ())

        # Each chunk's first record. A block without this column counts as one chunk of `None`s.
        firsts = np.cumsum([0, *(block.records for block in blocks)])
        starts = [
            np.arange(
                first, first + x.records, x.codings[name].chunk if name in x.codings else x.records
            )
            for first, x in zip(firsts, blocks, strict=False)
        ]
        self._starts = np.concatenate([*starts, firsts[-1:]])
        self._first_chunks = np.cumsum([0, *map(len, starts)])

        self._value_bytes = self._dtype.itemsize * int(np.prod(self._shape))
        size = int(firsts[-1]) * (self._value_bytes + 1)
        self._kept: np.ndarray | None = None
        if not self._dtype.hasobject and not any(x.xor for x in codings) and size <= budget.left:
            budget.left -= size
            self._kept = np.empty((firsts[-1], *self._shape), self._dtype)
            self._is_kept = np.zeros(firsts[-1], bool)
        self._latest: tuple[int, np.ndarray] = -1, np.zeros(0)

    def read(self, records: np.ndarray) -> np.ndarray:
        if records.size * self._value_bytes > _LARGEST_RESULT_BYTES:
            raise RecordingError(
                f"{records.size:,} values of {self._name} in {self._path} would take over "
                f"{_LARGEST_RESULT_BYTES >> 30} GiB; ask for fewer at once"
            )
        flat = records.ravel()
        if self._kept is None:
            values = np.empty((len(flat), *self._shape), self._dtype)
            for chunk, places, unpacked in self._chunks_of(flat):
                offsets = flat[places] - self._starts[chunk]
                if self._dtype.hasobject:
                    values[places] = copy_rows(unpacked[offsets])
                else:
                    for place, offset in zip(places.tolist(), offsets.tolist(), strict=True):
                        values[place] = unpacked[offset]
            return values.reshape(*records.shape, *self._shape)
        is_kept = self._is_kept.take(flat)
        if not is_kept.all():
            for chunk, _, unpacked in self._chunks_of(flat[~is_kept]):
                span = slice(*self._starts[chunk : chunk + 2])
                self._kept[span] = unpacked
                self._is_kept[span] = True
        return self._kept.take(records, axis=0)

    def _chunks_of(self, records: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each chunk that holds some of them, with where those are in ``records``."""
        chunks = np.searchsorted(self._starts, records, "right") - 1
        order = np.argsort(chunks, kind="stable")
        try:
            file = self._path.open("rb")
        except OSError as error:
            raise RecordingError(f"cannot read {self._path}: {error.strerror}") from error
        with file:
            for places in np.split(order, np.flatnonzero(np.diff(chunks[order])) + 1):
                chunk = int(chunks[places[0]])
                latest = self._latest
                if latest[0] != chunk:
                    self._latest = latest = chunk, self._unpack(file, chunk)
                yield chunk, places, latest[1]

    def _unpack(self, file: BinaryIO, chunk: int) -> np.ndarray:
        place = int(np.searchsorted(self._first_chunks, chunk, "right")) - 1
        block, records = self._blocks[place], range(*self._starts[chunk : chunk + 2])
        if self._name not in block.codings:
            return np.broadcast_to(np.array(None), len(records))
        try:
            frame = read_frame(file, block.frames[self._name], chunk - self._first_chunks[place])
            return block.codings[self._name].decode(frame, len(records), self._trusted)
        except NotPlainError as error:
            raise untrusted_file(self._path, error) from None
        except (ValueError, TypeError, EOFError, pickle.UnpicklingError) as error:
            damage = DamagedChunkError(
                f"block {block.number} of {self._path} is damaged, in {self._name}: {error}"
            )
            damage.records = records
            raise damage from None
