"""Refuses a twin if the real env comes from a release that is older than the twin's rules.

An old release may differ only in a rare case, which the self-check's random steps would miss.
BabyAI's strict levels in MiniGrid 3.1 are an example.
"""

from __future__ import annotations

import functools
import importlib.metadata
import re

from batchenv.twins.real_envs import RealEnvs

# By the package that defines a base class of the env: the oldest release of each package it needs.
_OLDEST = {
    "gymnasium": {"gymnasium": "1.1"},
    "minigrid": {"minigrid": "3.3"},
    "shimmy": {"shimmy": "2.0", "dm_control": "1.0.50"},
}


def expect_recent_releases(real: RealEnvs) -> None:
    """Raise ``NoTwinError`` if a package that defines ``real`` is too old."""
    for base in type(real.core).__mro__:
        for package, oldest in _OLDEST.get(base.__module__.partition(".")[0], {}).items():
            installed = _version_of(package)
            if _numbers(installed) < _numbers(oldest):
                raise real.refusal(
                    f"its twin follows {package} {oldest} or newer, but {installed} is installed: "
                    f"run `pip install -U {package}`"
                )


@functools.cache
def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # it is imported from a checkout
        return "an unknown release"


def _numbers(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", version)]
