"""Sorts a rewarder's messages by episode, so that no step mixes two or drops a reward."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchenv.remote.merge import TEXT, merge_info
from batchenv.remote.rewarder import messages
from batchenv.remote.rewarder.messages import Message

MAX_EPISODES = 1024  # that wait to be popped; older ones count as skipped
MAX_BYTES = 1 << 24  # of text and infos between two pops; more is dropped, but never a reward
ARTIFICIAL = "env_status.artificial.done"


class Popped(NamedTuple):
    """``id`` and ``state`` are what the mask goes by."""

    reward: float
    done: bool
    info: dict[str, Any]
    id: str | None
    state: str | None


@dataclass
class _Episode:
    id: int
    state: str | None = None
    done: bool = False
    remote_time: float = 0.0  # of its newest message
    reward: float = 0.0
    count: int = 0
    info: dict[str, Any] = field(default_factory=dict)
    text: list[Any] = field(default_factory=list)
    observation: tuple[Any, str] | None = None

    def drain(self) -> tuple[float, dict[str, Any], list[Any]]:
        drained = self.reward, {**self.info, "stats.reward.count": self.count}, self.text
        self.reward, self.count, self.info, self.text = 0.0, 0, {}, []
        return drained


class RewardBuffer:
    """It starts as after a reset request. With ``adopts``, it follows the first episode that is
    described instead. Any thread may call it."""

    def __init__(self, adopts: bool = False) -> None:
        self._lock = threading.Lock()
        self._episodes: dict[int, _Episode] = {}
        self._current: _Episode | None = None
        self._awaits_reply, self._adopts = True, adopts
        self._completed = -1
        self._cut: Popped | None = None  # the end of an episode that a reset request has cut short
        self._notes: dict[str, Any] = {}  # for the next pop
        self._bytes = 0

    def request_reset(self) -> None:
        """The next pop ends the episode, with the reward that it had still to give."""
        with self._lock:
            if self._cut is None:
                reward, info = self._complete(self._current) if self._current else (0.0, {})
                has_ended = self._current is not None and self._current.done
                self._cut = Popped(
                    reward, True, info if has_ended else {**info, ARTIFICIAL: True}, None, None
                )
            self._current, self._awaits_reply, self._adopts = None, True, False

    def abandon(self) -> None:
        """The connection is lost: as a reset request, with all else counted as dropped."""
        self.request_reset()
        with self._lock:
            self._discard_before(2**63, as_skipped=False)

    def accept_reset(self, id: int) -> None:
        with self._lock:
            self._begin(id)
            self._notes["env_status.reset.episode_id"] = str(id)

    def _begin(self, id: int) -> None:
        self._discard_before(id, as_skipped=False)
        self._awaits_reply = self._adopts = False
        self._completed, self._current = id - 1, self._find(id)

    def push(self, message: Message, now: float) -> None:
        """Take in a message of an episode, which arrived at ``now``."""
        id, body = message.episode, message.body
        assert id is not None
        with self._lock:
            if self._adopts and message.method == messages.DESCRIBE:
                self._begin(id)
            if id <= self._completed:
                self._drop(body["reward"] if message.method == messages.REWARD else 0)
                return
            episode = self._find(id)
            episode.info["reward_buffer.remote_time"] = episode.remote_time = message.sent_at
            episode.info["reward_buffer.local_time"] = now
            if message.method == messages.DESCRIBE:
                episode.state = body["env_state"]
            elif message.method == messages.OBSERVATION:
                episode.observation = body["observation"], str(id)
            elif message.method == messages.TEXT:
                episode.text += [body["text"]] if self._has_room(message) else []
            else:
                episode.reward += body["reward"]
                episode.count += 1
                if body["info"] and self._has_room(message):
                    merge_info(episode.info, {k: v for k, v in body["info"].items() if _is_free(k)})
                if body["done"]:
                    episode.done, episode.info["reward_buffer.done_time"] = True, now
                    episode.info.pop(ARTIFICIAL, None)
            if len(self._episodes) > MAX_EPISODES:
                waiting = (other for other in self._episodes.values() if other is not self._current)
                self._discard(min(waiting, key=lambda other: other.id), as_skipped=True)

    def _has_room(self, message: Message) -> bool:
        self._bytes += message.size
        if self._bytes > MAX_BYTES:
            merge_info(self._notes, {"stats.messages.dropped": 1})
        return self._bytes <= MAX_BYTES

    def _find(self, id: int) -> _Episode:
        if id not in self._episodes:
            self._episodes[id] = _Episode(id)
            newest = max(self._episodes)
            for episode in self._episodes.values():
                if episode.id < newest and not episode.done:
                    episode.done = episode.info[ARTIFICIAL] = True
                if episode.id < newest and episode is not self._current:
                    episode.observation = None
        return self._episodes[id]

    def _drop(self, reward: float) -> None:
        if reward:
            merge_info(self._notes, {"stats.reward.dropped": reward})

    def _discard(self, episode: _Episode, as_skipped: bool) -> None:
        del self._episodes[episode.id]
        self._drop(episode.reward)
        if (
            as_skipped
            and len(skipped := self._notes.setdefault("env_status.skipped", [])) < MAX_EPISODES
        ):
            skipped.append(
                {"episode_id": str(episode.id), "reward": episode.reward, "done": episode.done}
            )

    def _discard_before(self, id: int, as_skipped: bool) -> None:
        for older in sorted(other for other in self._episodes if other < id):
            self._discard(self._episodes[older], as_skipped)

    def _move_on(self) -> None:
        if self._episodes and not self._awaits_reply:
            newest = max(self._episodes)
            self._discard_before(newest, as_skipped=True)
            self._completed, self._current = newest - 1, self._episodes[newest]

    def _complete(self, episode: _Episode) -> tuple[float, dict[str, Any]]:
        reward, info, text = episode.drain()
        info["env_status.complete.episode_id"] = str(episode.id)
        info["env_status.complete.env_state"] = episode.state
        info["env_status.complete.text"] = text
        if episode.observation is not None:
            info["env_status.complete.observation"] = episode.observation[0]
        return reward, info

    @property
    def is_cut(self) -> bool:
        return self._cut is not None

    @property
    def has_rewards(self) -> bool:
        episode = self._current
        return episode is not None and bool(episode.reward or episode.done)

    def pop(self) -> Popped:
        with self._lock:
            reward, done = 0.0, False
            info: dict[str, Any] = {"stats.reward.count": 0}
            text: list[Any] = []
            if self._current is None:
                self._move_on()
            if self._cut is not None:
                reward, done, info, self._cut = self._cut.reward, True, info | self._cut.info, None
            elif (episode := self._current) is not None and episode.done:
                (reward, info), done = self._complete(episode), True
                del self._episodes[episode.id]
                self._completed, self._current = episode.id, None
                self._move_on()
            elif episode is not None:
                reward, info, text = episode.drain()
            if self._current is not None:
                text, self._current.text, self._bytes = text + self._current.text, [], 0
            merge_info(info, self._notes)
            self._notes, info[TEXT] = {}, text
            return Popped(reward, done, info, *self._tell(info, "env_status", self._current))

    def peek(self) -> Popped:
        with self._lock:
            info: dict[str, Any] = {"peek": True, TEXT: []}
            is_known = self._episodes and not self._awaits_reply
            newest = self._episodes[max(self._episodes)] if is_known else None
            self._tell(info, "env_status", self._current)
            if newest is not None:
                info["env_status.peek.remote_time"] = newest.remote_time
            return Popped(0.0, False, info, *self._tell(info, "env_status.peek", newest))

    def _tell(
        self, info: dict[str, Any], prefix: str, episode: _Episode | None
    ) -> tuple[str | None, str | None]:
        id, state = (None, None) if episode is None else (str(episode.id), episode.state)
        info[f"{prefix}.episode_id"], info[f"{prefix}.env_state"] = id, state
        if episode is not None and episode.observation is not None:
            info["rewarder.observation"] = episode.observation
        return id, state


def _is_free(key: str) -> bool:
    """Whether a server may set it: the client's own keys must stay true."""
    own = ("env_status.", "mask.", "reward_buffer.", "stats.reward.", "stats.vnc.", "diagnostics.")
    return not key.startswith(own) and key not in (TEXT, "reset_info", "rewarder.observation")
