"""Wrappers that need a remote beneath them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.core.calls import EXTEND, ask
from batchenv.core.env import Env
from batchenv.core.layout import ActionCheck
from batchenv.core.reset import RESTART
from batchenv.core.wrapper import Wrapper
from batchenv.errors import RemoteError, UsageError, number, whole_number
from batchenv.remote.events import KeyEvent, PointerEvent
from batchenv.remote.keysyms import keysym
from batchenv.remote.rewarder.buffer import ARTIFICIAL
from batchenv.remote.row import DISCONNECTED, MASKED_OB
from batchenv.system.timeouts import Timeout
from batchenv.types import DictType, discrete_scalar
from batchenv.wrappers.actions import TransformAction
from batchenv.wrappers.throttle import expect_extensible

_POLL_SECONDS = 0.05
STEP_KEY = ord("c")
_MESSAGE_TIMES = ("reward_buffer.remote_time", "env_status.peek.remote_time")


def _expect_remote(env: Env, wrapper: Env) -> list[int]:
    codes: list[int] | None = ask(env, "get_keysyms")
    if codes is None:
        raise UsageError(f"{type(wrapper).__name__} needs a VNCEnv; got {type(env).__name__}")
    return codes


class BlockingReset(Wrapper, changes=()):
    """Waits, at the start and in each step, until no row is masked, so that every ``first``
    observation is a real frame. The whole batch waits, for at most ``timeout`` seconds. A row that
    has lost its remote, and is reconnecting, is not waited for."""

    _awaited = "no episode has started"

    def __init__(self, env: Env, timeout: float = 60.0) -> None:
        super().__init__(env)
        _expect_remote(env, self)
        expect_extensible(env, self)
        self._timeout = number("timeout", timeout, 0)
        try:
            self._wait()
        except BaseException:
            env.close()
            raise

    def _is_ready(self, info: dict[str, Any]) -> bool:
        return not info.get(MASKED_OB)

    def _waiting(self) -> list[int]:
        infos = enumerate(self.env.get_info())
        return [row for row, info in infos if not (self._is_ready(info) or info.get(DISCONNECTED))]

    def _wait(self) -> None:
        timeout = Timeout(self._timeout)
        while rows := self._waiting():
            if timeout.has_run_out():
                raise RemoteError(
                    f"{self._awaited} in {self._timeout:g} s; see the server's log, or "
                    f"raise {type(self).__name__}'s timeout",
                    rows,
                )
            self.env.callmethod(EXTEND, [_POLL_SECONDS] * self.num)

    def act(self, ac: Any) -> None:
        self.env.act(ac)
        self._wait()

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        results = self.env.callmethod(method, *args, **kwargs)
        if method in (RESTART, EXTEND):
            self._wait()
        return results


class Synchronous(BlockingReset, changes=()):
    """Steps a remote that is served in synchronous mode: each ``act`` presses the key that makes
    it take one step, and waits for that step's reward and frame, for at most ``timeout`` seconds.
    """

    _awaited = "the remote, which must be in synchronous mode, has not answered"
    _rewards_due = 0

    def __init__(self, env: Env, timeout: float = 60.0) -> None:
        if STEP_KEY in (ask(env, "get_keysyms") or ()):
            raise UsageError("the key 'c' takes the steps in synchronous mode; drop it from keys")
        super().__init__(env, timeout)
        self._check = ActionCheck(self.ac_space, self.num)

    def _is_ready(self, info: dict[str, Any]) -> bool:
        if info.get(MASKED_OB):
            return False
        if info.get("stats.reward.count", 0) < self._rewards_due and ARTIFICIAL not in info:
            return False
        told = max(info.get(key, 0) for key in _MESSAGE_TIMES)
        has_frames = "stats.vnc.updates.n" in info
        return not has_frames or info.get("diagnostics.image_remote_time", -1) >= told

    def act(self, ac: Any) -> None:
        self._check(ac)  # a refusal must not leave the key waiting for the next action
        self.env.callmethod("send_events", [KeyEvent.build("c")] * self.num)
        self._rewards_due = 1
        try:
            super().act(ac)
        finally:
            self._rewards_due = 0
        counts = [info.get("stats.reward.count", 0) for info in self.env.get_info()]
        if rows := [row for row, count in enumerate(counts) if count > 1]:
            raise RemoteError("the remote took more than one step; serve it as synchronous", rows)


def _idle(env: Env, wrapper: Env) -> dict[str, np.ndarray]:
    if not isinstance(env.ac_space, DictType):
        raise UsageError(
            f"{type(wrapper).__name__} needs a VNCEnv's own actions; got {env.ac_space}"
        )
    return types_np.zeros(env.ac_space, (env.num,))  # type: ignore[no-any-return]


class KeyTable(TransformAction):
    """The action picks one of ``table``, each a list of keys to hold, or text such as ``"left z"``.

    They must all be among the env's ``keys``.
    """

    def __init__(self, env: Env, table: Sequence[Sequence[str | int] | str]) -> None:
        codes, idle = _expect_remote(env, self), _idle(env, self)
        if isinstance(table, str) or not len(table):
            raise UsageError(
                f"table must be a list of sets of keys, such as [[], ['left']]; got {table!r}"
            )
        held = np.zeros((len(table), len(codes)), np.int8)
        for action, keys in enumerate(table):
            for key in keys.split() if isinstance(keys, str) else keys:
                if keysym(key) not in codes:
                    raise UsageError(f"table[{action}] holds {key!r}; add that to the env's keys")
                held[action, codes.index(keysym(key))] = 1
        super().__init__(env, lambda ac: {**idle, "keys": held[ac]}, discrete_scalar(len(table)))


class ClickGrid(TransformAction):
    """The action picks a cell, counted along each line from the top left, and clicks its centre.

    The grid of ``columns`` by ``lines`` covers ``region``, as (x, y, width, height), or the
    desktop, whatever other wrappers have made of the frames.
    """

    def __init__(
        self, env: Env, columns: int, lines: int, region: Sequence[int] | None = None
    ) -> None:
        _expect_remote(env, self)
        self._idle = _idle(env, self)
        size = ask(env, "get_size")
        if len(region := (0, 0, *size) if region is None else region) != 4:
            raise UsageError(f"region must be (x, y, width, height); got {region!r}")
        x, y, width, height = (whole_number("region", side, 0) for side in region)
        if x + width > size[0] or y + height > size[1]:
            raise UsageError(
                f"the region {region} reaches beyond the desktop of {size[0]}x{size[1]}"
            )
        whole_number("columns", columns, 1, width)
        whole_number("lines", lines, 1, height)
        xs = x + (2 * np.arange(columns) + 1) * width // (2 * columns)
        ys = y + (2 * np.arange(lines) + 1) * height // (2 * lines)
        self._centres = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
        super().__init__(env, self._click, discrete_scalar(columns * lines))

    def _click(self, ac: np.ndarray) -> dict[str, np.ndarray]:
        centres = self._centres[ac]
        clicks = [[PointerEvent(x, y, mask) for mask in (0, 1, 0)] for x, y in centres.tolist()]
        self.env.callmethod("send_events", clicks)
        return {**self._idle, "pointer": centres} if "pointer" in self._idle else self._idle
