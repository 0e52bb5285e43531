"""Scales observations and rewards by running statistics, which can be saved and frozen."""

from __future__ import annotations

import functools
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Observed
from batchenv.core.events import Event, Jump, Reset, Step
from batchenv.core.step_wrapper import StepWrapper
from batchenv.errors import RecordingError, UsageError, number
from batchenv.system.files import replace_file
from batchenv.types import Real, TensorType
from batchenv.wrappers.map_ob import LeafMap, LeafMaps
from batchenv.wrappers.moments import Moments

_FORMAT, _VERSION = "batchenv-normalization", 1


class Normalizer(StepWrapper, shared_state=("_statistics", "_frozen")):
    """The base of the two normalizers."""

    def __init__(self, env: Env, epsilon: float, clip: float | None, frozen: bool) -> None:
        super().__init__(env, actions=False)
        self._epsilon = number("epsilon", epsilon, 1e-300)
        self._clip = None if clip is None else number("clip", clip, 0)
        self._frozen = bool(frozen)
        self._moments: list[Moments] = []

    @property
    def frozen(self) -> bool:
        """Whether the statistics are fixed. Set it to True for evaluation, for example."""
        return self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        self.catch_up()
        self._frozen = bool(value)

    @property
    def _statistics(self) -> list[tuple[np.ndarray, np.ndarray, float]]:
        return [(moments.mean, moments.var, moments.count) for moments in self._moments]

    @_statistics.setter
    def _statistics(self, saved: list[tuple[np.ndarray, np.ndarray, float]]) -> None:
        for moments, values in zip(self._moments, saved, strict=True):
            moments.load(*values)

    def _state_settings(self) -> dict[str, Any]:
        shapes = [moments.shape for moments in self._moments]
        return {"shapes": shapes, "epsilon": self._epsilon, "clip": self._clip}

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics, as plain data."""
        self.catch_up()
        moments = {moments.name: moments.state() for moments in self._moments}
        return {"format": _FORMAT, "version": _VERSION, "moments": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load statistics from ``state_dict``. They may be of an env with any number of rows."""
        if not isinstance(state, dict) or state.get("format") != _FORMAT:
            raise UsageError("these are not statistics from state_dict() or save()")
        if state.get("version") != _VERSION:
            raise UsageError(
                f"these statistics have version {state.get('version')!r}; upgrade batchenv"
            )
        stored = state.get("moments")
        names = [moments.name for moments in self._moments]
        if not isinstance(stored, dict) or set(stored) != set(names):
            found = list(stored) if isinstance(stored, dict) else "nothing"
            raise UsageError(f"this wrapper needs statistics of {names}; these are of {found}")
        checked = [moments.read(stored[moments.name]) for moments in self._moments]
        self.catch_up()
        for moments, values in zip(self._moments, checked, strict=True):
            moments.load(*values)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics as JSON. An existing file is replaced atomically."""
        replace_file(Path(path), json.dumps(self.state_dict()).encode(), durable=True)

    def load(self, path: str | os.PathLike[str]) -> None:
        try:
            self.load_state_dict(json.loads(Path(path).expanduser().read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            raise RecordingError(f"cannot load statistics from {path}: {error}") from error

    def _clipped(self, values: np.ndarray) -> np.ndarray:
        return values if self._clip is None else values.clip(-self._clip, self._clip, out=values)


class NormalizeObservation(Normalizer, changes="observations", shared_state="_blank"):
    """Normalizes observations to a running mean of 0 and variance of 1.

    The results are float32, and are clipped to ``±clip``. In a dict or tuple, only the
    floating-point arrays are normalized. Final observations are normalized too, but do not update
    the statistics.

    >>> import batchenv
    >>> env = NormalizeObservation(batchenv.make("CartPole-v1", num=256, seed=0))
    >>> env.act([0] * 256)
    >>> test = NormalizeObservation(batchenv.make("CartPole-v1"), frozen=True)
    >>> test.load_state_dict(env.state_dict())
    """

    def __init__(
        self, env: Env, epsilon: float = 1e-8, *, clip: float | None = None, frozen: bool = False
    ) -> None:
        super().__init__(env, epsilon, clip, frozen)
        self._maps = LeafMaps(
            env.ob_space,
            "observation",
            self._plan,
            "NormalizeObservation needs an observation with floats",
        )
        self.ob_space = self._maps.space
        leaves = self._maps.layout.leaves
        indices = [i for i, leaf in enumerate(leaves) if self._takes(leaf.space)]
        self._moments_by_leaf = list(zip(indices, self._moments, strict=True))
        for index, moments in self._moments_by_leaf:
            moments.name = leaves[index].name
        # Until the first step, a reset replaces the opening observations in the statistics, so
        # that a run which is seeded by its first reset can be repeated.
        self._blank: dict[str, Any] | None = self.state_dict()
        self._update(env.observe()[1], self._occupied_rows)

    def _takes(self, leaf: Any) -> bool:
        is_real = isinstance(getattr(leaf, "eltype", None), Real)
        return is_real or isinstance(self.env.ob_space, TensorType)

    def _plan(self, leaf: TensorType) -> LeafMap | None:
        if not self._takes(leaf):
            return None
        moments = Moments(leaf.shape, self.num, "")
        limit = self._clip
        self._moments.append(moments)
        limit = math.inf if limit is None else limit
        space = TensorType(Real(low=-limit, high=limit), leaf.shape)
        return space, functools.partial(self._standardize, moments)

    def _standardize(self, moments: Moments, batch: np.ndarray) -> np.ndarray:
        return self._clipped(moments.standardize(batch, self._epsilon))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._blank = None

    def _update(self, ob: Any, moved: np.ndarray | None) -> None:
        if self._frozen:
            self._forget_batch()
            return
        leaves = self._maps.layout.flatten(ob)
        for index, moments in self._moments_by_leaf:
            moments.update(leaves[index], moved)

    def _forget_batch(self) -> None:
        """An env may show other values in the same array, as with ``copy=False``."""
        for moments in self._moments:
            moments.forget_batch()

    def on_step(self, step: Step) -> None:
        self._blank = None
        # An agent that has just come back has an observation, and one that has just left has none.
        counted = None if step.all_moved else step.moved
        self._update(step.ob, counted if self._occupied_rows is None else self._occupied_rows)

    def on_reset(self, reset: Reset) -> None:
        self._forget_batch()
        is_first_reset = self._blank is not None and not reset.after_failure
        if is_first_reset and reset.mask.all() and not self._frozen:
            super().load_state_dict(self._blank)  # type: ignore[arg-type]
            self._update(reset.ob, self._occupied_rows)

    def on_call(self, ob: Any) -> None:
        self._forget_batch()

    def show_observed(self, rew: np.ndarray, ob: Any, first: np.ndarray) -> Observed:
        return rew, self._maps(self._maps.layout.flatten(ob)), first

    def show_ending(self, ending: Ending) -> Ending:
        if ending.ob is None:
            return ending
        self._forget_batch()
        return Ending(ending.truncated, self._maps(self._maps.layout.flatten(ending.ob)))


class NormalizeReward(Normalizer, changes="rewards", row_state="_returns"):
    """Divides rewards by the running standard deviation of the discounted return.

    Put ``EpisodeStatistics`` inside this wrapper, so that it still reports the true returns.
    """

    # These are set by the hooks. A checkpoint of a subclass must know them for ours.
    _ended: np.ndarray
    _was_truncated: Any

    def __init__(
        self,
        env: Env,
        gamma: float = 0.99,
        epsilon: float = 1e-8,
        *,
        clip: float | None = None,
        frozen: bool = False,
    ) -> None:
        super().__init__(env, epsilon, clip, frozen)
        self._gamma = number("gamma", gamma, 0, 1)
        self._returns = np.zeros(self.num)
        self._moments.append(Moments((), self.num, "the discounted return"))

    def _state_settings(self) -> dict[str, Any]:
        return {**super()._state_settings(), "gamma": self._gamma}

    def prefetch(self, event: Event) -> None:
        if isinstance(event, Step):
            self._ended = event.ended.nonzero()[0]
            self._was_truncated = event.truncated[self._ended] if len(self._ended) else True

    def on_step(self, step: Step) -> None:
        returns, ended = self._returns, self._ended
        returns *= self._gamma
        if len(ended):  # as in Gymnasium, a terminal step counts its own reward alone
            returns[ended] *= self._was_truncated
        returns += step.rew
        try:
            if not self._frozen:
                self._moments[0].update(returns, None if step.all_moved else step.moved)
        except UsageError:
            returns[~np.isfinite(returns)] = 0
            raise
        finally:
            if len(ended):
                returns[ended] = 0

    def on_reset(self, reset: Reset) -> None:
        self._returns[reset.mask] = 0

    def on_jump(self, jump: Jump) -> None:
        self._returns[jump.mask & jump.first] = 0

    def show_observed(self, rew: np.ndarray, ob: Any, first: np.ndarray) -> Observed:
        scale = (self._moments[0].var.item() + self._epsilon) ** -0.5
        return self._clipped(np.multiply(rew, scale, dtype=np.float32)), ob, first
