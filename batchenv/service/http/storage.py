"""The server's root directory, which no path from a client leaves."""

from __future__ import annotations

import io
import json
import os
import secrets
import tarfile
import time
from pathlib import Path, PurePosixPath
from typing import Any

from batchenv.errors import RecordingError, RemoteError, UsageError
from batchenv.recorders.monitor.results import PREFIX, manifests_in
from batchenv.system.files import replace_file
from batchenv.system.http_link import HttpLink

_LARGEST_ARCHIVE = 1 << 30
_UPLOAD_SECONDS = 60.0


def inside(root: Path, given: object) -> Path:
    """Where ``given`` is placed within ``root``, even if it is absolute."""
    if not isinstance(given, str) or "\0" in given or len(given) > 1000:
        raise UsageError(f"a path must be text of at most 1000 characters; got {given!r:.80}")
    parts = [part for part in PurePosixPath(given.replace("\\", "/")).parts if part.strip("/")]
    try:
        path = root.joinpath(*parts).resolve()
        if any(len(os.fsencode(part)) > 255 for part in parts):
            raise ValueError
    except (OSError, RuntimeError, ValueError):
        raise UsageError(f"{given!r} is not a usable path") from None
    if ".." in parts or not path.is_relative_to(root.resolve()):
        raise UsageError(f"the path {given!r} leads out of the server's directory")
    return path


def archive(directory: Path, about: dict[str, Any]) -> bytes:
    """A monitor's files and ``upload.json``, as a tar.gz. Links are left out."""
    if not manifests_in(directory):
        raise UsageError(f"there are no results of a monitor in {directory.name}; start one there")
    paths = [p for p in sorted(directory.glob(f"{PREFIX}.*")) if p.is_file() and not p.is_symlink()]
    if sum(path.stat().st_size for path in paths) > _LARGEST_ARCHIVE:
        raise RecordingError(f"the results are over the limit of {_LARGEST_ARCHIVE:,} bytes")
    packed, text = io.BytesIO(), json.dumps({"version": 1, **about}).encode()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as tar:
        entry = tarfile.TarInfo("upload.json")
        entry.size, entry.mtime = len(text), time.time()
        tar.addfile(entry, io.BytesIO(text))
        for path in paths:
            entry, data = tarfile.TarInfo(path.name), path.read_bytes()
            entry.size, entry.mtime = len(data), path.stat().st_mtime
            tar.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def store(root: Path, data: bytes) -> Path:
    path = inside(root, "uploads") / f"{int(time.time())}-{secrets.token_hex(4)}.tar.gz"
    replace_file(path, data)
    return path


def post(url: str, data: bytes, api_key: str | None) -> None:
    if not api_key or not (api_key.isascii() and api_key.isprintable()):
        raise UsageError("this server forwards uploads, which needs an api_key of plain text")
    link = HttpLink(url, _UPLOAD_SECONDS)
    try:
        headers = {"Content-Type": "application/gzip", "Authorization": f"Bearer {api_key}"}
        status, _ = link.request("POST", "/" * url.endswith("/"), data, headers)
    finally:
        link.close()
    if not 200 <= status < 300:
        raise RemoteError(f"the upload was answered with status {status}")
