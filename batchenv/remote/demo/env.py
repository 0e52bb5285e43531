"""A demonstration as an env that plays itself back, so that any recorder can take it down."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchenv.core.backend import Backend
from batchenv.core.batch import Batch
from batchenv.core.step_options import StepOptions
from batchenv.remote import controls
from batchenv.remote.demo.playback import Demo, Span
from batchenv.remote.events import KeyEvent, PointerEvent
from batchenv.types import Discrete, TensorType

BUTTONS = 5
_LONGEST_SECONDS = 7 * 24 * 3600  # beyond which a timestamp is taken for damaged


class DemoEnv(Batch, changes=()):
    """Pass each of ``actions()`` to ``act``. An action holds what was down at the end of its step,
    or was pressed during it; ``info["events"]`` has the step's input exactly."""

    _is_opaque = True

    def __init__(self, demo: Demo, fps: float, codes: Sequence[int], size: tuple[int, int]) -> None:
        row = _DemoRow(demo, fps, codes, size)
        super().__init__(row, copy=True)
        self.actions = row.actions


class _DemoRow(Backend):
    def __init__(self, demo: Demo, fps: float, codes: Sequence[int], size: tuple[int, int]) -> None:
        frame = TensorType(Discrete(256, "uint8"), (size[1], size[0], 3))
        super().__init__(frame, controls.action_space(len(codes), size, BUTTONS), 1)
        self._demo, self._period, self._codes, self._size = demo, 1 / fps, list(codes), size
        self._episodes = collections.deque(demo.episodes)
        self._inputs = collections.deque(demo.inputs)
        self._end = min(demo.stop, demo.start + _LONGEST_SECONDS)
        self._down: set[int] = set()
        self._pointer = PointerEvent(0, 0)
        self._info: dict[str, Any] = {}
        self._episode: Span | None = None
        self._begin()
        self.begin_running()

    def _begin(self) -> None:
        self._episode = episode = self._episodes.popleft() if self._episodes else None
        if episode is not None:
            self._now = self._began = max(episode.start, self._demo.start)
            self._steps = 0
            self._rewards = collections.deque(
                r for r in episode.rewards if r[0] >= self._demo.start
            )
            self._take_inputs(self._now)
            # The picture travels apart from the word that the episode has begun, and may be later.
            self._demo.look(min(self._now + self._period / 2, episode.stop), self.buffers.ob[0][0])
            start = {"episode_id": str(episode.id), "keysyms": self._codes, "time": self._now}
            self._info["reset_info"] = {**start, "missed_seconds": self._now - episode.start}

    def _take_inputs(self, until: float) -> list[Any]:
        events = []
        while self._inputs and self._inputs[0][0] <= until:
            events.append(event := self._inputs.popleft()[1])
            if isinstance(event, KeyEvent):
                (self._down.add if event.down else self._down.discard)(event.keysym)
            else:
                self._pointer = event
        return events

    def actions(self) -> Iterator[dict[str, np.ndarray]]:
        while self._episode is not None and (self._now < self._end or not self._steps):
            self._steps += 1
            self._now = min(self._began + self._steps * self._period, self._episode.stop, self._end)
            before = self._pointer
            events = self._take_inputs(self._now)
            self._info = {"events": [event.compile() for event in events], "time": self._now}
            held = self._down | {e.keysym for e in events if isinstance(e, KeyEvent) and e.down}
            at, mask = self._pointer, self._pointer.buttonmask
            for event in (event for event in events if isinstance(event, PointerEvent)):
                if pressed := event.buttonmask & ~before.buttonmask:
                    at, mask = event, mask | pressed  # a click counts where it went down
                before = event
            yield {
                "keys": np.array([[code in held for code in self._codes]], np.int8),
                "pointer": np.minimum([[at.x, at.y]], np.subtract(self._size, 1)),
                "buttons": (mask >> np.arange(BUTTONS)[None] & 1).astype(np.int8),
            }

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        episode, buffers, reward = self._episode, self.buffers, 0.0
        assert episode is not None
        while self._rewards and self._rewards[0][0] <= self._now:
            reward += self._rewards.popleft()[1]
        self._demo.look(self._now, buffers.ob[0][0])
        buffers.first[:] = False
        if self._now >= episode.stop:
            buffers.cut_short(0)
            buffers.truncated[0] = episode.truncated
            self._begin()
        buffers.rew[0] = reward

    def infos(self) -> list[dict[str, Any]]:
        return [dict(self._info)]
