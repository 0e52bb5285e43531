"""Saves a whole stack in mid-episode, and puts it back."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from batchenv.core.attributes import untrusted
from batchenv.core.env import Env, expect_env
from batchenv.core.layout import Layout
from batchenv.core.saved import Joined, Layer, Saved, StateError
from batchenv.errors import BatchEnvError, ClosedError, RecordingError, UsageError
from batchenv.system import plain_pickle
from batchenv.system.files import replace_file
from batchenv.system.interrupts import Uninterrupted

_FORMAT, _VERSION = "batchenv-state", 1
_LARGEST_BYTES = 1 << 36


class EnvState:
    """What ``get_state`` gives. It never changes, and can be restored any number of times."""

    def __init__(self, saved: Saved, spaces: str, is_trusted: bool) -> None:
        self._saved = saved
        self._spaces = spaces
        self._is_trusted = is_trusted

    @property
    def num(self) -> int:
        """How many rows it has."""
        return self._saved.num

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a file, whole or not at all, in place of any that is there."""
        replace_file(Path(path), self._as_bytes(), durable=True)

    def _as_bytes(self) -> bytes:
        try:
            content = {"spaces": self._spaces, "stack": _as_data(self._saved)}
            data = cloudpickle.dumps(content, plain_pickle.PROTOCOL)
        except Exception as error:
            raise StateError(f"an info or a state cannot be written to a file: {error}") from error
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("format", f"{_FORMAT} {_VERSION}")
            archive.writestr("state.pickle", data)
        return file.getvalue()

    def __repr__(self) -> str:
        return f"<EnvState of {self.num} rows>"


def get_state(env: Env) -> EnvState:
    """All that decides what ``env`` shows now and does next, through its wrappers and workers.

    >>> import batchenv
    >>> with batchenv.make("CartPole-v1", num=2, seed=0) as env:
    ...     state, before = get_state(env), env.observe()[1]
    ...     env.act([0, 1])
    ...     set_state(env, state, source=[1, 1])
    ...     bool((env.observe()[1] == before[1]).all())
    True
    """
    _expect_open(env)
    with _without_collections():
        return EnvState(env._save(), _describe_spaces(env), is_trusted=True)


def set_state(env: Env, state: EnvState, source: Sequence[int] | np.ndarray | None = None) -> None:
    """Put ``env`` into a state that it, or an env made like it, was in. A state that does not fit
    is refused, and nothing changes.

    With ``source``, row ``i`` gets the saved row ``source[i]``. The state may then have any number
    of rows.
    """
    _expect_open(env)
    if not isinstance(state, EnvState):
        hint = "; read a file with load_state" if isinstance(state, str | os.PathLike) else ""
        raise UsageError(f"state must be from get_state; got {type(state).__name__}{hint}")
    rows = _rows_of(source, env.num, state.num)
    if state._spaces != _describe_spaces(env):
        raise StateError(
            f"the state is of an env with {state._spaces}, and this one has {_describe_spaces(env)}"
        )
    try:
        with _without_collections():
            restore = env._plan_restore(state._saved.take(rows), state._is_trusted)
    except BatchEnvError:
        raise
    except Exception as error:
        raise StateError(f"the state does not fit this env: {error!r}") from error
    with Uninterrupted():
        restore()


def load_state(path: str | os.PathLike[str], *, trusted: bool = False) -> EnvState:
    """The state that ``EnvState.save`` wrote. Unless it is ``trusted``, neither this nor
    ``set_state`` runs any code that the file names."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must be that of a saved state; got {path!r:.80}")
    return read_state(Path(path).expanduser(), str(path), trusted)


def state_of_row(state: EnvState, row: int) -> bytes:
    """As ``read_state`` takes it."""
    return EnvState(state._saved.take(np.array([row])), state._spaces, True)._as_bytes()


def read_state(file: Path | io.BytesIO, path: str, trusted: bool) -> EnvState:
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > _LARGEST_BYTES:
                raise RecordingError(f"{path} claims to hold over {_LARGEST_BYTES >> 30} GiB")
            name, version = archive.read("format").decode().split()
            if (name, int(version)) != (_FORMAT, _VERSION):
                raise RecordingError(f"{path} is {name} {version}; upgrade batchenv to read it")
            content = plain_pickle.loads(archive.read("state.pickle"), trusted)
        return EnvState(_from_data(content["stack"]), content["spaces"], trusted)
    except RecordingError:
        raise
    except plain_pickle.NotPlainError as error:
        raise RecordingError(untrusted(path, error).message) from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        raise RecordingError(f"{path} is damaged, or is no saved state: {error!r}") from error


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Python's collector would walk every row's objects again and again, as the state grows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _expect_open(env: Env) -> None:
    expect_env(env, "env")
    if env.closed:
        raise ClosedError(f"this {type(env).__name__} is closed; make a new env")


def _rows_of(source: Any, num: int, saved: int) -> np.ndarray:
    if source is None and saved != num:
        raise StateError(f"the state has {saved} rows, and the env {num}; say which with source=")
    try:
        rows = np.arange(num) if source is None else np.asarray(source)
    except ValueError:  # it is ragged, and is refused below
        rows = np.zeros(0)
    if (
        rows.shape != (num,)
        or rows.dtype.kind not in "iu"
        or not 0 <= rows.min() <= rows.max() < saved
    ):
        raise UsageError(
            f"source must have a saved row, from 0 to {saved - 1}, for each of the env's {num} "
            f"rows; got {source!r:.200}"
        )
    return rows.astype(np.intp)


def _describe_spaces(env: Env) -> str:
    layouts = Layout(env.ob_space, "observation"), Layout(env.ac_space, "action")
    leaves = [leaf for layout in layouts for leaf in layout.leaves]
    return ", ".join(f"{leaf.name} {leaf.dtype}{list(leaf.shape)}" for leaf in leaves)


def _as_data(saved: Saved) -> dict[str, Any]:
    if isinstance(saved, Joined):
        return {"parts": [_as_data(part) for part in saved.parts], "order": saved.order}
    fields = {field.name: getattr(saved, field.name) for field in dataclasses.fields(saved)}
    return {**fields, "inner": saved.inner and _as_data(saved.inner)}


def _from_data(data: dict[str, Any]) -> Saved:
    if "parts" in data:
        return Joined([_from_data(part) for part in data["parts"]], data["order"])
    return Layer(**{**data, "inner": data["inner"] and _from_data(data["inner"])})
