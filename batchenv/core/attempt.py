"""Finds out whether a step or a reset took effect after an exception interrupted it.

An ``Attempt`` records the counters of the env's ``Progress`` before the call, and compares them
afterwards. No code has to run at the moment of the exception, so it does not matter where a Ctrl-C
lands.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchenv.core.env import Env
from batchenv.core.progress import out_of_step
from batchenv.core.step_options import USUAL_STEP, StepOptions
from batchenv.core.wrapper import layers
from batchenv.errors import BatchEnvError, NoMethodError, UsageError

# An env raises these before it has changed anything.
REFUSALS = (UsageError, NoMethodError)


def _is_refusal(error: Exception) -> bool:
    """Return True if ``error`` can mean a rejected call. A user's env may raise any type."""
    return isinstance(error, REFUSALS) or not isinstance(error, BatchEnvError)


class Outcome(enum.Enum):
    DONE = enum.auto()
    NOTHING = enum.auto()  # the env is unchanged
    UNKNOWN = enum.auto()  # any part of the call may have taken effect


# Every step reads these, and a global is faster to look up than an enum member.
DONE, NOTHING, UNKNOWN = Outcome


class Attempt:
    """Tracks one call of ``env.act`` or ``env.callmethod``, to tell whether it took effect."""

    __slots__ = ("_gaps", "_is_step", "_moves", "_was_refused", "env", "has_returned", "progress")

    def __init__(self, env: Env) -> None:
        self.env = env
        self.progress = progress = env._stack_progress
        self._moves = progress.moves
        self._gaps = progress.gaps
        self.has_returned = self._was_refused = self._is_step = False

    def act(self, ac: Any, options: StepOptions = USUAL_STEP) -> None:
        """Take a step with these options."""
        self._is_step = True
        try:
            if options is USUAL_STEP:
                self.env.act(ac)
            else:
                self._act_with(ac, options)
        except Exception as error:
            self._was_refused = _is_refusal(error)
            raise
        self.has_returned = True

    def _act_with(self, ac: Any, options: StepOptions) -> None:
        # The mask of held rows is meaningless beneath a layer that changes the number of rows.
        is_regrouped = options.is_dummy and any(x.num != self.env.num for x in layers(self.env))
        try:
            if self.env._stack_traits.counts_moves and not is_regrouped:
                self.progress.options = options
            self.env.act(ac)
        finally:
            self.progress.options = USUAL_STEP

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        try:
            results = self.env.callmethod(method, *args, **kwargs)
        except Exception as error:
            self._was_refused = _is_refusal(error)
            raise
        self.has_returned = True
        return results

    def outcome(self) -> Outcome:
        """Return whether the call took effect.

        Call this only after ``env.observe()`` has returned. Until then, some layers may not have
        processed the call.
        """
        if self.progress.gaps != self._gaps:
            return UNKNOWN
        if self.has_returned:
            return DONE
        traits = self.env._stack_traits
        if not traits.counts_moves:
            return NOTHING if self._was_refused else UNKNOWN
        if self.progress.moves == self._moves:
            return NOTHING
        return UNKNOWN if self._is_step and traits.splits_steps else DONE


class OnceOnly:
    """A step or a reset that takes effect only once, even if ``finish`` has to be retried."""

    def __init__(self, env: Env, make: Callable[[Attempt], Any]) -> None:
        self._env, self._make = env, make
        self._attempt: Attempt | None = None
        # This stays None if an exception came after the call had taken effect.
        self.result: Any = None
        self.moves_rows = True  # False for a reset of no rows, which is safe to repeat

    @classmethod
    def step(cls, env: Env, ac: Any, options: StepOptions) -> OnceOnly:
        return cls(env, lambda attempt: attempt.act(ac, options))

    @classmethod
    def call(
        cls, env: Env, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> OnceOnly:
        return cls(env, lambda attempt: attempt.call(method, args, kwargs))

    def finish(self) -> None:
        earlier = self._attempt
        if earlier is not None and earlier.has_returned:
            return
        if earlier is not None and self.moves_rows:
            self._env.observe()
            outcome = earlier.outcome()
            if outcome is DONE:
                return
            if outcome is UNKNOWN:
                raise out_of_step()
        self._attempt = Attempt(self._env)
        self.result = self._make(self._attempt)

    def did_nothing(self) -> bool:
        """Return True if the env is known to be unchanged, after ``finish`` has raised."""
        try:
            self._env.observe()
        except Exception:
            return False
        return self._attempt is None or self._attempt.outcome() is NOTHING
