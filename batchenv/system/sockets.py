"""Opens listening sockets, and tells which hosts are this machine."""

from __future__ import annotations

import ipaddress
import socket

from batchenv.errors import RemoteError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int, what: str) -> socket.socket:
    """A listening socket. Port 0 takes any that is free."""
    try:
        return socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise RemoteError(
            f"cannot listen for {what} on {host}:{port} ({getattr(error, 'strerror', error)}); "
            "choose another port"
        ) from None
