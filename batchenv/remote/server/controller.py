"""Takes a program from episode to episode, and tells the agents."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Hashable
from typing import Any

from batchenv.errors import EnvError
from batchenv.remote.events import Event
from batchenv.remote.rewarder import messages
from batchenv.remote.server.agents import AgentConn, AgentReset, Status

_log = logging.getLogger("batchenv.server")
MAX_FPS = 60
_TRIES, _FAILED_CHECKS = 5, 6
_CHECK_SECONDS = 1.0


class TryAgain(Exception):
    """A launch has not reached play, and another might."""


class Program:
    """What runs behind a rewarder. Only ``on_input`` is called from another thread."""

    env_id: str
    vnc_port: int

    def __init__(self) -> None:
        self.wake, self.stopping = threading.Event(), threading.Event()

    def knows(self, env_id: str) -> bool:
        return env_id == self.env_id

    def launch(self, controller: EnvController, seed: int | None, is_asked_for: bool) -> None:
        """Start an episode of ``controller.status``, and return when it can be played."""
        raise NotImplementedError

    def on_running(self, sent_at: float) -> None:
        """The agents have been told, at that time, that the episode has begun."""

    def tick(self, controller: EnvController) -> None:
        """Do what is due, and ``report`` it. Return within a second, or soon after ``wake``."""
        raise NotImplementedError

    def is_healthy(self) -> bool:
        return True

    def on_input(self, source: Hashable, event: Event | None) -> None:
        """``None`` says that the source has gone, and so holds nothing any more."""

    def close(self) -> None:
        pass


class Pace:
    """The ticks of a loop. A late one starts the schedule afresh."""

    def __init__(self, wake: threading.Event) -> None:
        self._wake, self.due = wake, 0.0

    def restart(self, fps: float) -> None:
        self.due = time.monotonic() + 1 / fps

    def wait(self, fps: float) -> bool:
        """Whether the tick has come. It may return early, when there is something else to do."""
        if (left := self.due - time.monotonic()) > 0:
            self._wake.wait(min(left, _CHECK_SECONDS / 2))
        if (now := time.monotonic()) < self.due:
            return False
        self.due = max(self.due + 1 / fps, now)
        return True


class EnvController:
    def __init__(self, program: Program, status: Status, agents: AgentConn) -> None:
        self._program, self.status, self._agents = program, status, agents
        self._checked, self._failures = time.monotonic(), 0
        self._most_fps = status.fps

    def tell(self, method: str, body: dict[str, Any]) -> float:
        """Broadcast it as of the current episode. Gives the time at which it was sent."""
        return self._agents.broadcast(method, body, self.status.episode_id)

    def report(self, reward: float, done: bool, info: dict[str, Any]) -> float:
        """Send a reward. If the episode is done, the next has begun when this returns."""
        sent_at = self.tell(messages.REWARD, {"reward": reward, "done": done, "info": info})
        if done:
            self.reset(self.status.env_id, self.status.fps, is_asked_for=False)
        return sent_at

    def cut_short(self, reason: str, reward: float = 0) -> None:
        _log.warning("episode %s was cut short: %s", self.status.episode_id, reason)
        self.report(reward, True, {"reason": reason, "TimeLimit.truncated": True})

    def reset(
        self,
        env_id: str | None,
        fps: float,
        seed: int | None = None,
        after: int = 0,
        is_asked_for: bool = True,
    ) -> None:
        """Open an episode that is newer than the current one, and than ``after``."""
        episode_id = max(self.status.episode_id, after) + 1
        self.status = Status(env_id, messages.RESETTING, episode_id, fps)
        self._agents.describe(self.status)
        for tries in range(1, _TRIES + 1):
            try:
                self._program.launch(self, seed, is_asked_for)
                break
            except TryAgain as error:
                if self._program.stopping.is_set():
                    return
                if tries == _TRIES:
                    raise EnvError(f"{tries} launches have failed; the last: {error}") from None
                _log.warning("launching again: %s", error)
        self.status = self.status._replace(env_state=messages.RUNNING)
        self._program.on_running(self._agents.describe(self.status))
        self._failures = 0
        _log.info("episode %s is running", self.status.episode_id)

    def drain(self) -> None:
        """Answer the requests that are waiting, and see to the program's health."""
        requests, made = self._agents.requests, None
        for request in [requests.popleft() for _ in range(len(requests))]:
            made = self._answer(request, made) or made
        if time.monotonic() - self._checked >= _CHECK_SECONDS:
            self._checked = time.monotonic()
            self._failures = 0 if self._program.is_healthy() else self._failures + 1
            if self._failures >= _FAILED_CHECKS:
                self.cut_short(f"the program has failed {_FAILED_CHECKS} health checks in a row")

    def _answer(self, request: AgentReset, made: Status | None) -> Status | None:
        """Requests that wait together share the reset that the first has ``made``."""
        body, now = request.message.body, self.status
        env_id = now.env_id if body["env_id"] is None else body["env_id"]
        fps = now.fps if body["fps"] is None else body["fps"]
        seed = body["seed"]
        after = request.message.episode or 0
        refusal = None
        if not self._program.knows(env_id or ""):
            refusal = f"this server has {self._program.env_id}, and no env {env_id!r:.200}"
        elif not 0.01 <= fps <= MAX_FPS:
            refusal = f"fps must be from 0.01 to {MAX_FPS}; got {fps}"
        elif seed is not None and (isinstance(seed, bool) or not 0 <= seed < 2**63):
            refusal = f"a seed must be from 0 to 2**63; got {seed}"
        elif after > 2**53:
            refusal = f"the episode_id {after} is too large"
        if refusal:
            self._agents.reply(request, messages.ERROR, {"message": refusal})
            return None
        fps = min(fps, self._most_fps)  # clients ask for 60 unless they are told otherwise
        is_shared = made and (made.env_id, made.fps) == (env_id, fps) and after < made.episode_id
        if not is_shared or seed is not None:  # a shared reset would ignore the seed
            self.reset(env_id, fps, seed, after)
        self._agents.reply(request, messages.RESET_REPLY, {}, episode_id=self.status.episode_id)
        return self.status
