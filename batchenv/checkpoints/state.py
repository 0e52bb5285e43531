"""Saves a whole stack in mid-episode, and puts it back."""

from __future__ import annotations

import contextlib
import gc
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.checkpoints import file
from batchenv.checkpoints.adapters import Adapter, adapter_over, with_adapter, without_adapter
from batchenv.checkpoints.layers import plan_restore, save
from batchenv.checkpoints.quiet import between_steps
from batchenv.checkpoints.tree import Saved
from batchenv.core.env import Env, expect_env
from batchenv.core.layout import Layout
from batchenv.core.saved import StateError, in_turn
from batchenv.errors import BatchEnvError, ClosedError, UsageError
from batchenv.system.files import replace_file
from batchenv.system.interrupts import Uninterrupted


class EnvState:
    """A saved state, from ``get_state``. It is immutable, and can be restored many times."""

    def __init__(self, saved: Saved, spaces: str, is_trusted: bool) -> None:
        self._saved = saved
        self._spaces = spaces
        self._is_trusted = is_trusted

    @property
    def num(self) -> int:
        """The number of rows in the state."""
        return self._saved.num

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to a file atomically, replacing any file that is there."""
        replace_file(Path(path), file.to_bytes(self._saved, self._spaces), durable=True)

    def __repr__(self) -> str:
        return f"<EnvState of {self.num} rows>"


def get_state(env: Env | Adapter) -> EnvState:
    """Return the complete state of ``env``, including its wrappers and workers.

    The state covers everything that determines the env's current and future results. If the env
    could not be resumed exactly, this raises an error. The first save of a class that batchenv does
    not know takes a moment, since it checks on a copy of the env that the class resumes exactly.

    ``env`` may also be one of batchenv's adapters, such as a ``ToGymnasiumVectorEnv``.

    >>> import batchenv
    >>> with batchenv.make("CartPole-v1", num=2, seed=0) as env:
    ...     state, before = get_state(env), env.observe()[1]
    ...     env.act([0, 1])
    ...     set_state(env, state, source=[1, 1])
    ...     bool((env.observe()[1] == before[1]).all())
    True
    """
    batch, adapter = _env_and_adapter(env)
    if isinstance(env, Adapter) and not env._is_between_steps():
        raise StateError(
            "this adapter's last step or reset has not returned its results; finish the step, or "
            "call reset(), and then save"
        )

    def save_both() -> Saved:
        is_whole = adapter is not None and adapter._is_between_steps()
        own = adapter._save_adapter() if adapter is not None and is_whole else {}
        return with_adapter(own, save(batch))

    with _without_collections():
        saved = between_steps(batch, save_both, can_repeat=True)
    return EnvState(saved, _describe_spaces(batch), is_trusted=True)


def set_state(
    env: Env | Adapter, state: EnvState, source: Sequence[int] | np.ndarray | None = None
) -> None:
    """Restore a state that was saved from ``env``, or from an env made in the same way.

    If the state does not fit, this raises an error and changes nothing.

    With ``source``, row ``i`` gets the saved row ``source[i]``. The state may then have any number
    of rows.
    """
    env, adapter = _env_and_adapter(env)
    if not isinstance(state, EnvState):
        hint = "; read a file with load_state" if isinstance(state, str | os.PathLike) else ""
        raise UsageError(f"state must be from get_state; got {type(state).__name__}{hint}")
    rows = _rows_of(source, env.num, state.num)
    if state._spaces != _describe_spaces(env):
        raise StateError(
            f"the state was saved from an env with {state._spaces}, and this one has "
            f"{_describe_spaces(env)}"
        )
    between_steps(env, lambda: _restore(env, adapter, state, rows), can_repeat=False)


def _restore(env: Env, adapter: Adapter | None, state: EnvState, rows: np.ndarray) -> None:
    try:
        with _without_collections():
            own, saved = without_adapter(state._saved.take(rows))
            restore = plan_restore(env, saved, state._is_trusted)
            if own and adapter is not None:
                restore = in_turn([restore, adapter._plan_load_adapter(own)])
    except BatchEnvError:
        raise
    except Exception as error:
        raise StateError(f"the state does not fit this env: {error!r}") from error
    with Uninterrupted():
        restore()


def load_state(path: str | os.PathLike[str], *, trusted: bool = False) -> EnvState:
    """Read a state that ``EnvState.save`` wrote.

    Unless ``trusted`` is true, neither this function nor ``set_state`` runs any code that the file
    names.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must be that of a saved state; got {path!r:.80}")
    return read_state(Path(path).expanduser(), str(path), trusted)


def state_within_checkpoint(env: Env) -> EnvState:
    """Return ``get_state(env)``, for a layer above ``env`` that is in the middle of a restore."""
    return EnvState(save(env), _describe_spaces(env), is_trusted=True)


def state_of_row(state: EnvState, row: int) -> bytes:
    """As ``read_state`` takes it."""
    return file.to_bytes(state._saved.take(np.array([row])), state._spaces)


def read_state(source: Path | io.BytesIO, path: str, trusted: bool) -> EnvState:
    return EnvState(*file.read(source, path, trusted), trusted)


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


def _env_and_adapter(given: Any) -> tuple[Env, Adapter | None]:
    """Return the env that is to be saved or restored, and the adapter over it if there is one."""
    if not isinstance(given, Env | Adapter) and isinstance(getattr(given, "unwrapped", 0), Adapter):
        raise UsageError(
            f"{type(given).__name__} is another library's wrapper, whose own state cannot be saved "
            "here. Pass its `unwrapped`, and save the wrapper by its library's means"
        )
    env = given._adapted if isinstance(given, Adapter) else given
    expect_env(env, "env")
    if env.closed:
        raise ClosedError(f"this {type(env).__name__} is closed; make a new env")
    adapter = given if isinstance(given, Adapter) else adapter_over(env)
    if adapter is not None:
        adapter._wait_for_queued_steps()
    return env, adapter


def _rows_of(source: Any, num: int, saved: int) -> np.ndarray:
    if source is None and saved != num:
        raise StateError(
            f"the state has {saved} rows, and the env {num}; choose the saved row for each with "
            "source="
        )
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
