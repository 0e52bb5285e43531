"""Writes tests/fixtures/surface.txt, which pins the public names, signatures, flags and routes.

A test fails while that file is out of date.
"""

import argparse
import functools
import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium

from batchenv import cli
from batchenv.core.events import Event
from batchenv.service.http.routes import ROUTES

ROOT = Path(__file__).parent.parent
SURFACE = ROOT / "tests/fixtures/surface.txt"
MODULES = (
    *("", ".wrappers", ".types", ".types_np", ".types_th", ".testing"),
    *(".native", ".native.draw", ".libenv", ".computer", ".remote", ".profile", ".interop.gym3"),
    *(".gym_envs", ".twins"),
)
# What the guides name, but a class does not show: attributes of its objects, and methods for its
# subclasses to define. `tests/test_package.py` looks for each on a real object.
ATTRIBUTES = {
    "batchenv.BatchEnvError": ["rows"],
    "batchenv.ConcatEnv": ["envs"],
    "batchenv.Dataset": ["damaged"],
    "batchenv.Env": ["_release", "ac_space", "num", "ob_space"],
    "batchenv.Jump": ["after_failure", "first", "mask", "ob"],
    "batchenv.Monitor": ["directory"],
    "batchenv.PoolEnv": ["parts", "parts[0].rows"],
    "batchenv.Reset": ["after_failure", "is_restart", "mask", "ob", "options", "seeds"],
    "batchenv.Step": ["ac", "all_moved", "ended", "moved", "ob", "rew"],
    "batchenv.VideoRecorderWrapper": ["videopath"],
    "batchenv.VNCEnv": ["addresses", "password"],
    "batchenv.Wrapper": ["env"],
    "batchenv.check_env": ["error.problems[0].kind", "error.problems[0].message"],
    "batchenv.load_trajectories": ["damaged", "paths"],
}


def public() -> Iterator[tuple[str, Any, list[tuple[str, Any]]]]:
    for name in MODULES:
        module = pkgutil.resolve_name(f"batchenv{name}")
        for lazy in getattr(module, "_LAZY", ()):
            getattr(module, lazy)  # a missing extra must raise, and not drop its names from the pin
        values = [(name, getattr(module, name)) for name in sorted(module.__all__, key=str.lower)]
        yield f"batchenv{name}", module, [pair for pair in values if not inspect.ismodule(pair[1])]


def _is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("batchenv")


class _Written(str):
    def __repr__(self) -> str:
        return str(self)


def _signature(thing: Any) -> str:
    """The same on every Python. The pin has no types, which may change without a break."""
    if inspect.isclass(thing) and issubclass(thing, Event):
        return ""  # users are given these, and make none
    if inspect.isclass(thing) and _is_ours(thing.__init__):
        thing = thing.__init__
    elif not callable(thing) or (inspect.isclass(thing) and not issubclass(thing, tuple)):
        return ""
    parameters = []
    signature = inspect.signature(thing)
    for name, parameter in signature.parameters.items():
        default = parameter.default
        if inspect.isroutine(default) or " at 0x" in repr(default):
            default = _Written(getattr(default, "__qualname__", type(default).__name__))
        if name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


@functools.cache
def _public_ids() -> set[int]:
    return {id(value) for _, _, values in public() for _, value in values}


def members_of(thing: Any) -> Iterator[tuple[str, Any]]:
    """What a class and its private bases add to the public class that they derive from."""
    ids = _public_ids()
    if not inspect.isclass(thing):
        return
    inherited = {name for base in thing.__mro__[1:] if id(base) in ids for name in dir(base)}
    own = {name for base in thing.__mro__ if _is_ours(base) for name in vars(base)}
    for name in sorted(own - inherited):
        if not name.startswith("_"):
            yield name, getattr(thing, name)


def _flags(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _flags(command)
        elif action.dest != "help":
            yield f"{parser.prog} {', '.join(action.option_strings) or action.dest.upper()}"


def _registered_ids() -> list[str]:
    specs = gymnasium.registry.values()
    return sorted(spec.id for spec in specs if "batchenv.gym_envs:" in str(spec.entry_point))


def surface() -> str:
    lines = []
    for title, _, values in public():
        for name, value in values:
            lines.append(f"{title}.{name}{_signature(value)}")
            lines += [f"    .{name}{_signature(member)}" for name, member in members_of(value)]
            lines += [f"    .{name}" for name in ATTRIBUTES.get(f"{title}.{name}", ())]
    lines += [f"gymnasium.make('batchenv.gym_envs:{id}')" for id in _registered_ids()]
    lines += _flags(cli._parser())
    lines += sorted(
        f"{route.method} {route.path} {' '.join(route.body)}".strip() for route in ROUTES
    )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    SURFACE.write_text(surface())
