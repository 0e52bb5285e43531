"""Reads the episodes of one archive, a chunk at a time."""

from __future__ import annotations

import contextlib
import functools
import operator
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from batchenv.core.snapshot import snapshot
from batchenv.errors import RecordingError, UsageError
from batchenv.recorders import episode_file
from batchenv.recorders.datasets import archive
from batchenv.recorders.datasets.chunks import decompress, zstandard
from batchenv.recorders.datasets.column import ColumnReader, DamagedChunkError, MemoryBudget
from batchenv.recorders.datasets.store import ENTRY, LostEpisodesError, Store, spread_evenly
from batchenv.recorders.datasets.trees import map_leaves
from batchenv.recorders.episode_file import BY_ENV, COMPLETE, ENDS, NO_LAST_OB, TRUNCATED
from batchenv.system import plain_pickle

_BYTES_OF_A_NOTE, _MAX_NOTES_BYTES = 800, 1 << 28


def open_shards(root: Path, trusted: bool) -> list[Shard]:
    """Those in a directory, or the one that is ``root``. A `.head` file without its archive is
    reported as lost."""
    if not root.is_dir():
        return [Shard(root, trusted, MemoryBudget())] if root.name.endswith(archive.SUFFIX) else []
    heads = root.glob(f"*{archive.HEAD_SUFFIX}")
    names = {head.name.removesuffix(archive.HEAD_SUFFIX) + archive.SUFFIX for head in heads}
    names.update(path.name for path in root.glob(f"*{archive.SUFFIX}"))
    budget = MemoryBudget()
    return [Shard(root / name, trusted, budget) for name in sorted(names)]


