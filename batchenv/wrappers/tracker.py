"""The base of wrappers whose state follows every step."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.core.concat import resets_every_row
from batchenv.core.env import Ending, Env, Observed, Tickets, Wrapper, restart_mask
from batchenv.errors import BatchEnvError


class Tracker(Wrapper):
    """Tells a subclass of each step exactly once, however often the step is observed.

    It looks at a step during the next call, so ``act`` still returns before a pool's work is done.
    """

    _passes_steps_on = True

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._tickets = Tickets(env)
        self._is_behind = self._is_waiting = False
        self._moved: np.ndarray | None = None

    def _on_step(self, observed: Observed, moved: np.ndarray | None) -> Observed:
        """Take in a step of the rows in the mask ``moved``, or of all. Gives ``observed``, or what
        the env shows now if this has changed it."""
        raise NotImplementedError

    def _on_restart(self, mask: np.ndarray) -> None:
        raise NotImplementedError

    def _on_jump(self, mask: np.ndarray) -> None:
        """These rows have been given another state."""

    def _on_call(self) -> None:
        """Another method was called, which may have changed the observation."""

    def _show(self, observed: Observed) -> Observed:
        return observed

    def _show_ending(self, ending: Ending) -> Ending:
        return ending

    def _catch_up(self) -> Observed | None:
        if not self._is_behind:
            return None
        self._is_waiting = True
        return self._take_in(self.env.observe())

    def _take_in(self, observed: Observed) -> Observed:
        self._is_behind = self._is_waiting = False
        return self._on_step(observed, self._moved)

    def _look(self) -> None:
        """Catch up before the state is read from outside, which may be after ``close``."""
        if not self.closed:
            self._catch_up()

    def _release(self) -> None:
        try:
            # So that what is read after `close` includes the last step, unless a wait for that
            # has already been given up, as by Ctrl-C.
            if not self._is_waiting:
                with contextlib.suppress(BatchEnvError):
                    self._catch_up()
        finally:
            self.env.close()

    def act(self, ac: Any) -> None:
        self._catch_up()
        before = self._tickets.now()
        try:
            self.env.act(ac)
            self._is_behind, self._moved = True, None
        except KeyboardInterrupt:
            self._is_behind = self._is_waiting = self._tickets.now() != before
            self._moved = None
            raise

    def _act_except(self, ac: Any, held: np.ndarray) -> None:
        self._catch_up()
        self.env._act_except(ac, held)
        self._is_behind, self._moved = True, ~held

    def observe(self) -> Observed:
        return self._show(self._catch_up() or self.env.observe())

    def ending(self) -> Ending:
        self._catch_up()
        return self._show_ending(self.env.ending())

    def _truncated(self) -> np.ndarray:
        self._catch_up()
        return self.env._truncated()

    def _has_no_infos(self) -> bool:
        self._catch_up()
        return self.env._has_no_infos()

    def get_info(self) -> list[dict[str, Any]]:
        self._catch_up()
        return self.env.get_info()

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        # A reset of every row is how a failed step is mended, so that step must not stop it.
        with contextlib.suppress(*[BatchEnvError] * resets_every_row(method, args)):
            self._catch_up()
        results = self.env.callmethod(method, *args, **kwargs)
        self._is_behind = False
        if method == "set_state" and args:
            self._on_jump(np.array([state is not None for state in args[0]]))
        elif method != "restart":
            self._on_call()
        elif (mask := restart_mask(args, kwargs)).any():
            self._on_restart(mask)
        return results
