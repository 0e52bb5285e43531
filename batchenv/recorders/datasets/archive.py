"""One writer's file: a tar archive to which whole blocks are appended. docs/datasets.md has the
format.

Nothing that has been written is ever changed, so readers need no lock, and a writer that is killed
leaves at most a part of its last block. Each block begins with a list of its members and their
sizes, so a reader hops from block to block, and after damage looks for the next such beginning.
"""

from __future__ import annotations

import json
import os
import re
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from batchenv.errors import RecordingError
from batchenv.recorders.datasets.chunks import Coding, compress, decompress, pack_object
from batchenv.system.files import Series, replace_file, sync_directory, writing

FORMAT, VERSION = "batchenv-dataset", 1
SUFFIX, HEAD_SUFFIX = ".episodes.tar", ".episodes.head"
HEAD, CONTENTS = "head.zst", "block.json.zst"

# A piece is a run of one episode's records within a block. A record is an observation, with the
# action that was taken on it and the reward for that. An episode's last record has only the former.
PIECE = np.dtype(
    [
        ("row", "<i4"),
        ("episode", "<i8"),
        ("start", "<i8"),
        ("count", "<i4"),
        ("time", "<i4"),  # the order, within the block, in which the episodes ended
        ("reward", "<f8"),
        ("flags", "u1"),
    ]
)

_UNIT = tarfile.BLOCKSIZE
_BEGINNING = re.compile(rb"(\d{9})/" + re.escape(CONTENTS.encode()) + rb"\0")
_MAX_SHRINKAGE = 50_000  # no frame of Zstandard holds more times its own size


@dataclass
class Contents:
    """What goes into a block. Each column has a value for each record, in the pieces' order."""

    pieces: np.ndarray
    columns: dict[str, tuple[Coding, Any]]
    extras: dict[str, str]  # the column of each of the agent's own values
    notes: dict[int, dict[str, Any]]  # by piece: what is unusual about the episode that it ends


class ArchiveWriter:
    """``head`` is what all blocks need. It is also kept in a file beside the archive, so that no
    one fault costs every episode, and that copy finally says how many blocks there are."""

    def __init__(self, directory: Path, head: dict[str, Any]) -> None:
        self._head = {**head, "format": FORMAT, "version": VERSION}
        packed = pack_object(self._head)
        self.path = Series(directory, "", 6, SUFFIX).reserve()
        self._size = self._blocks = 0
        self._write(_member(HEAD, packed))
        replace_file(head_path(self.path), packed)

    def append(self, contents: Contents) -> None:
        """If this raises, the file is as it was."""
        members = {"pieces": [compress(contents.pieces.tobytes())]}
        members["notes"] = [pack_object(contents.notes)]
        columns = {}
        for name, (coding, values) in contents.columns.items():
            members[name] = coding.encode(values)
            columns[name] = asdict(coding)
        listing = {
            "format": FORMAT,
            "version": VERSION,
            "block": self._blocks,
            "piece": PIECE.descr,
            "columns": columns,
            "extras": contents.extras,
            "frames": {name: list(map(len, frames)) for name, frames in members.items()},
        }
        folder = f"{self._blocks:09d}/"
        data = [_member(folder + CONTENTS, compress(json.dumps(listing).encode()))]
        data += [_member(f"{folder}{name}.zst", b"".join(x)) for name, x in members.items()]
        self._write(b"".join(data))
        self._blocks += 1

    def _write(self, data: bytes) -> None:
        with writing(self.path), self.path.open("r+b") as file:
            file.seek(self._size)  # over whatever a failed write has left
            file.write(data)
        self._size += len(data)

    def sync(self) -> None:
        with writing(self.path), self.path.open("r+b") as file:
            os.fsync(file.fileno())
        sync_directory(self.path.parent)

    def close(self) -> None:
        if not self._blocks:
            head_path(self.path).unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)
            return
        self._write(bytes(2 * _UNIT))
        self.sync()  # before the head says that all the blocks are there
        final = pack_object({**self._head, "blocks": self._blocks})
        replace_file(head_path(self.path), final, durable=True)


def head_path(archive: Path) -> Path:
    return archive.with_name(archive.name.removesuffix(SUFFIX) + HEAD_SUFFIX)


