"""Calls a NumPy function from inside JAX, exactly once each time that execution reaches it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.adapters.jax import ffi
from batchenv.adapters.jax.ctrl_c import CtrlCWatch
from batchenv.core.layout import ActionCheck, Layout, Reals
from batchenv.errors import ClosedError, SpaceError, UsageError
from batchenv.system.extras import require
from batchenv.types import DictType, ObjectType, TupleType, ValType

jax = require("jax", "ToJaxEnv")

# It gets the inputs, and returns a value for each output. It must not keep the arrays.
HostFunction = Callable[[Sequence[np.ndarray]], Sequence[Any]]
Output = tuple[str, tuple[int, ...], Any]  # a name for errors, a shape, and the dtype outside JAX


def wait_for_running_calls() -> None:
    """Wait for JAX's asynchronous work. Its errors are left to whoever reads the results."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()


def _refuse_as_closed(run_id: int) -> None:
    raise ClosedError("this env is closed; make a new one")


class Host:
    """Runs one env's calls from JAX, one at a time, through XLA's FFI or else as callbacks."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._uses_ffi = ffi.is_usable()
        self._ctrl_c = CtrlCWatch()
        self._calls: dict[Any, Callable[..., list[Any]]] = {}
        # Register the handler again, so that it runs before the env's workers and recorders stop.
        atexit.unregister(wait_for_running_calls)
        atexit.register(wait_for_running_calls)

    def call(self, function: HostFunction, inputs: list[Any], outputs: list[Output]) -> list[Any]:
        """Return the outputs as JAX arrays, in the dtypes that JAX's ``x64`` setting allows."""
        given = tuple((value.shape, np.dtype(value.dtype)) for value in inputs)
        wanted = tuple((shape, jax.dtypes.canonicalize_dtype(kind)) for _, shape, kind in outputs)
        key = function, given, wanted
        if key not in self._calls:
            # The names, by position, of the integer outputs that JAX narrows, which may overflow.
            narrowed = {
                place: name
                for place, (name, _, kind) in enumerate(outputs)
                if np.dtype(kind).kind in "iu" and np.dtype(kind) != wanted[place][1]
            }
            self._calls[key] = self._make_call(function, given, wanted, narrowed)
        return self._calls[key](*inputs)

    def release(self) -> None:
        """The env is closed. Compiled code may still make these calls, but they let go of it."""
        for call in self._calls.values():
            if isinstance(call, ffi.ForeignCall):
                call.replace_function(_refuse_as_closed)

    def _make_call(
        self, function: HostFunction, given: Any, wanted: Any, narrowed: dict[int, str]
    ) -> Callable[..., list[Any]]:
        def run(inputs: Sequence[np.ndarray], outputs: list[np.ndarray], run_id: Any) -> None:
            with self.lock:
                self._ctrl_c.check(run_id)
                values = function(inputs)
                for output, value in zip(outputs, values):  # noqa: B905 (which would cost more)
                    output[...] = value
                for place, name in narrowed.items():
                    if (
                        outputs[place].astype(values[place].dtype).tobytes()
                        != values[place].tobytes()
                    ):
                        raise UsageError(
                            f"{name} is too large for 32 bits; turn on JAX's x64 setting"
                        )

        def new_arrays(kinds: Any) -> list[np.ndarray]:
            return [np.zeros(shape, dtype) for shape, dtype in kinds]

        if self._uses_ffi:
            inputs, outputs = new_arrays(given), new_arrays(wanted)
            return ffi.ForeignCall(functools.partial(run, inputs, outputs), inputs, outputs)

        def callback(*arguments: Any) -> list[np.ndarray]:
            outputs = new_arrays(wanted)
            run(list(map(np.array, arguments)), outputs, None)
            return outputs

        shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in wanted]
        io_callback = require("jax.experimental", "ToJaxEnv").io_callback
        return functools.partial(io_callback, callback, shapes)


class ObservationTree:
    """Turns the leaves of a batch of observations into a pytree, omitting text and objects."""

    def __init__(self, space: ValType) -> None:
        self._space = space
        self.layout = Layout(space, "observation")
        self.places = [index for index, leaf in enumerate(self.layout.leaves) if not leaf.is_object]
        if not self.places:
            raise UsageError(
                f"JAX supports only numeric arrays, but the observation space has {space}"
            )

    def outputs(self, num: int) -> list[Output]:
        leaves = [self.layout.leaves[place] for place in self.places]
        return [(leaf.name, (num, *leaf.shape), leaf.dtype) for leaf in leaves]

    def numbers_of(self, ob: Any) -> list[np.ndarray]:
        leaves = self.layout.flatten(ob)
        return [leaves[place] for place in self.places]

    def tree(self, leaves: Sequence[Any]) -> Any:
        return _build(self._space, iter(leaves))


def _build(space: Any, leaves: Any) -> Any:
    if isinstance(space, DictType):
        return {key: _build(x, leaves) for key, x in space.items() if not isinstance(x, ObjectType)}
    if isinstance(space, TupleType):
        return tuple(_build(x, leaves) for x in space if not isinstance(x, ObjectType))
    return next(leaves)


def action_leaves(space: ValType, action: Any, num: int) -> list[Any]:
    """Return the leaves of a traced action.

    A wrong structure, shape or type is rejected now. The values are checked when the step runs.
    """
    check = ActionCheck(space, num, Reals.UNCHECKED)
    if any(leaf.is_object for leaf in check.layout.leaves):
        raise SpaceError(f"JAX supports only numeric arrays, but the action space has {space}")
    leaves = [jax.numpy.asarray(leaf) for leaf in check.layout.flatten(action)]
    leaves = [x.astype(np.float32) if x.dtype == jax.numpy.bfloat16 else x for x in leaves]
    check(check.layout.build([np.zeros(leaf.shape, leaf.dtype) for leaf in leaves]))
    return list(map(jax.lax.stop_gradient, leaves))
