"""Writes docs/api.md from the docstrings, and tests/fixtures/surface.txt, which pins the public
names, signatures, flags and routes. Tests fail while either is out of date."""

import argparse
import dataclasses
import enum
import functools
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium

from batchenv import cli
from batchenv.core.events import Event
from batchenv.service.http.routes import ROUTES

ROOT = Path(__file__).parent.parent
PAGE, SURFACE = ROOT / "docs/api.md", ROOT / "tests/fixtures/surface.txt"
MODULES = (
    *("", ".wrappers", ".types", ".types_np", ".types_th", ".testing"),
    *(".native", ".native.draw", ".libenv", ".computer", ".remote", ".profile", ".interop.gym3"),
    *(".gym_envs", ".twins"),
)
# What the guides name, but a class does not show: attributes of its objects, and methods for its
# subclasses to define. `tests/test_package.py` looks for each on a real object.
ATTRIBUTES = {
    "batchenv.BatchEnvError": {"rows": "tuple[int, ...]"},
    "batchenv.ConcatEnv": {"envs": "list[Env]"},
    "batchenv.Dataset": {"damaged": "list[str]"},
    "batchenv.Env": {
        "_release": "Callable[[], None]",
        "ac_space": "ValType",
        "num": "int",
        "ob_space": "ValType",
    },
    "batchenv.Jump": {"after_failure": "bool", "first": "ndarray", "mask": "ndarray", "ob": "Any"},
    "batchenv.Monitor": {"directory": "str"},
    "batchenv.PoolEnv": {"parts": "list[Env]", "parts[0].rows": "range"},
    "batchenv.Reset": {
        "after_failure": "bool",
        "is_restart": "bool",
        "mask": "ndarray",
        "ob": "Any",
        "options": "list[dict | None]",
        "seeds": "list[int | None]",
    },
    "batchenv.Step": {
        "ac": "Any",
        "all_moved": "bool",
        "ended": "ndarray",
        "moved": "ndarray",
        "ob": "Any",
        "rew": "ndarray",
    },
    "batchenv.VideoRecorderWrapper": {"videopath": "str | None"},
    "batchenv.VNCEnv": {"addresses": "list[str]", "password": "str"},
    "batchenv.Wrapper": {"env": "Env"},
    "batchenv.check_env": {"error.problems[0].kind": "str", "error.problems[0].message": "str"},
    "batchenv.load_trajectories": {"damaged": "dict[Path, str]", "paths": "list[Path]"},
}


def _public() -> Iterator[tuple[str, Any, list[tuple[str, Any]]]]:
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


def _type(annotation: Any) -> Any:
    """As it is written in the source, without the names of modules."""
    if annotation is inspect.Parameter.empty:
        return annotation
    text = getattr(annotation, "__forward_arg__", annotation)
    text = text if isinstance(text, str) else inspect.formatannotation(text)
    return _Written(re.sub(r"\b(\w+\.)+(?=\w)", "", text))


def _signature(thing: Any, is_typed: bool = False) -> str:
    """The same on every Python. The pin has no types, which may change without a break."""
    is_class = inspect.isclass(thing)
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
        annotation = _type(parameter.annotation) if is_typed else parameter.empty
        if name != "self":
            parameters.append(parameter.replace(annotation=annotation, default=default))
    result = _type(signature.return_annotation) if is_typed and not is_class else signature.empty
    return str(inspect.Signature(parameters, return_annotation=result))


@functools.cache
def _public_ids() -> set[int]:
    return {id(value) for _, _, values in _public() for _, value in values}


def _members(thing: Any) -> Iterator[tuple[str, Any]]:
    """What a class and its private bases add to the public class that they derive from."""
    public = _public_ids()
    if not inspect.isclass(thing):
        return
    inherited = {name for base in thing.__mro__[1:] if id(base) in public for name in dir(base)}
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
    for title, _, values in _public():
        for name, value in values:
            lines.append(f"{title}.{name}{_signature(value)}")
            lines += [f"    .{name}{_signature(member)}" for name, member in _members(value)]
            lines += [f"    .{name}" for name in ATTRIBUTES.get(f"{title}.{name}", ())]
    lines += [f"gymnasium.make('batchenv.gym_envs:{id}')" for id in _registered_ids()]
    lines += _flags(cli._parser())
    lines += sorted(
        f"{route.method} {route.path} {' '.join(route.body)}".strip() for route in ROUTES
    )
    return "\n".join(lines) + "\n"


def _own_doc(thing: Any) -> str:
    is_described = isinstance(thing, property) or (callable(thing) and _is_ours(thing))
    described = type(thing) if isinstance(thing, enum.Enum) else thing if is_described else None
    return inspect.cleandoc(described.__doc__ or "") if described else ""


def _markdown(doc: str) -> str:
    blocks = []
    for block in re.split(r"\n\n(?=\S)", doc):
        if block.startswith(">>>"):
            blocks.append(f"```pycon\n{block}\n```")
        elif block.startswith("Args:"):
            items = re.sub(r"^    (\w[\w, ]*):", r"- ``\1``:", block.partition("\n")[2], flags=re.M)
            blocks.append(re.sub(r"^ +", "  ", items, flags=re.M).replace("``", "`"))
        else:
            blocks.append(block.replace("``", "`"))
    return "\n\n".join(blocks)


def _attribute_types(name: str, thing: Any) -> dict[str, Any]:
    """The types of its fields and properties, and of the attributes that are listed above."""
    is_record = dataclasses.is_dataclass(thing) or hasattr(thing, "_fields")
    found = dict(inspect.get_annotations(thing)) if is_record and inspect.isclass(thing) else {}
    for key, member in _members(thing):
        getter = getattr(member, "fget", None) or getattr(member, "func", None)
        if getter is not None:
            found[key] = inspect.get_annotations(getter).get("return", "Any")
    found |= ATTRIBUTES.get(name, {})
    return {key: _type(kind) for key, kind in found.items() if not key.startswith("_")}


def _member_lines(name: str, thing: Any) -> Iterator[str]:
    types, members = _attribute_types(name, thing), dict(_members(thing))
    for key in [*types, *(key for key in members if key not in types)]:
        member = members.get(key)
        shown = f"{key}: {types[key]}" if key in types else key + _signature(member, True)
        yield f"- `{shown}` {' '.join(_own_doc(member).split())}".strip().replace("``", "`")


def page() -> str:
    blocks = [
        "# API reference",
        "Made from the docstrings by `python scripts/reference.py`. What is listed here, in "
        "[the command](cli.md) and in [the routes](http.md) is kept working from release to "
        "release, and so is each attribute that a guide names. Every other name is private.",
    ]
    places: dict[int, str] = {}
    for title, module, values in _public():
        blocks += [f"## {title}", _markdown(inspect.getdoc(module) or "")]
        for name, value in values:
            blocks.append(f"### {name}")
            if id(value) in places:
                blocks.append(f"The same as `{places[id(value)]}`.")
                continue
            places[id(value)] = f"{title}.{name}"
            blocks += [f"`{name}{_signature(value, True)}`", _markdown(_own_doc(value))]
            blocks.append("\n".join(_member_lines(f"{title}.{name}", value)))
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
    SURFACE.write_text(surface())
