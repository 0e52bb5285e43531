"""Turns away requests that are not the user's, before anything is read or done."""

from __future__ import annotations

import base64
import binascii
import hmac
import json
import urllib.parse
from typing import Any

from batchenv.system.sockets import is_loopback


class AuthMiddleware:
    """ASGI middleware. Without a token, the server is on loopback, so a request for any other
    host comes from a page whose name has been pointed here."""

    def __init__(self, app: Any, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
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

    def _refusal(self, scope: Any) -> tuple[int, str] | None:
        headers = dict(scope["headers"])
        host, origin = headers.get(b"host", b""), headers.get(b"origin")
        if self._token is None and not _is_local(host):
            return 403, "the Host header must name localhost or a loopback address"
        is_foreign = headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
        is_link = scope["path"] == "/" and headers.get(b"sec-fetch-dest") == b"document"
        if (is_foreign and not is_link) or (
            origin is not None and origin.partition(b"://")[2] != host
        ):
            return 403, "a page from another Origin may not use this server"
        if self._token is not None and not hmac.compare_digest(
            _token_in(headers), self._token.encode()
        ):
            return (
                401,
                "give the server's token, as 'Authorization: Bearer TOKEN' or as the password",
            )
        return None


def _is_local(host: bytes) -> bool:
    if host.startswith(b"127.0.0.1:") and host[10:].isdigit():
        return True
    try:
        return b"@" not in host and is_loopback(
            urllib.parse.urlsplit(f"//{host.decode()}").hostname or ""
        )
    except ValueError:
        return False


def _token_in(headers: dict[bytes, bytes]) -> bytes:
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == b"basic" else value
    except binascii.Error:
        return b""
