"""A ``VecEnv`` of OpenAI Baselines or of Stable-Baselines3 as an ``Env``."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.seeds import row_seeds
from batchenv.errors import NoMethodError, UsageError
from batchenv.interop.foreign import ForeignRows, InfosByRow, refuse_stepping

LAST_OB, TRUNCATED = "terminal_observation", "TimeLimit.truncated"


class FromBaselinesVecEnv(Batch, changes=()):
    """The rows of a Baselines or Stable-Baselines3 ``VecEnv``. It is reset now.

    ``ending().ob`` comes from ``info["terminal_observation"]``, and is ``None`` without that.
    With ``render_mode="rgb_array"``, each info has the current frame under ``"rgb"``.
    """

    _is_opaque = True

    def __init__(self, bv_env: Any, render_mode: str | None = None, *, copy: bool = True) -> None:
        super().__init__(VecEnvRows(bv_env, render_mode), copy)
        self.bv_env = bv_env
        self.render_mode = render_mode


class VecEnvRows(ForeignRows):
    is_movable = False
    _resets_together = "a VecEnv cannot reset only some rows"

    def __init__(self, bv_env: Any, render_mode: str | None) -> None:
        if not hasattr(bv_env, "step_wait") or hasattr(type(bv_env), "reset_wait"):
            raise UsageError(f"expected a Baselines or SB3 VecEnv; got {type(bv_env).__name__}")
        spaces = map(from_gym_space, (bv_env.observation_space, bv_env.action_space))
        super().__init__(next(spaces), next(spaces), bv_env.num_envs)
        self.bv_env, self.render_mode = bv_env, render_mode
        self.has_frames = render_mode == "rgb_array"
        self._knows_last_ob = hasattr(bv_env, "reset_infos")  # as SB3's do
        self._reset_at_start([None] * self.num)

    def _step_rows(self, ac: Any) -> None:
        self.bv_env.step_async(ac)
        ob, rew, done, infos = self.bv_env.step_wait()
        buffers, infos = self.buffers, list(infos)
        self._write_ob(ob)
        buffers.rew[:], buffers.first[:] = rew, done
        self._infos = InfosByRow(lambda row: {k: v for k, v in infos[row].items() if k != LAST_OB})
        for row in buffers.first.nonzero()[0].tolist():
            buffers.truncated[row] = infos[row].get(TRUNCATED, False)
            self._knows_last_ob = LAST_OB in infos[row]
            if self._knows_last_ob:
                self._write_last_row(row, infos[row][LAST_OB])
            self._reset_infos[row] = functools.partial(self._reset_info, row)
        if self.render_mode not in (None, "rgb_array"):
            self.bv_env.render(mode=self.render_mode)

    def _reset_info(self, row: int) -> dict[str, Any]:
        infos = getattr(getattr(self.bv_env, "unwrapped", self.bv_env), "reset_infos", None)
        return {} if infos is None else dict(infos[row])

    def _expect_seedable(self, seeds: Sequence[int | None], mask: np.ndarray) -> None:
        can_seed = hasattr(self.bv_env, "seed")
        if list(seeds) != row_seeds(seeds[0] if can_seed else None, self.num):
            takes = "one int as its seed, not a list" if can_seed else "no seed"
            raise UsageError(f"{type(self.bv_env).__name__} takes {takes}")

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        if seeds[0] is not None:
            self.bv_env.seed(seeds[0])
        if options:
            self.bv_env.set_options(options)
        self._write_ob(self.bv_env.reset())
        self._reset_infos = {r: functools.partial(self._reset_info, r) for r in range(self.num)}

    def knows_last_obs(self) -> bool:
        return self._knows_last_ob

    def _frames(self) -> Sequence[Any]:
        return self.bv_env.get_images()  # type: ignore[no-any-return]

    def _call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """As in gym3, the VecEnv's own method, which gets the lists as they are."""
        refuse_stepping(method)
        if not callable(function := getattr(self.bv_env, method, None)):
            raise NoMethodError(f"{type(self.bv_env).__name__} has no method {method!r}")
        return function(*args, **kwargs)  # type: ignore[no-any-return]

    def close(self) -> None:
        getattr(self.bv_env, "close", lambda: None)()
