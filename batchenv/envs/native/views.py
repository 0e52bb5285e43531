"""How compiled functions see one game's share of the leaves: arrays whose shapes are constants,
and a Numba type for groups of them, whose members are read and written where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import ir as numba_ir
from numba.core.errors import TypingError
from numba.core.imputils import (
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
)
from numba.core.rewrites import Rewrite, register_rewrite
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer, infer_getattr
from numba.extending import models, register_model

from batchenv.envs.native.slots import Group, Slot, each_slot

WORD = ir.IntType(64)


class GroupType(types.Type):  # type: ignore[misc]
    """Its value is the address of each of its slots."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.children = dict(group.children)
        super().__init__(f"Fields({', '.join(map(str, self.children))})")

    @property
    def key(self) -> Group:
        return self.group

    def member(self, key: Any) -> Any:
        if key not in self.children:
            raise TypingError(f"{key!r} is not declared; there are {list(self.children)}")
        return member_type(self.children[key])


@register_model(GroupType)
class _GroupModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: GroupType) -> None:
        members = [(f"slot{i}", types.voidptr) for i, _ in enumerate(each_slot(kind.group))]
        super().__init__(manager, kind, members)


def member_type(slots: Slot | Group) -> Any:
    """A slot with no axes is a number."""
    if isinstance(slots, Group):
        return GroupType(slots)
    number = numba.from_dtype(np.dtype(slots.dtype))
    return types.Array(number, len(slots.shape), "C") if slots.shape else number


def member(context: Any, builder: Any, slots: Slot | Group, addresses: Iterator[Any]) -> Any:
    """A value of the ``member_type``, which takes its share of ``addresses``."""
    kind = member_type(slots)
    if isinstance(slots, Group):
        value = context.get_constant_undef(kind)
        for index, _ in enumerate(each_slot(slots)):
            value = builder.insert_value(value, next(addresses), index)
        return value
    if not slots.shape:
        return context.unpack_value(builder, kind, typed(context, builder, next(addresses), kind))
    array = context.make_array(kind)(context, builder)
    size = np.dtype(slots.dtype).itemsize
    strides = [size * math.prod(slots.shape[axis + 1 :]) for axis in range(len(slots.shape))]
    context.populate_array(
        array,
        data=builder.bitcast(next(addresses), array.data.type),
        shape=[WORD(length) for length in slots.shape],
        strides=[WORD(stride) for stride in strides],
        itemsize=size,
        meminfo=None,
    )
    return array._getvalue()


def typed(context: Any, builder: Any, address: Any, kind: Any) -> Any:
    """``address`` as a pointer to a number of the type ``kind``."""
    return builder.bitcast(address, context.get_data_type(kind).as_pointer())


def action_type(slots: Slot | Group) -> Any:
    """An action's tuples are real ones, so that they can be unpacked."""
    if isinstance(slots, Group) and slots.is_tuple:
        return types.BaseTuple.from_types([action_type(child) for _, child in slots.children])
    return member_type(slots)


def action(context: Any, builder: Any, slots: Slot | Group, addresses: Iterator[Any]) -> Any:
    if isinstance(slots, Group) and slots.is_tuple:
        values = [action(context, builder, child, addresses) for _, child in slots.children]
        return context.make_tuple(builder, action_type(slots), values)
    return member(context, builder, slots, addresses)


def _addresses_of(builder: Any, kind: GroupType, value: Any, key: Any) -> Iterator[Any]:
    """From that of the child ``key`` on."""
    start = 0
    for name, child in kind.group.children:
        if name == key:
            break
        start += len(list(each_slot(child)))
    return (builder.extract_value(value, index) for index in range(start, len(value.type)))


@lower_getattr_generic(GroupType)  # type: ignore[untyped-decorator]
def _get(context: Any, builder: Any, kind: GroupType, value: Any, key: Any) -> Any:
    return member(context, builder, kind.children[key], _addresses_of(builder, kind, value, key))


def _copy(target: Any, source: Any) -> None:
    if target.shape != source.shape:
        raise ValueError("an array can be assigned only to a field of its shape")
    for index in range(target.size):
        target.flat[index] = source.flat[index]


def _set(
    context: Any, builder: Any, kind: Any, group: Any, key: Any, value: Any, given: Any
) -> None:
    wanted = kind.member(key)
    if isinstance(wanted, types.Array):
        target = _get(context, builder, kind, group, key)
        context.compile_internal(builder, _copy, types.none(wanted, given), (target, value))
    else:
        address = typed(context, builder, next(_addresses_of(builder, kind, group, key)), wanted)
        context.pack_value(builder, wanted, context.cast(builder, value, given, wanted), address)


@infer_getattr
class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = GroupType

    def generic_resolve(self, kind: GroupType, key: str) -> Any:
        return kind.member(key)


@lower_setattr_generic(GroupType)  # type: ignore[untyped-decorator]
def _set_attribute(context: Any, builder: Any, signature: Any, args: Any, key: str) -> None:
    _set(context, builder, signature.args[0], args[0], key, args[1], signature.args[1])


@infer
class _GetItem(AbstractTemplate):  # type: ignore[misc]
    key = "static_getitem"

    def generic(self, args: Any, keywords: Any) -> Any:
        if isinstance(args[0], GroupType):
            return args[0].member(args[1])(*args)
        return None


@lower_builtin("static_getitem", GroupType, types.Literal)  # type: ignore[untyped-decorator]
def _get_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return _get(context, builder, signature.args[0], *args)


@infer
class _SetItem(AbstractTemplate):  # type: ignore[misc]
    key = "static_setitem"

    def generic(self, args: Any, keywords: Any) -> Any:
        if not isinstance(args[0], GroupType):
            return None
        return types.none(args[0], types.literal(args[1]), args[0].member(args[1]))


@lower_builtin("static_setitem", GroupType, types.Literal, types.Any)  # type: ignore[untyped-decorator]
def _set_item(context: Any, builder: Any, signature: Any, args: Any) -> None:
    group, key, value = args
    _set(context, builder, signature.args[0], group, key, value, signature.args[2])


@register_rewrite("after-inference")
class _FieldCalledView(Rewrite):  # type: ignore[misc]
    """Numba takes any ``.view`` for NumPy's method, so a field of that name is got as an item."""

    def match(self, function: Any, block: Any, typemap: Any, calltypes: Any) -> bool:
        self._block = block
        self._found = [
            line
            for line in block.find_insts(numba_ir.Assign)
            if getattr(line.value, "op", None) == "getattr"
            and line.value.attr == "view"
            and isinstance(typemap[line.value.value.name], GroupType | types.Record)
        ]
        return bool(self._found)

    def apply(self) -> Any:
        for line in self._found:
            line.value = numba_ir.Expr.static_getitem(line.value.value, "view", None, line.loc)
        return self._block
