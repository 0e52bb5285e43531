"""The file of one episode: how it is written, and how it is read without running its code."""

from __future__ import annotations

import collections
import copyreg
import functools
import io
import os
import pickle
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import RecordingError
from batchenv.system.files import Series
from batchenv.system.plain_pickle import PROTOCOL, NotPlainError, PlainUnpickler, TrustingUnpickler

VERSION = 1
SUFFIX = ".pickle"
# Apart, and with another ending, so that no reader of gym3's files takes them for whole episodes.
UNFINISHED_DIRECTORY, UNFINISHED_SUFFIX = "unfinished", ".partial"

# The flags of an episode's end: it has one; it is truncated; all of it was seen; the env ended it,
# and not a forced reset; and its last observation is not known.
ENDS, TRUNCATED, COMPLETE, BY_ENV, NO_LAST_OB = 1, 2, 4, 8, 16

# Any other key of an episode is one of the agent's extras.
OWN_KEYS = (
    *("ob", "act", "reward", "info", "last_ob", "last_info"),
    *("truncated", "complete", "version", "origin"),
)

# After the pickle, where other readers do not look: this, and the CRC-32 of all that came before.
_CHECKSUM = struct.Struct("<6sI")
_CHECKSUM_MARK = b"\ncrc32"


class DamagedFileError(RecordingError):
    """A file is not a whole episode."""


class UntrustedFileError(RecordingError):
    """A file holds more than plain data."""


class _Descriptor:
    """A file for ``pickle``, which does its own buffering."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.checksum = 0

    def write(self, data: Any) -> None:
        rest = data.raw() if type(data) is pickle.PickleBuffer else memoryview(data)
        self.checksum = zlib.crc32(rest, self.checksum)
        while rest:
            rest = rest[os.write(self._fd, rest) :]


_from_buffer = np.zeros(1).__reduce_ex__(PROTOCOL)[0]


def _reduce_array(array: Any) -> Any:
    """As NumPy does, in half the time: it imports two modules, and pickles a dtype object."""
    dtype = array.dtype
    if dtype.kind in "biuf" and not dtype.metadata and array.size and array.flags.c_contiguous:
        return _from_buffer, (pickle.PickleBuffer(array), dtype.str, array.shape, "C")
    return array.__reduce_ex__(PROTOCOL)


class _Pickler(pickle.Pickler):
    dispatch_table: Any = collections.ChainMap({np.ndarray: _reduce_array}, copyreg.dispatch_table)


class EpisodeFiles:
    """Where a directory's next episodes go."""

    def __init__(self, directory: Path, prefix: str) -> None:
        self._whole = Series(directory, prefix, 9, SUFFIX)
        self._unfinished = Series(directory / UNFINISHED_DIRECTORY, prefix, 9, UNFINISHED_SUFFIX)

    def write(self, episode: dict[str, Any]) -> None:
        series = self._whole if episode["complete"] else self._unfinished
        series.publish(functools.partial(write_episode, episode))

    def sync(self) -> None:
        """Return once the episodes that have been written would survive a loss of power."""
        self._whole.sync()
        self._unfinished.sync()


def write_episode(episode: dict[str, Any], fd: int) -> None:
    file = _Descriptor(fd)
    _Pickler(file, PROTOCOL).dump(episode)
    file.write(_CHECKSUM.pack(_CHECKSUM_MARK, file.checksum))


def _load(data: bytes, trusted: bool) -> Any:
    """A file from gym3, or from before there were checksums, ends with its pickle."""
    body, end = memoryview(data)[: -_CHECKSUM.size], data[-_CHECKSUM.size :]
    is_sound = end == _CHECKSUM.pack(_CHECKSUM_MARK, zlib.crc32(body))
    if not is_sound and end.startswith(_CHECKSUM_MARK):
        raise ValueError("its checksum does not match")
    file = io.BytesIO(data)
    episode = (TrustingUnpickler if trusted else PlainUnpickler)(file).load()
    if not is_sound and len(data) - file.tell() == _CHECKSUM.size:
        raise ValueError("its checksum is lost")
    return episode


