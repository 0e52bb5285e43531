"""Streams pictures to the ffmpeg that imageio-ffmpeg provides.

imageio's own writer is not used: it never looks at ffmpeg's exit status, waits for it without
limit, and stretches frames. Its options keep their names.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from batchenv.errors import RecordingError, UsageError, per_second
from batchenv.pictures.compose import pad
from batchenv.system.extras import require
from batchenv.system.host import host

# Each format's codec and pixel format.
FORMATS = {"mp4": ("libx264", "yuv420p"), "webm": ("libvpx-vp9", "yuv420p"), "gif": ("gif", "pal8")}
# None of these holds frames back, so a file is playable up to the moment when ffmpeg is killed.
_X264 = ["-preset", "veryfast", "-tune", "zerolatency"]
_TUNING = {
    "libx264": _X264,
    "libx264rgb": _X264,
    "libvpx-vp9": ["-deadline", "realtime", "-cpu-used", "8", "-lag-in-frames", "0"],
    "gif": [
        "-vf",
        "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none",
    ],
}
_QUALITY = {
    "libx264": ["-crf", "20"],
    "libx264rgb": ["-crf", "20"],
    "libvpx-vp9": ["-crf", "28", "-b:v", "0"],
}
_OPTIONS = (
    "codec", "pixelformat", "quality", "bitrate", "macro_block_size",
    "input_params", "output_params", "ffmpeg_params", "ffmpeg_log_level",
)  # fmt: skip
_STALL_SECONDS = 120.0
_FASTEST_GIF = 50  # browsers slow a faster one down to 10 frames a second, so frames are dropped
_LONGEST_SIDE = 8192


class Settings:
    """How to call ffmpeg. ``options`` are those of imageio's ffmpeg writer."""

    def __init__(self, format: str, fps: float, options: Mapping[str, Any]) -> None:
        if format not in FORMATS:
            raise UsageError(f"format must be one of {list(FORMATS)}; got {format!r}")
        fps = per_second("fps", fps)
        for key, value in options.items():
            if key not in _OPTIONS:
                raise UsageError(
                    f"writer_kwargs has no option {key!r}; it has {', '.join(_OPTIONS)}"
                )
            if key.endswith("_params") and isinstance(value, str):
                raise UsageError(f"writer_kwargs[{key!r}] must be a list, such as ['-crf', '0']")
        try:
            self.program = require("imageio_ffmpeg", "recording video").get_ffmpeg_exe()
        except RuntimeError as error:
            raise RecordingError(str(error)) from error
        codec = options.get("codec") or FORMATS[format][0]
        pixels = options.get("pixelformat") or FORMATS[format][1]
        # Formats that store colour at half size need even sides.
        self.multiple = options.get("macro_block_size") or 1
        self.multiple *= 2 if self.multiple % 2 and ("420" in pixels or "422" in pixels) else 1
        self.before = ["-r", str(fps), *map(str, options.get("input_params") or ())]
        self.log_level = options.get("ffmpeg_log_level") or "error"
        self.after = [
            "-c:v",
            codec,
            "-pix_fmt",
            pixels,
            *_TUNING.get(codec, ()),
            *_rate(codec, options),
        ]
        if codec == "gif" and fps > _FASTEST_GIF:
            self.after[self.after.index("-vf") + 1] = (
                f"fps={_FASTEST_GIF}:eof_action=pass,{_TUNING['gif'][1]}"
            )
        if format == "mp4":
            flags = "empty_moov+default_base_moof+frag_every_frame"
            self.after += [
                "-movflags",
                flags + "+hybrid_fragmented" * _can_defragment(self.program),
            ]
        self.after += ["-flush_packets", "1", "-f", format]
        self.after += map(str, options.get("output_params") or options.get("ffmpeg_params") or ())


def _rate(codec: str, options: Mapping[str, Any]) -> list[str]:
    if options.get("bitrate") is not None:
        return ["-b:v", str(options["bitrate"])]
    if options.get("quality") is None:
        return _QUALITY.get(codec, [])
    loss = 1 - options["quality"] / 10  # imageio's scale: 10 is best
    return ["-crf", str(int(51 * loss))] if codec in _QUALITY else ["-q:v", str(int(30 * loss) + 1)]


