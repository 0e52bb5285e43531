"""Creates files, so that nothing is overwritten by accident and nothing half is shown."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from batchenv.errors import RecordingError, UsageError
from batchenv.system.host import host

_T = TypeVar("_T")
_MAX_SYNCED_APART = 2000  # for more files, one sync of everything is quicker
_NO_LINKS: tuple[int, ...] = (
    errno.EPERM,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOSYS,
    errno.EXDEV,
    errno.ENOENT,
)
_NO_LINKS += (errno.EINVAL,)  # from FAT under Windows
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report an ``OSError`` as a failure to record to ``path``."""
    try:
        yield
    except RecordingError:
        raise
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path, error: OSError) -> RecordingError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Free some space" if is_full else "Check the path and its permissions"
    return RecordingError(f"cannot write to {path}: {error.strerror or error}. {fix}")


def prepare_directory(directory: str | os.PathLike[str]) -> Path:
    """Create it, and prove now that it takes data."""
    path = Path(directory).expanduser().absolute()
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        probe = _hidden_name(path).with_suffix(".new")
        try:
            probe.write_bytes(b"\0")
        finally:
            probe.unlink(missing_ok=True)
    return path


def replace_file(path: Path, data: bytes, durable: bool = False) -> None:
    """Write a whole file, so that a reader or a crash finds the old one or the new one. If it is
    ``durable``, that holds for a loss of power too."""
    path = path.expanduser()
    hidden = _hidden_name(path.parent)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if durable:
            _remove_abandoned(path.parent)
        try:
            with hidden.open("wb") as file:
                host.hold_while_writing(file)
                file.write(data)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                host.rename_over(file, path)
        finally:
            hidden.unlink(missing_ok=True)
        if durable:
            sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Make the names of new files survive a loss of power, where the system has a way to."""
    with contextlib.suppress(OSError):
        fd = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _remove_abandoned(directory: Path) -> None:
    """Delete what writers that were killed have left of ``replace_file``'s work."""
    for path in directory.glob(f".{'[0-9a-f]' * 16}.tmp"):
        host.remove_unless_held(path)


def _hidden_name(directory: Path) -> Path:
    return directory / f".{secrets.token_hex(8)}.tmp"


class Series:
    """Files called ``{prefix}{number}{suffix}``, numbered on from those that are there.

    A name is claimed by an operation that fails if it exists, so any number of processes may
    share a series, and its numbers follow the order in which they claimed them.
    """

    def __init__(self, directory: Path, prefix: str, digits: int, suffix: str) -> None:
        if (
            not isinstance(prefix, str)
            or re.search(r"[/\\\0]", prefix)
            or len(prefix.encode()) > 200
        ):
            raise UsageError(
                f"a prefix must be the start of a file's name, with no /; got {prefix!r}"
            )
        self.directory = directory
        self._start, self._digits, self._suffix = os.path.join(directory, prefix), digits, suffix
        pattern = re.compile(re.escape(prefix) + rf"(\d{{{digits}}})" + re.escape(suffix))
        with writing(directory):
            names = os.listdir(directory) if directory.exists() else []
        self._next = 1 + max((int(m[1]) for m in map(pattern.fullmatch, names) if m), default=-1)
        self._can_be_nameless = hasattr(os, "O_TMPFILE")
        self._unsynced: collections.deque[str] = collections.deque(maxlen=_MAX_SYNCED_APART + 1)

    def _claim(self, create: Callable[[str], _T]) -> str:
        while True:
            path = f"{self._start}{self._next:0{self._digits}d}{self._suffix}"
            try:
                create(path)
            except FileExistsError:
                self._next += 1
            else:
                self._next += 1
                self._unsynced.append(path)
                return path

    def sync(self) -> None:
        """Return once the files that it has named would survive a loss of power."""
        if len(self._unsynced) > _MAX_SYNCED_APART and hasattr(os, "sync"):
            os.sync()
        elif self._unsynced:
            for path in self._unsynced:
                with (
                    writing(Path(path)),
                    contextlib.suppress(FileNotFoundError),
                    open(path, "r+b") as file,
                ):
                    os.fsync(file.fileno())
            sync_directory(self.directory)
        self._unsynced.clear()

    def reserve(self) -> Path:
        """A new, empty file, for a writer that streams to it."""
        with writing(self.directory):
            return Path(self._claim(lambda path: os.close(os.open(path, _NEW, 0o666))))

    def publish(self, write: Callable[[int], None]) -> None:
        """Have ``write(fd)`` fill a file, which gets its name only when it is whole."""
        try:
            if not (self._can_be_nameless and self._publish_nameless(write)):
                self._can_be_nameless = False
                self._publish_by_renaming(write)
        except OSError as error:
            raise cannot_write(self.directory, error) from error

    def _publish_nameless(self, write: Callable[[int], None]) -> bool:
        # A file without a name leaves nothing behind if the process is killed.
        try:
            fd = os.open(self.directory, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError:
            return False
        try:
            write(fd)
            try:
                # Any dir_fd makes Python use linkat, which can follow the link in /proc.
                self._claim(lambda path: os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd))
            except OSError as error:
                if error.errno in _NO_LINKS:
                    return False
                raise
        finally:
            os.close(fd)
        return True

    def _publish_by_renaming(self, write: Callable[[int], None]) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        temporary = _hidden_name(self.directory).with_suffix(".new")

        def rename(path: str) -> None:
            # Wherever links work, other writers may be using them, and would not heed the lock.
            try:
                return os.link(temporary, path)
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
            # Renaming replaces, so writers take turns at each name through a lock file.
            lock = self.directory / f".{os.path.basename(path)}.lock"
            os.close(os.open(lock, _NEW))
            try:
                if os.path.lexists(path):
                    raise FileExistsError(path)
                os.rename(temporary, path)
            finally:
                lock.unlink()

        try:
            fd = os.open(temporary, _NEW, 0o666)
            try:
                write(fd)
            finally:
                os.close(fd)
            self._claim(rename)
        finally:
            temporary.unlink(missing_ok=True)
