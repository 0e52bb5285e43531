"""The arguments and results of ``callmethod``, each a list with an item for each row."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from batchenv.core.env import Env
from batchenv.errors import BatchEnvError, NoMethodError, UsageError

# The call that puts rows into other states. `None` in its list leaves a row as it is.
SET_STATE = "set_state"
# The calls of envs whose rows have parameters: to change those of their next episodes, and to ask.
SET_PARAMS, GET_NEXT_PARAMS = "set_params", "get_next_params"
# It raises what `set_params` would, and changes nothing.
CHECK_PARAMS = "check_params"
# A call of real-time envs: add what has happened since to the current step. Right after a reset,
# it takes in the boundary that the next step would otherwise show again.
EXTEND = "extend_step"
# A call of envs whose rows can be empty: which rows are not.
AGENT_MASK = "agent_mask"
# An attribute of Atari rows whose episodes end at lost lives: whether the last one ended the game.
GAME_OVER = "was_real_done"


class _NotPerRowError(UsageError, AssertionError):
    """gym3 asserts this, and its programs catch that."""


def ask(env: Env, name: str) -> Any:
    """What row 0 has under ``name``, be it an attribute or a method; ``None`` if it has nothing."""
    try:
        return env.callmethod(name)[0]
    except (BatchEnvError, AttributeError):
        return None


IS_IN_PASSING = contextvars.ContextVar("is in passing", default=False)


@contextlib.contextmanager
def in_passing() -> Iterator[None]:
    """Surround a call that one of our layers makes in the middle of a run.

    Rows whose worker is waiting to be restarted then return ``None``, where a user's own call would
    raise. A run that has restarts must go on.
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
    """The steps a second at which an env is meant to be seen, if it says. ``ask`` is as above."""
    frameskip = ask("_frameskip")
    if isinstance(frameskip, int | tuple):  # Atari, which runs at 60 frames a second
        return 60 / (frameskip if isinstance(frameskip, int) else (sum(frameskip) - 1) / 2)
    metadata = ask("metadata") or {}
    rate = metadata.get("render_fps") or metadata.get("video.frames_per_second") or ask("get_tps")
    return min(rate, 1000) if rate else None


def check_everywhere(env: Env, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Before a ``set_params`` of a batch that has parts, so that none changes if one refuses."""
    # Someone else's env may have a `set_params` of its own, and no check.
    with contextlib.suppress(NoMethodError):
        env.callmethod(CHECK_PARAMS, *args, **kwargs)


def is_per_row(value: Any, num: int) -> bool:
    """Whether ``value`` is a list, or the like, of ``num`` items."""
    is_list = hasattr(value, "__getitem__") and not isinstance(value, str | bytes | dict)
    return is_list and getattr(value, "ndim", 1) > 0 and len(value) == num


def expect_per_row(args: Sequence[Any], kwargs: Mapping[str, Any], num: int) -> None:
    """Refuse the arguments of a ``callmethod`` unless each has an item for each row."""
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
    """What a ``callmethod`` returned, as a list. A method with nothing to say gives ``None``s."""
    if result is None:
        return [None] * num
    if not is_per_row(result, num):
        raise UsageError(
            f"{method} must return a list with an item for each of its env's {num} rows, or None; "
            f"got {type(result).__name__}"
        )
    return list(result)
