"""Steps any ``Env`` inside JAX's ``jit``, ``scan`` and ``vmap``."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchenv.adapters.jax.host import (
    Host,
    ObservationTree,
    action_leaves,
    jax,
    wait_for_running_calls,
)
from batchenv.adapters.jax.infos import InfoKeys
from batchenv.checkpoints.adapters import Adapter
from batchenv.core.attempt import NOTHING, Attempt
from batchenv.core.batch import direct_batch
from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.core.stepper import Stepper
from batchenv.errors import ClosedError, UsageError, whole_number

# A handle is three numbers: the env's id, how many handles the env has issued, and the group.
_ENV, _COUNT, _GROUP = range(3)
_RESUME, _RESET, _RESET_WITH_SEED = range(3)


class JaxStep(NamedTuple):
    """The results of a step. Where an episode has ended, ``ob`` is the first of the next one.

    ``last_ob`` has the observation that the action led to in every row, so bootstrap from that.
    ``truncated`` is true only where ``terminated`` is not.
    """

    ob: Any
    reward: Any
    terminated: Any
    truncated: Any
    last_ob: Any
    info: dict[str, Any]


class ToJaxEnv(Adapter):
    """Gives ``env`` a ``reset`` and a ``step`` that work inside ``jit``, ``scan`` and ``vmap``.

    The env itself stays outside JAX. A *handle* represents its current state. Each handle is valid
    for one step, which returns the next handle. This keeps the steps in order.

    Args:
        info: The info keys to return. Each is returned as a float, with NaN in a row that lacks it,
            unless it is a bool or an array in the reset's info. To set each key's dtype, pass a
            dict.
        groups: Splits the rows into that many equal groups, for ``vmap``. Handles and results then
            have a leading axis for the groups.

    >>> import batchenv
    >>> with ToJaxEnv(batchenv.make("CartPole-v1", num=4, seed=0)) as envs:
    ...     handle, ob = envs.reset()
    ...     handle, step = jax.jit(envs.step)(handle, (ob[:, 3] > 0).astype(int))
    ...     print(step.reward)
    [1. 1. 1. 1.]
    """

    def __init__(
        self,
        env: Env,
        *,
        info: Sequence[str] | Mapping[str, Any] = (),
        groups: int | None = None,
    ) -> None:
        self._stepper = Stepper(env)
        self.env, self.ob_space, self.ac_space = env, env.ob_space, env.ac_space
        self.groups = groups if groups is None else whole_number("groups", groups, 1)
        if env.num % (self.groups or 1):
            raise UsageError(f"{groups} groups cannot have equal shares of {env.num} rows")
        self.num = env.num // (self.groups or 1)  # the number of rows in each group
        self._observations = ObservationTree(env.ob_space)
        self._ac_layout = Layout(env.ac_space, "action")
        self._info = InfoKeys(env, info)
        self._batch = direct_batch(env)
        self._host = Host()
        self._handles = np.zeros((self.groups or 1, 3), np.uint32)
        self._handles[:, _ENV] = secrets.randbits(32)
        self._handles[:, _GROUP] = range(len(self._handles))
        self._count = 0
        self._is_direct = False
        self._moves: int | None = None  # `Progress.moves` when the current handles were issued
        self._adapt(env)

        # JAX's caches keep these functions for good, so they must not keep a closed env alive.
        weak = weakref.proxy(self)
        vmappable = jax.custom_batching.custom_vmap(lambda *args: weak._trace_step(*args))
        vmappable.def_vmap(lambda *args: weak._trace_step_under_vmap(*args))
        self._vmappable = vmappable
        self._step = jax.jit(lambda handle, ac: vmappable(handle, jax.lax.stop_gradient(ac)))
        self._start = jax.jit(lambda *args: weak._trace_start(*args))

    def reset(self, seed: int | None = None, *, after: Any = None) -> tuple[Any, Any]:
        """Start an episode in every row, and return ``(handle, ob)``. Row ``i`` gets ``seed + i``.

        Call it outside ``vmap``. If one compiled function steps the env and later resets it, pass
        the last handle as ``after``, or JAX may do the reset first.
        """
        if seed is None:
            return self._begin([_RESET, 0], after)
        if not isinstance(seed, jax.Array):
            seed = whole_number("seed", seed, 0, 2**32 - 1)
        return self._begin([_RESET_WITH_SEED, seed], after)

    def resume(self) -> tuple[Any, Any]:
        """Return ``(handle, ob)`` for the current state, as after ``set_state`` or an error."""
        return self._begin([_RESUME, 0], None)

    def _begin(self, request: list[Any], after: Any) -> tuple[Any, Any]:
        wait_for_running_calls()
        words = [jax.numpy.asarray(word, np.uint32).reshape(()) for word in request]
        return self._start(jax.numpy.stack(words), after)  # type: ignore[no-any-return]

    def step(self, handle: Any, ac: Any) -> tuple[Any, JaxStep]:
        """Take one action in every row, and return the next handle and the results."""
        leaves = [jax.numpy.asarray(leaf) for leaf in self._ac_layout.flatten(ac)]
        return self._step(handle, leaves)  # type: ignore[no-any-return]

    def close(self) -> None:
        """Wait for the steps that JAX still has queued, and close the env."""
        wait_for_running_calls()
        with self._host.lock:
            self._host.release()
            self.env.close()

    def _wait_for_queued_steps(self) -> None:
        wait_for_running_calls()

    def __enter__(self) -> ToJaxEnv:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    # The functions that JAX traces.

    def _trace_start(self, request: Any, after: Any) -> tuple[Any, Any]:
        outputs = [self._handle_output(), *self._observations.outputs(self.env.num)]
        inputs = [request, *jax.tree.leaves(after)]
        handles, *leaves = self._host.call(self._start_on_host, inputs, outputs)
        ob = self._observations.tree(leaves)
        return (handles[0], ob) if self.groups is None else (handles, self._by_group(ob))

    def _handle_output(self) -> Any:
        return "the handle", self._handles.shape, np.uint32

    def _by_group(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(self.groups, self.num, *x.shape[1:]), tree)

    def _trace_step(self, handle: Any, ac: list[Any]) -> tuple[Any, JaxStep]:
        shapes = [(3,)] if self.groups is None else [(3,), (self.groups, 3)]
        if getattr(handle, "shape", None) not in shapes or handle.dtype != np.uint32:
            raise UsageError(
                "the first argument of step must be the handle from reset or from step"
            )
        if handle.ndim == 1:
            leaves = action_leaves(self.ac_space, self._ac_layout.build(ac), self.num)
            # JAX traces this for one group before it applies `vmap`, so a call without `vmap` can
            # only be rejected at run time.
            function = self._step_on_host if (self.groups or 1) == 1 else self._refuse_one_group
            handles, step = self._call_step(function, handle[None], leaves, self.num)
            return handles[0], step
        if any(leaf.shape[:2] != (self.groups, self.num) for leaf in ac):
            raise UsageError(f"the actions must start with the axes {(self.groups, self.num)}")
        joined = self._ac_layout.build([leaf.reshape(-1, *leaf.shape[2:]) for leaf in ac])
        leaves = action_leaves(self.ac_space, joined, self.env.num)
        handles, step = self._call_step(self._step_on_host, handle, leaves, self.env.num)
        return handles, self._by_group(step)

    def _trace_step_under_vmap(self, size: int, is_mapped: Any, handle: Any, ac: list[Any]) -> Any:
        if size != self.groups or not is_mapped[0] or handle.ndim != 2:
            raise UsageError(
                f"vmap must map over all the handles that reset returns, but it maps over {size} "
                f"items. Make the env by ToJaxEnv(env, groups={size}), and call reset outside vmap"
            )
        each = [
            leaf if is_own else jax.numpy.broadcast_to(leaf, (size, *leaf.shape))
            for leaf, is_own in zip(ac, is_mapped[1], strict=True)
        ]
        results = self._vmappable(handle, each)
        return results, jax.tree.map(lambda _: True, results)

    def _call_step(self, function: Any, handles: Any, ac: list[Any], num: int) -> Any:
        ob_outputs = self._observations.outputs(num)
        flags = [
            ("reward", (num,), np.float32),
            ("first", (num,), bool),
            ("truncated", (num,), bool),
        ]
        infos = [(name, (num, *shape[1:]), kind) for name, shape, kind in self._info.outputs()]
        outputs = [("the handle", handles.shape, np.uint32), *flags, *ob_outputs * 2, *infos]
        handles, reward, ended, is_cut, *rest = self._host.call(function, [handles, *ac], outputs)
        count = len(ob_outputs)
        ob, last, info = rest[:count], rest[count : 2 * count], rest[2 * count :]
        last = [
            jax.numpy.where(ended.reshape(-1, *[1] * (now.ndim - 1)), before, now)
            for before, now in zip(last, ob, strict=True)
        ]
        tree = self._observations.tree
        terminated, truncated = ended & ~is_cut, ended & is_cut
        step = JaxStep(tree(ob), reward, terminated, truncated, tree(last), self._info.tree(info))
        return handles, step

    # The functions that run outside traced code, on one of JAX's threads.

    def _start_on_host(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        kind, seed = inputs[0].tolist()
        stepper, self._moves = self._stepper, None
        if kind == _RESUME:
            stepper.begin()
            ob = self.env.observe()[1]
        else:
            ob = stepper.reset(seed if kind == _RESET_WITH_SEED else None)[0]
        stepper.deliver(None)
        self._is_direct = stepper.reads_buffers()
        return [self._new_handles(), *self._observations.numbers_of(ob)]

    def _new_handles(self) -> np.ndarray:
        self._count = (self._count + 1) % 2**32
        self._handles[:, _COUNT] = self._count
        self._moves = self.env._stack_progress.moves
        return self._handles

    def _step_on_host(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        env = self.env
        is_current = inputs[0].tobytes() == self._handles.tobytes()
        if not is_current or self._moves != env._stack_progress.moves or env.closed:
            raise self._why_handle_is_bad(inputs[0])
        moves, self._moves = self._moves, None
        # A wrapper may keep its action, and the next call overwrites these arrays.
        leaves = inputs[1:] if self._is_direct else [leaf.copy() for leaf in inputs[1:]]
        ac = self._ac_layout.build(leaves)
        attempt = Attempt(env)
        try:
            results = self._step_directly(ac) if self._is_direct else self._step_by_stepper(ac)
        except UsageError:
            if env._stack_traits.counts_moves and attempt.outcome() is NOTHING:
                self._moves = moves  # the action was rejected, so the handle is still valid
            raise
        if self._info.kinds:
            results += self._info.values()
        return [self._new_handles(), *results]

    def _step_directly(self, ac: Any) -> list[Any]:
        batch: Any = self._batch
        batch.act(ac)
        backend = batch._backend
        backend.wait()
        buffers, places = backend.buffers, self._observations.places
        results = [buffers.rew, buffers.first, buffers.truncated]
        for leaves in (buffers.ob, buffers.last_ob):
            results += leaves if len(places) == len(leaves) else [leaves[x] for x in places]
        return results

    def _step_by_stepper(self, ac: Any) -> list[Any]:
        step = self._stepper.deliver(self._stepper.step(ac))
        ob = self._observations.numbers_of(step.ob)
        last_ob = ob if step.last_ob is None else self._observations.numbers_of(step.last_ob)
        return [step.rew, step.ended, step.truncated, *ob, *last_ob]

    def _why_handle_is_bad(self, handles: np.ndarray) -> Exception:
        if self.env.closed:
            return ClosedError("this env is closed; make a new one")
        again = "Call reset(), or resume() to continue from the env's current state"
        if (handles[:, _ENV] != self._handles[:, _ENV]).any():
            return UsageError("this handle did not come from this env")
        if (handles[:, _COUNT] != self._count).any():
            return UsageError(
                "this handle has been used already. The env lives outside JAX and cannot go back, "
                f"so pass each step the handle that the step before it returned. {again}"
            )
        if (handles != self._handles).any():
            return UsageError(
                "the groups' handles must be passed in the order in which reset returned them"
            )
        return UsageError(
            f"a step has failed, or the env was stepped or reset outside JAX. {again}"
        )

    def _refuse_one_group(self, inputs: Sequence[np.ndarray]) -> list[Any]:
        raise UsageError(
            f"the {self.groups} groups step together, so call step under a vmap over all the "
            "handles"
        )
