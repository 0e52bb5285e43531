"""Keeps instances by id, each on its own thread, and takes calls for them as futures."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import logging
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchenv.core.seeds import row_seeds
from batchenv.errors import (
    BatchEnvError,
    ClosedError,
    UsageError,
    WorkerTimeoutError,
    number,
    whole_number,
)
from batchenv.registry.ids import (
    NATIVE,
    PROCGEN,
    gym_maker,
    is_gymnasium,
    is_remote,
    render_mode_of,
)
from batchenv.registry.make import make
from batchenv.service.http import storage
from batchenv.service.http.instance_thread import BusyError, submit, submit_last
from batchenv.service.http.instances import BatchInstance, Instance, Single
from batchenv.service.http.json_values import plain
from batchenv.system.executor import SerialExecutor
from batchenv.system.http_link import HttpLink

_log = logging.getLogger("batchenv.server")
HARMLESS_ARGUMENTS = ("max_episode_steps",)
_CLOSE_SECONDS = 30.0
_MAX_STUCK = 1024
_LONGEST_TEXT = 1 << 16


@dataclass
class _Entry:
    env_id: str
    thread: SerialExecutor
    used: float
    instance: Instance | None = None  # until it has been made


class InstanceTable:
    """The server's open envs, by id. It takes the arguments of ``EnvironmentManager``, and none of
    its methods waits for an env."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        max_instances: int,
        max_num: int,
        idle_timeout: float | None,
        timeout: float,
        allow_imports: bool | Collection[str],
        allow_arguments: Collection[str],
        upload_url: str | None,
    ) -> None:
        self.root = Path(root).expanduser().resolve()
        self.timeout = number("timeout", timeout, 0.01)
        self._max_instances = whole_number("max_instances", max_instances, 1)
        self._max_num = whole_number("max_num", max_num, 1)
        self._allows_imports = allow_imports
        self._arguments = (*HARMLESS_ARGUMENTS, *allow_arguments)
        self._upload_url = upload_url
        if upload_url is not None:
            HttpLink(upload_url, None)
        self._entries: dict[str, _Entry] = {}
        self._stuck: list[Future[Any]] = []
        self._lock, self._closed = threading.Lock(), threading.Event()
        self.uploads: collections.deque[dict[str, Any]] = collections.deque(maxlen=100)
        self.close = weakref.finalize(self, _close_all, self._entries, self._lock, self._closed)
        if idle_timeout is not None:
            arguments = (
                self._entries,
                self._lock,
                self._closed,
                number("idle_timeout", idle_timeout, 0.01),
            )
            threading.Thread(
                target=_reap, args=arguments, name="batchenv-reaper", daemon=True
            ).start()

    def start_creating(self, env_id: str, seed: Any, num: int | None, kwargs: Any) -> Future[str]:
        if not isinstance(env_id, str) or not 0 < len(env_id) <= 200:
            raise UsageError(f"env_id must be text such as 'CartPole-v1'; got {env_id!r:.80}")
        if is_remote(env_id) or not self._may_import(env_id):
            raise UsageError(
                f"the env_id {env_id!r} would import code or connect elsewhere; only the operator "
                "can allow a module by --import, or any by --allow-imports"
            )
        if num is not None:
            whole_number("num", num, 1, self._max_num)
        seeds = row_seeds(seed, num or 1)
        if not isinstance(kwargs, dict) or not all(
            name in self._arguments or (name, value) == ("atari", True)
            for name, value in kwargs.items()
        ):
            raise UsageError(
                f"kwargs may have only {', '.join(self._arguments)} and atari=true; the operator "
                "can allow more, by --allow-arg"
            )
        self._give_up_on_stuck_ones()
        with self._lock:
            if self._closed.is_set():
                raise ClosedError("the manager is closed")
            if len(self._entries) >= self._max_instances:
                raise BusyError(
                    f"there are {self._max_instances} instances already; close one first"
                )
            while (id := secrets.token_hex(4)) in self._entries:
                pass
            self._entries[id] = entry = _Entry(
                env_id, SerialExecutor("batchenv-instance"), time.monotonic()
            )

        def build() -> str:
            try:
                entry.instance = _instance(id, self.root, env_id, seeds, num, kwargs)
            except BaseException as error:
                _retire(self._entries, self._lock, id)
                if kwargs and isinstance(error, Exception) and not isinstance(error, UsageError):
                    raise UsageError(f"{env_id} cannot be made with {kwargs}: {error}") from error
                raise
            if time.monotonic() - entry.used > self.timeout:  # nobody will learn its id
                _retire(self._entries, self._lock, id)
                raise self.overdue()
            entry.used = time.monotonic()
            return id

        return submit(entry.thread, build)

    def _give_up_on_stuck_ones(self) -> None:
        """Free the slots of envs that have outlasted the timeout in being made. Their threads
        cannot be stopped, so they have a limit of their own."""
        self._stuck = [closing for closing in self._stuck if not closing.done()]
        for id, entry in self._entries.copy().items():
            is_stuck = entry.instance is None and time.monotonic() - entry.used > self.timeout
            if is_stuck and len(self._stuck) < _MAX_STUCK:
                self._stuck.append(_retire(self._entries, self._lock, id))

    def _may_import(self, env_id: str) -> bool:
        module, colon, _ = env_id.removeprefix(NATIVE).partition(":")
        allowed = self._allows_imports
        return not colon or allowed is True or module in set(allowed or ())  # type: ignore[arg-type]

    def _entry(self, id: str) -> _Entry:
        entry = self._entries.get(id) if isinstance(id, str) else None
        if entry is None or entry.instance is None:
            raise UsageError(
                f"Instance_id {id!s:.80} unknown; it may have been closed for being idle"
            )
        return entry

    def submit(self, id: str, function: Callable[[Any], Any], is_use: bool = True) -> Future[Any]:
        """Have ``function(instance)`` called on the instance's thread."""
        with self._lock:
            entry = self._entry(id)

            def call() -> Any:
                try:
                    return function(entry.instance)
                finally:
                    entry.used = time.monotonic() if is_use else entry.used

            entry.used = time.monotonic() if is_use else entry.used
            return submit(entry.thread, call)

    def start_closing(self, id: str) -> Future[Any]:
        self._entry(id)
        return _retire(self._entries, self._lock, id)

    def overdue(self) -> BatchEnvError:
        return WorkerTimeoutError(
            f"the env has not answered in {self.timeout:g} s; close its instance"
        )

    def list_all(self) -> dict[str, str]:
        return {id: entry.env_id for id, entry in self._entries.copy().items() if entry.instance}

    def _own_directory(self, id: str) -> str:
        return f"monitor/{id}/simulation"

    def starting_monitor(
        self, id: str, force: bool, resume: bool, directory: str | None, video_callable: Any
    ) -> Callable[[Instance], None]:
        place = storage.inside(
            self.root, self._own_directory(id) if directory is None else directory
        )

        if any(path.is_file() for path in (place, *place.parents)):
            raise UsageError(f"the directory {directory!r} is a file, or is inside one")

        def start(instance: Instance) -> None:
            if force and place in self._open_directories():
                raise UsageError(
                    "another instance's monitor is writing there, so force would lose its results"
                )
            instance.monitor_start(place, force, resume, video_callable)

        return start

    def _open_directories(self) -> set[Path]:
        runs = [entry.instance and entry.instance.run for entry in self._entries.copy().values()]
        return {run.directory for run in runs if run and run.is_open}

    def results_of(self, id: str) -> str:
        """The directory of an instance's monitor, which may outlast the instance."""
        run = getattr(getattr(self._entries.get(id), "instance", None), "run", None)
        if run is not None:
            return self._relative(run.directory)
        if not storage.inside(self.root, self._own_directory(id)).is_dir():
            raise UsageError(f"there are no results of a monitor of the instance {id!s:.80}")
        return self._own_directory(id)

    def upload_directory(
        self,
        directory: str,
        algorithm_id: Any,
        writeup: Any,
        api_key: Any,
        ignore_open_monitors: bool,
    ) -> Path | None:
        place = storage.inside(self.root, directory)
        about = {"algorithm_id": algorithm_id, "writeup": writeup}
        for name, text in {**about, "api_key": api_key}.items():
            if text is not None and (not isinstance(text, str) or len(text) > _LONGEST_TEXT):
                raise UsageError(f"{name} must be text of at most {_LONGEST_TEXT:,} characters")
        if place in self._open_directories() and not ignore_open_monitors:
            raise UsageError("a monitor is still open there; close it, or set ignore_open_monitors")
        data, path = storage.archive(place, about), None
        if self._upload_url is None:
            path = storage.store(self.root, data)
        else:
            storage.post(self._upload_url, data, api_key)
        self.uploads.append(
            {**about, "directory": directory, "file": path and self._relative(path)}
        )
        return path

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _videos_of(self, instance: Instance) -> list[str]:
        """Another instance's monitor may have deleted them."""
        latest = instance.run.videos[-4:] if instance.run else []
        return [self._relative(path) for path in latest if path.exists()]

    def overview(self) -> dict[str, Any]:
        """How all are doing. It waits for no instance."""
        shown = "num", "steps", "episodes", "resets", "monitors", "needs_reset"
        instances = [
            {
                "id": id,
                "env_id": entry.env_id,
                **{name: getattr(each, name) for name in shown},
                "returns": list(each.returns.copy()),
                "info": str(plain(each.last_info))[:500],
                "videos": self._videos_of(each),
            }
            for id, entry in self._entries.copy().items()
            if (each := entry.instance)
        ]
        return {"instances": instances, "uploads": list(self.uploads.copy())}


