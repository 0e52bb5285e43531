"""A ``stats.json`` that is whole after every episode, at a cost that does not grow.

Each list is followed by spaces, which new items overwrite through a shared mapping. What is stored
there outlives a killed process, and takes no system call. When a list is full, the file is replaced
by one with twice the room.
"""

from __future__ import annotations

import json
import mmap
import time
from dataclasses import dataclass
from pathlib import Path

from batchenv.system.files import replace_file, writing

# Timestamps stand first and are written last, so no reader finds one without the rest of its row.
COLUMNS = ("timestamps", "episode_lengths", "episode_rewards", "episode_types")
_LEAST_ROOM = 4096


@dataclass
class _Span:
    """Where a list's items stand in the file, and where the spaces after them end."""

    start: int
    end: int
    limit: int


class StatsFile:
    """The file at ``path``, all of whose episodes are of the type ``kind``."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self.kind = kind
        self.began = time.time()
        self._map: mmap.mmap | None = None
        self._spans: list[_Span] = []
        self._is_empty = True
        self._rewrite([b""] * len(COLUMNS), is_last=False)

    def add(self, lengths: list[int], rewards: list[float]) -> None:
        count = len(lengths)
        text = repr(rewards)  # which is quicker than `json`, and the same for finite numbers
        if "nan" in text or "inf" in text:
            text = json.dumps(rewards)
        texts = [
            b",%.6f" % time.time() * count,
            b"," + repr(lengths)[1:-1].encode(),
            b"," + text[1:-1].encode(),
            f',"{self.kind}"'.encode() * count,
        ]
        if self._is_empty:
            texts = [piece[1:] for piece in texts]
        spans, memory = self._spans, self._map
        assert memory is not None
        for span, piece in zip(spans, texts, strict=True):
            if span.end + len(piece) > span.limit:
                self._rewrite(texts, is_last=False)
                break
        else:
            for span, piece in zip(spans[::-1], texts[::-1], strict=True):
                memory[span.end : span.end + len(piece)] = piece
            for span, piece in zip(spans, texts, strict=True):
                span.end += len(piece)
        self._is_empty = False

    def _rewrite(self, more: list[bytes], is_last: bool) -> None:
        old = [b""] * len(COLUMNS)
        if self._map is not None:
            old = [self._map[span.start : span.end] for span in self._spans]
        data = bytearray(b'{"initial_reset_timestamp": %.6f' % self.began)
        spans = []
        for name, kept, added in zip(COLUMNS, old, more, strict=True):
            items = kept + added
            data += f', "{name}": ['.encode()
            room = len(items) if is_last else 2 * len(items) + _LEAST_ROOM
            spans.append(_Span(len(data), len(data) + len(items), len(data) + room))
            data += items.ljust(room) + b"]"
        was_mapped = self._map is not None
        if self._map is not None:
            self._map.close()  # Windows does not replace a file that is mapped
        self._map = None
        try:
            replace_file(self.path, bytes(data + b"}\n"))
        except OSError:
            if was_mapped:  # the old file is still there, and a later call may succeed
                self._open_map()
            raise
        self._spans = spans
        if not is_last:
            self._open_map()

    def _open_map(self) -> None:
        with writing(self.path), self.path.open("r+b") as file:
            self._map = mmap.mmap(file.fileno(), 0)

    def close(self) -> None:
        if self._map is not None:
            self._rewrite([b""] * len(COLUMNS), is_last=True)
