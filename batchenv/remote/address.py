"""Reads ``vnc://host:5900+15900,other:5901+15901?password=...``."""

from __future__ import annotations

import re
import urllib.parse
from typing import NamedTuple

from batchenv.errors import UsageError
from batchenv.system.sockets import is_loopback

SCHEME = "vnc://"
DEFAULT_PASSWORD = "openai"
MAX_REMOTES = 1024
_ENTRY = re.compile(r"([A-Za-z0-9._-]{1,253})(?::([0-9]{1,5}))?(?:\+([0-9]{1,5}))?")
_FORM = "vnc://HOST:VNC_PORT+REWARDER_PORT, where either port may be left out"


class Address(NamedTuple):
    host: str
    vnc_port: int | None
    rewarder_port: int | None

    def __str__(self) -> str:
        vnc = "" if self.vnc_port is None else f":{self.vnc_port}"
        rewarder = "" if self.rewarder_port is None else f"+{self.rewarder_port}"
        return f"{SCHEME}{self.host}{vnc}{rewarder}"


def without_password(text: str) -> str:
    """``text`` up to anything that might be a password, for showing."""
    return re.sub(r"(?<=://).*@", "", re.split(r"[?&#;]|password", text, maxsplit=1)[0])


def parse_remotes(text: str, lowest_port: int = 1) -> tuple[list[Address], str | None]:
    """The addresses, and the password if one is given."""
    if text.startswith(("http://", "https://")):
        raise UsageError(f"Universe's hosted allocator is gone; give {_FORM}")
    if not text.startswith(SCHEME):
        raise UsageError(f"remotes must be a number, or {_FORM}")
    entries, _, query = text.partition("?")
    if query and not re.fullmatch(r"password=[^&]*", query):
        raise UsageError("only password=, URL-encoded, may follow the ? of an address")
    if "@" in entries:
        raise UsageError("give the password at the end of the address, as ?password=...")
    addresses = [_parse_entry(entry.strip(), lowest_port) for entry in entries.split(",")]
    if len(addresses) > MAX_REMOTES:
        raise UsageError(f"a batch has at most {MAX_REMOTES} remotes; got {len(addresses)}")
    if len({(a.vnc_port is None, a.rewarder_port is None) for a in addresses}) > 1:
        raise UsageError(f"every remote must name the same kinds of port; got {entries}")
    return addresses, urllib.parse.unquote(query.removeprefix("password=")) if query else None


def _parse_entry(entry: str, lowest_port: int) -> Address:
    match = _ENTRY.fullmatch(entry.removeprefix(SCHEME).removesuffix("/"))
    ports = [port and int(port) for port in match.groups()[1:]] if match else []
    named = [port for port in ports if port is not None]
    if not match or not named or not all(lowest_port <= int(port) < 65536 for port in named):
        raise UsageError(
            f"cannot read the remote {without_password(entry)!r}; write {_FORM}, such as "
            "vnc://localhost:5900"
        )
    return Address(match[1], *ports)  # type: ignore[arg-type]


def expect_safe(host: str, password: str) -> None:
    """Refuse to listen beyond this machine behind a password that everybody knows."""
    if not password:
        raise UsageError("the password must not be empty")
    if not is_loopback(host) and password == DEFAULT_PASSWORD:
        raise UsageError(
            f"listening on {host} needs a password other than the default; set BATCHENV_PASSWORD. "
            "VNC is not encrypted, so prefer loopback and an SSH tunnel"
        )
