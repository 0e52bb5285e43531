"""Adapters to and from the ``VecEnv`` of OpenAI Baselines, whose interface SB3's extends."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env
from batchenv.core.gym_spaces import from_gym_space, to_gym_space
from batchenv.core.seeds import row_seeds
from batchenv.core.stepper import Stepper, StepResult
from batchenv.errors import NoMethodError, UsageError
from batchenv.interop.foreign import ForeignBatch, InfosByRow
from batchenv.interop.from_gym import refuse_stepping
from batchenv.interop.to_gym import old_spaces

_LAST_OB, TRUNCATED = "terminal_observation", "TimeLimit.truncated"


class FromBaselinesVecEnv(ForeignBatch, changes=()):
    """The rows of a Baselines or Stable-Baselines3 ``VecEnv``. It is reset now.

    ``ending().ob`` comes from ``info["terminal_observation"]``, and is ``None`` without that.
    With ``render_mode="rgb_array"``, each info has the current frame under ``"rgb"``.
    """

    _is_movable = False
    _resets_together = "a VecEnv cannot reset only some rows"

    def __init__(self, bv_env: Any, render_mode: str | None = None, *, copy: bool = True) -> None:
        if not hasattr(bv_env, "step_wait") or hasattr(type(bv_env), "reset_wait"):
            raise UsageError(f"expected a Baselines or SB3 VecEnv; got {type(bv_env).__name__}")
        spaces = map(from_gym_space, (bv_env.observation_space, bv_env.action_space))
        super().__init__(next(spaces), next(spaces), bv_env.num_envs, copy)
        self.bv_env, self.render_mode = bv_env, render_mode
        self._has_frames = render_mode == "rgb_array"
        self._knows_last_ob = hasattr(bv_env, "reset_infos")  # as SB3's do
        self._open([None] * self.num)

    def _step_rows(self, ac: Any) -> None:
        self.bv_env.step_async(ac)
        ob, rew, done, infos = self.bv_env.step_wait()
        buffers, infos = self._buffers, list(infos)
        self._write_ob(ob)
        buffers.rew[:], buffers.first[:] = rew, done
        self._infos = InfosByRow(lambda row: {k: v for k, v in infos[row].items() if k != _LAST_OB})
        for row in buffers.first.nonzero()[0].tolist():
            buffers.truncated[row] = infos[row].get(TRUNCATED, False)
            self._knows_last_ob = _LAST_OB in infos[row]
            if self._knows_last_ob:
                self._write_last_row(row, infos[row][_LAST_OB])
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

    def ending(self) -> Ending:
        ending = super().ending()
        return ending if self._knows_last_ob else ending._replace(ob=None)

    def _frames(self) -> Sequence[Any]:
        return self.bv_env.get_images()  # type: ignore[no-any-return]

    def _call(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        """As in gym3, the VecEnv's own method, which gets the lists as they are."""
        refuse_stepping(method)
        if not callable(function := getattr(self.bv_env, method, None)):
            raise NoMethodError(f"{type(self.bv_env).__name__} has no method {method!r}")
        return function(*args, **kwargs)  # type: ignore[no-any-return]

    def _release(self) -> None:
        super()._release()
        getattr(self.bv_env, "close", lambda: None)()


class VecStepper(Stepper):
    def finish_vec(self, always: dict[str, Any]) -> tuple[StepResult, list[dict[str, Any]]]:
        """The step, and infos as a VecEnv has them, each with the items of ``always``."""
        step = self.finish()
        if self.env._has_no_infos():
            infos = list(map(dict.copy, [always] * self.env.num))
        else:
            infos = [{**info, **always} for info in self.infos()]
        for row in step.rows:
            infos[row][_LAST_OB] = self.ob_layout.row(step.last_ob, row)
            infos[row][TRUNCATED] = step.truncated.item(row)
        return step, infos


class ToBaselinesVecEnv:
    """An env with the interface of a Baselines ``VecEnv``. For SB3, use ``ToSB3VecEnv``.

    Its spaces are gym's if the program has imported gym, and otherwise Gymnasium's.

    >>> from batchenv.testing import CountingEnv
    >>> envs = ToBaselinesVecEnv(CountingEnv(2, episode_len=[1, 2]))
    >>> envs.reset(), envs.step([0, 0])[2]
    (array([0, 0]), array([ True, False]))
    """

    def __init__(self, env: Env) -> None:
        spaces = old_spaces("ToBaselinesVecEnv")
        self._stepper = VecStepper(env, uncast_actions=True)
        self.env, self.num_envs = env, env.num
        self.observation_space = to_gym_space(env.ob_space, spaces)
        self.action_space = to_gym_space(env.ac_space, spaces)
        self.reset_infos: list[dict[str, Any]] = [{} for _ in range(env.num)]  # as in SB3's

    def reset(self) -> Any:
        ob, self.reset_infos = self._stepper.reset()
        return self._stepper.hand_over(ob)

    def step_async(self, ac: Any) -> None:
        self._stepper.start(ac)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        step, infos = self._stepper.finish_vec({})
        for row in step.rows:
            self.reset_infos[row] = infos[row].get("reset_info", {})
        return self._stepper.hand_over((step.ob, step.rew, step.ended, infos))

    def step(self, ac: Any) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        self.step_async(ac)
        return self.step_wait()

    def get_images(self) -> list[Any]:
        return self._stepper.frames()

    def render(self, mode: str = "human") -> Any:
        return self.env.get_info()[0].get("rgb") if mode == "rgb_array" else None

    def close(self) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> ToBaselinesVecEnv:
        return self
