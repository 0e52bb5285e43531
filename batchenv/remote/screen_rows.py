"""The backend of a ``VNCEnv``."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from batchenv.core.backend import Backend
from batchenv.core.reset import ResetRequest
from batchenv.core.snapshot import snapshot
from batchenv.core.step_options import StepOptions
from batchenv.core.traits import Traits
from batchenv.errors import NoMethodError, UsageError
from batchenv.remote.local import LocalRemotes
from batchenv.remote.row import Row
from batchenv.system.interrupts import Uninterrupted
from batchenv.types import ValType


class ScreenRows(Backend):
    """Remotes that run in real time. ``news`` is set whenever one of them has sent something."""

    traits = Traits(counts_moves=True, is_real_time=True)
    is_movable = False
    is_remote = True

    def __init__(
        self,
        ob_space: ValType,
        ac_space: ValType,
        rows: list[Row],
        news: threading.Event,
        local: LocalRemotes | None,
        is_observer: bool,
        replaces: bool,
    ) -> None:
        super().__init__(ob_space, ac_space, len(rows))
        self.rows = rows
        self._news = news
        self._local = local
        self._is_observer = is_observer
        self._replaces = replaces
        self.buffers.first[:] = True

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        self._expect_alive(is_new_step=True)
        self._news.clear()
        state = [np.zeros((self.num, 0))] if self._is_observer else actions
        for index, row in enumerate(self.rows):
            row.step([leaf[index] for leaf in state], self.buffers.ob[0][index])
        self._publish()

    def extend(self) -> None:
        """Add what has arrived since to the current step."""
        self._expect_alive()
        with Uninterrupted():
            for row, frame in zip(self.rows, self.buffers.ob[0], strict=True):
                row.extend(frame)
            self._publish()

    def check_reset(self, request: ResetRequest) -> None:
        if self._is_observer or self.rows[0].reconnector.address.rewarder_port is None:
            raise NoMethodError("only an agent with a rewarder's port can reset a remote")
        if any(request.options):
            raise UsageError("a remote's reset takes no options")
        self._expect_alive()

    def reset(self, request: ResetRequest) -> None:
        with Uninterrupted():
            for index in request.rows:
                self.rows[index].restart(request.seeds[index], self.buffers.ob[0][index])
            self._publish()

    def knows_last_obs(self) -> bool:
        return False  # a remote moves on by itself

    def infos(self) -> list[dict[str, Any]]:
        return [snapshot(row.info) for row in self.rows]

    def render(self, row: int) -> Any:
        return self.buffers.ob[0][row].copy()

    def _expect_alive(self, is_new_step: bool = False) -> None:
        for index, row in enumerate(self.rows):
            failure = row.reconnector.failure if self._replaces else row.connection.failure
            is_owed = row.has_rewards or (not is_new_step and "error" in row.info and row.first)
            if failure is not None and not is_owed:
                row.info["error"] = failure.message
                fix = (
                    "" if self._replaces else ". With replace_on_crash=True the others would go on"
                )
                fix = (self._local and self._local.why_it_stopped(index)) or fix
                raise type(failure)(failure.message + fix, [index])

    def _publish(self) -> None:
        self.progress.moves += 1
        buffers, rows = self.buffers, self.rows
        buffers.rew[:] = [row.rew for row in rows]
        buffers.first[:] = [row.first for row in rows]
        buffers.truncated[:] = [row.first and row.truncated for row in rows]
