"""What a worker does with its env: builds it, steps it, and writes the results out."""

from __future__ import annotations

import contextlib
import logging
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from batchenv.checkpoints import layers as checkpoints
from batchenv.checkpoints.tree import Saved
from batchenv.core.attempt import OnceOnly
from batchenv.core.batch import Batch, ManualReset, direct_batch
from batchenv.core.env import Env, SourceCall, expect_env
from batchenv.core.info import LazyInfo, without_unread_frame
from batchenv.core.layout import Layout
from batchenv.core.reset import ResetRequest, reset
from batchenv.core.step_options import USUAL_STEP, StepOptions, plain_options
from batchenv.core.traits import Change
from batchenv.core.wrapper import unwrap
from batchenv.errors import NoMethodError, RecordingError, SpaceError, UsageError
from batchenv.pool import registrations
from batchenv.pool.flags import (
    AS_FLOAT32,
    AS_FLOAT64,
    BROKEN,
    DUMMY,
    ENDING,
    FAILED,
    FLAG_BITS,
    HOLD,
    INFOS,
    MESSAGE,
    NO_AUTORESET,
    NO_INFOS,
    NO_LAST_OB,
    RETRY,
    STEP,
    UNKNOWN_OB,
)
from batchenv.pool.memory import Shared, objects_in
from batchenv.pool.messages import Description, Failure, Infos, Reply, dump_rows

_log = logging.getLogger("batchenv")

# Its arguments are the observation layout, the action layout, the size of the whole batch, and this
# worker's rows.
FindArrays = Callable[[Layout, Layout, int, range], Shared]
_CALL_NAMES = {"build": "make", "load": "unpickling make", "reset_waiting": "reset"}
_OPTIONS = NO_AUTORESET | AS_FLOAT32 | AS_FLOAT64 | HOLD
_ALL = slice(None)