def flags_of_ending(is_truncated: Any, lacks_last_ob: Any) -> Any:
    """Return the flags of an episode that the env has ended, or an array of such flags."""
    return ENDS + COMPLETE + BY_ENV + TRUNCATED * is_truncated + NO_LAST_OB * lacks_last_ob


def assemble_episode(
    ob: Any,
    act: Any,
    reward: np.ndarray,
    info: list[dict[str, Any]],
    last_ob: Any,
    last_info: dict[str, Any],
    flags: int,
    origin: dict[str, Any] | None,
    extras: dict[str, np.ndarray],
) -> dict[str, Any]:
    """Return the dict of an episode, which is the same from a pickle and from a dataset."""
    return {
        "ob": ob,
        "act": act,
        "reward": reward,
        "info": info,
        "version": VERSION,
        "last_ob": last_ob,
        "last_info": last_info,
        "truncated": bool(flags & TRUNCATED),
        "complete": bool(flags & COMPLETE),
        "origin": origin and {**origin, "ended_by_env": bool(flags & BY_ENV)},
        **extras,
    }


def untrusted_file(path: Path, error: NotPlainError) -> UntrustedFileError:
    return UntrustedFileError(
        f"{path} holds a {error}, and unpickling that could run any code. If you trust the file, "
        "pass trusted=True (--trusted to the command)"
    )


def extras_of(episode: dict[str, Any]) -> list[str]:
    """The names of the agent's own arrays."""
    steps = (len(episode["reward"]),)
    others = {key: value for key, value in episode.items() if key not in OWN_KEYS}
    return [k for k, v in others.items() if isinstance(v, np.ndarray) and v.shape[:1] == steps]


def read_episode(path: Path, trusted: bool) -> dict[str, Any]:
    """An episode of ours or of gym3, with the keys that gym3 lacks filled in."""
    try:
        episode = _load(path.read_bytes(), trusted)
    except NotPlainError as error:
        raise untrusted_file(path, error) from None
    except Exception as error:
        raise DamagedFileError(f"{path} is damaged: {type(error).__name__}: {error}") from error
    version = episode.get("version", 0) if isinstance(episode, dict) else 0
    if isinstance(version, int) and version > VERSION:
        raise RecordingError(f"{path} has format version {version}; upgrade batchenv to read it")
    if reason := why_malformed(episode):
        raise DamagedFileError(
            f"{path} is not an episode, with ob, act, reward and info of one length: {reason}"
        )
    missing = {"last_ob": None, "last_info": None, "truncated": False, "complete": True}
    return {"version": 0, **missing, "origin": None, **episode}


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The leaves of a stored value, named as ``Layout`` names them. gym3's files have no space."""
    if isinstance(value, dict | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_leaves(item, f"{name}[{key!r}]")
    else:
        yield name, value


def why_malformed(episode: Any) -> str | None:
    """Return what keeps a dict from being an episode, if anything does."""
    try:
        lengths = {"reward": len(np.asarray(episode["reward"], float).reshape(-1))}
        lengths["info"] = len(episode["info"])
        obs = dict(named_leaves(episode["ob"], "ob"))
        leaves = {**obs, **dict(named_leaves(episode["act"], "act"))}
        lengths |= {name: len(leaf) for name, leaf in leaves.items()}
        if len(set(lengths.values())) > 1:
            return "it has " + ", ".join(f"{count} of {name}" for name, count in lengths.items())
        if not lengths["reward"]:
            return "it has no step"
        last_ob = episode.get("last_ob")
        for name, leaf in obs.items() if last_ob is not None else ():
            is_numbers = isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject
            if is_numbers and np.shape(dict(named_leaves(last_ob, "ob"))[name]) != leaf.shape[1:]:
                return f"its last {name} has a different shape from the others"
    except (TypeError, ValueError, KeyError, IndexError, RecursionError) as error:
        return f"{type(error).__name__}: {error}"
    return None
