"""The routes, the page and the files, on FastAPI and uvicorn."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import json
import re
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from batchenv.errors import BatchEnvError, ClosedError, SpaceError, UsageError, WorkerTimeoutError
from batchenv.service.http import binary, json_values, reference, routes, storage
from batchenv.service.http.auth import AuthMiddleware
from batchenv.service.http.instance_table import InstanceTable
from batchenv.service.http.instance_thread import BusyError
from batchenv.service.http.manager import EnvironmentManager
from batchenv.service.http.routes import JSON, Call, Response, Route
from batchenv.system.extras import require
from batchenv.system.sockets import listen
from batchenv.system.web_guard import PAGE_HEADERS, expect_token

LARGEST_BODY = 1 << 24
_BODY_SECONDS, _GOODBYE_SECONDS = 60.0, 3
_FIRST_REQUEST_SECONDS, _KEEP_ALIVE_SECONDS = 10.0, 600
_MAX_CONNECTIONS = 1000
_GLANCE_SECONDS = 0.0004  # for which the loop waits for a step: waking it again takes half as long
_STEPPING = re.compile(r"/v1/envs/([^/]+)/(step|act)")
_PAGE = {"/": "page.html", "/page.js": "page.js", "/page.css": "page.css"}
_SERVED = (".png", ".mp4", ".json", ".gz")


class _TooLargeError(UsageError):
    pass


class _StalledError(UsageError):
    pass


_STATUSES = (
    (_StalledError, 408),
    (_TooLargeError, 413),
    (UsageError, 400),
    (ClosedError, 400),
    (BusyError, 429),
    (WorkerTimeoutError, 504),
)


def _failure(error: BatchEnvError) -> Response:
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    body: dict[str, Any] = {"message": str(error).partition("\n\nIn the worker")[0]}
    if isinstance(error, SpaceError):
        body["rows"] = error.rows
    return Response(json.dumps(body).encode(), JSON, status)


class _Endpoint:
    """One route as an ASGI app. FastAPI's own handling of a request takes longer than a cheap
    env's whole step, and cannot bound a body."""

    def __init__(self, route: Route, instances: InstanceTable, stop: Callable[[], None]) -> None:
        self._route, self._instances, self._stop = route, instances, stop

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            reply = await self._answer(scope, receive)
        except BatchEnvError as error:
            reply = _failure(error)
        headers = [
            (b"content-type", reply.media_type.encode()),
            (b"content-length", b"%d" % len(reply.body)),
        ]
        if reply.status == 204:
            headers = []
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    async def _answer(self, scope: Any, receive: Any) -> Response:
        headers, kind = dict(scope["headers"]), binary.MEDIA_TYPE.encode()
        data = await _read_body(receive)
        came_binary = bool(data) and headers.get(b"content-type", b"").startswith(kind)
        body = binary.unpack(data) if came_binary else json_values.loads(data)
        body = {} if routes.unless_empty(body) is None else body
        if not isinstance(body, dict):
            raise UsageError("the body must be a JSON object")
        given = body
        if self._route.method == "GET":
            given = dict(urllib.parse.parse_qsl(scope["query_string"].decode("latin-1")))
        fields = {**given, **scope["path_params"]}
        call = Call(
            self._instances,
            self._stop,
            fields,
            body,
            came_binary,
            kind in headers.get(b"accept", b""),
            b"authorization" in headers,
        )
        result = self._route.handle(call)
        if not isinstance(result, Future):
            return call.reply(result)
        if self._route.handle is routes.step:
            with contextlib.suppress(concurrent.futures.TimeoutError):
                result.exception(_GLANCE_SECONDS)
                return result.result()  # type: ignore[no-any-return]
        waiting = asyncio.wrap_future(result)
        alarm = asyncio.get_running_loop().call_later(
            self._instances.timeout, _give_up, waiting, result, self._instances
        )
        try:
            return await waiting  # type: ignore[no-any-return]
        finally:
            alarm.cancel()


def _give_up(waiting: asyncio.Future[Any], work: Future[Any], instances: InstanceTable) -> None:
    if not waiting.done():
        waiting.set_exception(instances.overdue())
        work.cancel()


