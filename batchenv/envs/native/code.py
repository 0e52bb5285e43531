"""Gets an env's loop as machine code, which is compiled only if it has not been before."""

from __future__ import annotations

import functools
import hashlib
import importlib
from pathlib import Path
from typing import Any

from batchenv.envs.native.blueprint import Blueprint
from batchenv.envs.native.fingerprint import Fingerprint
from batchenv.system import machine_code


def get_code(blueprint: Blueprint, kind: str) -> machine_code.Code:
    """An env's loop: ``"step"``; ``"fixed"``, which is that with the parameters' defaults as
    constants; or ``"frame"``."""
    defaults = tuple(param.default for param in blueprint.params.values())
    fingerprint = Fingerprint(
        [
            *(blueprint.functions[key] for key in blueprint.keys_for(kind)),
            (kind, _own_source(), str(blueprint.record), blueprint.frame_shape, blueprint.is_exact),
            (blueprint.agents, repr((blueprint.ob, blueprint.ac, blueprint.info))),
            (blueprint.action_bounds(), tuple(blueprint.params)),
            defaults if kind == "fixed" else (),
        ]
    )

    def compile() -> Any:
        return importlib.import_module(f"{__package__}.compiler").compile_loop(blueprint, kind)

    return machine_code.get(blueprint.name, fingerprint.digest, compile)


@functools.cache
def _own_source() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()
