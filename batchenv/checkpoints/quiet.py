"""Makes sure that a checkpoint happens between steps, and never in the middle of one.

A signal handler can run between any two lines of a step, and so can another thread. A step pays
nothing for this check: it is the checkpoint that looks at what each thread is doing.
"""

from __future__ import annotations

import contextlib
import itertools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from batchenv.core.concat import ConcatEnv
from batchenv.core.declaration import is_ours
from batchenv.core.env import Env
from batchenv.core.saved import StateError
from batchenv.core.wrapper import layers
from batchenv.system.locks import Locks, holding, locks_of

_T = TypeVar("_T")
_PATIENCE_SECONDS = 5.0
_ADVICE = "Set a flag there instead, and save or restore in the loop that steps the env"
_MOVING_METHODS = frozenset(
    {
        "act",
        "callmethod",
        "restart",
        "set_state",
        "set_params",
        "observe",
        "_step",
        "_reset_now",
        "_callmethod",
    }
)
# The threads that are in a checkpoint of a layer, by the layer's id.
_checkpointing: dict[int, int] = {}
_gate = Locks()


def between_steps(env: Env, action: Callable[[], _T], *, can_repeat: bool) -> _T:
    """Return ``action()``, done while no call to ``env`` is under way.

    Layers that have no lock cannot keep another thread out. If one gets in meanwhile, an action
    that ``can_repeat`` is done again.
    """
    stack = {id(layer): layer for layer in _all_layers(env)}
    me = threading.get_ident()
    if _has_interrupted_a_call(stack) or any(_checkpointing.get(key) == me for key in stack):
        raise StateError(
            "this env is in the middle of a call, as it may be when a signal handler runs, so its "
            f"state cannot be saved or restored now. {_ADVICE}"
        )
    unguarded = _unguarded_layers(env)
    outermost_lock = next(filter(None, map(locks_of, layers(env))), None)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.ExitStack() as gate:
        for attempt in itertools.count():
            with holding(outermost_lock), _noted(stack, me):
                if not unguarded or threading.active_count() == 1:
                    return action()
                moves = env._stack_progress.moves
                if not _is_used_by_another_thread(unguarded):
                    try:
                        result = action()
                    except Exception:
                        if _was_left_alone(env, unguarded, moves):
                            raise
                    else:
                        if not can_repeat or _was_left_alone(env, unguarded, moves):
                            return result
            if time.monotonic() > deadline:
                break
            if attempt == 0:
                gate.enter_context(_holding_back_steps(env))
            time.sleep(0.0005)
    raise StateError(f"another thread keeps stepping this env. {_ADVICE}")


@contextlib.contextmanager
def _holding_back_steps(env: Env) -> Iterator[None]:
    """Make the next ``act`` of another thread wait until the block is over."""

    def wait_and_act(ac: Any) -> None:
        with holding(_gate):
            pass
        act(ac)

    with holding(_gate):
        act, own = env.act, vars(env).get("act")
        try:
            vars(env)["act"] = wait_and_act
            yield
        finally:
            if vars(env).get("act") is wait_and_act:  # unless the env has been closed meanwhile
                del vars(env)["act"]
                vars(env).update({} if own is None else {"act": own})


@contextlib.contextmanager
def _noted(stack: dict[int, Env], thread: int) -> Iterator[None]:
    try:
        _checkpointing.update(dict.fromkeys(stack, thread))
        yield
    finally:
        for key in stack:
            _checkpointing.pop(key, None)


def _all_layers(env: Env) -> list[Env]:
    found = layers(env)
    parts = found[-1].envs if isinstance(found[-1], ConcatEnv) else []
    return [*found, *(layer for part in parts for layer in _all_layers(part))]


def _unguarded_layers(env: Env) -> dict[int, Env]:
    """Return the layers above the outermost lock whose state a call could be changing."""
    found = {}
    for layer in layers(env):
        if locks_of(layer) is not None:
            break
        is_stateless = hasattr(layer, "env") and is_ours(type(layer))
        if not is_stateless:
            found[id(layer)] = layer
    return found


def _was_left_alone(env: Env, unguarded: dict[int, Env], moves: int) -> bool:
    return not _is_used_by_another_thread(unguarded) and env._stack_progress.moves == moves


def _is_used_by_another_thread(stack: dict[int, Env]) -> bool:
    me = threading.get_ident()
    return any(
        _is_method_of(frame, stack)
        for thread, innermost in sys._current_frames().items()
        if thread != me
        for frame in _callers(innermost)
        if frame.f_code.co_name in _MOVING_METHODS
    )


def _has_interrupted_a_call(stack: dict[int, Env]) -> bool:
    """A user's own wrapper may save itself from its methods, since it knows when it is whole."""
    frames = list(_callers(sys._getframe()))
    for depth, frame in enumerate(frames):
        if _is_method_of(frame, stack):
            is_our_code = frame.f_globals.get("__name__", "").startswith("batchenv.")
            if is_our_code or any(map(_is_signal_handler, frames[:depth])):
                return True
    return False


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_method_of(frame: FrameType, stack: dict[int, Env]) -> bool:
    return frame.f_code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in stack


def _is_signal_handler(frame: FrameType) -> bool:
    """Python passes a handler the frame that it has interrupted."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]
    handlers: list[Any] = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    return frame.f_code in codes or any(value is frame.f_back for value in values)
