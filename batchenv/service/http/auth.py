"""Turns away requests that are not the user's, before anything is read or done."""

from __future__ import annotations

import json
from typing import Any

from batchenv.system.web_guard import why_refused


class AuthMiddleware:
    """ASGI middleware."""

    def __init__(self, app: Any, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        refusal = None
        if scope["type"] == "http":
            refusal = why_refused(dict(scope["headers"]), scope["path"], self._token)
        if refusal is None:
            await self._app(scope, receive, send)
            return
        headers = [(b"content-type", b"application/json"), (b"connection", b"close")]
        if refusal[0] == 401:
            headers.append((b"www-authenticate", b'Basic realm="batchenv"'))
        await send({"type": "http.response.start", "status": refusal[0], "headers": headers})
        await send(
            {"type": "http.response.body", "body": json.dumps({"message": refusal[1]}).encode()}
        )
