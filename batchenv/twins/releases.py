"""Refuses a twin if the real env comes from a release that is older than the twin's rules.

An old release may differ only in a rare case, which the self-check's random steps would miss.
BabyAI's strict levels in MiniGrid 3.1 are an example.
"""

from __future__ import annotations

import functools
import importlib.metadata
import re
import sys

# By the package that defines a base class of the env: the oldest release of each package it needs.
_OLDEST = {
    "gymnasium": {"gymnasium": "1.1"},
    "minigrid": {"minigrid": "3.3"},
    "shimmy": {"shimmy": "2.0", "dm_control": "1.0.50"},
}


def why_too_old(module: str) -> str | None:
    """Return the reason, if the envs of ``module`` come from a release that no twin follows."""
    for package, oldest in _OLDEST.get(module.partition(".")[0], {}).items():
        needs = f"its twin needs {package} {oldest} or newer"
        installed = _version_of(package)
        if installed is None:
            return f"{needs}, and the release in use is unknown. Install {package} with pip"
        if _numbers(installed) < _numbers(oldest):
            needs_python = package == "minigrid" and sys.version_info < (3, 11)
            fix = "That needs Python 3.11" if needs_python else f"Run `pip install -U {package}`"
            return f"{needs}, but {installed} is installed. {fix}"
    return None


@functools.cache
def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", version)]
