"""The code shared by the adapters to Gymnasium's and SB3's vector envs.

Given a list of env functions and no ``workers``, these adapters choose the fastest way to get the
results of ``SyncVectorEnv`` and ``DummyVecEnv``. They build the envs in this process, and replace
them with a twin if they can. Otherwise they step the real envs, and move them to workers if that is
faster.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from batchenv.adapters.moving import Mover, why_tied
from batchenv.adapters.remote_env import EnvList, fetch
from batchenv.adapters.sharing_cores import ThreadPauser
from batchenv.checkpoints.adapters import Adapter
from batchenv.core.batch import Batch
from batchenv.core.env import Env, expect_env
from batchenv.core.row_calls import RowCall, call_real_envs
from batchenv.core.stepper import Stepper
from batchenv.core.wrapper import unwrap
from batchenv.errors import UsageError
from batchenv.interop.gym_rows import GymRows
from batchenv.interop.isolation import is_immutable
from batchenv.pool.env import PoolEnv
from batchenv.registry.vectorize import GymFactory, check_accelerate, in_workers
from batchenv.twins.base import Twin
from batchenv.twins.hand_over import HandedOverRows
from batchenv.twins.harmless_calls import DESCRIPTIONS

EnvFunctions = Sequence[Callable[[], Any]]


def _refuse_to_replace(row: int, env: Any) -> None:
    raise UsageError(
        "an env in a worker cannot be replaced; wrap it in its function, or pass workers=0"
    )


class VectorAdapter(Adapter):
    """The base class of the two adapters.

    A subclass calls ``_open``, defines ``_drive``, and calls ``_before_step`` and ``_after_step``
    around each step.
    """

    _mover: Mover | None = None
    _has_moved = False
    # If true, `env_method` may call even `reset`, as it may in SB3's own classes.
    _calls_any_method = False
    seconds_in_steps = 0.0

    def _open(
        self, env: Env | EnvFunctions, workers: int | None, accelerate: Any, pool: dict[str, Any]
    ) -> None:
        self._was_given_a_batch = not isinstance(env, list | tuple)
        self._pauser = ThreadPauser()
        check_accelerate(accelerate)
        if isinstance(env, list | tuple):
            self._use(self._make(list(env), workers, accelerate, pool))
        elif workers is not None or accelerate is not None or pool:
            raise UsageError(
                "workers, accelerate and the pool's options apply only to a list of env functions; "
                "pass them to batchenv.make instead"
            )
        else:
            expect_env(env, "env")
            self._use(env)  # type: ignore[arg-type]

    def _make(
        self, functions: list[Any], workers: int | None, accelerate: Any, pool: dict[str, Any]
    ) -> Env:
        if not functions or not all(map(callable, functions)):
            raise UsageError(
                "expected a batchenv.Env, or a list of functions that each make an env"
            )
        num = len(functions)
        is_free = workers is None and not pool
        accelerate = "auto" if accelerate is None and is_free else accelerate
        factory = GymFactory(functions, {}, None, [None] * num, accelerate=accelerate)
        if not is_free:
            return in_workers(factory, num, workers, pool)
        envs = factory.make_envs(range(num))
        return self._batch_of(factory, envs)

    def _batch_of(self, factory: GymFactory, envs: list[Any]) -> Env:
        """Return a batch in this process. The list must be the only reference to ``envs``."""

        def prepare_to_move() -> None:
            self._mover = Mover(*why_tied(envs)) if len(envs) > 1 else None

        return factory.batch_of(envs, range(len(envs)), without_twin=prepare_to_move)

    def _use(self, env: Env) -> None:
        self._adapt(env)
        source = unwrap(env)
        self._source = source if isinstance(source, Batch) else None
        self._drive(env)

    def _drive(self, env: Env) -> None:
        """Create the stepper, and everything else that refers to ``env``."""
        raise NotImplementedError

    @property
    def env(self) -> Env:
        """The batch beneath the adapter."""
        if self._mover is not None:
            self._mover.forbid("the program has accessed the adapter's `env`")
        return self._adapted

    @property
    def envs(self) -> list[Any]:
        """Each row's Gymnasium env.

        Reading this permanently replaces a twin with the real envs. An env in a worker is returned
        as a proxy, which fetches attributes and forwards calls.
        """
        env = self.env
        # This raises if the rows are not Gymnasium envs.
        call_real_envs(env, RowCall("has_attribute", ("spec",)), [0])
        backend = None if self._source is None else self._source._backend
        if isinstance(backend, Twin):
            backend = backend.hand_over("the program has accessed the adapter's `envs`")
        if isinstance(backend, HandedOverRows):
            backend.keep_for_good()
        if isinstance(backend, GymRows):
            return EnvList((row.env for row in backend.rows), backend.replace_env)
        return EnvList((fetch(env, row, ()) for row in range(env.num)), _refuse_to_replace)

    @envs.setter
    def envs(self, envs: list[Any]) -> None:
        present = self.envs
        if len(envs) != len(present):
            raise UsageError(f"envs must have {len(present)} items; got {len(envs)}")
        for row, env in enumerate(envs):
            present[row] = env

    def _fetch(self, name: str, rows: Iterable[int], *, calls_methods: bool) -> list[Any]:
        """Return an attribute of envs that moved to workers, as read-only data or a proxy.

        The program may believe that the envs are still in its own process.
        """
        self._before_call()
        return [fetch(self._adapted, row, (name,), calls_methods=calls_methods) for row in rows]

    def _note_exchange(self, name: str, *values: Any) -> None:
        """Record values passed to or from the envs. A mutable one rules out a move to workers."""
        if self._mover is not None and name not in DESCRIPTIONS and not is_immutable(values):
            self._mover.forbid(f"the program shares an object with the envs, by {name!r}")

    def _before_step(self) -> Stepper:
        """Return the stepper, which is a new one if the envs have just moved."""
        mover = self._mover
        if self._has_moved:
            self._before_call()
        elif mover is not None and mover.is_timing and self._stepper.is_between_steps:
            self._move_if_worth_it(mover)
        self._step_began = time.perf_counter()
        if self._source is not None and self._source._backend.uses_threads:
            self._pauser.before_step(self._step_began)
        return self._stepper

    def _before_call(self) -> None:
        if self._has_moved and self._mover is not None:
            self._mover.pass_on_constants(self._adapted)  # type: ignore[arg-type]

    def _after_step(self) -> None:
        seconds = time.perf_counter() - self._step_began
        self.seconds_in_steps += seconds
        if self._mover is not None and self._mover.is_timing:
            self._mover.note_step(seconds)

    def _move_if_worth_it(self, mover: Mover) -> None:
        assert self._source is not None
        pool: PoolEnv | None = mover.move_if_worth_it(self._source)
        if pool is not None:
            stepper_state = self._stepper.save()
            self._has_moved = True
            self._use(pool)
            self._stepper.plan_load(stepper_state)()

    def _close_batch(self) -> None:
        self._adapted.close()

    def explain_lines(self) -> list[str]:
        notes = super().explain_lines()
        if self._mover is not None and self._mover.reason and not self._has_moved:
            notes.append(f"The envs stay in this process, since {self._mover.reason}.")
        elif self._mover is not None and self._mover.is_timing:
            notes.append(
                "The envs will move to workers, if their first steps show that this is faster."
            )
        if self._pauser.pauses:
            notes.append("Torch's idle threads are paused during each step, which was faster.")
        return notes