@functools.cache
def _can_defragment(program: str) -> bool:
    """Whether it can end a fragmented mp4 as an ordinary one, as 7.1 and later can."""
    try:
        result = subprocess.run(
            [program, "-h", "muxer=mp4"], capture_output=True, timeout=30, input=b""
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"hybrid_fragmented" in result.stdout


class _Watchdog:
    """Kills ffmpeg if a write to it takes too long, which makes that write fail.

    If ``encoder`` is dropped without ``close``, the watchdog lets ffmpeg finish the file and exit.
    """

    def __init__(self, process: subprocess.Popen[bytes], encoder: Encoder) -> None:
        self._encoder = weakref.ref(encoder)
        self.writing_since: float | None = None
        self.has_killed = False
        self._process = process
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="batchenv-ffmpeg", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._is_stopped.wait(1):
            if self._encoder() is None:
                self._finish_for_dropped_encoder()
                return
            since = self.writing_since
            if since is not None and time.monotonic() - since > _STALL_SECONDS:
                self.has_killed = True
                self._process.kill()

    def _finish_for_dropped_encoder(self) -> None:
        try:
            self._process.communicate(timeout=_STALL_SECONDS)  # this closes ffmpeg's input
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def stop(self) -> None:
        self._is_stopped.set()
        self._thread.join(1)


class Encoder:
    """One video. Its size is that of ``first``, padded; later pictures may be smaller."""

    def __init__(self, path: Path, settings: Settings, first: np.ndarray) -> None:
        self.path = path
        self._height, self._width = (size + -size % settings.multiple for size in first.shape[:2])
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the encoder)
        command = [
            *(settings.program, "-y", "-loglevel", settings.log_level, "-f", "rawvideo"),
            *("-probesize", "32", "-analyzeduration", "0", "-pix_fmt", "rgb24"),
            *("-s", f"{self._width}x{self._height}", *settings.before, "-i", "pipe:0"),
            *(*settings.after, f"file:{path}"),
        ]
        try:
            # It outlives a Ctrl-C or a kill of ours by just long enough to finish the file.
            self._process = subprocess.Popen(
                command,
                0,
                None,
                subprocess.PIPE,
                subprocess.DEVNULL,
                self._messages,
                **host.APART_FROM_CTRL_C,
            )
        except OSError as error:
            self._messages.close()
            path.unlink()
            raise RecordingError(f"cannot start {settings.program} for {path}: {error}") from error
        self._pipe = cast(Any, self._process.stdin)
        _live.add(self._process)
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):  # room for a frame, so that it encodes while we step
                fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._watchdog = _Watchdog(self._process, self)

    def write(self, picture: np.ndarray) -> None:
        if picture.shape[0] > self._height or picture.shape[1] > self._width:
            raise UsageError(
                f"a frame of {picture.shape[1]}x{picture.shape[0]} does not fit {self.path}, which "
                f"began at {self._width}x{self._height}. Frames must not grow within an episode"
            )
        rest = np.ascontiguousarray(pad(picture, self._height, self._width)).data.cast("B")
        self._watchdog.writing_since = time.monotonic()
        try:
            while rest:
                rest = rest[self._pipe.write(rest) :]
        except OSError:
            has_stalled = self._watchdog.has_killed
            self.close(
                f"accepted no data for {_STALL_SECONDS:g} s" if has_stalled else "exited early"
            )
        finally:
            self._watchdog.writing_since = None

    def close(self, trouble: str | None = None) -> None:
        """Wait until the file is finished, and raise if it is not."""
        if self._messages.closed:
            return
        with self._messages:
            self._watchdog.stop()
            self._pipe.close()
            try:
                status = self._process.wait(_STALL_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
                status = self._process.wait()
                trouble = f"did not finish in {_STALL_SECONDS:g} s"
            is_empty = not self.path.exists() or not self.path.stat().st_size
            if status or trouble or is_empty:
                self._messages.seek(max(0, self._messages.seek(0, os.SEEK_END) - 2000))
                said = self._messages.read().decode(errors="replace").strip()
                if is_empty:
                    self.path.unlink(missing_ok=True)
                raise RecordingError(
                    f"ffmpeg {trouble or 'failed'} (status {status}) while writing {self.path}"
                    + (f":\n{said}" if said else "")
                )


def expect_filmable(picture: np.ndarray) -> None:
    if max(picture.shape) > _LONGEST_SIDE:
        raise UsageError(
            f"the video would be {picture.shape[1]}x{picture.shape[0]}, and the limit is "
            f"{_LONGEST_SIDE} a side. Record fewer rows, or lower scale"
        )


_live: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()


def _disown_all() -> None:
    for process in _live:  # a forked child's copy of the pipe would keep ffmpeg waiting for more
        cast(Any, process.stdin).close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
