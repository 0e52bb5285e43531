"""The caller's end of the exchange with one actor."""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Sequence
from typing import Any

from batchenv.pool.channel import MESSAGE, STEP
from batchenv.pool.cluster.connection import Connection, ray
from batchenv.pool.cluster.transfer import Results, pack_inputs
from batchenv.pool.handle import CHECK_SECONDS
from batchenv.pool.memory import Shared
from batchenv.pool.messages import Failure
from batchenv.pool.worker import FINISH_SECONDS

_ANSWER_SECONDS = 2.0  # for a call that waits for nothing


class ActorLine:
    """Both the ``Member`` and its ``Line``. As with a ``Channel``, every call can be repeated."""

    def __init__(self, actor: Any, rows: range, connection: Connection) -> None:
        self.rows = rows
        self.hung_up = False
        self.close_failure: Failure | None = None
        self.last_reply = 0, b""
        self._actor, self._connection = actor, connection
        self._request = b""
        self._posted: tuple[int, Any] = 0, None  # the word, and the reference to its reply
        self._fate = "was stopped"

    @property
    def channel(self) -> ActorLine:
        return self

    def attach(self, shared: Shared, is_private: bool) -> None:
        """``shared`` is this host's rows of the caller's arrays."""
        self._shared, self._results = shared, Results(shared.buffers, is_private)

    def write_message(self, data: bytes) -> None:
        self._request = data

    def read_message(self) -> bytes:
        return self.last_reply[1]

    def post(self, word: int) -> None:
        if word != self._posted[0] and self._is_up():
            message = self._request if word & MESSAGE else None
            inputs = pack_inputs(self._shared, word) if word & STEP else []
            try:
                self._posted = word, self._actor.serve.remote([word, message, inputs])
            except Exception as error:
                self._lose(error)

    def peek(self) -> int:
        """The latest word that has been fetched. Asking Ray for a newer one takes 0.1 ms."""
        return self.last_reply[0]

    def wait(self, seen: int, spin: int, seconds: float) -> int:
        posted, reference = self._posted
        if self._awaits_reply():
            try:
                word, message, results = ray.get(reference, timeout=seconds)
            except ray.exceptions.GetTimeoutError:
                pass
            except Exception as error:
                self._lose(error)
            else:
                if results is not None:
                    self._results.unpack(results)
                self.last_reply = word, message or b""
                self._posted = posted, None
        return self.last_reply[0]

    @staticmethod
    def refresh(lines: Sequence[ActorLine]) -> None:
        if due := {line._posted[1]: line for line in lines if line._awaits_reply()}:
            for reference in ray.wait(list(due), num_returns=len(due), timeout=0)[0]:
                due[reference].wait(0, 0, CHECK_SECONDS)

    @staticmethod
    def wait_for_any(waits: Sequence[tuple[ActorLine, int]], seconds: float) -> None:
        if all(line._awaits_reply() for line, _ in waits):
            ray.wait([line._posted[1] for line, _ in waits], timeout=seconds)

    def _awaits_reply(self) -> bool:
        return self._posted[1] is not None and self._is_up()

    def _is_up(self) -> bool:
        # Any call into a Ray that was shut down would start a new one.
        if not self.hung_up and not ray.is_initialized():
            self.hung_up, self._fate = True, "was lost to ray.shutdown()"
        return not self.hung_up

    def _lose(self, error: Exception) -> None:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        said = lines[-1] if lines else ""
        self.hung_up, self._fate = True, f"on Ray was lost ({type(error).__name__}: {said})"

    def has_exited(self) -> bool:
        self.refresh([self])
        return self.hung_up

    def fate(self) -> str:
        return self._fate


def stop(lines: Sequence[ActorLine], close_seconds: float) -> None:
    """End the actors side by side, letting each close its env if it can. It always returns."""
    lines = [line for line in lines if line._connection.is_open]
    try:
        closes = {line: line._actor.close.remote() for line in lines if not line.hung_up}
        late = _unfinished(closes, FINISH_SECONDS)
        asks = {line: line._actor.interrupt.remote() for line in late}
        _unfinished(asks, FINISH_SECONDS + _ANSWER_SECONDS)
        willing = {line: closes[line] for line in late if _result(asks[line])}
        for line in _unfinished(willing, close_seconds):
            line.close_failure = Failure.of(TimeoutError("it did not finish"), "close")
        for line, reference in closes.items():
            if line not in late:
                line.refresh([line])
            if failure := _result(reference):
                line.close_failure = pickle.loads(failure)
    finally:
        for line in lines:
            line.hung_up, line._posted = True, (0, None)
            for name in ("_shared", "_results"):
                vars(line).pop(name, None)
            ray.kill(line._actor)


def _unfinished(references: dict[ActorLine, Any], seconds: float) -> list[ActorLine]:
    deadline = time.monotonic() + seconds
    return [
        line
        for line, reference in references.items()
        if ray.wait([reference], timeout=max(0, deadline - time.monotonic()))[1]
    ]


def _result(reference: Any) -> Any:
    """What a call has returned; ``None`` if it has not, or cannot."""
    with contextlib.suppress(ray.exceptions.RayError):
        return ray.get(reference, timeout=0)
