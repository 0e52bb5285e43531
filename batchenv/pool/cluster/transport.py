"""The caller's end of the exchange with one actor."""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Sequence
from typing import Any

from batchenv.pool.cluster.connection import RayLease, ray
from batchenv.pool.cluster.transfer import Results, pack_inputs
from batchenv.pool.flags import MESSAGE, STEP
from batchenv.pool.memory import Shared
from batchenv.pool.messages import Failure
from batchenv.pool.worker import FINISH_SECONDS
from batchenv.system.timeouts import CHECK_SECONDS

_ANSWER_SECONDS = 2.0  # the time allowed for a call that does not block


class ActorTransport:
    """The ``Worker`` and ``Transport`` of an actor. As in ``Channel``, calls can be repeated."""

    def __init__(self, actor: Any, rows: range, connection: RayLease) -> None:
        self.rows = rows
        self.hung_up = False
        self.close_failure: Failure | None = None
        self.last_reply = 0, b""
        self._actor, self._connection = actor, connection
        self._request = b""
        self._posted: tuple[int, Any] = 0, None  # the word, and the reference to its reply
        self._fate = "was stopped"

    @property
    def channel(self) -> ActorTransport:
        return self

    def attach(self, shared: Shared, is_private: bool) -> None:
        """Set the arrays to use. ``shared`` is this host's slice of the caller's arrays."""
        self._shared = shared
        self._results = Results(shared.buffers, is_private)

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
        """Return the latest word already fetched. Asking Ray for a newer one would take 0.1 ms."""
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
    def refresh(transports: Sequence[ActorTransport]) -> None:
        if due := {
            transport._posted[1]: transport for transport in transports if transport._awaits_reply()
        }:
            for reference in ray.wait(list(due), num_returns=len(due), timeout=0)[0]:
                due[reference].wait(0, 0, CHECK_SECONDS)

    @staticmethod
    def wait_for_any(waits: Sequence[tuple[ActorTransport, int]], seconds: float) -> None:
        if all(transport._awaits_reply() for transport, _ in waits):
            ray.wait([transport._posted[1] for transport, _ in waits], timeout=seconds)

    def _awaits_reply(self) -> bool:
        return self._posted[1] is not None and self._is_up()

    def _is_up(self) -> bool:
        # Any call into a Ray that was shut down would start a new one.
        if not self.hung_up and not ray.is_initialized():
            self.hung_up = True
            self._fate = "was lost to ray.shutdown()"
        return not self.hung_up

    def _lose(self, error: Exception) -> None:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        said = lines[-1] if lines else ""
        self.hung_up = True
        self._fate = f"on Ray was lost ({type(error).__name__}: {said})"

    def has_exited(self) -> bool:
        self.refresh([self])
        return self.hung_up

    def relay_logs(self) -> None:
        """Do nothing, since Ray itself forwards what its actors print."""

    def fate(self) -> str:
        return self._fate


def stop(transports: Sequence[ActorTransport], close_seconds: float) -> None:
    """Stop the actors in parallel, letting each close its env if it can. This never hangs."""
    transports = [transport for transport in transports if transport._connection.is_open]
    try:
        closes = {
            transport: transport._actor.close.remote()
            for transport in transports
            if not transport.hung_up
        }
        late = _unfinished(closes, FINISH_SECONDS)
        asks = {transport: transport._actor.interrupt.remote() for transport in late}
        _unfinished(asks, FINISH_SECONDS + _ANSWER_SECONDS)
        willing = {transport: closes[transport] for transport in late if _result(asks[transport])}
        for transport in _unfinished(willing, close_seconds):
            transport.close_failure = Failure.of(TimeoutError("it did not finish"), "close")
        for transport, reference in closes.items():
            if transport not in late:
                transport.refresh([transport])
            if failure := _result(reference):
                transport.close_failure = pickle.loads(failure)
    finally:
        for transport in transports:
            transport.hung_up = True
            transport._posted = (0, None)
            for name in ("_shared", "_results"):
                vars(transport).pop(name, None)
            ray.kill(transport._actor)


def _unfinished(references: dict[ActorTransport, Any], seconds: float) -> list[ActorTransport]:
    deadline = time.monotonic() + seconds
    return [
        transport
        for transport, reference in references.items()
        if ray.wait([reference], timeout=max(0, deadline - time.monotonic()))[1]
    ]


def _result(reference: Any) -> Any:
    """Return the result of a Ray call, or ``None`` if it has not finished or has failed."""
    with contextlib.suppress(ray.exceptions.RayError):
        return ray.get(reference, timeout=0)
