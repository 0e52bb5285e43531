"""One remote's share of a step: pop, mask, send, and take the frame."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv import profile, types_np
from batchenv.remote.connection import Connection
from batchenv.remote.controls import Controls
from batchenv.remote.diagnostics import Diagnostics
from batchenv.remote.events import Event
from batchenv.remote.merge import TEXT, merge_info
from batchenv.remote.reconnector import Reconnector
from batchenv.remote.rewarder.buffer import ARTIFICIAL, MAX_BYTES, Popped
from batchenv.remote.rewarder.messages import RUNNING
from batchenv.types import ValType

MASKED_ACTION, MASKED_OB = "mask.masked.action", "mask.masked.observation"
DISCONNECTED = "env_status.disconnected"
DROPPED_ACTION = "vnc.dropped_action"
SENT_EVENTS = "vnc.sent_events"  # those that were queued, so that a recording has them

_log = logging.getLogger("batchenv")


class Row:
    """``rew``, ``first``, ``truncated`` and ``info`` are of the current step, sub-steps
    included."""

    def __init__(
        self,
        reconnector: Reconnector,
        codes: Sequence[int],
        diagnostics: Callable[[], Diagnostics],
        clock: Callable[[], float],
    ) -> None:
        self.reconnector = reconnector
        self._codes = codes
        self._new_diagnostics = diagnostics
        self._clock = clock
        self.queued: list[Event] = []
        # What sends queued events that VNC might drop, and gives whether it has.
        self.send_otherwise: Callable[[Sequence[Event]], bool] | None = None
        self.peeks_next = self._peeks = False
        self.rew, self.first, self.truncated = 0.0, True, False
        self.info: dict[str, Any] = {MASKED_ACTION: True, MASKED_OB: True, TEXT: []}
        self._held_text: list[Any] = []
        self._held_bytes = 0
        self._was_dropped: bool | None = None  # the step's action, if it had one
        self.is_masked = self._is_blank = True
        self._adopt(reconnector.connection)

    def _adopt(self, connection: Connection) -> None:
        self.connection, self._has_ended = connection, False
        self._controls, self._diagnostics = Controls(self._codes), self._new_diagnostics()
        self._is_running = False
        self._id: str | None = None
        self._size = connection.size
        self._popped: dict[str, Any] = {}

    def step(self, state: Sequence[np.ndarray], out: np.ndarray) -> None:
        """Act so that keys and pointer come to be in ``state``, and bring ``out`` up to date."""
        self.rew, self.first, self.truncated, self.info = 0.0, False, False, {}
        queued, self.queued = self.queued, []
        self._peeks, self.peeks_next = self.peeks_next, False
        self._collect(self._peeks)
        self._was_dropped = self.is_masked
        if self.first:  # the episode has ended since the agent looked, so the action is too late
            self.info[DROPPED_ACTION] = True
        elif not self.is_masked:
            self.send_step(self._controls.towards(*state), queued)
            if queued:
                self.info[SENT_EVENTS] = [event.compile() for event in queued]
        self._look(out)

    def send_step(self, held: Sequence[Event], queued: Sequence[Event]) -> None:
        if queued and self.send_otherwise is not None:
            self.send(held)
            held = ()
            if self.send_otherwise(queued):
                queued = ()
        self.send([*held, *queued, *self._diagnostics.probe(self._clock())])

    def current_action(self, space: ValType) -> dict[str, np.ndarray]:
        action: dict[str, np.ndarray] = types_np.zeros(space, ())
        self._controls.describe(action)
        return action

    def extend(self, out: np.ndarray) -> None:
        """Take in what has come since. An episode's end is never followed by another's reward."""
        rewarder = self.connection.rewarder
        is_cut = rewarder is not None and rewarder.buffer.is_cut
        self._collect((self.first or self._peeks) and not (is_cut and self.first))
        if not self._peeks:
            self.info.pop("peek", None)
        if not (self.is_masked if self._was_dropped is None else self._was_dropped):
            self.info.pop(MASKED_ACTION, None)
        self._look(out)

    @property
    def has_rewards(self) -> bool:
        """Whether a step would still deliver something that the remote sent before it was lost."""
        rewarder = self.connection.rewarder
        return not self._has_ended and rewarder is not None and rewarder.buffer.has_rewards

    def restart(self, seed: int | None, out: np.ndarray) -> None:
        if self.connection.rewarder is not None and not self._has_ended:
            self.connection.rewarder.reset(seed)
        self.info = {TEXT: []} if self.first else self.info  # the ended episode's last
        self.rew, self.first, self.truncated, self._is_running = 0.0, True, True, False
        self._was_dropped = None
        self._mask(True)
        self._look(out)

    def release(self) -> None:
        self.send(self._controls.release_all())

    def send(self, events: Sequence[Event]) -> None:
        if events:
            self._controls.note(events)
            self.connection.send(events)

    def _collect(self, peeks: bool) -> None:
        if self._has_ended and self.reconnector.connection is not self.connection:
            self._adopt(self.reconnector.connection)
        connection = self.connection
        with profile.push("vnc_env.VNCEnv.rewarder_session.pop"):
            popped = self._pop(connection, peeks)
        self.rew += popped.reward
        if popped.done:
            cut = popped.info.get(ARTIFICIAL) or popped.info.get("TimeLimit.truncated")
            self.truncated = self.truncated if self.first else bool(cut)
            self.first = True
            self.release()  # also where the next episode has begun too soon for a mask
            self._diagnostics.forget_probe()
            if self._held_text:
                ended = popped.info.get("env_status.complete.text", [])
                popped.info["env_status.complete.text"] = [*self._held_text, *ended]
                self._held_text, self._held_bytes = [], 0
        if popped.state == RUNNING or popped.id != self._id:
            self._is_running = popped.state == RUNNING
        self._id, self._popped = popped.id, popped.info
        has_frame = connection.address.vnc_port is None or connection.screen.is_complete
        text = popped.info.pop(TEXT, [])
        self.info.pop(DISCONNECTED, None)
        if not peeks or not self.first:
            self.info.pop("rewarder.observation", None)
        merge_info(self.info, popped.info)
        self._mask(not (self._is_running and has_frame))
        self.info.setdefault(TEXT, [])
        if not self.is_masked:
            merge_info(self.info, {TEXT: self._held_text + text})
            self._held_text, self._held_bytes = [], 0
        elif text:
            self._held_bytes += len(repr(text))
            if self._held_bytes <= MAX_BYTES:
                self._held_text += text
            else:
                merge_info(self.info, {"stats.messages.dropped": len(text)})

    def _pop(self, connection: Connection, peeks: bool) -> Popped:
        buffer = None if connection.rewarder is None else connection.rewarder.buffer
        if connection.failure is None:
            if buffer is None:
                return Popped(0.0, False, {}, "", RUNNING)
            return buffer.peek() if peeks else buffer.pop()
        info = {DISCONNECTED: True, "error": connection.failure.message}
        if self._has_ended or peeks:
            return Popped(0.0, False, info, None, None)
        self._has_ended = True
        if buffer is None:
            return Popped(0.0, True, {**info, ARTIFICIAL: True}, None, None)
        buffer.abandon()
        popped = buffer.pop()
        return popped._replace(info={**popped.info, **info})

    def _mask(self, is_masked: bool) -> None:
        if is_masked and not self.is_masked:
            self.release()
            self._diagnostics.forget_probe()
        self.is_masked = is_masked
        if is_masked:
            self.info[MASKED_ACTION] = self.info[MASKED_OB] = True
            self.info.pop("rewarder.observation", None)
        else:
            self.info.pop(MASKED_OB, None)

    def _look(self, out: np.ndarray) -> None:
        connection, info = self.connection, self.info
        if self.is_masked and not self._is_blank:
            out.fill(0)
        self._is_blank = self.is_masked
        with profile.push("vnc_env.VNCEnv.vnc_session.step"):
            taken = connection.screen.take(None if self.is_masked else out)
        if connection.address.vnc_port is not None:
            counts = {"n": taken.updates, "bytes": taken.bytes, "pixels": taken.pixels}
            merge_info(info, {f"stats.vnc.updates.{name}": n for name, n in counts.items()})
        if all(taken.size) and taken.size != (out.shape[1], out.shape[0]):
            info["vnc.desktop_size"] = taken.size
            if taken.size != self._size:
                _log.warning(
                    "%s is now %dx%d; its frames stay %dx%d, cut or padded with black",
                    *(connection.address, *taken.size, out.shape[1], out.shape[0]),
                )
        self._size = taken.size if all(taken.size) else self._size
        if self.is_masked:
            return
        with profile.push("vnc_env.diagnostics.Diagnostics.add_metadata"):
            if taken.stamp is not None:
                info["diagnostics.image_remote_time"] = taken.stamp.now
            skew = None if connection.rewarder is None else connection.rewarder.skew
            merge_info(
                info, self._diagnostics.gauges(self._popped, taken.stamp, skew, self._clock())
            )
