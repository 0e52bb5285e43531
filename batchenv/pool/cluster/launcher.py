"""Reserves resources for the hosts on a Ray cluster, and starts their actors."""

from __future__ import annotations

import atexit
import functools
import math
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from batchenv.core.buffers import aligned_zeros
from batchenv.core.layout import Layout
from batchenv.errors import BatchEnvError, UsageError, WorkerTimeoutError, number
from batchenv.pool.cluster.actor import Actor
from batchenv.pool.cluster.connection import RayLease, ray
from batchenv.pool.cluster.transport import ActorTransport, stop
from batchenv.pool.cores import split_rows
from batchenv.pool.launcher import BUILDING, IMPORT_SECONDS, IMPORTING, Launcher
from batchenv.pool.memory import Shared
from batchenv.pool.process import close_seconds

# A host's pool enforces the timeout on its workers, and can say which rows are at fault. So the
# pool gets this much extra time to report, before the host itself is timed out.
GRACE_SECONDS = 15.0
# Enough to keep a host off a node that offers no CPU, and to have Ray spread the hosts.
_TOKEN_CPU = 0.001
_MAX_WAIT_SECONDS = 86_400.0
_LEAST_WAIT_SECONDS = 2.0  # Ray takes a moment even when the resources are free


class RayLauncher(Launcher):
    def __init__(
        self,
        num: int,
        hosts: int | None,
        workers: int | None,
        address: str | None,
        resources: Mapping[str, float] | None,
        timeout: float | None,
        copy: bool,
        agents: int,
    ) -> None:
        asked = _checked(resources)
        self._bundle = {"CPU": _TOKEN_CPU, **asked}
        self._grace = 0.0 if workers == 0 else GRACE_SECONDS
        self._shared: Shared | None = None
        self._copy = copy  # without copying, users hold the arrays and may write to them
        self._group: Any = None
        super().__init__([], timeout)
        wait = IMPORT_SECONDS if timeout is None or timeout == math.inf else timeout
        self._room_seconds = min(max(wait, _LEAST_WAIT_SECONDS), _MAX_WAIT_SECONDS)
        self._had_room = 0.0  # the last time at which every host was known to have a node
        self._connection = RayLease(address)
        _close_at_exit(self)
        try:
            self.shares = split_rows(num, hosts or max(1, len(self._fitting_nodes())), agents)
            self._reserve()
            self.cores = functools.partial(_look_up, self._cores_by_node(asked.get("CPU")))
        except BaseException:
            self.release()
            raise

    def _reserve(self) -> None:
        try:
            self._group = ray.util.placement_group([self._bundle] * len(self.shares), "SPREAD")
        except ValueError as error:
            raise UsageError(f"Ray refuses resources={self._bundle}: {error}") from error
        seconds = self._room_seconds
        if not self._group.wait(math.ceil(seconds)):
            raise WorkerTimeoutError(f"after {seconds:g} s, {self._shortfall(len(self.shares))}")

    def _fitting_nodes(self) -> list[dict[str, Any]]:
        return [
            node
            for node in _nodes()
            if all(node["Resources"].get(name, 0) >= need for name, need in self._bundle.items())
        ]

    def _cores_by_node(self, asked: float | None) -> dict[str, int]:
        """Return a host's default number of workers by node id, with a fallback under ``""``."""
        if asked:
            return {"": max(1, int(asked))}
        placed = list(ray.util.placement_group_table(self._group)["bundles_to_node_id"].values())
        cores = {
            node["NodeID"]: max(1, int(node["Resources"]["CPU"]) // placed.count(node["NodeID"]))
            for node in _nodes()
            if node["NodeID"] in placed
        }
        return {"": min(cores.values(), default=1), **cores}

    def _shortfall(self, hosts: int) -> str:
        """Return a message that says what the cluster lacks to run ``hosts`` more hosts."""
        free = ray.available_resources()
        nodes = _nodes()
        lacks = []
        for name, need in self._bundle.items():
            most = max((node["Resources"].get(name, 0) for node in nodes), default=0)
            if most < need:
                lacks.append(f"each host needs {need:g} {name}, and no node has more than {most:g}")
            elif free.get(name, 0) < need * hosts:
                lacks.append(
                    f"{need * hosts:g} {name} is needed, and {free.get(name, 0):g} is free"
                )
        why = "; ".join(lacks) or f"too few nodes have all of {self._bundle} free at once"
        return (
            f"the cluster has no room for {hosts} host{'s' * (hosts > 1)}: {why}. Ask for fewer "
            "hosts or resources, add nodes, or raise timeout= if they are on their way"
        )

    def start(self, rows: range) -> ActorTransport:
        if not self._connection.is_open:
            raise BatchEnvError("cannot start a host, since Ray was shut down", rows)
        self._had_room = time.monotonic()
        others = dict(self._bundle)
        place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        actor = _actor_class().options(
            num_cpus=others.pop("CPU"),
            num_gpus=others.pop("GPU", None),
            memory=others.pop("memory", None),
            resources=others,
            scheduling_strategy=place(self._group, self.shares.index(rows)),
        )
        transport = ActorTransport(actor.remote(list(map(str, sys.path))), rows, self._connection)
        self.workers.append(transport)
        if self._shared is not None:
            transport.attach(self._shared[rows.start : rows.stop], self._copy)
        return transport

    def share(self, ob: Layout, ac: Layout, num: int) -> Shared:
        self._shared = Shared.allocate(ob, ac, num, aligned_zeros)
        for transport in self.workers:
            transport.attach(self._shared[transport.rows.start : transport.rows.stop], self._copy)
        return self._shared

    def limit(self, call: str) -> float | None:
        if call == IMPORTING:
            if self._has_room():
                self._had_room = time.monotonic()
            elif time.monotonic() - self._had_room > self._room_seconds:
                return 0.0
        if (seconds := super().limit(call)) is None or not self._grace:
            return seconds
        return seconds + self._grace + (IMPORT_SECONDS if call == BUILDING else 0)

    def _has_room(self) -> bool:
        """Return False from the loss of a node until Ray has found another node for its host."""
        is_open = self._connection.is_open
        return not is_open or ray.util.placement_group_table(self._group)["state"] == "CREATED"

    def explain(self, error: BatchEnvError) -> BatchEnvError:
        if isinstance(error, WorkerTimeoutError) and not self._has_room():
            return WorkerTimeoutError(self._shortfall(1), error.rows)
        return error

    def stop(self, workers: Sequence[ActorTransport]) -> None:
        stop(workers, close_seconds(self.timeout) + self._grace)

    def release(self) -> None:
        group = self._group
        self._group = None
        self._shared = None
        try:
            self.stop(self.workers)
            if group is not None and self._connection.is_open:
                ray.util.remove_placement_group(group)
        finally:
            self._connection.close()


def _checked(resources: object) -> dict[str, float]:
    if resources is None:
        return {}
    if not isinstance(resources, Mapping) or not all(isinstance(key, str) for key in resources):
        raise UsageError(f"resources must be a dict such as {{'CPU': 8}}; got {resources!r}")
    if "object_store_memory" in resources:  # releasing this resource would crash the node
        raise UsageError("Ray cannot reserve object_store_memory for an actor; leave it out")
    amounts = {key: number(f"resources[{key!r}]", value, 0) for key, value in resources.items()}
    return {name: amount for name, amount in amounts.items() if amount}


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _look_up(by_node: dict[str, int]) -> int:
    return by_node.get(ray.get_runtime_context().get_node_id(), by_node[""])


def _actor_class() -> Any:
    class BatchEnvHost(Actor):
        interrupt = ray.method(concurrency_group="aside")(lambda self: Actor.interrupt(self))

    return ray.remote(concurrency_groups={"aside": 1}, enable_task_events=False)(BatchEnvHost)


_launchers: weakref.WeakSet[RayLauncher] = weakref.WeakSet()


def _release_all() -> None:
    for launcher in list(_launchers):
        launcher.release()


def _close_at_exit(launcher: RayLauncher) -> None:
    # Register the handler again, so that it runs before Ray's own handler removes the actors.
    _launchers.add(launcher)
    atexit.unregister(_release_all)
    atexit.register(_release_all)
