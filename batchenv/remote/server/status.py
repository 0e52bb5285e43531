"""Which env is running, and in which episode."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from batchenv.remote.rewarder.messages import RESETTING, RUNNING


class Status(NamedTuple):
    env_id: str | None
    env_state: str | None
    episode_id: int
    fps: float


class EnvStatus:
    """Any thread may read ``now``, or wait for it to change."""

    def __init__(self, env_id: str | None, fps: float) -> None:
        self.now = Status(env_id, None, 0, fps)
        self._changed = threading.Condition()

    def set_resetting(self, env_id: str | None, fps: float, after: int = 0) -> None:
        """Open an episode that is newer than the current one, and than ``after``."""
        with self._changed:
            self.now = Status(env_id, RESETTING, max(self.now.episode_id, after) + 1, fps)
            self._changed.notify_all()

    def set_running(self) -> None:
        with self._changed:
            self.now = self.now._replace(env_state=RUNNING)
            self._changed.notify_all()

    def wait_for(self, holds: Callable[[Status], bool], timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: holds(self.now), timeout)