def _instance(
    id: str,
    root: Path,
    env_id: str,
    seeds: list[int | None],
    num: int | None,
    kwargs: dict[str, Any],
) -> Instance:
    # procgen draws a large frame on every step if it is told that one may be wanted.
    mode = None if env_id.startswith(PROCGEN) else render_mode_of(env_id)
    batch = functools.partial(make, env_id, num or 1, seeds, render_mode=mode, **kwargs)
    if num is not None:
        return BatchInstance(id, root, batch(copy=False))
    if is_gymnasium(env_id):
        modes = {} if mode is None else {"render_mode": mode}
        return Single(id, root, gym_maker(env_id)(**modes, **kwargs), seeds[0])
    from batchenv.adapters.to_gymnasium import ToGymnasiumEnv

    return Single(id, root, ToGymnasiumEnv(batch(workers=0)), seeds[0])


def _retire(entries: dict[str, _Entry], lock: threading.Lock, id: str) -> Future[Any]:
    with lock:
        entry = entries.pop(id, None)
    if entry is None:
        (done := Future[Any]()).set_result(None)
        return done

    def close() -> None:
        if entry.instance is not None:  # by now, if it was still being made
            entry.instance.close()

    return submit_last(entry.thread, close)


def _reap(
    entries: dict[str, _Entry], lock: threading.Lock, closed: threading.Event, seconds: float
) -> None:
    while not closed.wait(min(seconds / 4, 10)):
        for id, entry in entries.copy().items():
            if not entry.thread.is_busy and time.monotonic() - entry.used > seconds:
                _log.info("closing the idle instance %s", id)
                _retire(entries, lock, id)


def _close_all(entries: dict[str, _Entry], lock: threading.Lock, closed: threading.Event) -> None:
    closed.set()
    closing = {_retire(entries, lock, id): id for id in entries.copy()}
    concurrent.futures.wait(closing, _CLOSE_SECONDS)
    for future, id in closing.items():
        if not future.done() or future.exception():
            why = future.exception() if future.done() else "it is stuck"
            _log.warning("the instance %s did not close: %s", id, why)
