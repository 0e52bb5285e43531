"""The HTTP service's envs as a plain Python object."""

from __future__ import annotations

import concurrent.futures
import functools
import os
from collections.abc import Callable, Collection
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar, cast

from batchenv.service.http.instance_table import InstanceTable
from batchenv.service.http.instances import Instance
from batchenv.service.http.json_values import plain

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _also_instance_id(method: _Method) -> _Method:
    """Take ``instance_id=``, which is how gym-http-api's manager spells ``id=``."""

    @functools.wraps(method)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        if "instance_id" in kwargs and "id" not in kwargs:
            kwargs["id"] = kwargs.pop("instance_id")
        return method(*args, **kwargs)

    return cast(_Method, renaming)


class EnvironmentManager:
    """Each instance has a thread, so its calls take turns, and a slow one holds up no other.

    Every ``id`` may also be given as ``instance_id``.

    Args:
        root: The directory for monitors, pictures and uploads.
        max_instances, max_num: The most instances, and the most rows in one.
        idle_timeout: An instance that has had no call for this many seconds is closed.
        timeout: The seconds that a call may take.
        allow_imports: Whether ids of the form ``module:Name``, which import code, are taken;
            or the modules that they may name.
        allow_arguments: The names of more arguments that envs may be given.
        upload_url: Where ``upload`` posts archives. Without it, they are stored under ``root``.

    >>> with EnvironmentManager() as manager:
    ...     id = manager.create("FrozenLake-v1", seed=0)
    ...     manager.reset(id), manager.step(id, 0)["done"]
    ({'observation': 0}, False)
    """

    def __init__(
        self,
        root: str | os.PathLike[str] = ".",
        *,
        max_instances: int = 64,
        max_num: int = 4096,
        idle_timeout: float | None = None,
        timeout: float = 120.0,
        allow_imports: bool | Collection[str] = False,
        allow_arguments: Collection[str] = (),
        upload_url: str | None = None,
    ) -> None:
        self._instances = InstanceTable(
            root,
            max_instances,
            max_num,
            idle_timeout,
            timeout,
            allow_imports,
            allow_arguments,
            upload_url,
        )
        self.root = self._instances.root

    def _wait(self, future: Future[Any]) -> Any:
        if not concurrent.futures.wait([future], self._instances.timeout).done:
            future.cancel()
            raise self._instances.overdue()
        return future.result()

    def _call(self, id: str, function: Callable[[Any], Any]) -> Any:
        return self._wait(self._instances.submit(id, function))

    def create(self, env_id: str, seed: int | None = None, **kwargs: Any) -> str:
        """The id of a new instance: 8 hex digits. ``seed`` goes to its first reset."""
        return self._wait(self._instances.start_creating(env_id, seed, None, kwargs))  # type: ignore[no-any-return]

    def list_all(self) -> dict[str, str]:
        """Each instance's ``env_id``, by its id."""
        return self._instances.list_all()

    @_also_instance_id
    def reset(self, id: str, render: bool = False) -> dict[str, Any]:
        """Start an episode, and give its ``observation``."""
        return self._call(id, lambda instance: instance.reset(render))  # type: ignore[no-any-return]

    @_also_instance_id
    def step(self, id: str, action: Any, render: bool = False) -> dict[str, Any]:
        """``observation``, ``reward``, ``done``, ``truncated`` and ``info``, as plain data."""
        return self._call(id, lambda instance: instance.step(plain(action), render))  # type: ignore[no-any-return]

    @_also_instance_id
    def render(self, id: str) -> Path:
        """Write ``monitor/{id}/rendered/{N}.png``, and ``latest.png`` beside it."""
        return self._call(id, Instance.render)  # type: ignore[no-any-return]

    @_also_instance_id
    def info(self, id: str) -> dict[str, Any]:
        """Its ``action_space`` and ``observation_space``."""

        def describe(instance: Instance) -> dict[str, Any]:
            space = instance.gym_space("observation_space")
            box = {"shape": plain(space.shape), "low": None, "high": None}
            if hasattr(space, "n") and not space.shape:
                box |= {"low": int(space.start), "high": int(space.start + space.n - 1)}
            observations = box | instance.space_info("observation_space")
            return {
                "action_space": str(instance.gym_space("action_space")),
                "observation_space": observations,
            }

        return self._call(id, describe)  # type: ignore[no-any-return]

    @_also_instance_id
    def monitor_start(
        self,
        id: str,
        force: bool = False,
        resume: bool = False,
        *,
        directory: str | None = None,
        video_callable: Any = None,
    ) -> None:
        """A ``Monitor`` in ``monitor/{id}/simulation``, or in ``directory`` within the root."""
        self._call(
            id, self._instances.starting_monitor(id, force, resume, directory, video_callable)
        )

    @_also_instance_id
    def monitor_close(self, id: str) -> None:
        """Finish the monitor's files."""
        self._call(id, Instance.monitor_close)

    @_also_instance_id
    def upload(
        self,
        id: str,
        algorithm_id: str | None = None,
        writeup: str | None = None,
        api_key: str | None = None,
        ignore_open_monitors: bool = False,
    ) -> Path | None:
        """Pack an instance's results into an archive. Gives its path, unless it was posted."""
        place = self._instances.results_of(id)
        return self._instances.upload_directory(
            place, algorithm_id, writeup, api_key, ignore_open_monitors
        )

    @_also_instance_id
    def close(self, id: str | None = None) -> None:
        """Close one instance; or with no id, all of them and the manager. Monitors are flushed."""
        if id is None:
            self._instances.close()
        else:
            self._wait(self._instances.start_closing(id))

    def __enter__(self) -> EnvironmentManager:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
