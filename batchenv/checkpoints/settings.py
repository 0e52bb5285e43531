"""Compares the arguments of a saved env with those of a live one, by value.

A description of a value is plain data that is the same in any process, and under any version of
NumPy. So ``9.8`` is described like ``np.float64(9.8)``, and the order of a set does not matter.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import numbers
import os
import re
import sys
import types
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from batchenv.checkpoints.kinds import ATOMS, GENERATORS, attributes_of, is_space, is_transparent
from batchenv.core.saved import StateError

# A text; a list of descriptions; or for an object, a dict with a description of each attribute.
Description: TypeAlias = Any
# By name: a description of the value, the value in words, and whether the other side may lack it.
Settings: TypeAlias = dict[str, tuple[Description, str, bool]]

_MAX_ITEMS = 100  # a longer list is described by a digest
_MAX_DEPTH = 20
_MAX_HASHED_BYTES = 1 << 26  # of a larger array, evenly spaced items of this size are read


def describe(value: Any, skip: Collection[int] = (), with_generators: bool = True) -> Description:
    """Describe ``value``. The objects whose ids are in ``skip`` all get the same description."""
    return _Describer(skip, with_generators)(value)


class _Describer:
    def __init__(self, skip: Collection[int], with_generators: bool) -> None:
        self._skip = skip
        self._with_generators = with_generators
        self._within: list[int] = []

    def __call__(self, value: Any) -> Description:
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            value = value.item()
        if type(value) in (float, bool) and float(value).is_integer():
            value = int(value)
        if type(value) in ATOMS:
            return _shortened(repr(value))
        if id(value) in self._skip or id(value) in self._within or len(self._within) > _MAX_DEPTH:
            return "..."
        self._within.append(id(value))
        try:
            return self._describe_object(value)
        finally:
            self._within.pop()

    def _describe_object(self, value: Any) -> Description:
        if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):  # a tensor
            value = value.detach().cpu().numpy()
        if isinstance(value, GENERATORS) and not self._with_generators:
            return "a generator"
        if isinstance(value, np.ndarray):
            return self._describe_array(value)
        if isinstance(value, list | tuple):
            return self._describe_items(value)
        if isinstance(value, Mapping):
            items = [[self(key), self(item)] for key, item in value.items()]
            return _collapsed(sorted(items, key=lambda pair: repr(pair[0])))
        if isinstance(value, set | frozenset):
            return _collapsed(sorted(map(self, value), key=repr))
        if isinstance(value, os.PathLike):
            return self(os.fspath(value))
        if isinstance(value, enum.Enum):
            return self(value.value)
        if isinstance(value, np.dtype) or (
            isinstance(value, type) and issubclass(value, np.generic)
        ):
            return np.dtype(value).name
        if isinstance(value, functools.partial):
            return self([value.func, value.args, value.keywords])
        if isinstance(value, types.FunctionType):
            return self._describe_function(value)
        if isinstance(value, type | np.ufunc | types.ModuleType) or inspect.isroutine(value):
            return getattr(value, "__name__", "")
        if callable(value) and hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):
            return self(value.__wrapped__)
        if is_transparent(type(value)):
            attributes = attributes_of(value)
            if is_space(value):  # its generator is state, and it notes texts as they are needed
                attributes = {k: v for k, v in attributes.items() if not re.search("rand|repr", k)}
            return {"class": type(value).__name__, **{k: self(v) for k, v in attributes.items()}}
        try:
            _, *parts = value.__reduce_ex__(2)
            contents = [
                list(x) if hasattr(x, "__next__") and i > 1 else x for i, x in enumerate(parts)
            ]
        except Exception:
            contents = []
        return [type(value).__name__, self(contents)]

    def _describe_array(self, array: np.ndarray) -> Description:
        if array.dtype.hasobject:
            return self(array.tolist())
        sample = array.flat[:: array.nbytes // _MAX_HASHED_BYTES + 1]
        return f"{array.dtype} {array.shape} {hashlib.sha1(sample.tobytes()).hexdigest()}"

    def _describe_items(self, items: Any) -> Description:
        if len(items) > _MAX_ITEMS and all(isinstance(item, numbers.Real) for item in items):
            return self._describe_array(np.array(items, float))  # which is many times quicker
        return _collapsed([self(item) for item in items])

    def _describe_function(self, function: types.FunctionType) -> Description:
        """A function is known by its name and by the numbers that it was given. A lambda has no
        name, so its code counts too, wherever the version of Python is the same."""
        cells = [cell for cell in function.__closure__ or () if id(cell) not in self._skip]
        given = [*(function.__defaults__ or ()), *map(_content_of, cells)]
        description = {
            "function": function.__name__,
            "numbers": self([x for x in given if isinstance(x, numbers.Real)]),
        }
        if function.__name__ == "<lambda>":
            code = function.__code__
            constants = [x for x in code.co_consts if not isinstance(x, types.CodeType)]
            description[f"code for Python {sys.version_info[:2]}"] = self(
                [code.co_code, constants, code.co_names]
            )
        return description


def _content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _shortened(text: str) -> str:
    return text if len(text) < _MAX_ITEMS else hashlib.sha1(text.encode()).hexdigest()


def _collapsed(items: list[Description]) -> Description:
    return items if len(items) <= _MAX_ITEMS else _shortened(repr(items))


def are_alike(a: Description, b: Description) -> bool:
    """Compare two descriptions. An attribute that only one of two objects has does not count."""
    if a == b:
        return True
    if type(a) is dict and type(b) is dict:
        return all(are_alike(a[key], b[key]) for key in a.keys() & b.keys())
    if type(a) is list and type(b) is list:
        return len(a) == len(b) and all(map(are_alike, a, b))
    return False


def settings_of(
    values: Mapping[str, Any], optional: Collection[str] = (), skip: Collection[int] = ()
) -> Settings:
    """Describe each of ``values``. The other side may lack the names in ``optional``."""
    return {
        name: (describe(value, skip), _in_words(value), name in optional)
        for name, value in values.items()
    }


def arguments_of(kind: type, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return all the arguments of a constructor, and the names of those at their defaults.

    How an env is drawn is no part of its state, so ``render_mode`` is left out.
    """
    defaults = _defaults_of(kind)
    values = {name: x for name, x in {**defaults, **given}.items() if name != "render_mode"}
    at_default = [
        name
        for name, default in defaults.items()
        if name not in given or describe(given[name]) == describe(default)
    ]
    return values, at_default


@functools.cache
def _defaults_of(kind: type) -> dict[str, Any]:
    try:
        parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    except (TypeError, ValueError):
        return {}
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _in_words(value: Any) -> str:
    text = re.sub(r"\s+", " ", re.sub(r" at 0x\w+", "", repr(value)))
    return text if len(text) <= 60 else f"{text[:57]}..."


def expect_same_settings(name: str, saved: Settings, own: Settings) -> None:
    """Refuse the state of the layer ``name`` if it was made with other arguments."""
    if saved == own:
        return
    for key in sorted(saved.keys() | own.keys()):
        present = [side[key] for side in (saved, own) if key in side]
        if len(present) == 2 and are_alike(present[0][0], present[1][0]):
            continue
        if len(present) == 1 and present[0][2]:
            continue
        was, now = (
            f"{key}={side[key][1]}" if key in side else f"no {key}" for side in (saved, own)
        )
        now = f"another {key}" if now == was else now
        raise StateError(
            f"the state was saved from {name} with {was}, and this one has {now}; make the env as "
            "it was made when the state was saved"
        )
