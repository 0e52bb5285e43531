"""A pool on each of several hosts, as one ``Env``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from batchenv.core.env import Env
from batchenv.errors import row_count, whole_number
from batchenv.pool.cluster.actor import build_host
from batchenv.pool.env import DEFAULT_TIMEOUT, PoolEnv
from batchenv.pool.group import WorkerGroup, check_limits, load_request


class RayEnv(PoolEnv):
    """``num`` rows shared among Ray actors. Each actor, or *host*, runs a pool on its node.

    Args:
        make: Builds the ``Env`` for a ``range`` of rows, as for ``PoolEnv``. What it imports must
            be installed on every node, and so must batchenv.
        hosts: The maximum number of actors, which are spread over the nodes. The default is one for
            each node that has ``resources``.
        workers: The number of worker processes on each host, or 0 to step the rows in the actor
            itself. The default is the number of CPUs in ``resources``, or else the host's share of
            its node's CPUs.
        address: ``"host:port"`` or ``"auto"`` joins a cluster, and ``"local"`` starts one on
            loopback. The default is the cluster that this process has already joined, then the one
            that ``RAY_ADDRESS`` or ``ray start`` names, and otherwise a local one.
        resources: What to reserve for each host, by Ray's names: ``{"CPU": 8, "GPU": 1}``.
        copy: As for ``PoolEnv``.
        timeout: As for ``PoolEnv``. It also limits the wait for the cluster to have ``resources``.
        restarts: How many times each worker, and each host, may be replaced.
        agents: As for ``PoolEnv``.

    ``parts`` has a separate ``Env`` for each host. ``part.rows`` is its range of rows.
    """

    def __init__(
        self,
        make: Callable[[range], Env],
        num: int,
        hosts: int | None = None,
        workers: int | None = None,
        *,
        address: str | None = None,
        resources: Mapping[str, float] | None = None,
        copy: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
        restarts: int = 0,
        agents: int = 1,
    ) -> None:
        num = row_count(num)
        hosts = None if hosts is None else whole_number("hosts", hosts, 1)
        workers = None if workers is None else whole_number("workers", workers, 0)
        agents = whole_number("agents", agents, 1)
        check_limits(timeout, restarts)
        load_request(make, None)  # this rejects a bad `make` before Ray starts
        from batchenv.pool.cluster.launcher import RayLauncher  # this imports Ray

        launcher = RayLauncher(num, hosts, workers, address, resources, timeout, copy, agents)
        try:
            host = functools.partial(
                build_host, make, workers, launcher.cores, timeout, restarts, agents
            )
            group = WorkerGroup(launcher, load_request(host, None), num, restarts)
        except BaseException:
            launcher.release()
            raise
        self._open(group, copy)
