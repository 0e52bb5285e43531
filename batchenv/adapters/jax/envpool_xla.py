"""EnvPool's XLA interface, over a ``ToEnvPool``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.adapters.jax.host import (
    Host,
    ObservationTree,
    Output,
    action_leaves,
    jax,
    wait_for_running_calls,
)
from batchenv.core.layout import Layout
from batchenv.errors import UsageError

_HANDLE: Output = ("the handle", (8,), np.uint8)


class XlaFunctions:
    """The functions that ``ToEnvPool.xla`` returns.

    As in EnvPool, the handle's value has no meaning. Passing it along only keeps the calls in
    order.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        pool._wait_for_queued_steps = wait_for_running_calls
        self._host = Host()
        self._observations = ObservationTree(pool.ob_space)
        self._ac_layout = Layout(pool.ac_space, "action")
        self._handle = np.zeros(_HANDLE[1], _HANDLE[2])

    def as_envpool_has_them(self) -> tuple[np.ndarray, Callable, Callable, Callable]:
        return self._handle.copy(), jax.jit(self._recv), jax.jit(self._send), jax.jit(self._step)

    def _send(self, handle: Any, action: Any, env_id: Any = None) -> Any:
        return self._host.call(self._send_on_host, self._inputs(handle, action, env_id), [_HANDLE])[
            0
        ]

    def _recv(self, handle: Any) -> tuple[Any, Any]:
        return self._results(self._recv_on_host, [handle])

    def _step(self, handle: Any, action: Any, env_id: Any = None) -> tuple[Any, Any]:
        return self._results(self._step_on_host, self._inputs(handle, action, env_id))

    def _inputs(self, handle: Any, action: Any, env_id: Any) -> list[Any]:
        if env_id is None and isinstance(action, dict) and action.keys() == {"action", "env_id"}:
            action, env_id = action["action"], action["env_id"]
        ids = jax.numpy.arange(self._pool.num_envs) if env_id is None else jax.numpy.asarray(env_id)
        if ids.ndim != 1:
            raise UsageError(f"env_id must list rows; got an array of shape {ids.shape}")
        return [handle, ids, *action_leaves(self._pool.ac_space, action, len(ids))]

    def _results(self, function: Any, inputs: list[Any]) -> tuple[Any, Any]:
        num = self._pool.batch_size
        kinds: dict[str, Any] = {"reward": np.float32, "terminated": bool, "truncated": bool}
        kinds |= {"env_id": np.int32, "elapsed_step": np.int32}
        columns = [(name, (num,), kind) for name, kind in kinds.items()]
        outputs = [_HANDLE, *columns, *self._observations.outputs(num)]
        handle, reward, terminated, truncated, ids, elapsed, *ob = self._host.call(
            function, inputs, outputs
        )
        info = {"env_id": ids, "elapsed_step": elapsed, "players": {"env_id": ids}}
        return handle, (self._observations.tree(ob), reward, terminated, truncated, info)

    def _send_on_host(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        rows, *actions = (array.copy() for array in inputs[1:])  # a wrapper may keep its action
        self._pool.send(self._ac_layout.build(actions), rows)
        return [self._handle]

    def _recv_on_host(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        ob, *columns, info = self._pool.recv()
        numbers = self._observations.numbers_of(ob)
        return [self._handle, *columns, info["env_id"], info["elapsed_step"], *numbers]

    def _step_on_host(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        self._send_on_host(inputs)
        return self._recv_on_host(inputs)