class Shard(Store):
    """The blocks that were there when it was opened. Records are numbered through all of them."""

    def __init__(self, path: Path, trusted: bool, budget: MemoryBudget) -> None:
        zstandard()
        self.path = path.absolute()
        self._trusted = trusted
        self._budget = budget
        self.damaged = []
        self._blocks: list[archive.Block] = []
        self._head: dict[str, Any] = {}
        self._columns: dict[str, ColumnReader] = {}
        self._notes: dict[int, dict[int, Any]] = {}  # by the place of their block
        self._notes_bytes = 0
        try:
            with path.open("rb") as file:
                self._read_index(file)
        except FileNotFoundError:
            self.damaged.append(f"{path} is missing")
        except RecordingError:
            raise
        except OSError as error:
            raise RecordingError(f"cannot read {path}: {error.strerror}") from error
        self._extra_columns = {k: v for block in self._blocks for k, v in block.extras.items()}
        self.extras = list(self._extra_columns)
        self._find_episodes()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_columns": {}, "_notes": {}}  # another process fills its own caches

    def _read_index(self, file: BinaryIO) -> None:
        # The head comes first, since one that counts the blocks was written after all of them.
        self._head = self._read_head(file)
        faults = {}
        for found in archive.scan(file, self.path):
            if isinstance(found, tuple):
                faults[found[0]] = f"is damaged: {found[1]}"
            elif not self._blocks or found.number > self._blocks[-1].number:
                self._blocks.append(found)
        numbers = {block.number for block in self._blocks}
        count = min(self._head.get("blocks") or max(numbers, default=-1) + 1, len(numbers) + 1000)
        faults = {**dict.fromkeys(sorted(set(range(count)) - numbers), "is missing"), **faults}
        self.damaged += [f"block {number} of {self.path} {what}" for number, what in faults.items()]
        # A writer makes the copy of the head before any block, and a closed archive ends in zeros.
        has_blocks = bool(self._blocks) or archive.has_begun_a_block(file)
        is_alone = not archive.head_path(self.path).exists()
        if is_alone and has_blocks and not archive.is_closed(file, self._blocks):
            self.damaged.append(
                f"{self.path} has no end after its {len(self._blocks)} whole blocks, and no "
                f"{archive.HEAD_SUFFIX} file that counts them, so later episodes may be missing"
            )
        if self._blocks and not self._head:
            self.damaged.append(f"the head of {self.path} is damaged, and so is its copy")
            self._blocks = []

    def _read_head(self, file: BinaryIO) -> dict[str, Any]:
        for read in (
            archive.head_path(self.path).read_bytes,
            lambda: archive.read_member(file, 0)[0],
        ):
            try:
                frame = read()
            except (OSError, ValueError):
                continue
            with contextlib.suppress(ValueError, KeyError, TypeError):
                head = self._unpickle(frame)
                archive.expect_version(head, self.path)
                return head  # type: ignore[no-any-return]
        return {}

    def _unpickle(self, frame: bytes) -> Any:
        try:
            return plain_pickle.loads(decompress(frame), self._trusted)
        except plain_pickle.NotPlainError as error:
            raise episode_file.untrusted_file(self.path, error) from None

    def _find_episodes(self) -> None:
        """Put the pieces in order. An episode that lacks one of its earlier pieces is left out."""
        blocks = self._blocks
        pieces = np.concatenate([np.zeros(0, archive.PIECE), *(block.pieces for block in blocks)])
        counts = pieces["count"].astype(np.int64)
        sizes = [len(block.pieces) for block in blocks]
        self._block_starts = np.cumsum([0, *sizes])  # of their pieces
        order = np.lexsort((pieces["episode"], pieces["row"]))
        first_records, counts, pieces = (
            (np.cumsum(counts) - counts)[order],
            counts[order],
            pieces[order],
        )

        opens = np.ones(len(pieces), bool)
        opens[1:] = (np.diff(pieces["row"]) != 0) | (np.diff(pieces["episode"]) != 0)
        heads = np.flatnonzero(opens)
        tails = np.flatnonzero(np.roll(opens, -1))
        # A position counts records in this order, in which those of an episode are together.
        self._positions = positions = np.cumsum(counts) - counts
        self._first_records = first_records
        self._counts = counts
        is_in_place = pieces["start"] == positions - positions[heads].repeat(tails - heads + 1)
        is_sound = np.logical_and.reduceat(is_in_place, heads) if len(heads) else is_in_place

        last = pieces[tails]
        ends = last["flags"] & ENDS > 0
        index = np.zeros(len(heads), ENTRY)
        index["length"] = last["start"] + last["count"] - ends
        index["return"] = np.add.reduceat(pieces["reward"], heads) if len(heads) else 0
        index["complete"] = last["flags"] & COMPLETE > 0
        index["terminated"] = last["flags"] & (BY_ENV | TRUNCATED) == BY_ENV
        index["truncated"] = ~index["terminated"]
        index["has_last_ob"] = last["flags"] & (ENDS | NO_LAST_OB) == ENDS

        in_block = np.searchsorted(self._block_starts, order[tails], "right")
        kept = np.lexsort((last["row"], last["time"], in_block))
        kept = kept[(is_sound & (index["length"] > 0))[kept]]
        self.index = index[kept]
        self.is_whole = self.index["complete"]
        self._last_pieces = last[kept]
        self._first_piece_numbers = order[heads][kept]
        self._last_piece_numbers = order[tails][kept]
        self._episode_positions = positions[heads][kept]
        self._record_counts = self.index["length"] + ends[kept]

    def split_values(self) -> np.ndarray:
        """The agents of one game stay on one side."""
        name = self.path.name.removesuffix(archive.SUFFIX)
        series = int(name[-15:]) if name.isdecimal() else zlib.crc32(name.encode(errors="replace"))
        agents = (self._head.get("origins") or [{}])[0].get("agents", 1)
        return spread_evenly(
            self._last_pieces["episode"], self._last_pieces["row"] // agents, series
        )

    def _records(self, episodes: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
        """The numbers of ``size`` records from each start, which repeat an episode's last."""
        positions = self._episode_positions[episodes] + starts
        pieces = np.searchsorted(self._positions, positions, "right") - 1
        offsets = positions - self._positions[pieces]
        records = (self._first_records[pieces] + offsets)[:, None] + np.arange(size)
        crossing = np.flatnonzero(offsets + size > self._counts[pieces])
        if len(crossing):
            some = episodes[crossing, None]
            last = self._episode_positions[some] + self._record_counts[some] - 1
            each = np.minimum(positions[crossing, None] + np.arange(size), last)
            pieces = np.searchsorted(self._positions, each, "right") - 1
            records[crossing] = self._first_records[pieces] + each - self._positions[pieces]
        return records  # type: ignore[no-any-return]

    def _read(self, records: np.ndarray, name: str) -> np.ndarray:
        if name not in self._columns:
            reader = ColumnReader(self.path, self._blocks, name, self._trusted, self._budget)
            self._columns[name] = reader
        try:
            return self._columns[name].read(records)
        except DamagedChunkError as error:
            loss = LostEpisodesError(error.message)
            is_hit = self._first_records < error.records.stop
            is_hit &= self._first_records + self._counts > error.records.start
            hit = self._positions[is_hit]
            starts = self._episode_positions
            stops = starts + self._record_counts
            loss.episodes = np.flatnonzero(
                np.searchsorted(hit, starts) < np.searchsorted(hit, stops)
            ).tolist()
            raise loss from None

    def windows(
        self, episodes: np.ndarray, starts: np.ndarray, size: int, keys: Collection[str]
    ) -> dict[str, Any]:
        records = self._records(episodes, starts, size + 1)
        steps = np.ascontiguousarray(records[:, :-1])
        result = {}
        obs = {key: x for key, x in (("ob", steps), ("next_ob", records[:, 1:])) if key in keys}
        if obs:  # together, so that no chunk is unpacked twice
            both = map_leaves(
                functools.partial(self._read, np.stack(list(obs.values()))), self._head["ob"]
            )
            for place, key in enumerate(obs):
                result[key] = map_leaves(operator.itemgetter(place), both)
        trees = {"act": self._head["act"], "reward": "reward", **self._extra_columns}
        for key in keys:
            if key not in obs:
                if key not in trees:
                    raise UsageError(f"{self.path} has no {key!r}; choose others with keys=")
                result[key] = map_leaves(functools.partial(self._read, steps), trees[key])
        return result

    def episode(self, number: int) -> dict[str, Any]:
        entry, piece = self.index[number], self._last_pieces[number]
        length = int(entry["length"])
        records = self._records(np.array([number]), np.zeros(1, int), length + 1)[0]
        read_steps = functools.partial(self._read, records[:-1])
        obs = map_leaves(functools.partial(self._read, records), self._head["ob"])
        infos = [info or {} for info in self._read(records, "info")]
        flags = int(piece["flags"])
        if flags & ENDS:
            notes = self._notes_of(self._last_piece_numbers[number])
        elif self._head.get("has openings"):
            notes = self._notes_of(self._first_piece_numbers[number])
        else:  # the first release noted how an episode began only when it ended
            notes = {"origin": {"resets": None}}
        episode = episode_file.assemble_episode(
            map_leaves(lambda leaf: leaf[:-1], obs),
            map_leaves(read_steps, self._head["act"]),
            read_steps("reward"),
            infos[:-1],
            map_leaves(lambda x: snapshot(x[-1]), obs) if entry["has_last_ob"] else None,
            infos[-1] if flags & ENDS else {},
            flags,
            self._origin(piece, notes.get("origin", {})),
            {name: read_steps(column) for name, column in self._extra_columns.items()},
        )
        return {**episode, **notes.get("episode", {})}

    def _origin(self, piece: Any, history: dict[str, Any]) -> dict[str, Any] | None:
        origins = self._head["origins"]
        if not 0 <= piece["row"] < len(origins):
            return None
        usual = snapshot(origins[piece["row"]])
        return {**usual, "resets": [], **history, "episode": int(piece["episode"])}

    def _notes_of(self, piece: int) -> dict[str, Any]:
        place = int(np.searchsorted(self._block_starts, piece, "right")) - 1
        notes = self._notes.get(place)
        if notes is None:
            block = self._blocks[place]
            try:
                with self.path.open("rb") as file:
                    frame = archive.read_frame(file, block.frames["notes"], 0)
                notes = self._unpickle(frame)
            except (ValueError, FileNotFoundError) as error:
                message = f"block {block.number} of {self.path} is damaged: {error}"
                raise episode_file.DamagedFileError(message) from None
            # A block has the notes of thousands of rows, so reading it for each would be slow.
            self._notes_bytes += _BYTES_OF_A_NOTE * (len(notes) + 1) + len(frame)
            if self._notes_bytes > _MAX_NOTES_BYTES:
                self._notes, self._notes_bytes = {}, 0
            self._notes[place] = notes
        return snapshot(notes.get(int(piece - self._block_starts[place]), {}))  # type: ignore[no-any-return]
