"""The envelope, and what each method must carry."""

from __future__ import annotations

import base64
import itertools
import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchenv.errors import ProtocolError
from batchenv.system.nesting import nesting

RESET, PING, ACTION = "v0.env.reset", "v0.control.ping", "v0.agent.action"
DESCRIBE, REWARD, TEXT = "v0.env.describe", "v0.env.reward", "v0.env.text"
OBSERVATION, CLOSE = "v0.env.observation", "v0.connection.close"
RESET_REPLY, PING_REPLY, ERROR = "v0.reply.env.reset", "v0.reply.control.ping", "v0.reply.error"
RESETTING, RUNNING = "resetting", "running"
OBSERVER_HEADER = "openai-observer"

MAX_BYTES = 1 << 20
MAX_NESTING = 32
_NUMBER, _NONE = (int, float), type(None)
_BODIES: dict[str, dict[str, Any]] = {
    RESET: {"env_id": (str, _NONE), "seed": (int, _NONE), "fps": (*_NUMBER, _NONE)},
    ACTION: {"action": list},
    DESCRIBE: {"env_id": (str, _NONE), "env_state": (str, _NONE)},
    REWARD: {"reward": _NUMBER, "done": bool, "info": dict},
    TEXT: {"text": object},
    OBSERVATION: {"observation": object},
    ERROR: {"message": object},
    CLOSE: {"message": object},
    **{method: {} for method in (PING, RESET_REPLY, PING_REPLY)},
}
OF_AN_EPISODE = (DESCRIBE, REWARD, TEXT, OBSERVATION)


class Message(NamedTuple):
    method: str
    body: dict[str, Any]
    id: int = 0
    sent_at: float = 0.0
    episode: int | None = None
    parent: int | None = None
    size: int = 0

    @property
    def is_known(self) -> bool:
        return self.method in _BODIES


def parse(data: str | bytes) -> Message:
    """A checked message. One of an unknown method has only its method checked."""
    try:
        envelope = json.loads(data, parse_int=_bounded_int)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"it sent a message that is not JSON ({error})") from None
    if not isinstance(envelope, dict) or not isinstance(method := envelope.get("method"), str):
        raise ProtocolError("it sent a message that has no method")
    if method not in _BODIES:
        return Message(method[:100], {})
    headers, body = envelope.get("headers"), envelope.get("body")
    if not isinstance(headers, dict) or not isinstance(body, dict):
        raise ProtocolError(f"it sent a {method} without headers or a body")
    if nesting(body) > MAX_NESTING:
        raise ProtocolError(f"it sent a {method} that is nested more than {MAX_NESTING} deep")
    fields: dict[str, Any] = {"message_id": int, "sent_at": _NUMBER}
    fields |= {"parent_message_id": int} if method.startswith("v0.reply.") else {}
    for part, kinds in ((headers, fields), (body, _BODIES[method])):
        for key, kind in kinds.items():
            value = part.get(key)
            is_finite = kind is object or not isinstance(value, float) or math.isfinite(value)
            if key not in part or not isinstance(value, kind) or not is_finite:
                raise ProtocolError(f"it sent a {method} whose {key} is {value!r:.60}")
    if method == REWARD and abs(body["reward"]) > 1e30:  # many of them must still fit a float32
        raise ProtocolError(f"it sent a reward of {body['reward']:g}")
    episode = None
    if method in (*OF_AN_EPISODE, RESET, RESET_REPLY):
        if not re.fullmatch(r"[0-9]{1,18}", given := str(headers.get("episode_id"))):
            raise ProtocolError(f"it sent a {method} whose episode_id is {given:.60}")
        episode = int(given)
    parent = headers.get("parent_message_id") if "parent_message_id" in fields else None
    return Message(
        method, body, headers["message_id"], headers["sent_at"], episode, parent, len(data)
    )


def _bounded_int(digits: str) -> int:
    if len(digits) > 60:  # beyond this, a sum with a float could overflow
        raise ValueError("a number has too many digits")
    return int(digits)


def plain(value: Any) -> Any:
    """For ``json.dumps``: what stands for a value that it does not know."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)


class Composer:
    """Numbers and stamps the messages of one direction of one connection."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._ids = clock, itertools.count()

    def __call__(self, method: str, body: dict[str, Any], **headers: Any) -> tuple[int, str]:
        id = next(self._ids)
        headers = {"message_id": id, "sent_at": self._clock(), **headers}
        if "episode_id" in headers:
            headers["episode_id"] = str(headers["episode_id"])
        envelope = {"method": method, "headers": headers, "body": body}
        return id, json.dumps(envelope, default=plain, skipkeys=True)


def authorization(password: str) -> str:
    """Universe puts the password where the user's name belongs."""
    return "Basic " + base64.b64encode(f"{password}:".encode()).decode()
