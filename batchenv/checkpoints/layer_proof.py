"""Puts a user's own ``Env`` or ``Wrapper`` through the proof of ``proof.py``."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.checkpoints.proof import ProofSubject
from batchenv.core.env import Ending, Env, Observed
from batchenv.core.info import without_unread_frame
from batchenv.core.layout import Layout
from batchenv.core.saved import Saveable
from batchenv.core.snapshot import snapshot
from batchenv.core.wrapper import Wrapper
from batchenv.system.sandbox import pickle_for_sandbox

_EPISODE_STEPS = 7


class LayerSubject(ProofSubject):
    """``restore`` puts back the layer alone. A wrapper is tried over a stand-in for its env, since
    the workers and threads of the real one are not in a sandbox."""

    def __init__(self, env: Env, restore: Callable[[], None], saves_itself: bool) -> None:
        self.objects = [env]
        self._env = env
        self._restore = restore
        self.saves_itself = saves_itself
        self._stand_in = _StandIn(env.env) if isinstance(env, Wrapper) else None
        # A wrapper may need more of its env than the stand-in has.
        self.is_declared = saves_itself or self._stand_in is not None

    def recipe(self) -> Callable[[], ProofSubject]:
        beneath = getattr(self._env, "env", None)
        self.prepare()
        try:
            pickled = pickle_for_sandbox(self)
        finally:
            if self._stand_in is not None:
                self._env.env = beneath  # type: ignore[attr-defined]
        return lambda: pickle.loads(pickled)

    def prepare(self) -> None:
        if self._stand_in is not None:
            self._env.env = self._stand_in  # type: ignore[attr-defined]

    def restore(self) -> None:
        hooks = self._env if isinstance(self._env, Saveable) else Saveable()
        hooks._finish_calls()
        if self._stand_in is not None:
            self._stand_in.time = 0
        hooks._restore_with(self._restore, True)

    def step(self, rng: np.random.Generator) -> tuple[Any, Any, bool]:
        env = self._env
        env.act(types_np.sample(env.ac_space, (env.num,), rng))
        infos = [without_unread_frame(info) for info in env.get_info()]
        return (env.observe(), env.ending()), infos, False

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        return None, {}  # a batch resets itself


class _StandIn(Env):
    """Shows the last observations and infos of a real env, in an order that depends on the time."""

    def __init__(self, env: Env) -> None:
        super().__init__(env.ob_space, env.ac_space, env.num)
        self._layout = Layout(env.ob_space, "observation")
        self._shown = snapshot(env.observe())
        self._infos = [snapshot(without_unread_frame(info)) for info in env.get_info()]
        self.time = 0

    def observe(self) -> Observed:
        if not self.time:
            return snapshot(self._shown)  # type: ignore[no-any-return]
        rows = np.arange(self.num) + self.time
        leaves = [
            np.asarray(leaf)[rows % self.num] for leaf in self._layout.flatten(self._shown[1])
        ]
        rew = (rows % 5 - 1).astype(np.float32)
        return rew, self._layout.build(leaves), rows % _EPISODE_STEPS == 0

    def act(self, ac: Any) -> None:
        self.time += 1

    def ending(self) -> Ending:
        return Ending(np.zeros(self.num, bool), self.observe()[1])

    def get_info(self) -> list[dict[str, Any]]:
        return snapshot(self._infos)  # type: ignore[no-any-return]

    def restart(self, seeds: Sequence[int | None], mask: Sequence[bool]) -> list[None]:
        return [None] * self.num
