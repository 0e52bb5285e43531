"""A ``stats.json`` that is whole after every episode, at a cost that does not grow.

Each list is followed by spaces, which new items overwrite through a shared mapping. What is stored
there outlives a killed process, and takes no system call. When a list is full, the file is replaced
by one with twice the room.
"""

from __future__ import annotations

import json
import mmap
import time
from pathlib import Path

from batchenv.system.files import replace_file, writing

# Timestamps stand first and are written last, so no reader finds one without the rest of its row.
COLUMNS = ("timestamps", "episode_lengths", "episode_rewards", "episode_types")
_LEAST_ROOM = 4096


class StatsFile:
    def __init__(self, path: Path, kind: str) -> None:
        self.path, self._kind, self._began = path, f',"{kind}"'.encode(), time.time()
        self._map: mmap.mmap | None = None
        self._spans: list[list[int]] = []  # each list's start, its end, and the end of its room
        self._is_empty = True
        self._rewrite([b""] * len(COLUMNS), is_last=False)

    def add(self, lengths: list[int], rewards: list[float]) -> None:
        count, text = len(lengths), repr(rewards)
        texts = [
            b",%.6f" % time.time() * count,
            b"," + repr(lengths)[1:-1].encode(),
            b"," + (json.dumps(rewards) if "n" in text else text)[1:-1].encode(),  # as for NaN
            self._kind * count,
        ]
        if self._is_empty:
            texts = [piece[1:] for piece in texts]
        spans, memory = self._spans, self._map
        assert memory is not None
        for span, piece in zip(spans, texts, strict=True):
            if span[1] + len(piece) > span[2]:
                self._rewrite(texts, is_last=False)
                break
        else:
            for span, piece in zip(spans[::-1], texts[::-1], strict=True):
                memory[span[1] : span[1] + len(piece)] = piece
            for span, piece in zip(spans, texts, strict=True):
                span[1] += len(piece)
        self._is_empty = False

    def _rewrite(self, more: list[bytes], is_last: bool) -> None:
        old = [self._map[a:b] for a, b, _ in self._spans] if self._map else [b""] * len(COLUMNS)
        data, spans = bytearray(b'{"initial_reset_timestamp": %.6f' % self._began), []
        for name, kept, added in zip(COLUMNS, old, more, strict=True):
            items = kept + added
            data += f', "{name}": ['.encode()
            room = len(items) if is_last else 2 * len(items) + _LEAST_ROOM
            spans.append([len(data), len(data) + len(items), len(data) + room])
            data += items.ljust(room) + b"]"
        replace_file(self.path, bytes(data + b"}\n"))
        if self._map is not None:
            self._map.close()
        self._map, self._spans = None, spans
        if not is_last:
            with writing(self.path), self.path.open("r+b") as file:
                self._map = mmap.mmap(file.fileno(), 0)

    def close(self) -> None:
        if self._map is not None:
            self._rewrite([b""] * len(COLUMNS), is_last=True)
