"""What each route does. Their docstrings are what ``/docs`` shows."""

from __future__ import annotations

import json
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchenv.errors import UsageError, whole_number
from batchenv.pictures.convert import png
from batchenv.recorders.recorder import as_schedule
from batchenv.service.http import binary, json_values
from batchenv.service.http.instance_table import InstanceTable
from batchenv.service.http.instance_thread import submit_last
from batchenv.service.http.instances import Instance
from batchenv.system.executor import SerialExecutor

JSON = "application/json"
_NO, _YES = (None, "", 0, "0", "false"), (1, "1", "true")
_to_json = json.JSONEncoder(allow_nan=False).encode  # `dumps` would build one each time


class Response(NamedTuple):
    body: bytes = b""
    media_type: str = JSON
    status: int = 200


NOTHING = Response(status=204)


@dataclass
class Call:
    """A request. ``fields`` are those of its body, its query and its path."""

    instances: InstanceTable
    stop: Callable[[], None]
    fields: dict[str, Any]
    body: dict[str, Any]
    came_binary: bool
    wants_binary: bool
    has_token: bool

    def need(self, name: str) -> Any:
        if self.fields.get(name) is None or (name != "action" and self.fields[name] == ""):
            raise UsageError(f"A required request parameter '{name}' was not provided")
        return self.fields[name]

    def flag(self, name: str) -> bool:
        value = self.fields.get(name)
        if not isinstance(value, int | str | None) or value not in _NO + _YES:
            raise UsageError(f"{name} must be true or false; got {value!r:.40}")
        return value in _YES

    def reply(self, value: Any, is_plain: bool = False) -> Response:
        if isinstance(value, Response) or value is None:
            return value or NOTHING
        if self.wants_binary:
            return Response(binary.pack(value), binary.MEDIA_TYPE)
        return Response(_to_json(value if is_plain else json_values.plain(value)).encode())

    def on_instance(
        self, work: Callable[[Any], Any], is_use: bool = True, is_plain: bool = False
    ) -> Future[Response]:
        """The reply is encoded on the instance's thread too, while its arrays still hold."""
        return self.instances.submit(
            self.fields["instance_id"], lambda it: self.reply(work(it), is_plain), is_use
        )


class Route(NamedTuple):
    method: str
    path: str
    handle: Callable[[Call], Any]
    body: dict[str, str]  # each field's JSON type, with ! after those that are required


ROUTES: list[Route] = []
_ONE = "/v1/envs/{instance_id}/"


def _route(
    method: str, path: str, **body: str
) -> Callable[[Callable[[Call], Any]], Callable[[Call], Any]]:
    def add(handle: Callable[[Call], Any]) -> Callable[[Call], Any]:
        ROUTES.append(Route(method, path, handle, body))
        return handle

    return add


def unless_empty(value: Any) -> Any:
    """Lua, Ruby and MATLAB write nothing as ``""`` or ``[]``."""
    return None if isinstance(value, str | list) and not value else value


def _then(future: Future[Any], change: Callable[[Any], Any]) -> Future[Any]:
    changed: Future[Any] = Future()
    changed.set_running_or_notify_cancel()
    future.add_done_callback(
        lambda done: (
            changed.set_exception(error)
            if (error := done.exception())
            else changed.set_result(change(done.result()))
        )
    )
    return changed


@_route("POST", _ONE + "step/", action="!", render="boolean")
def step(call: Call) -> Any:
    """Take a step. Gives observation, reward, done, truncated and info."""
    action, render = call.need("action"), call.flag("render")
    return call.on_instance(
        lambda it: it.step(json_values.plain(action) if call.came_binary else action, render),
        is_plain=True,
    )


@_route("POST", _ONE + "act/", action="!", info="boolean")
def act(call: Call) -> Any:
    """Step every row of a batch, and give what observe gives."""
    action, info = call.need("action"), call.flag("info")
    return call.on_instance(
        lambda it: it.act(
            action if call.came_binary else json_values.read_value(it.ac_space, action, it.num),
            info,
        )
    )


@_route("POST", "/v1/envs/", env_id="string!", seed="", num="integer", kwargs="object")
def create(call: Call) -> Any:
    """Make an instance, and give its instance_id. With num, it is a batch of that many rows."""
    seed, num, kwargs = map(call.fields.get, ("seed", "num", "kwargs"))
    made = call.instances.start_creating(
        call.need("env_id"),
        unless_empty(seed),
        num,
        {} if unless_empty(kwargs) is None else kwargs,
    )
    return _then(made, lambda id: call.reply({"instance_id": id}))


@_route("GET", "/v1/envs/")
def list_all(call: Call) -> Any:
    """Gives all_envs: each instance's env_id, by its id."""
    return {"all_envs": call.instances.list_all()}


@_route("POST", _ONE + "reset/", render="boolean", seed="integer")
def reset(call: Call) -> Any:
    """Start an episode, and give its observation."""
    render = call.flag("render")
    return call.on_instance(lambda it: it.reset(render, unless_empty(call.fields.get("seed"))))


