"""Connects to a Ray cluster or starts one, and disconnects only if this module connected."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import logging
import os
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock

from batchenv.errors import RemoteError, UsageError
from batchenv.system.extras import require

ray: Any = require("ray", "stepping rows on a cluster")
importlib.import_module("ray.util.scheduling_strategies")

_CONNECT_SECONDS = 5.0
_AUTO, _LOCAL = "auto", "local"


class RayLease:
    """A counted reference to this process's Ray session."""

    _ours: tuple[object, ...] | None = None  # the session that this module opened
    _holders: list[RayLease] = []
    _is_inherited = False

    def __init__(self, address: str | None) -> None:
        check_address(address)
        if self._is_inherited:
            raise UsageError(
                "Ray does not survive a fork; start this process with the start method 'spawn'"
            )
        if ray.is_initialized():
            _expect_joined(address)
        else:
            _open(address)
            RayLease._ours = _session()
        self._session = _session()
        self._holders.append(self)

    @property
    def is_open(self) -> bool:
        return self in self._holders and _session() == self._session

    def close(self) -> None:
        if self in self._holders:
            was_open = self.is_open
            self._holders.remove(self)
            is_last = not any(other.is_open for other in self._holders)
            if was_open and is_last and self._session == RayLease._ours:
                ray.shutdown()


def _disown() -> None:
    # In a forked child, any call into Ray would hang, including that of Ray's exit handler.
    RayLease._is_inherited = ray.is_initialized()
    if RayLease._holders:
        RayLease._holders.clear()
        atexit.unregister(ray.shutdown)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def check_address(address: object) -> None:
    if address not in (None, _AUTO, _LOCAL) and "://" not in str(address):
        _split(address)


def _session() -> tuple[object, ...] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return os.getpid(), context.get_job_id(), context.get_node_id()


def _expect_joined(address: str | None) -> None:
    if address in (None, _AUTO, _LOCAL) or "://" in str(address):
        return
    joined = ray.get_runtime_context().gcs_address
    (host, port) = _split(str(address))
    (own_host, own_port) = _split(joined)
    with contextlib.suppress(OSError):
        host = socket.gethostbyname(host)
    if port != own_port or not (host == own_host or host.startswith("127.")):
        raise UsageError(
            f"this process has joined the Ray at {joined}, and can join only one. To use "
            f"{address}, first close the envs on that one, and call ray.shutdown()"
        )


def _split(address: object) -> tuple[str, int]:
    host, _, port = str(address).rpartition(":")
    if not isinstance(address, str) or not host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(
            f"a cluster's address must be 'host:port', 'auto' or 'local'; got {address!r}"
        )
    return host.strip("[]"), int(port)


def _open(address: str | None) -> None:
    origin = "" if address else ", which RAY_ADDRESS or an earlier `ray start` names"
    address = address or os.environ.get("RAY_ADDRESS") or _started_by_hand() or _LOCAL
    try:
        if address == _LOCAL:
            with on_loopback():
                ray.init(_LOCAL, include_dashboard=False, logging_level=logging.WARNING)
            return
        if address != _AUTO and "://" not in address:  # Ray itself would try for many minutes
            socket.create_connection(_split(address), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except BaseException as error:
        ray.shutdown()
        if isinstance(error, UsageError) or not isinstance(error, Exception):
            raise
        if address == _LOCAL:
            raise RemoteError(f"cannot start Ray on this machine: {error}") from error
        raise RemoteError(
            f"cannot join the Ray at {address}{origin}: {error}. Start it with "
            "`ray start --head`, or give the address 'local'"
        ) from error


def _started_by_hand() -> str | None:
    """Return the address that ``ray start`` has recorded on this machine, if any."""
    return ray._private.utils.read_ray_address()  # type: ignore[no-any-return]


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Make any Ray that is started in this block use only this machine's loopback address.

    Ray has no public setting for all of this. It replaces a loopback address with an external one
    unless clusters are turned off. With its dashboard off, it still starts the dashboard process to
    gather usage statistics. That process queries the cloud providers' metadata addresses even if
    usage statistics are off too.
    """
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    private = ray._private
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(private.services, "start_api_server", lambda *_, **__: ("", None)),
    ):
        yield
