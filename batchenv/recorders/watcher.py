"""The base of wrappers that follow every step and change nothing."""

from __future__ import annotations

import atexit
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from batchenv.core.env import Ending, Env, Idling, Observed, Tickets, Wrapper
from batchenv.core.snapshot import snapshot
from batchenv.errors import SpaceError, whole_number
from batchenv.system.interrupts import Uninterrupted

Schedule: TypeAlias = "int | Callable[[int], bool] | None"

_log = logging.getLogger("batchenv")


class Watcher(Wrapper):
    """Tells a subclass of each step, forced reset and jump, and has it finish however the
    program ends. With ``defer``, a step is looked at during the next call, so ``act`` stays quick.
    """

    _changes_nothing = _passes_steps_on = True
    _is_watching = False

    def __init__(self, env: Env, defer: bool = False) -> None:
        super().__init__(env)
        self._defer = defer or env._steps_apart
        self._tickets = Tickets(env)
        self._unseen: list[Any] = []  # the action of a step that has been started
        self._lost_track = self._wait_failed = False
        self._observed: Observed | None = None

    def _start_watching(self) -> None:
        self._is_watching, self._pid = True, os.getpid()
        _watchers.add(self)
        atexit.unregister(_finish_all)  # to run before the exit handler that stops any pool
        atexit.register(_finish_all)

    def _before_step(self) -> None:
        """The last moment at which the current frame can be rendered."""

    def _fetch(self, observed: Observed) -> None:
        """Ask the env for what ``_on_step`` needs. Ctrl-C can cut this short, but not that."""

    def _on_step(self, ac: Any, observed: Observed) -> None:
        raise NotImplementedError

    def _on_restart(
        self, seeds: Sequence[Any], mask: Sequence[bool], options: Sequence[Any]
    ) -> None:
        raise NotImplementedError

    def _on_call(self) -> None:
        """A method was called, which may have changed the state."""

    def _on_gap(self) -> None:
        """A call failed, and what it did to the env is not known."""
        raise NotImplementedError

    def _finish(self) -> None:
        """Save what is under way. The env may have failed. It is called again if it raises."""
        raise NotImplementedError

    def act(self, ac: Any) -> None:
        if self._unseen or self._lost_track:
            self._catch_up()
        self._before_step()
        kept, before = snapshot(ac), self._tickets.now()
        try:
            self._observed, self._lost_track = None, True
            self.env.act(ac)
            self._unseen, self._lost_track = [kept], False
        except SpaceError:
            self._lost_track = not self._still_answers()  # a refusal moves nothing
            raise
        except KeyboardInterrupt:
            has_stepped = self._tickets.now() != before
            if self._tickets.prove_a_step if has_stepped else self._tickets.prove_no_step:
                self._unseen = [kept] if has_stepped else []
                self._lost_track, self._wait_failed = False, True
            raise
        if not self._defer:
            self._catch_up()

    def _idling(self) -> Idling:
        return Idling.NEVER

    def _still_answers(self) -> bool:
        try:
            self.env.observe()
        except Exception:
            return False
        return True

    def _catch_up(self) -> None:
        if self._lost_track:
            self._unseen = []
            with Uninterrupted():
                self._on_gap()
                self._lost_track = False
        elif self._unseen:
            self._wait_failed = True
            observed = self.env.observe()
            try:
                self._fetch(observed)
            except Exception:  # asking again would fail again, so the step is given up
                self._wait_failed, self._lost_track = False, True
                raise
            with Uninterrupted():
                self._wait_failed, self._lost_track = False, True
                self._on_step(self._unseen.pop(), observed)
                self._observed, self._lost_track = observed, False

    def observe(self) -> Observed:
        if self._unseen:
            self._catch_up()
        observed, self._observed = self._observed, None  # handing it on saves a second copy
        return observed or self.env.observe()

    def ending(self) -> Ending:
        return self.env.ending()

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        if not self._lost_track and self._unseen and self._still_answers():
            self._catch_up()
        self._observed = None
        was_lost, self._lost_track = self._lost_track or bool(self._unseen), True
        try:
            results = self.env.callmethod(method, *args, **kwargs)
        except Exception:
            self._lost_track = was_lost or not self._still_answers()
            raise
        if was_lost:
            self._catch_up()
            self._lost_track = True
        with Uninterrupted():
            if method == "restart" and len(args) == 2:
                self._on_restart(args[0], args[1], kwargs.get("options") or [None] * self.num)
            else:
                self._on_call()
            self._lost_track = False
        return results

    def _stop_watching(self) -> None:
        if not self._is_watching or self._pid != os.getpid():
            return
        try:
            # After a Ctrl-C in a step that is stuck, waiting for it again would hold up the exit.
            is_due = self._unseen and not self._lost_track and not self._wait_failed
            if is_due and self._still_answers():
                self._catch_up()
        finally:
            with Uninterrupted():
                self._finish()
                self._is_watching = False

    def close(self) -> None:
        if self.closed:
            self._stop_watching()  # what could not be saved then may be now
        super().close()

    def _release(self) -> None:
        try:
            self._stop_watching()
        finally:
            self.env.close()

    def __del__(self) -> None:
        try:
            self._stop_watching()
        except Exception as error:
            _log.error("a recording could not be finished: %s", str(error))


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def _finish_all() -> None:
    for watcher in list(_watchers):
        watcher.__del__()


def as_schedule(episodes: Schedule) -> Callable[[int], bool]:
    """A test of an episode's number, from ``None`` for all, ``n`` for every nth, or such a test."""
    if callable(episodes):
        return episodes
    period = 1 if episodes is None else whole_number("episodes", episodes, 1)
    return lambda episode: episode % period == 0