def _member(name: str, data: bytes) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    return info.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % _UNIT)


@dataclass
class Block:
    number: int
    pieces: np.ndarray
    records: int
    codings: dict[str, Coding]
    extras: dict[str, str]
    frames: dict[str, np.ndarray]  # for each member, where each frame starts, and the last ends


class _NotAllThereError(Exception):
    """The block is still being written, or its writer was killed."""


def read_member(file: BinaryIO, offset: int) -> tuple[bytes, int]:
    """The data of the member whose header is at ``offset``, and where the next header is."""
    file.seek(offset)
    header = file.read(_UNIT)
    size = int(header[124:135], 8)
    if not 0 <= size <= 1 << 28:
        raise ValueError(f"it claims a member of {size:,} bytes")
    data = file.read(size)
    return data, offset + _UNIT + size + -size % _UNIT


def scan(file: BinaryIO, path: Path) -> Iterator[Block | tuple[int, str]]:
    """Each sound block; and for each other, its number with what is wrong. One that is only partly
    there, at the end of the file, is left out."""
    size, offset = os.fstat(file.fileno()).st_size, 0
    while (found := _next_beginning(file, offset)) is not None:
        offset, number = found
        try:
            block, offset = _read_block(file, offset, number, size, path)
            yield block
        except _NotAllThereError:
            offset += _UNIT
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            yield number, str(error)
            offset += _UNIT


def has_begun_a_block(file: BinaryIO) -> bool:
    return _next_beginning(file, 0) is not None


def is_closed(file: BinaryIO, blocks: list[Block]) -> bool:
    """Return whether the zeros with which a writer closes its archive follow the last block."""
    end = max((int(x[-1]) for block in blocks[-1:] for x in block.frames.values()), default=0)
    file.seek(end + -end % _UNIT)
    return file.read(2 * _UNIT) == bytes(2 * _UNIT)


def _next_beginning(file: BinaryIO, offset: int) -> tuple[int, int] | None:
    file.seek(offset)
    while header := file.read(_UNIT):
        if match := _BEGINNING.match(header):
            return offset, int(match[1])
        offset += _UNIT
    return None


def _read_block(
    file: BinaryIO, offset: int, number: int, size: int, path: Path
) -> tuple[Block, int]:
    if offset + _UNIT > size:
        raise _NotAllThereError
    data, offset = read_member(file, offset)
    if offset > size:
        raise _NotAllThereError
    listing = json.loads(decompress(data))
    expect_version(listing, path)
    frames = {}
    for name, sizes in listing["frames"].items():
        frames[name] = bounds = np.cumsum([offset + _UNIT, *sizes], dtype=np.int64)
        if (np.diff(bounds) <= 0).any():
            raise ValueError(f"it claims empty frames in {name}")
        offset = int(bounds[-1] + -bounds[-1] % _UNIT)
    if offset > size:
        raise _NotAllThereError
    pieces = np.frombuffer(decompress(read_frame(file, frames["pieces"], 0)), PIECE)
    records = int(pieces["count"].sum())
    if listing["block"] != number or not len(pieces) or pieces["count"].min() < 1:
        raise ValueError("its number or its pieces are not as they were written")
    codings = {name: Coding.read(entry) for name, entry in listing["columns"].items()}
    for name, coding in codings.items():
        stored = int(frames[name][-1] - frames[name][0])
        is_absurd = records * coding.value_bytes > _MAX_SHRINKAGE * stored
        if is_absurd or len(frames[name]) - 1 != -(-records // coding.chunk):
            raise ValueError(f"it claims {records:,} values of {name} in {stored:,} bytes")
    return Block(number, pieces, records, codings, dict(listing["extras"]), frames), offset


def read_frame(file: BinaryIO, bounds: np.ndarray, index: int) -> bytes:
    file.seek(bounds[index])
    return file.read(bounds[index + 1] - bounds[index])


def expect_version(about: Mapping[str, Any], path: Path) -> None:
    if (about["format"], about["version"]) != (FORMAT, VERSION):
        raise RecordingError(
            f"{path} is {about['format']} version {about['version']}; upgrade batchenv to read it"
        )
