"""The messages that a worker sends back, in addition to the shared arrays."""

from __future__ import annotations

import io
import traceback
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from batchenv.core.traits import Traits
from batchenv.errors import BatchEnvError, EnvError, SubprocError
from batchenv.types import ValType

_NUMPY_NUMBERS = frozenset({np.float64, np.float32, np.int64, np.int32, np.bool_})
_NO_SCRIPT_IN_WORKERS = (
    "\nA worker does not run your script, so a process that it starts cannot import the script's "
    "functions and classes. Move them into a module of their own, or pass start_method='fork'."
)


class Description(NamedTuple):
    ob_space: ValType
    ac_space: ValType
    num: int
    traits: Traits
    can_wait: bool  # whether its rows can wait for their resets
    summary: str  # a description of the implementation


class Infos(NamedTuple):
    """Each row's info, and whether it also has a frame that is still to be rendered."""

    dicts: list[dict[str, Any]]
    has_frame: list[bool]


class Failure(NamedTuple):
    """An exception as plain data, since the original may not survive pickling."""

    kind: type[BatchEnvError]
    message: str
    rows: tuple[int, ...]
    traceback: str

    @classmethod
    def of(cls, error: Exception, call: str) -> Failure:
        trace = "".join(traceback.format_exception(error))
        if "PicklingError" in trace and "__main__" in trace:
            trace += _NO_SCRIPT_IN_WORKERS
        if not isinstance(error, BatchEnvError):
            return cls(SubprocError, f"{call} raised {type(error).__name__}: {error}", (), trace)
        is_ours = type(error).__module__.startswith("batchenv.")
        if is_ours and isinstance(error, SubprocError):  # from a nested pool, so it has a traceback
            return cls(type(error), error.message, error.rows, "")
        kind = type(error) if is_ours and not isinstance(error, EnvError) else SubprocError
        return cls(kind, error.message, error.rows, trace)

    def to_error(self, rows: range) -> BatchEnvError:
        """Return the error to raise in the caller. ``rows`` is the worker's range of rows."""
        message = self.message
        if self.kind is SubprocError and self.traceback:
            message += f"\n\nIn the worker:\n{self.traceback}"
        return self.kind(message, [rows.start + row for row in self.rows] or rows)


class Reply(NamedTuple):
    value: Any = None
    failure: Failure | None = None
    objects: list[Any] | None = None  # the object leaves of the outputs
    infos: bytes | None = None  # pickled separately, so that a bad info cannot fail a step
    lost: np.ndarray | None = None  # if the env is itself a pool: the `lost_rows` of this step


class _InfoPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles NumPy scalars four times faster than NumPy does. Infos are full of them."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _NUMPY_NUMBERS:
            return type(value), (value.item(),)
        return super().reducer_override(value)


def dump_rows(rows: list[Any], whole: Any, what: str) -> bytes:
    """Pickle ``whole``. If that fails, raise an error that names the item of ``rows`` at fault."""
    try:
        file = io.BytesIO()
        _InfoPickler(file).dump(whole)
        return file.getvalue()
    except Exception:
        for row, value in enumerate(rows):
            for key, item in value.items() if isinstance(value, dict) else [(None, value)]:
                try:
                    cloudpickle.dumps(item)
                except Exception as error:
                    name = what if key is None else f"{what}[{key!r}]"
                    raise SubprocError(
                        f"{name} cannot be sent between processes ({error}). Make it plain data, "
                        "or step the env in this process",
                        [row],
                    ) from None
        raise
