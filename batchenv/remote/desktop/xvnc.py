"""A private X server with a VNC port, and one program at a time on it."""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from batchenv.errors import EnvError, MissingExtraError, UsageError
from batchenv.remote.desktop.x11 import COOKIE_KIND
from batchenv.remote.rfb.wire import pack
from batchenv.system import guard
from batchenv.system.extras import require
from batchenv.system.sockets import listen

Command = Sequence[str] | str

_START_SECONDS, _STOP_SECONDS = 30.0, 10.0
_PASSWORD_FILE_KEY = bytes.fromhex("e84ad660c4721ae0")  # the same in every VNC server
# What would lead a program to the user's own session or files.
_NOT_INHERITED = ("XDG_", "WAYLAND_", "DBUS_", "SESSION_MANAGER", "BATCHENV_PASSWORD")


def expect_linux() -> None:
    if sys.platform != "linux":
        raise UsageError("a desktop runs in Xvnc, which needs Linux (on Windows, use WSL)")


def find_xvnc() -> str:
    expect_linux()
    path = shutil.which("Xtigervnc") or shutil.which("Xvnc")
    if path is None:
        raise MissingExtraError(
            "a desktop needs Xvnc: on Debian, `apt install tigervnc-standalone-server`"
        )
    return path


def read_command(command: Command) -> list[str]:
    """Its words, with the program's full path."""
    expect_linux()
    try:
        words = list(map(str, shlex.split(command) if isinstance(command, str) else command))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"command must be a list of arguments, or a shell command line: {error}"
        ) from None
    name = words[0] if words else ""
    if (path := shutil.which(name)) is None:
        raise UsageError(f"there is no program {name!r} to run; install it, or give its full path")
    return [os.path.abspath(path), *words[1:]]


