"""The arguments and results of ``callmethod``, each a list with an item for each row."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from batchenv.core.env import Env
from batchenv.errors import BatchEnvError, NoMethodError, UsageError

# The method that sets the rows' states. `None` in its list leaves a row unchanged.
SET_STATE = "set_state"
# For envs whose rows have parameters: these set and get the parameters of the next episodes.
SET_PARAMS, GET_NEXT_PARAMS = "set_params", "get_next_params"
# This method raises the errors that `set_params` would, but changes nothing.
CHECK_PARAMS = "check_params"
# A method of real-time envs. It adds whatever has happened since the current step to that step.
# Right after a reset, it consumes the episode boundary that the next step would report again.
EXTEND = "extend_step"
# A method of envs whose rows can be without an agent. It returns which rows have one.
AGENT_MASK = "agent_mask"
# An attribute of Atari rows whose episodes end at each lost life. It is true if the last episode
# also ended the game.
GAME_OVER = "was_real_done"


class _NotPerRowError(UsageError, AssertionError):
    """This is also an ``AssertionError``, because gym3 raises one and its programs catch it."""


def ask(env: Env, name: str) -> Any:
    """Return row 0's attribute ``name``, or the result of that method, or ``None`` if absent."""
    try:
        return env.callmethod(name)[0]
    except (BatchEnvError, AttributeError):
        return None


IS_IN_PASSING = contextvars.ContextVar("is in passing", default=False)


@contextlib.contextmanager
def in_passing() -> Iterator[None]:
    """Mark the calls in this block as internal ones, made by our layers during a run.

    Rows whose worker is waiting to be restarted then return ``None``, whereas a user's own call
    would raise. This keeps a run with ``restarts`` going.
    """
    token = IS_IN_PASSING.set(True)
    try:
        yield
    finally:
        IS_IN_PASSING.reset(token)


def call_in_passing(env: Env, method: str, *args: Sequence[Any]) -> list[Any]:
    with in_passing():
        return env.callmethod(method, *args)


def own_rate(ask: Callable[[str], Any]) -> float | None:
    """Return the steps per second at which an env should be displayed, or ``None`` if unknown.

    ``ask(name)`` returns an attribute of the env, like the function ``ask`` above.
    """
    frameskip = ask("_frameskip")
    if isinstance(frameskip, int | tuple):  # Atari, which runs at 60 frames a second
        return 60 / (frameskip if isinstance(frameskip, int) else (sum(frameskip) - 1) / 2)
    metadata = ask("metadata") or {}
    rate = metadata.get("render_fps") or metadata.get("video.frames_per_second") or ask("get_tps")
    return min(rate, 1000) if rate else None


def check_everywhere(env: Env, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Validate a ``set_params`` in all parts of a batch, so none changes if one rejects it."""
    # A third-party env may have its own `set_params`, but no `check_params`.
    with contextlib.suppress(NoMethodError):
        env.callmethod(CHECK_PARAMS, *args, **kwargs)


def is_per_row(value: Any, num: int) -> bool:
    """Return True if ``value`` is a list, or a similar sequence, of ``num`` items."""
    is_list = hasattr(value, "__getitem__") and not isinstance(value, str | bytes | dict)
    return is_list and getattr(value, "ndim", 1) > 0 and len(value) == num


def expect_per_row(args: Sequence[Any], kwargs: Mapping[str, Any], num: int) -> None:
    """Raise an error unless each argument of a ``callmethod`` has an item for each row."""
    for name, value in [*enumerate(args, 1), *kwargs.items()]:
        if not is_per_row(value, num):
            raise _NotPerRowError(
                f"callmethod's argument {name!r} must be a list with an item for each of the "
                f"{num} rows; to give every row the same, pass [value] * {num}"
            )


def slice_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], num: int, pieces: Sequence[Any]
) -> list[tuple[list[Any], dict[str, Any]]]:
    """Check the arguments of a ``callmethod``, and index them by each of ``pieces``."""
    expect_per_row(args, kwargs, num)
    return [
        ([arg[piece] for arg in args], {key: arg[piece] for key, arg in kwargs.items()})
        for piece in pieces
    ]


def per_row_results(method: str, result: Any, num: int) -> list[Any]:
    """Return the result of a ``callmethod`` as a list. ``None`` becomes a list of ``None``."""
    if result is None:
        return [None] * num
    if not is_per_row(result, num):
        raise UsageError(
            f"{method} must return a list with an item for each of its env's {num} rows, or None; "
            f"got {type(result).__name__}"
        )
    return list(result)
