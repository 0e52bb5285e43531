"""Opens listening sockets, and tells which hosts are this machine."""

from __future__ import annotations

import errno
import ipaddress
import socket

from batchenv.errors import RemoteError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def reachable(host: str) -> str:
    """The host at which this machine reaches its own server that listens on ``host``."""
    return "127.0.0.1" if host == "0.0.0.0" else host


def listen(host: str, port: int, what: str) -> socket.socket:
    """A listening socket. Port 0 takes any that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        is_the_port = getattr(error, "errno", errno.EACCES) in (errno.EADDRINUSE, errno.EACCES)
        fix = "choose another port" if is_the_port else "give an address of this machine as host"
        reason = getattr(error, "strerror", error)
        raise RemoteError(f"cannot listen for {what} on {host}:{port} ({reason}); {fix}") from None