async def _read_body(receive: Any) -> bytes:
    pieces, size, task = [], 0, asyncio.current_task()
    alarm = asyncio.get_running_loop().call_later(_BODY_SECONDS, task.cancel)  # type: ignore[union-attr]
    try:
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise UsageError("the request was cut short")
            pieces.append(message.get("body", b""))
            if (size := size + len(pieces[-1])) > LARGEST_BODY:
                raise _TooLargeError(f"the body is over the limit of {LARGEST_BODY:,} bytes")
            if not message.get("more_body"):
                return b"".join(pieces)
    except asyncio.CancelledError:
        if asyncio.get_running_loop().time() < alarm.when() - 0.01:
            raise
        raise _StalledError(f"the body did not arrive within {_BODY_SECONDS:g} s") from None
    finally:
        alarm.cancel()


def _protocol() -> Any:
    """uvicorn's, which has a limit between requests, with one on the head of a request too."""

    class Protocol(require("uvicorn.protocols.http.auto", "the HTTP service").AutoHTTPProtocol):  # type: ignore[misc]
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._watch(_FIRST_REQUEST_SECONDS)

        def connection_lost(self, error: Exception | None) -> None:
            self._alarm.cancel()
            super().connection_lost(error)

        def _watch(self, seconds: float) -> None:
            self._alarm = self.loop.call_later(seconds, self._close_if_idle, self.cycle)

        def _close_if_idle(self, last_request: Any) -> None:
            if self.cycle is last_request and (self.cycle is None or self.cycle.response_complete):
                self.transport.close()
            else:
                self._watch(2 * _KEEP_ALIVE_SECONDS)

    return Protocol


def make_app(instances: InstanceTable, token: str | None, stop: Callable[[], None]) -> Any:
    fastapi = require("fastapi", "the HTTP service")
    responses = require("fastapi.responses", "the HTTP service")
    app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False)
    endpoints = {
        route.handle.__name__: _Endpoint(route, instances, stop) for route in routes.ROUTES
    }
    for route in routes.ROUTES:
        app.add_route(
            route.path.removesuffix("/"), endpoints[route.handle.__name__], [route.method]
        )

    async def front(scope: Any, receive: Any, send: Any) -> None:
        """Clients differ in whether they end a path with a slash, so that is taken off. Steps go
        past FastAPI's middleware and router, which take longer than a cheap env's step."""
        scope["path"] = scope["path"].removesuffix("/") or "/"
        if scope.get("method") == "POST" and (match := _STEPPING.fullmatch(scope["path"])):
            scope["path_params"] = {"instance_id": match[1]}
            await endpoints[match[2]](scope, receive, send)
        else:
            await app(scope, receive, send)

    def page(request: Any) -> Any:
        return responses.FileResponse(
            Path(__file__).with_name(_PAGE[request.url.path]), headers=PAGE_HEADERS
        )

    def file(request: Any) -> Any:
        with contextlib.suppress(UsageError, OSError):
            path = storage.inside(instances.root, request.path_params["path"])
            if path.suffix in _SERVED and path.is_file():
                return responses.FileResponse(path, headers=PAGE_HEADERS)
        raise fastapi.HTTPException(404, "there is no such file")

    def explain(request: Any, error: Any) -> Any:
        message = f"{request.method} {request.url.path[:200]}: {error.detail}; see /docs"
        return responses.JSONResponse({"message": message}, error.status_code)

    for path in _PAGE:
        app.add_route(path, page)
    app.add_route("/files/{path:path}", file)
    app.add_route("/docs", lambda _: responses.HTMLResponse(reference.page(), headers=PAGE_HEADERS))
    app.add_route("/openapi.json", lambda _: responses.JSONResponse(reference.openapi()))
    for status in (404, 405):
        app.add_exception_handler(status, explain)
    return AuthMiddleware(front, token)


class Server:
    """It listens once it is made. ``run`` serves until ``stop``, and then closes the manager."""

    def __init__(
        self, manager: EnvironmentManager, host: str, port: int, token: str | None
    ) -> None:
        expect_token(host, token)
        uvicorn = require("uvicorn", "the HTTP service")
        config = uvicorn.Config(
            make_app(manager._instances, token, self.stop),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            http=_protocol(),
            timeout_graceful_shutdown=_GOODBYE_SECONDS,
        )
        self._manager, self._uvicorn = manager, uvicorn.Server(config)
        self._listener = listen(host, port, "HTTP")
        name = f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self._listener.getsockname()[1]}"

    def run(self) -> None:
        with self._manager, self._listener:
            self._uvicorn.run([self._listener])

    def stop(self) -> None:
        self._uvicorn.should_exit = True