@_route("GET", _ONE + "observe/")
def observe(call: Call) -> Any:
    """A batch's reward, observation, first and truncated; last_observation, for the rows in first;
    and with ?info=true, info."""
    info = call.flag("info")
    return call.on_instance(lambda it: it.observe(info))


@_route("POST", _ONE + "restart/", seed="", mask="array", info="boolean")
def restart(call: Call) -> Any:
    """Start new episodes in a batch's rows, or in those of mask, and give what observe gives."""
    info = call.flag("info")
    return call.on_instance(
        lambda it: it.restart(call.fields.get("seed"), call.fields.get("mask"), info)
    )


@_route("GET", _ONE + "spaces/")
def spaces(call: Call) -> Any:
    """Gives num, and both spaces exactly, as HttpEnv reads them."""
    return call.on_instance(Instance.spaces)


@_route("GET", _ONE + "action_space/")
def action_space(call: Call) -> Any:
    """Gives info: the space's name, and its n, or its shape and flat bounds."""
    return call.on_instance(lambda it: {"info": it.space_info("action_space")})


@_route("GET", _ONE + "observation_space/")
def observation_space(call: Call) -> Any:
    """As for the action space."""
    return call.on_instance(lambda it: {"info": it.space_info("observation_space")})


@_route("GET", _ONE + "action_space/sample")
def sample(call: Call) -> Any:
    """Gives a random action for one row."""
    return call.on_instance(lambda it: {"action": it.sample()})


@_route("GET", _ONE + "action_space/contains/{x}")
def action_space_contains(call: Call) -> Any:
    """Gives member: whether x, as JSON, is an action."""
    value = json_values.loads(call.fields["x"].encode(), "the action")
    return call.on_instance(lambda it: {"member": it.contains(value)})


@_route("POST", _ONE + "observation_space/contains")
def observation_space_contains(call: Call) -> Any:
    """Gives member: whether each field of the body equals that of the space's info."""

    def matches(it: Instance) -> Any:
        info = it.space_info("observation_space")
        return {
            "member": all(
                key in info and info[key] == value
                for key, value in json_values.plain(call.body).items()
            )
        }

    return call.on_instance(matches)


@_route("GET", _ONE + "frame/")
def frame(call: Call) -> Any:
    """The picture of ?row=, as a PNG, or as an array in the binary encoding."""
    row = call.fields.get("row", "0")
    row = whole_number("row", int(row) if row.isdecimal() and len(row) < 9 else row, 0)
    return call.on_instance(
        lambda it: (
            {"frame": it.picture(row)}
            if call.wants_binary
            else Response(png(it.picture(row)), "image/png")
        ),
        is_use=False,
    )


@_route(
    "POST",
    _ONE + "monitor/start/",
    directory="string!",
    force="boolean",
    resume="boolean",
    video_callable="",
)
def monitor_start(call: Call) -> Any:
    """Start a Monitor in a directory within the server's own. It films every nth episode, for an
    n in video_callable."""
    every = call.fields.get("video_callable")
    schedule: Any = False
    if every not in (None, 0, ""):
        schedule = as_schedule(whole_number("video_callable", 1 if every is True else every, 1))
    options = call.flag("force"), call.flag("resume"), call.need("directory"), schedule
    return call.on_instance(call.instances.starting_monitor(call.fields["instance_id"], *options))


@_route("POST", _ONE + "monitor/close/")
def monitor_close(call: Call) -> Any:
    """Finish the monitor's files."""
    return call.on_instance(Instance.monitor_close)


@_route("POST", _ONE + "close/")
def close(call: Call) -> Any:
    """Close the instance, and its monitor."""
    return _then(call.instances.start_closing(call.fields["instance_id"]), lambda _: NOTHING)


@_route(
    "POST",
    "/v1/upload/",
    training_dir="string!",
    api_key="string",
    algorithm_id="string",
    writeup="string",
    ignore_open_monitors="boolean",
)
def upload(call: Call) -> Any:
    """Pack a monitor's directory into an archive, which is stored, or posted where the operator
    says."""
    directory, ignores = call.need("training_dir"), call.flag("ignore_open_monitors")
    if call.fields.get("api_key") == "":
        call.need("api_key")
    about = [call.fields.get(name) for name in ("algorithm_id", "writeup", "api_key")]
    packing = submit_last(
        SerialExecutor("batchenv-upload"),
        lambda: call.instances.upload_directory(directory, about[0], about[1], about[2], ignores),
    )
    return _then(packing, lambda _: NOTHING)


@_route("GET", "/v1/overview/")
def overview(call: Call) -> Any:
    """What the page shows: each instance's counts, returns and videos, and the uploads."""
    return {**call.instances.overview(), "has_token": call.has_token}


@_route("POST", "/v1/shutdown/")
def shutdown(call: Call) -> Any:
    """Close every instance, and stop the server."""
    call.stop()