class EnvRunner:
    """Runs one worker's env.

    Each request from the caller names one of its methods. ``flags`` is sent with every reply.
    """

    built: Env  # the env that `make` returned
    env: Env  # the same env, or a view of it that does not reset waiting rows
    _is_forked = False

    def __init__(
        self,
        find_arrays: FindArrays,
        make: Callable[[range], Env] | None,
        take_on: Callable[[Any], None],
    ) -> None:
        """Create a runner. ``take_on`` applies the process settings that the caller sends."""
        self._take_on = take_on
        self._find_arrays = find_arrays
        self._make = make
        self._batch: Batch | None = None  # the env, if it is an unwrapped batch
        self._in_place: Batch | None = None  # the env, if it writes straight into shared memory
        self._word = 0  # the word of the request that is being answered
        self._move: OnceOnly | None = None  # the last step or reset, in case it must be retried
        self._lost: np.ndarray | None = None
        self.flags = 0
        self.objects: list[np.ndarray] = []
        self.last_call = ""  # the name of the last request that came with a message

    def answer(self, word: int, message: bytes | None) -> tuple[int, bytes | None]:
        """Carry out a request, and return the word and message of the reply."""
        self._word = word
        reply = word >> FLAG_BITS << FLAG_BITS
        call = "act"
        value = None
        try:
            if message is None:
                self.act()
            else:
                call = "unpickling a request"
                call, args = pickle.loads(message)
                self.last_call = call
                value = getattr(self, call)(*args)
            if word & STEP:
                if word & NO_INFOS and self.env._has_no_infos():
                    reply |= NO_INFOS
                if not word & INFOS and not self.objects and self._lost is None:
                    return reply | self.flags, None
            infos = None
            if word & INFOS:
                # The caller gets the error if it asks for infos.
                with contextlib.suppress(Exception):
                    infos = self.get_info()
            message = cloudpickle.dumps(Reply(value, None, self.objects, infos, self._lost))
        except Exception as error:
            reply |= FAILED | self._flags_for(error)
            message = pickle.dumps(Reply(failure=Failure.of(error, _CALL_NAMES.get(call, call))))
        return reply | self.flags | MESSAGE, message

    def _flags_for(self, error: Exception) -> int:
        """Return the flag that says how the caller can recover and keep this worker, or 0."""
        if self._move is None:
            return 0
        if isinstance(error, RecordingError):
            return RETRY
        # A wrapper has rejected the action or its result. Other workers may have stepped.
        return BROKEN if self._word & STEP and isinstance(error, SpaceError) else 0

    def load(self, surroundings: Any, packed: registrations.Registrations, make: bytes) -> None:
        self._take_on(surroundings)
        registrations.install(packed)
        self._make = pickle.loads(make)

    def greet(self) -> None:
        """Do the job of ``load`` in a forked worker, which already has all that it needs."""
        self._is_forked = True

    def build(
        self, rows: range, fresh_seeds: list[int] | None, changes: list[bytes]
    ) -> Description:
        """Build the env. A restarted worker also gets new seeds, and the calls to replay."""
        assert self._make is not None
        if self._is_forked:
            _part_global_generators(fresh_seeds or [rows.start])
        env = self._make(rows)
        expect_env(env, "the result of make")
        self.built = env
        # The caller decides when waiting rows are reset.
        self._batch = direct_batch(env)
        self.env = env if self._batch is None else ManualReset(self._batch)
        for message in changes:
            self._repeat(*pickle.loads(message))
        if fresh_seeds is not None:
            _reseed(env, fresh_seeds)
        traits = env._stack_traits.replace(origin=None)
        can_wait = self._batch is not None and self._batch._backend.can_wait
        summary = type(env).__name__ if self._batch is None else self._batch._backend.describe()
        return Description(env.ob_space, env.ac_space, env.num, traits, can_wait, summary)

    def _repeat(self, call: str, args: Any) -> None:
        if call == "plan_restore":
            checkpoints.plan_restore(self.built, *args)()
        elif call == "call_source":
            self.env._call_source(*args)
        else:
            self.env.callmethod(args[0], *args[1], **args[2])

    def attach(self, spaces: Description, rows: range) -> None:
        # Use row 0's spaces, since equal dict spaces may list their keys in different orders.
        self._ob_layout = Layout(spaces.ob_space, "observation")
        self._ac_layout = Layout(spaces.ac_space, "action")
        shared = self._find_arrays(self._ob_layout, self._ac_layout, spaces.num, rows)
        self._buffers = shared.buffers
        self._shared = shared
        self._actions = shared.actions
        self._held = shared.held
        self._rews: Any = self._buffers.rew.data
        self._firsts: Any = self._buffers.first.data
        self._write_ob = self._ob_layout.batch_writer(self._buffers.ob)
        self._write_last_ob = self._ob_layout.batch_writer(self._buffers.last_ob)
        self._exact: Any = unwrap(self.built) if spaces.traits.is_exact else None
        self.objects = objects_in(self._buffers.arrays())
        own = Layout(self.env.ob_space, "observation"), Layout(self.env.ac_space, "action")
        batch = direct_batch(self.built, ignored=Change.INFOS)
        has_same_layout = _names(*own) == _names(self._ob_layout, self._ac_layout)
        if batch is not None and batch._backend.is_movable and has_same_layout:
            batch._backend.move_to(self._buffers)
            self._in_place = batch
            self.flags = ENDING
        else:
            self._publish()

    def act(self, objects: list[np.ndarray] | None = None) -> None:
        if objects:
            for target, array in zip(objects_in(self._actions), objects, strict=True):
                target[...] = array
        word = self._word
        if self.flags & UNKNOWN_OB:
            self.flags = ENDING
        actions, options = (
            self._read_options(word) if word & _OPTIONS else (self._actions, USUAL_STEP)
        )
        if self._in_place is not None:
            self._move = None
            self._in_place._step(actions, options)
            return
        if self._move is None or not word & RETRY:
            # Copy the actions, since the env may keep them.
            ac = self._ac_layout.build([array.copy() for array in actions])
            self._move = OnceOnly.step(self.env, ac, options)
        self._move.finish()
        self._publish()
        self._lost = self.env._stack_progress.lost_rows()

    def _read_options(self, word: int) -> tuple[list[np.ndarray], StepOptions]:
        """Return the actions and the options of a step that has non-default options."""
        actions = self._shared.actions_for(word)
        # An env with wrappers gets actions in the dtypes of its space.
        casts_actions = self._batch is None or not word & (AS_FLOAT32 | AS_FLOAT64)
        if casts_actions:
            pairs = zip(actions, self._actions, strict=True)
            actions = [array.astype(like.dtype, copy=False) for array, like in pairs]
        elif word & AS_FLOAT32:
            actions = [x.astype(np.float32) if x.dtype.kind == "f" else x for x in actions]
        autoreset = not word & NO_AUTORESET
        if word & HOLD:
            held = self._held.copy()
            return actions, StepOptions(held, bool(word & DUMMY), autoreset, casts_actions).of(_ALL)
        return actions, plain_options(autoreset, casts_actions)

    def ending(self) -> None:
        truncated, ob = self.env.ending()
        self._buffers.truncated[...] = truncated
        if ob is not None and self._buffers.first.any():
            self._write_last_ob(ob)
        self.flags = ENDING | (NO_LAST_OB if ob is None else 0)

    def get_info(self) -> bytes:
        infos = self.env.get_info()
        has_frame = [type(info) is LazyInfo and info.unread for info in infos]
        dicts = [without_unread_frame(info) for info in infos]
        return dump_rows(dicts, Infos(dicts, has_frame), "info")

    def render(self, row: int) -> Any:
        return self.env.get_info()[row]["rgb"]

    def callmethod(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> bytes:
        self.flags &= ~BROKEN
        if self._move is None or not self._word & RETRY:
            self._move = OnceOnly.call(self.env, method, args, kwargs)
        is_reset = ResetRequest.parse(self.env.num, method, args, kwargs) is not None
        try:
            self._move.finish()
        except Exception as error:
            if not (is_reset and isinstance(error, RecordingError)):  # such a reset is retried
                self._refresh_after_failure()
            raise
        self._refresh()
        result = self._move.result
        rows = result if isinstance(result, list) else []
        return dump_rows(rows, result, f"the result of {method}")

    def apply(self, function: Callable[[Env], Any]) -> Any:
        return function(self.built)

    def plan_restore(self, saved: Saved, trusted: bool) -> None:
        self._planned = checkpoints.plan_restore(self.built, saved, trusted)

    def restore(self) -> None:
        self._planned()
        del self._planned
        self._lost = None
        self._refresh()

    def call_source(self, call: SourceCall) -> bytes:
        results = self.env._call_source(call)
        self._refresh()
        return dump_rows(results, results, "the result")

    def reset_waiting(self, request: ResetRequest) -> None:
        self.flags &= ~BROKEN
        self._move = None
        try:
            if self._batch is not None:
                self._batch._reset_waiting(request)
        except Exception:
            self._refresh_after_failure()
            raise
        self._refresh()

    def _refresh(self) -> None:
        """Update the shared results after a call, which may have changed or invalidated them."""
        if self._in_place is None:
            self._publish()
        else:
            self.env._stack_progress.expect_whole()
            self.flags = ENDING | (UNKNOWN_OB if self._in_place._backend.unknown_rows() else 0)

    def _refresh_after_failure(self) -> None:
        try:
            self._refresh()
        except Exception:
            self.flags |= BROKEN

    def close(self) -> None:
        if hasattr(self, "env"):
            self.built.close()

    def _publish(self) -> None:
        buffers = self._buffers
        rew, ob, first = self.env.observe()
        try:
            # These memoryviews accept only the exact dtype and shape.
            self._rews[:], self._firsts[:] = rew, first
        except (TypeError, ValueError, NotImplementedError):
            for name, out, value in (("rew", buffers.rew, rew), ("first", buffers.first, first)):
                if np.shape(value) != out.shape:
                    message = f"{name} must have shape {out.shape}; got {np.shape(value)}"
                    raise SpaceError(message) from None
                out[...] = value
        self._write_ob(ob)
        if self._exact is not None:
            buffers.exact_rew[:] = self._exact._backend.buffers.exact_rew
            buffers.exact_truncated[:] = self._exact._backend.buffers.exact_truncated
        if self._batch is not None:
            buffers.waiting[:] = self._batch._backend.buffers.waiting
        if not self._word & ENDING:
            self.flags = 0
        elif not self.flags or buffers.first.any():
            self.ending()


def _names(*layouts: Layout) -> list[str]:
    return [leaf.name for layout in layouts for leaf in layout.leaves]


def _part_global_generators(words: list[int]) -> None:
    """Reseed the global random generators, which every fork inherits in the same state.

    Otherwise envs that draw from them would be identical. The new seeds are derived from the old
    states, so a program that seeded the generators stays reproducible. Python reseeds its own
    ``random`` by itself.
    """
    np.random.seed([*np.random.randint(2**32, size=4, dtype=np.uint32), *words])
    if torch := sys.modules.get("torch"):
        own = torch.randint(2**31, ()).item()
        torch.default_generator.manual_seed(
            int(np.random.SeedSequence([own, *words]).generate_state(1)[0])
        )


def _reseed(env: Env, seeds: list[int]) -> None:
    """Keep a restarted worker from playing the same episodes as the one before it."""
    batch = direct_batch(env)
    if batch is not None and batch._backend.never_reset:
        batch._reset_waiting(ResetRequest.of(env.num, seeds, [True] * env.num, None))
        return
    # A VecEnv takes only one int, and adds the row's index to it.
    for seed in (seeds, seeds[0] // 2):
        with contextlib.suppress(NoMethodError, UsageError):
            return reset(env, seed)
    _log.warning(
        "%s cannot be reset with new seeds, so it repeats its old ones", type(env).__name__
    )
