"""Drives a Gymnasium env or a batch in the same way, and hands on its values untouched."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from batchenv.core.calls import AGENT_MASK, ask
from batchenv.core.env import Env
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.info import without_unread_frame
from batchenv.core.layout import Layout
from batchenv.core.reset import can_restart, reset
from batchenv.errors import UsageError
from batchenv.interop.gym_api import GymRow, from_four_values, takes
from batchenv.types import ValType


class CallResult(NamedTuple):
    call: str
    ob: Any
    rew: Any
    flags: tuple[Any, ...]
    infos: list[Any]


class Subject:
    """``num`` is ``None`` for a single env, whose values have no batch axis."""

    num: int | None
    can_seed = True
    rows_are_apart = False

    def __init__(self, env: Any, ob_space: ValType, ac_space: ValType) -> None:
        self.env, self.ac_space = env, ac_space
        self.ob_layout, self.ac_layout = Layout(ob_space, "observation"), Layout(ac_space, "action")

    def reset(self, seed: int) -> CallResult:
        raise NotImplementedError

    def step(self, ac: Any) -> CallResult:
        """Take a batch of actions."""
        raise NotImplementedError

    def frames(self) -> list[Any]:
        """Each row's picture, if the env was made to give them."""
        raise NotImplementedError

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


def subject_of(env: Any) -> Subject:
    return _Batch(env) if isinstance(env, Env) else _Single(env)


class _Single(Subject):
    num = None
    _was_reset = False

    def __init__(self, env: Any) -> None:
        self._row, self._is_over = GymRow(env, None), False
        self._is_old = not any(
            kind.__module__.startswith("gymnasium.") for kind in type(env).__mro__
        )
        super().__init__(
            env, from_gym_space(env.observation_space), from_gym_space(env.action_space)
        )

    def reset(self, seed: int | None) -> CallResult:
        if seed is not None and not self._is_old:
            self._expect_modern_reset()
        ob, info = self._row.reset(seed, None)
        if seed is not None:
            self._step = self._row.direct_step()
        self._is_over = False
        return CallResult("reset", ob, 0.0, (), [info])

    def _expect_modern_reset(self) -> None:
        core = self.env.unwrapped
        if not takes(core.reset, "seed") and not takes(core.reset, "kwargs"):
            raise UsageError(
                "reset takes no seed; write def reset(self, *, seed=None, options=None)"
            )
        if not self._was_reset:
            self._was_reset, result = True, core.reset(seed=0)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise UsageError("reset returns only the observation; return (observation, info)")

    def step(self, ac: Any) -> CallResult:
        if self._is_over:
            return self.reset(None)
        result = self._step(self.ac_layout.row(ac, 0))
        if not isinstance(result, tuple | list):
            raise UsageError("step must return (observation, reward, terminated, truncated, info)")
        ob, rew, *flags, info = result if len(result) == 5 else from_four_values(result)
        self._is_over = bool(np.any(flags[0]) or np.any(flags[1]))
        return CallResult("step", ob, rew, tuple(flags), [info])

    def frames(self) -> list[Any]:
        return [self.env.render()] if getattr(self.env, "render_mode", None) == "rgb_array" else []


class _Batch(Subject):
    def __init__(self, env: Env) -> None:
        super().__init__(env, env.ob_space, env.ac_space)
        self.num, self.can_seed = env.num, can_restart(env, one_by_one=False)
        self.rows_are_apart = env.num > 1 and ask(env, AGENT_MASK) is None

    def _look(self, call: str) -> CallResult:
        rew, ob, first = self.env.observe()
        infos = [without_unread_frame(i) if isinstance(i, dict) else i for i in self.env.get_info()]
        return CallResult(call, ob, rew, (first,), infos)

    def reset(self, seed: int) -> CallResult:
        if self.can_seed:
            reset(self.env, seed)
        return self._look("observe")

    def step(self, ac: Any) -> CallResult:
        self.env.act(ac)
        return self._look("observe")

    def frames(self) -> list[Any]:
        infos = self.env.get_info()
        return [info["rgb"] for info in infos if isinstance(info, dict) and "rgb" in info]
