"""Spaces as compiled code sees them: nested groups of arrays of numbers."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchenv.errors import UsageError
from batchenv.system.extras import require
from batchenv.types import (
    DictType,
    Discrete,
    ObjectType,
    TensorType,
    TupleType,
    ValType,
)


class Text(ObjectType):
    """An observation that is one of ``texts``. ``write_ob`` gives its number in that list.

    >>> Text(["go left", "go right"]).texts[1]
    'go right'
    """

    def __init__(self, texts: Sequence[str]) -> None:
        if isinstance(texts, str) or not texts or not all(isinstance(t, str) for t in texts):
            raise UsageError(f"texts must be a list of strings; got {texts!r:.80}")
        super().__init__(kind=str)
        self.texts = np.array(list(texts), object)
        if importlib.util.find_spec("gymnasium"):  # whose adapters need a space of its own
            self.space = require("gymnasium", "a text's space").spaces.Text(
                max(map(len, texts)), min_length=0, charset=frozenset("".join(texts))
            )


class Slot(NamedTuple):
    """One game's share of one leaf."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Group(NamedTuple):
    """A dict's slots, or a tuple's."""

    is_tuple: bool
    children: tuple[tuple[Any, Slot | Group], ...]  # each with its key


def as_numbers(space: Any, name: str, *, takes_text: bool) -> ValType:
    """``space``, with each text as its number; or an error, if compiled code cannot hold it."""
    if isinstance(space, DictType) and len(space):
        return DictType(
            {k: as_numbers(v, f"{name}[{k!r}]", takes_text=takes_text) for k, v in space.items()}
        )
    if isinstance(space, TupleType) and len(space):
        children = enumerate(space)
        return TupleType(
            *(as_numbers(v, f"{name}[{i}]", takes_text=takes_text) for i, v in children)
        )
    if isinstance(space, Text) and takes_text:
        return TensorType(Discrete(len(space.texts), "uint32"), ())
    if isinstance(space, TensorType) and space.eltype.dtype_name != "float16":
        return space
    also = " or a native.Text," if takes_text else ""
    raise UsageError(
        f"{name} must be a TensorType, not of float16,{also} or a DictType or TupleType that has "
        f"some of those; got {space!r}"
    )


def slots_of(space: Any, agents: int) -> Slot | Group:
    """For a space of numbers. With several agents, each leaf has a first axis for them."""
    if isinstance(space, TensorType):
        return Slot(space.eltype.dtype_name, (agents, *space.shape) if agents > 1 else space.shape)
    is_tuple = isinstance(space, TupleType)
    children = enumerate(space) if is_tuple else space.items()
    return Group(is_tuple, tuple((key, slots_of(child, agents)) for key, child in children))


def each_slot(slots: Slot | Group) -> Iterator[Slot]:
    """In the order of a ``Layout``'s leaves."""
    if isinstance(slots, Slot):
        yield slots
    else:
        for _, child in slots.children:
            yield from each_slot(child)