class XDesktop:
    def __init__(
        self, size: tuple[int, int], host: str, port: int, password: str, cursor: bool
    ) -> None:
        xvnc = find_xvnc()
        self.directory = Path(tempfile.mkdtemp(prefix="batchenv-desktop-"))
        self.server: subprocess.Popen[bytes] | None = None
        self.program: subprocess.Popen[bytes] | None = None
        self._home, self._launches = self.directory / "home", 0
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", guard.__file__, str(self.directory)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            env=guard.outside_the_worker(),
            bufsize=0,
        )
        try:
            options = [*self._write_secrets(password), "-geometry", "{}x{}".format(*size)]
            options += [] if cursor else ["-nocursor"]
            for tries_left in range(0 if port else 2, -1, -1):  # a free port may be taken meanwhile
                with listen(host, port, "viewers") as probe:
                    interface, self.port = probe.getsockname()[:2]
                if interface.startswith("127."):  # one client's typos would lock all of them out
                    options.append("-UseBlacklist=0")
                if self._start(
                    [xvnc, *options, "-interface", interface, "-rfbport", str(self.port)]
                ):
                    break
                if not tries_left:
                    raise EnvError(f"Xvnc did not start: {self.last_words()}")
        except BaseException:
            self.close()
            raise

    def _write_secrets(self, password: str) -> list[str]:
        des = require("Crypto.Cipher.DES", "a desktop")
        padded = password.encode()[:8].ljust(8, b"\0")
        (secret := self.directory / "password").write_bytes(
            des.new(_PASSWORD_FILE_KEY, des.MODE_ECB).encrypt(padded)
        )
        # One cookie for any host and display, so that other users cannot open this one.
        self.cookie = secrets.token_bytes(16)
        fields = b"", b"", COOKIE_KIND, self.cookie
        self._authority = self.directory / "Xauthority"
        self._authority.write_bytes(b"\xff\xff" + b"".join(pack("H", len(f)) + f for f in fields))
        return [
            "-SecurityTypes",
            "VncAuth",
            "-PasswordFile",
            str(secret),
            "-auth",
            str(self._authority),
        ]

    def _start(self, command: list[str]) -> bool:
        read, write = os.pipe()
        command += ["-depth", "24", "-nolisten", "tcp", "-noreset", "-displayfd", str(write)]
        command += ["-AlwaysShared", "-AcceptSetDesktopSize=0", "-s", "0", "-Log", "*:stderr:0"]
        with open(read, "rb", 0) as answer, (self.directory / "log").open("wb") as log:
            try:
                self.server = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[write],
                    env=guard.outside_the_worker(),
                    start_new_session=True,
                )
            finally:
                os.close(write)
            self._tell_guard()
            line = b""
            while not line.endswith(b"\n") and select.select([answer], [], [], _START_SECONDS)[0]:
                if not (more := answer.read(16)):
                    break
                line += more
        self.display = f":{line.decode().strip()}"
        if not line.endswith(b"\n"):
            self.server.kill()
            self.server.wait(_STOP_SECONDS)
        return line.endswith(b"\n")

    def last_words(self) -> str:
        return " ".join((self.directory / "log").read_text(errors="replace")[-400:].split())

    def _tell_guard(self) -> None:
        # A process that has been waited for has given up its number.
        pids = [p.pid if p and p.returncode is None else 0 for p in (self.server, self.program)]
        with contextlib.suppress(OSError):
            self._guard.stdin.write(b"%d %d\n" % tuple(pids))  # type: ignore[union-attr]

    def new_home(self) -> Path:
        """End the last program, and make the home of the next."""
        self.end_program()
        self._launches += 1
        self._home = self.directory / f"home-{self._launches}"
        self._home.mkdir()
        return self._home

    def launch(
        self,
        command: Sequence[str],
        seed: int,
        cwd: Path | None = None,
        stdin: int = subprocess.DEVNULL,
    ) -> list[int]:
        """Start a program in the new home. Gives descriptors, which the caller closes, of its
        output and of the pipe that ``$BATCHENV_OUTPUT`` names."""
        os.mkfifo(named := self._home / ".batchenv-output")
        variables = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        variables |= {
            "DISPLAY": self.display,
            "XAUTHORITY": str(self._authority),
            "HOME": str(self._home),
            "TMPDIR": str(self._home),
            "BATCHENV_OUTPUT": str(named),
            "BATCHENV_SEED": str(seed),
            "PYTHONUNBUFFERED": "1",
            guard.DESKTOP_MARK: f"{self._home}{os.sep}",
        }
        locale = variables.get("LC_ALL") or variables.get("LC_CTYPE") or variables.get("LANG", "")
        if "utf" not in locale.lower():  # or the program could not take most of what is typed
            variables["LC_ALL"] = "C.UTF-8"
        read, write = os.pipe()
        outputs = [read, os.open(named, os.O_RDWR)]  # open for writing too, so it never ends
        try:
            self.program = subprocess.Popen(
                command,
                env=variables,
                cwd=cwd,
                stdin=stdin,
                stdout=write,
                stderr=write,
                start_new_session=True,
            )
        except OSError as error:
            for fd in outputs:
                os.close(fd)
            raise EnvError(f"cannot run {command[0]}: {error.strerror}") from error
        finally:
            os.close(write)
        self._tell_guard()
        return outputs

    def exit_status(self) -> int | None:
        """The program's, if it has ended. It is not waited for, so its group stays ours."""
        assert self.program is not None
        found = os.waitid(os.P_PID, self.program.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return found and (found.si_status if found.si_code == os.CLD_EXITED else -found.si_status)

    def is_program_stopped(self) -> bool:
        assert self.program is not None
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        found = os.waitid(os.P_PID, self.program.pid, flags)
        return found is not None and found.si_code == os.CLD_STOPPED

    def end_program(self) -> None:
        if (program := self.program) is not None:
            guard.end_processes([program.pid], guard.DESKTOP_MARK, f"{self._home}{os.sep}")
            self.program = None
            self._tell_guard()
            program.wait(_STOP_SECONDS)
        shutil.rmtree(self._home, ignore_errors=True)

    def close(self) -> None:
        try:
            self.end_program()
            if self.server is not None:
                self.server.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.server.wait(2)
                self.server.kill()
                self.server.wait(_STOP_SECONDS)
                self._tell_guard()
        finally:
            self._guard.stdin.close()  # type: ignore[union-attr]
            self._guard.wait(_STOP_SECONDS)
