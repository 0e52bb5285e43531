"""The Gymnasium wrappers that ``make`` puts on each row, and how a recording keeps them."""

from __future__ import annotations

import ast
import contextlib
import difflib
import functools
import importlib.util
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from batchenv.core.env import Env
from batchenv.errors import UsageError
from batchenv.system.import_paths import find_func
from batchenv.system.plain_pickle import is_plain

GymWrapper = Callable[[Any], Any]
_HARMLESS_PACKAGES = ("gymnasium.wrappers.", "minigrid.wrappers:")
_WITH_SIDE_EFFECTS = ("RecordVideo", "HumanRendering")


def find_wrapper(text: str) -> GymWrapper:
    """From ``"module:name"``, or the name of a wrapper of Gymnasium, MiniGrid or batchenv.

    Arguments may follow, as in ``"FrameStackObservation(stack_size=4)"``.
    """
    name, bracket, rest = text.partition("(")
    try:
        call: Any = ast.parse(f"f({rest}" if bracket else "f()", mode="eval").body
        args = [ast.literal_eval(node) for node in call.args]
        kwargs = {item.arg: ast.literal_eval(item.value) for item in call.keywords}
        function = find_func(name) if ":" in name else _wrapper_called(name)
    except (SyntaxError, ValueError, AttributeError, ImportError) as error:
        raise UsageError(
            f"cannot read the wrapper {text!r} ({error}); write one like 'module:Name(size=4)'"
        ) from error
    return functools.partial(_wrap, function, args, kwargs) if bracket else function


def _wrapper_called(name: str) -> Any:
    known: list[str] = []
    for package in ("gymnasium", "minigrid", "batchenv"):
        if importlib.util.find_spec(package) is not None:
            module = importlib.import_module(f"{package}.wrappers")
            if hasattr(module, name):
                return getattr(module, name)
            known += dir(module)
    near = difflib.get_close_matches(name, known, 1)
    hint = f"did you mean {near[0]}?" if near else "name your own as module:Name"
    raise UsageError(f"Gymnasium, MiniGrid and batchenv have no wrapper {name!r}; {hint}")


def _wrap(function: Any, args: Sequence[Any], kwargs: dict[str, Any], env: Any) -> Any:
    return function(env, *args, **kwargs)


def _taken_apart(wrapper: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The function or class, and the arguments that follow the env."""
    if isinstance(wrapper, functools.partial) and wrapper.func is _wrap:
        return wrapper.args  # type: ignore[return-value]
    if isinstance(wrapper, functools.partial) and not wrapper.args:
        return wrapper.func, [], wrapper.keywords
    return wrapper, [], {}


def is_for_batches(wrapper: Any) -> bool:
    function = _taken_apart(wrapper)[0]
    return isinstance(function, type) and issubclass(function, Env)


def read_wrappers(wrappers: Any) -> list[GymWrapper]:
    if not isinstance(wrappers, list | tuple):
        raise UsageError(f"wrappers must be a list of Gymnasium wrappers; got {wrappers!r:.100}")
    found = [find_wrapper(each) if isinstance(each, str) else each for each in wrappers]
    for wrapper in found:
        if is_for_batches(wrapper):
            raise UsageError(
                f"wrappers= takes Gymnasium wrappers, and {wrapper!r:.100} is a batchenv wrapper. "
                "Put it around the env that make returns"
            )
        if not callable(wrapper):
            raise UsageError(
                f"each of wrappers must take a Gymnasium env and return one; got {wrapper!r:.100}. "
                "Pass its options with functools.partial"
            )
    return found


# The keyword by which `make_wrapped` gets its wrappers. No env can have an argument of this name.
WRAPPERS = "the wrappers"


def make_wrapped(make: Callable[..., Any], /, **kwargs: Any) -> Any:
    wrappers: Sequence[GymWrapper] = kwargs.pop(WRAPPERS)
    env = make(**kwargs)
    with contextlib.ExitStack() as stack:
        stack.callback(env.close)
        for wrapper in wrappers:
            env = wrapper(env)
        stack.pop_all()
    return env


def describe(wrapper: GymWrapper) -> dict[str, Any]:
    """As plain data: by its name if it has one, or else as a pickle, or else as text."""
    function, args, kwargs = _taken_apart(wrapper)
    with contextlib.suppress(Exception):
        path = f"{function.__module__}:{function.__qualname__}"
        is_named = not path.startswith("__main__:") and find_func(path) is function
        if is_named and is_plain([args, kwargs]):
            return {"name": path, "args": list(args), "kwargs": dict(kwargs)}
    try:
        return {"name": repr(wrapper), "pickle": cloudpickle.dumps(wrapper)}
    except Exception:
        return {"name": repr(wrapper)}


def why_not_rebuilt(described: dict[str, Any], trusted: bool) -> str | None:
    name = described["name"]
    if "args" not in described and "pickle" not in described:
        return f"was under the wrapper {name}, which could not be kept"
    is_harmless = (
        "pickle" not in described
        and name.startswith(_HARMLESS_PACKAGES)
        and name.partition(":")[2].isidentifier()
        and not name.endswith(_WITH_SIDE_EFFECTS)
        and _is_wrapper_class(name)
    )
    if not (trusted or is_harmless):
        return f"was under the wrapper {name}, which is code. If you trust it, pass --trusted"
    return None


def _is_wrapper_class(path: str) -> bool:
    try:
        return issubclass(find_func(path), find_func("gymnasium:Wrapper"))  # type: ignore[arg-type]
    except (ImportError, TypeError, UsageError):
        return False


def rebuild(described: dict[str, Any]) -> GymWrapper:
    if "pickle" in described:
        return pickle.loads(described["pickle"])  # type: ignore[no-any-return]
    function = find_func(described["name"])
    return functools.partial(_wrap, function, described["args"], described["kwargs"])
