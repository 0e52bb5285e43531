"""The file of a saved state: a zip of the member ``format``, and of a pickle of plain data."""

from __future__ import annotations

import dataclasses
import enum
import io
import zipfile
from pathlib import Path
from typing import Any

import cloudpickle

from batchenv.checkpoints.attributes import untrusted
from batchenv.checkpoints.functions import find_class
from batchenv.checkpoints.tree import Joined, Layer, Saved
from batchenv.core.saved import StateError
from batchenv.errors import RecordingError
from batchenv.system.plain_pickle import PROTOCOL, NotPlainError, PlainUnpickler, TrustingUnpickler

_FORMAT, _VERSION = "batchenv-state", 2
_MAX_BYTES = 1 << 36


def to_bytes(saved: Saved, spaces: str) -> bytes:
    pickled = io.BytesIO()
    try:
        _StatePickler(pickled, PROTOCOL).dump({"spaces": spaces, "stack": _as_data(saved)})
    except Exception as error:
        raise StateError(f"an info or a state cannot be written to a file: {error}") from error
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("format", f"{_FORMAT} {1 if saved.is_version_1 else _VERSION}")
        archive.writestr("state.pickle", pickled.getbuffer())
    return file.getvalue()


def read(file: Path | io.BytesIO, path: str, trusted: bool) -> tuple[Saved, str]:
    """Return the arguments of ``to_bytes``. ``path`` is the name for error messages."""
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise RecordingError(f"{path} claims to hold over {_MAX_BYTES >> 30} GiB")
            name, version = archive.read("format").decode().split()
            if name != _FORMAT or not 1 <= int(version) <= _VERSION:
                raise RecordingError(f"{path} is {name} {version}; upgrade batchenv to read it")
            kind = TrustingUnpickler if trusted else _StateUnpickler
            content = kind(io.BytesIO(archive.read("state.pickle"))).load()
        return _from_data(content["stack"]), content["spaces"]
    except RecordingError:
        raise
    except NotPlainError as error:
        raise RecordingError(untrusted(path, error).message) from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        raise RecordingError(f"{path} is damaged, or is not a saved state: {error!r}") from error


def _as_data(saved: Saved) -> dict[str, Any]:
    if isinstance(saved, Joined):
        return {"parts": [_as_data(part) for part in saved.parts], "order": saved.order}
    fields = {field.name: getattr(saved, field.name) for field in dataclasses.fields(saved)}
    return {**fields, "inner": saved.inner and _as_data(saved.inner)}


def _from_data(data: dict[str, Any]) -> Saved:
    if "parts" in data:
        return Joined([_from_data(part) for part in data["parts"]], data["order"])
    return Layer(**{**data, "inner": data["inner"] and _from_data(data["inner"])})


def constant(module: str, name: str, content: Any) -> Any:
    """Return the enum's member that ``content`` names, or the named tuple that has those items.

    Infos hold these, as dm_control's do. Making them runs none of their class's code. A file calls
    this function by name, so that name is part of its format.
    """
    kind: Any = find_class(module, name)
    if kind is None:
        return _NotYetImported(module, name, content)
    if issubclass(kind, enum.Enum):
        return kind.__members__[content]
    if issubclass(kind, tuple) and len(getattr(kind, "_fields", ())) == len(content):
        return tuple.__new__(kind, content)
    raise NotPlainError(f"{module}.{name}")


@dataclasses.dataclass(frozen=True)
class _NotYetImported:
    """Stands for a constant of a state that is loaded before its env is made. A restore copies it,
    or sends it to a worker, and either of those turns it into the real thing."""

    module: str
    name: str
    content: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return constant, (self.module, self.name, self.content)


class _StatePickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, enum.Enum) and value.name in kind.__members__:  # type: ignore[attr-defined]
            return constant, (kind.__module__, kind.__qualname__, value.name)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return constant, (kind.__module__, kind.__qualname__, tuple(value))
        return super().reducer_override(value)


class _StateUnpickler(PlainUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, constant.__name__):
            return constant
        return super().find_class(module, name)
