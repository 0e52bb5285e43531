"""Universe's FBS files: one direction of an RFB stream, in timed chunks."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from batchenv.errors import RecordingError
from batchenv.remote.rfb.wire import pack
from batchenv.system.files import writing

_MAGIC = b"FBS 001.002\n"
_LONGEST_LINE, _LARGEST_CHUNK = 4096, 1 << 28


class FbsWriter:
    """Unbuffered, so that a recorder which is killed loses nothing."""

    def __init__(self, path: Path, **header: Any) -> None:
        self._path, self._began = path, time.monotonic()
        with writing(path):
            self._file = path.open("xb")
        self._put(_MAGIC + json.dumps({"start": time.time(), **header}).encode() + b"\n")

    def _put(self, data: bytes) -> None:
        with writing(self._path):
            self._file.write(data)
            self._file.flush()

    def write(self, data: bytes) -> None:
        if data:  # a length of 0 ends the file
            milliseconds = min(round((time.monotonic() - self._began) * 1000), 2**32 - 1)
            self._put(pack("I", len(data)) + data + pack("I", milliseconds))

    def close(self) -> None:
        with writing(self._path), self._file:
            self._put(bytes(4) + json.dumps({"stop": time.time()}).encode() + b"\n")


class FbsFile:
    """Iterating gives each chunk as ``(time, data)``, and stops quietly where the file is cut.

    ``header`` is empty if the cut came before its end. ``stop`` is known once all has been read.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.stop: float | None = None
        with self._open() as file:
            if not _MAGIC.startswith(magic := file.read(len(_MAGIC))):
                raise RecordingError(f"{path} is not an FBS 001.002 file; it begins with {magic!r}")
            self.header = self._line(file, "start") or {}
            self._offset = file.tell()

    def _open(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except OSError as error:
            raise RecordingError(f"cannot read {self.path}: {error.strerror}") from error

    def _line(self, file: BinaryIO, key: str) -> dict[str, Any] | None:
        line = file.readline(_LONGEST_LINE)
        if not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
            return None
        try:
            found: dict[str, Any] = json.loads(line)
            if math.isfinite(found[key]):
                return found
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            pass
        raise RecordingError(f"{self.path} is damaged: its {key} time is {line[:80]!r}")

    def __iter__(self) -> Iterator[tuple[float, bytes]]:
        with self._open() as file:
            left = os.fstat(file.fileno()).st_size - self._offset
            file.seek(self._offset)
            while self.header and len(head := file.read(4)) == 4:
                length = int.from_bytes(head, "big")
                if not length:
                    self.stop = (self._line(file, "stop") or {}).get("stop")
                    return
                if (left := left - length - 8) < 0:
                    return
                if length > _LARGEST_CHUNK:
                    raise RecordingError(
                        f"{self.path} has a chunk over the limit of {_LARGEST_CHUNK:,} bytes"
                    )
                data = file.read(length)
                yield self.header["start"] + int.from_bytes(file.read(4), "big") / 1000, data


def read_fbs(path: str | os.PathLike[str]) -> FbsFile:
    """The chunks of a ``server.fbs`` or ``client.fbs``, each as ``(time, data)``."""
    return FbsFile(path)
