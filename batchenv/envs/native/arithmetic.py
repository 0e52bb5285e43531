"""Gives a function in plain Python the arithmetic that it has when Numba compiles it.

The two differ in ways that change results. Numba widens small integers, and a float32 beside any
other number; it multiplies out ``x ** 2``, where Python's ``pow`` may round otherwise; and it
divides by zero without raising. So each operator is rewritten as a call, on the same line.
"""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import numpy as np

_OPERATE = "_compiled_arithmetic_"
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.MatMult: operator.matmul,
    ast.Invert: operator.invert,
}
_BY_NAME = {kind.__name__: function for kind, function in _OPERATORS.items()}
_LOGICAL = ("BitAnd", "BitOr", "BitXor", "Invert")
_NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)


def _common_type(name: str, values: tuple[Any, ...]) -> Any:
    dtypes = [np.asarray(value).dtype for value in values]
    kinds = {dtype.kind for dtype in dtypes}
    if "f" in kinds:
        return np.result_type(*dtypes).type
    if kinds == {"b"} and name in _LOGICAL:
        return np.bool_
    if name.endswith("Shift"):
        kinds = {dtypes[0].kind}
    return np.uint64 if "u" in kinds and "i" not in kinds else np.int64


def _operate(name: str, *values: Any) -> Any:
    if name == "Compare":  # NumPy would narrow the other side to a float32
        return float(values[0]) if type(values[0]) is np.float32 else values[0]
    if not all(isinstance(value, _NUMBERS) for value in values):
        # NumPy would narrow a Python number to the dtype of an array beside it.
        has_array = any(isinstance(value, np.ndarray) for value in values)
        is_wide = [has_array and name != "Pow" and type(x) in (int, float) for x in values]
        widened = [np.array([x]) if wide else x for x, wide in zip(values, is_wide, strict=True)]
        return _BY_NAME[name](*widened)
    if name == "Pow" and isinstance(values[1], int | np.integer) and values[1] >= 0:
        return _power(*values)
    kind = _common_type(name, values)
    return _BY_NAME[name](*(np.asarray(value).astype(kind)[()] for value in values))


def _power(base: Any, exponent: int) -> Any:
    kind = type(base) if type(base) is np.float32 else _common_type("Pow", (base, 1))
    base, result = kind(base), kind(1)
    while exponent:
        if exponent & 1:
            result *= base
        exponent >>= 1
        base *= base
    return result


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(_OPERATE, ast.Load()), [ast.Constant(name), *arguments], [])


class _Rewriter(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(_call(type(node.op).__name__, node.left, node.right), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Invert):
            return node
        return ast.copy_location(_call("Invert", node.operand), node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left = _call("Compare", node.left)
        node.comparators = [_call("Compare", item) for item in node.comparators]
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        """``a[i] += b`` becomes ``key = i; a[key] = a[key] + b``, with ``i`` worked out once."""
        self.generic_visit(node)
        target, before = node.target, []
        if isinstance(target, ast.Subscript):
            index = ast.Subscript(ast.Name("_index_", ast.Load()), target.slice, ast.Load())
            before.append(ast.Assign([ast.Name("_key_", ast.Store())], index))
            target.slice = ast.Name("_key_", ast.Load())
        current = type(target)(**{**dict(ast.iter_fields(target)), "ctx": ast.Load()})
        value = _call(type(node.op).__name__, current, node.value)
        if isinstance(target, ast.Name):
            value = _call("InPlace", ast.Name(target.id, ast.Load()), value)
        return [ast.copy_location(line, node) for line in (*before, ast.Assign([target], value))]


def _operate_in_place(name: str, *values: Any) -> Any:
    """``_operate``; and the end of ``x += y``, which changes an array ``x`` where it is."""
    if name != "InPlace":
        return _operate(name, *values)
    old, new = values
    if not isinstance(old, np.ndarray):
        return new
    old[...] = new
    return old


def with_compiled_arithmetic(function: FunctionType, scope: dict[str, Any]) -> CodeType:
    """The code of ``function``, rewritten to run in ``scope``. Without its source, it is left."""
    code = function.__code__
    definition = _definition(function)
    # The drawing functions work on so many pixels that they avoid the differences instead.
    if definition is None or function.__module__ == "batchenv.envs.native.draw":
        return code
    scope.update({_OPERATE: _operate_in_place, "_index_": np.s_})
    definition.decorator_list = []
    # Inside a function that has its free variables, so that it finds them in the same cells.
    outer: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    outer.body[0].body = [_Rewriter().visit(definition)]
    if code.co_name not in code.co_freevars:
        outer.body[0].body.insert(0, ast.Global([code.co_name]))
    compiled = compile(ast.fix_missing_locations(outer), code.co_filename, "exec")
    for name in ("outer", code.co_name):
        compiled = next(c for c in compiled.co_consts if getattr(c, "co_name", None) == name)
    return compiled if compiled.co_freevars == code.co_freevars else code


def _definition(function: FunctionType) -> ast.FunctionDef | None:
    try:
        lines, first = inspect.getsourcelines(function.__code__)
        is_nested = lines[0][0].isspace()
        tree: Any = ast.parse("if True:\n" * is_nested + "".join(lines))
    except (OSError, SyntaxError):
        return None
    ast.increment_lineno(tree, first - 1 - is_nested)
    node = tree.body[0].body[0] if is_nested else tree.body[0]
    is_found = isinstance(node, ast.FunctionDef) and node.name == function.__code__.co_name
    return node if is_found else None
