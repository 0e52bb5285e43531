"""Decides whether a request to one of our servers is the user's own."""

from __future__ import annotations

import base64
import binascii
import hmac
import urllib.parse

from batchenv.errors import UsageError
from batchenv.system.sockets import is_loopback

TOKEN_VARIABLE = "BATCHENV_TOKEN"
# With these, a page of ours loads nothing from elsewhere, and no other page can frame it.
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def expect_token(host: str, token: str | None) -> None:
    if token == "" or (token is None and not is_loopback(host)):
        raise UsageError(f"listening on {host} needs a token; set {TOKEN_VARIABLE} to a secret")


def why_refused(
    headers: dict[bytes, bytes], path: str, token: str | None
) -> tuple[int, str] | None:
    """A status and a reason. Without a token, the server is on loopback, so a request for any other
    host comes from a page whose name has been pointed here."""
    host, origin = headers.get(b"host", b""), headers.get(b"origin")
    if token is None and not _is_local(host):
        return 403, "the Host header must name localhost or a loopback address"
    is_foreign = headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
    is_link = path == "/" and headers.get(b"sec-fetch-dest") == b"document"
    if (is_foreign and not is_link) or (origin is not None and origin.partition(b"://")[2] != host):
        return 403, "a page from another Origin may not use this server"
    if token is not None and not hmac.compare_digest(_token_in(headers), token.encode()):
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
