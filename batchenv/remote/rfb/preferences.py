"""Turns ``vnc_kwargs`` into the list of encodings that a client asks for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchenv.errors import UsageError, whole_number
from batchenv.remote.rfb import wire

_ENCODINGS = {"raw": wire.RAW, "zlib": wire.ZLIB, "zrle": wire.ZRLE, "tight": wire.TIGHT}
_LEVELS = {
    "compress_level": (-256, 9),
    "fine_quality_level": (-512, 100),
    "subsample_level": (-768, 5),
}
_SWITCHES = {"copy_rect": [wire.COPY_RECT], "continuous": [wire.FENCE, wire.CONTINUOUS]}
_QUALITY = -32


def encodings_for(options: Mapping[str, Any], is_local: bool) -> list[int]:
    if not isinstance(options, Mapping):
        raise UsageError(
            f"vnc_kwargs must be a dict, such as {{'encoding': 'tight'}}; got {options!r}"
        )
    known = ["encoding", *_LEVELS, *_SWITCHES]
    if unknown := [name for name in options if name not in known]:
        raise UsageError(f"vnc_kwargs has no {unknown[0]!r}; it has {', '.join(known)}")
    quality = options.get("fine_quality_level")
    # Over loopback, compressing takes longer than sending.
    name = options.get("encoding") or ("raw" if is_local and quality is None else "tight")
    if name not in _ENCODINGS:
        raise UsageError(f"encoding must be one of {list(_ENCODINGS)}; got {name!r}")
    if quality is not None and name != "tight":
        raise UsageError("fine_quality_level asks for JPEG, which needs the encoding 'tight'")
    encodings = [_ENCODINGS[name], wire.CURSOR, wire.DESKTOP_SIZE]
    # It lets a server cut out areas of one colour, a search that gains nothing with Raw.
    encodings += [] if name == "raw" else [wire.LAST_RECT]
    for switch, codes in _SWITCHES.items():
        encodings += codes if options.get(switch, True) else []
    for level, (base, most) in _LEVELS.items():
        if options.get(level) is not None:
            encodings.append(base + whole_number(level, options[level], 0, most))
    # Some servers know only the coarse levels.
    return encodings if quality is None else [*encodings, _QUALITY + min(quality // 10, 9)]
