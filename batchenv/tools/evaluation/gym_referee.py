"""Keeps the score of one Gymnasium env beneath its wrappers, for the length of an evaluation."""

from __future__ import annotations

import contextlib
import hashlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.checkpoints import kinds
from batchenv.checkpoints.proof import digest
from batchenv.core.declaration import is_ours
from batchenv.core.snapshot import snapshot
from batchenv.errors import UsageError
from batchenv.interop.gym_api import CHECKERS, GymRow, from_four_values
from batchenv.tools.evaluation.outcomes import FINGERPRINT_STEPS, EpisodeScore, success_after


def shadow(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    """Give one object its own value of an attribute or a method, until ``undo`` is closed."""
    own = vars(owner)
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name, None)
    own[name] = value


class GymReferee:
    """Stands between a batch and one of its rows. An episode begins with each seeded reset.

    It adds up the rewards of the env itself, and hides the endings that are only lost lives. Put
    ``step`` in the place of the row's own. ``undo`` takes everything else away again.
    """

    def __init__(
        self,
        row: GymRow,
        outcomes: dict[int, EpisodeScore],
        success_keys: tuple[str, ...],
        undo: contextlib.ExitStack,
    ) -> None:
        self._layers = layers = row.layers()
        self._core = core = layers[-1]
        self._outcomes = outcomes
        self._success_keys = success_keys
        self._outcome: EpisodeScore | None = None  # of the episode under way, if it is one of ours
        self._hash: Any = None
        self._seed = self._steps = self._core_resets = 0
        self._total = 0.0
        self._info: dict[str, Any] = {}  # of the last step
        self._is_game_over = False
        self._is_known = kinds.is_known_class(type(core))

        undo.callback(row.direct_step)  # its short cuts must lead to the plain methods again
        for name in ("_np_random", "_np_random_seed"):  # which each seeded reset replaces
            if name in vars(core):
                shadow(undo, core, name, vars(core)[name])
        for layer in layers:
            _freeze_normalizer(layer, undo)
            if ("stable_baselines3", "Monitor") in kinds.names_of_bases(type(layer)):
                shadow(undo, layer, "results_writer", None)  # its file is the log of the training
        self._tap_layers(undo)
        self._reset_row = row.reset
        shadow(undo, row, "reset", self._reset)
        self._step_row = row.direct_step()

    def _tap_layers(self, undo: contextlib.ExitStack) -> None:
        core, core_reset = self._core, self._core.reset

        def reset(*args: Any, **kwargs: Any) -> Any:
            self._core_resets += 1
            return core_reset(*args, **kwargs)

        shadow(undo, core, "reset", reset)
        # Our Atari preprocessing drives the emulator itself, and never calls the env's `step`.
        emulating = [x for x in self._layers if is_ours(type(x)) and hasattr(type(x), "play")]
        if emulating:
            shadow(
                undo, emulating[0], "play", self._tap(emulating[0].play, 0, counts=True, ends=True)
            )
            return
        own = _own_layer(self._layers)
        shadow(undo, core, "step", self._tap(core.step, 1, counts=own is core, ends=True))
        if own is not core:
            shadow(undo, own, "step", self._tap(own.step, 1, counts=True, ends=False))

    def _tap(self, step: Any, place: int, *, counts: bool, ends: bool) -> Callable[[Any], Any]:
        """Wrap a ``step`` whose result has the reward at ``place``, followed by its flags."""

        def tapped(ac: Any) -> Any:
            result = step(ac)
            if counts:
                reward = result[place]
                self._total += reward if type(reward) is float else float(np.asarray(reward).item())
            if ends:
                self._is_game_over = result[place + 1] or (len(result) != 4 and result[place + 2])
            return result

        return tapped

    def _reset(self, seed: int | None, options: Any) -> tuple[Any, dict[str, Any]]:
        self._finish()
        if seed is None:
            return self._reset_row(seed, options)
        for layer in self._layers:
            # The wrappers that end episodes at lost lives go on with the game, unless this is set.
            if "was_real_done" in vars(layer):
                layer.was_real_done = True
        resets = self._core_resets
        ob, info = self._reset_row(seed, options)
        if self._core_resets == resets:
            raise UsageError(
                f"evaluate needs a new game for each seed, but the wrappers of {self._layers[0]} "
                "did not pass reset(seed=...) on to the env"
            )
        self._seed, self._steps, self._total = seed, 0, 0.0
        self._outcome = self._outcomes[seed] = EpisodeScore()
        self._hash = None if self._is_known or self._has_drawn() else hashlib.sha1(digest(ob))
        return ob, info

    def _has_drawn(self) -> bool:
        """Return whether the env has seeded Gymnasium's generator, and has drawn from it since."""
        assert self._outcome is not None
        bits = getattr(vars(self._core).get("_np_random"), "bit_generator", None)
        entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
        self._outcome.has_taken_seed = bits is not None and np.array_equal(entropy, self._seed)  # type: ignore[arg-type]
        return self._outcome.has_taken_seed and bits.state != np.random.PCG64(self._seed).state  # type: ignore[union-attr]

    def step(self, ac: Any) -> Any:
        result = self._step_row(ac)
        outcome = self._outcome
        if outcome is None:
            return result
        ob, rew, terminated, truncated, info = (
            result if len(result) == 5 else from_four_values(result)
        )
        outcome.total = self._total
        if terminated and not (truncated or self._is_game_over):
            # A wrapper has ended the episode. If its reset leaves the env alone, a life was lost.
            ob, info, resets = snapshot(ob), snapshot(info), self._core_resets
            next_ob, _ = self._reset_row(None, None)
            if self._core_resets == resets:
                ob, terminated = next_ob, False
            result = ob, rew, terminated, truncated, info
        self._info = info or {}
        if info:
            outcome.success = success_after(outcome.success, info, self._success_keys, False)
        self._steps += 1
        if self._hash is not None and self._steps < FINGERPRINT_STEPS:
            self._hash.update(digest(ob))
        if terminated or truncated:
            self._finish()
        return result

    def _finish(self) -> None:
        outcome = self._outcome
        if outcome is not None and self._steps:
            outcome.success = success_after(outcome.success, self._info, self._success_keys, True)
            if self._hash is not None and not self._has_drawn():
                outcome.fingerprint = self._hash.digest()
        self._outcome = None


def _freeze_normalizer(layer: Any, undo: contextlib.ExitStack) -> None:
    """Have one of Gymnasium's normalizers learn nothing."""
    if "_update_running_mean" in vars(layer):
        shadow(undo, layer, "_update_running_mean", False)
    if "discounted_reward" in vars(layer):
        shadow(undo, layer, "discounted_reward", snapshot(layer.discounted_reward))


def _own_layer(layers: list[Any]) -> Any:
    """Return the layer whose rewards are the env's own: the outermost of those that its id names.

    An id's entry point may return a wrapped env, and its registration may add more wrappers.
    """
    names = [type(layer).__name__ for layer in layers]
    checkers = [index for index, name in enumerate(names) if name in CHECKERS]
    if not checkers:
        return layers[-1]
    index = checkers[0]
    own = next(
        x for x, name in zip(layers[index:], names[index:], strict=True) if name not in CHECKERS
    )
    id = getattr(getattr(layers[-1], "spec", None), "id", None)
    registered = getattr(sys.modules.get("gymnasium"), "registry", {}).get(id)
    index -= names[index - 1 : index] == ["TimeLimit"]
    for wrapper in getattr(registered, "additional_wrappers", ()):
        if names[index - 1 : index] == [wrapper.name]:
            index -= 1
            own = layers[index]
    return own
