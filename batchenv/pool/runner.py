"""What a worker does with its env: builds it, steps it, and writes the results out."""

from __future__ import annotations

import contextlib
import logging
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from batchenv.checkpoints import layers as checkpoints
from batchenv.checkpoints.tree import Saved
from batchenv.core.attempt import OnceOnly
from batchenv.core.env import Env, expect_env
from batchenv.core.info import LazyInfo, without_unread_frame
from batchenv.core.layout import Layout
from batchenv.core.progress import Hold, Progress
from batchenv.core.reset import OPEN, ResetRequest, reset
from batchenv.core.source import direct_progress, move_into
from batchenv.core.wrapper import unwrap
from batchenv.errors import NoMethodError, RecordingError, SpaceError, UsageError
from batchenv.pool import registrations
from batchenv.pool.flags import (
    AS_FLOAT32,
    AS_FLOAT64,
    BROKEN,
    ENDING,
    FAILED,
    FILLER,
    FLAG_BITS,
    HOLD,
    INFOS,
    MESSAGE,
    NO_INFOS,
    NO_LAST_OB,
    OWES_RESETS,
    PATIENT,
    RETRY,
    STEP,
    UNSEEN,
)
from batchenv.pool.memory import Shared, objects_in
from batchenv.pool.messages import Description, Failure, Infos, Reply, dump_rows

_log = logging.getLogger("batchenv")

# It takes the layouts of observations and actions, the whole batch's size, and this worker's rows.
FindArrays = Callable[[Layout, Layout, int, range], Shared]
_CALL_NAMES = {"build": "make", "load": "unpickling make", "open": "reset"}
_MANNERS = PATIENT | AS_FLOAT32 | AS_FLOAT64
_REAL_DTYPES: dict[int, np.dtype] = {
    AS_FLOAT32: np.dtype(np.float32),
    AS_FLOAT64: np.dtype(np.float64),
}


class EnvRunner:
    """Runs one worker's env. The caller's requests name its methods, and ``flags`` go with every
    reply."""

    env: Env
    _is_forked = False

    def __init__(
        self,
        find_arrays: FindArrays,
        make: Callable[[range], Env] | None,
        take_on: Callable[[Any], None],
    ) -> None:
        """``take_on`` is given what the caller has sent of its surroundings."""
        self._take_on = take_on
        self._find_arrays = find_arrays
        self._make = make
        self._advance: Callable[[list[np.ndarray]], None] | None = None
        self._word = 0  # of the request that is being answered
        self._move: OnceOnly | None = None  # the last step or reset, in case it must be finished
        self._lost: np.ndarray | None = None
        # The env's, if that is a source or a pool; and the flags of `_MANNERS` that are set in it.
        self._progress = Progress()
        self._manners = 0
        self.flags = 0
        self.objects: list[np.ndarray] = []
        self.last_call = ""  # of those that came with a message

    def answer(self, word: int, message: bytes | None) -> tuple[int, bytes | None]:
        """Carry out a request, and give the word and message of the reply."""
        self._word = word
        if word & _MANNERS != self._manners:
            self._set_manners(word & _MANNERS)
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
                    if self._progress.owes_resets:
                        reply |= OWES_RESETS
                    return reply | self.flags, None
            infos = None
            if word & INFOS:
                with contextlib.suppress(Exception):  # the caller hears of it if it does ask
                    infos = self.get_info()
            message = cloudpickle.dumps(Reply(value, None, self.objects, infos, self._lost))
        except Exception as error:
            reply |= FAILED | self._flags_for(error)
            message = pickle.dumps(Reply(failure=Failure.of(error, _CALL_NAMES.get(call, call))))
        if self._progress.owes_resets:
            reply |= OWES_RESETS
        return reply | self.flags | MESSAGE, message

    def _set_manners(self, manners: int) -> None:
        self._manners = manners
        self._progress.patient_thread = threading.get_ident() if manners & PATIENT else None
        self._progress.real_dtype = _REAL_DTYPES.get(manners & ~PATIENT)

    def _flags_for(self, error: Exception) -> int:
        """What the caller can do about a failure, short of giving this worker up."""
        if self._move is None:
            return 0
        if isinstance(error, RecordingError):
            return RETRY
        # A wrapper has refused the action, or what came of it. Other workers may have stepped.
        return BROKEN if self._word & STEP and isinstance(error, SpaceError) else 0

    def load(self, surroundings: Any, packed: registrations.Registrations, make: bytes) -> None:
        self._take_on(surroundings)
        registrations.install(packed)
        self._make = pickle.loads(make)

    def greet(self) -> None:
        """In place of ``load``, for a worker that was forked with all that it needs."""
        self._is_forked = True

    def build(
        self, rows: range, fresh_seeds: list[int] | None, changes: list[bytes]
    ) -> Description:
        """A worker that replaces another gets new seeds, and the calls that had changed its env."""
        assert self._make is not None
        if self._is_forked:
            _part_global_generators(fresh_seeds or [rows.start])
        env = self._make(rows)
        expect_env(env, "the result of make")
        self.env = env
        self._progress = direct_progress(env) or self._progress
        for message in changes:
            self._repeat(*pickle.loads(message))
        if fresh_seeds is not None:
            _reseed(env, fresh_seeds)
        return Description(
            env.ob_space, env.ac_space, env.num, env._stack_traits.replace(origin=None)
        )

    def _repeat(self, call: str, args: Any) -> None:
        if call == "plan_restore":
            checkpoints.plan_restore(self.env, *args)()
        else:
            self.env.callmethod(args[0], *args[1], **args[2])

    def attach(self, spaces: Description, rows: range) -> None:
        # Row 0's spaces, since equal dict spaces may list their keys in different orders.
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
        self._exact: Any = unwrap(self.env) if spaces.traits.is_exact else None
        self.objects = objects_in(self._buffers.arrays())
        own = Layout(self.env.ob_space, "observation"), Layout(self.env.ac_space, "action")
        if _names(*own) == _names(self._ob_layout, self._ac_layout):
            self._advance = move_into(self.env, self._buffers)
        if self._advance is None:
            self._publish()
        else:
            self.flags = ENDING

    def act(self, objects: list[np.ndarray] | None = None) -> None:
        if objects:
            for target, array in zip(objects_in(self._actions), objects, strict=True):
                target[...] = array
        word = self._word
        if self.flags & UNSEEN:
            self.flags = ENDING
        actions = self._shared.actions_for(word) if self._manners else self._actions
        if self._advance is not None and not word & HOLD:
            self._move = None
            self._advance(actions)
            return
        if self._move is None or not word & RETRY:
            # Copies, since the env may keep them. An env under wrappers gets its space's dtypes.
            is_direct = self._progress is self.env._stack_progress
            like = actions if is_direct else self._actions
            ac = self._ac_layout.build(
                [a.astype(b.dtype) for a, b in zip(actions, like, strict=True)]
            )
            hold = Hold(self._held.copy(), bool(word & FILLER)) if word & HOLD else None
            self._move = OnceOnly.step(self.env, ac, hold)
        self._move.finish()
        if self._advance is None:
            self._publish()
            self._lost = self.env._stack_progress.lost_rows()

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
            if not (is_reset and isinstance(error, RecordingError)):  # which is tried again
                self._refresh_after_failure()
            raise
        self._refresh()
        result = self._move.result
        rows = result if isinstance(result, list) else []
        return dump_rows(rows, result, f"the result of {method}")

    def apply(self, function: Callable[[Env], Any]) -> Any:
        return function(self.env)

    def plan_restore(self, saved: Saved, trusted: bool) -> None:
        self._planned = checkpoints.plan_restore(self.env, saved, trusted)

    def restore(self) -> None:
        self._planned()
        del self._planned
        self._lost = None
        self._refresh()

    def open(self, seeds: list[Any], mask: np.ndarray, options: list[Any]) -> list[bool] | None:
        if not self._progress.owes_resets:
            return None
        return pickle.loads(self.callmethod(OPEN, [seeds, mask, options], {}))  # type: ignore[no-any-return]

    def _refresh(self) -> None:
        """A method may have changed what there is to observe, or left nothing."""
        if self._advance is None:
            self._publish()
        else:
            self.env._stack_progress.expect_whole()
            self.flags = ENDING | (UNSEEN if self.env._stack_progress.unseen_rows else 0)

    def _refresh_after_failure(self) -> None:
        try:
            self._refresh()
        except Exception:
            self.flags |= BROKEN

    def close(self) -> None:
        if hasattr(self, "env"):
            self.env.close()

    def _publish(self) -> None:
        buffers = self._buffers
        rew, ob, first = self.env.observe()
        try:
            self._rews[:], self._firsts[:] = rew, first  # they take only the exact dtype and shape
        except (TypeError, ValueError, NotImplementedError):
            for name, out, value in (("rew", buffers.rew, rew), ("first", buffers.first, first)):
                if np.shape(value) != out.shape:
                    message = f"{name} must have shape {out.shape}; got {np.shape(value)}"
                    raise SpaceError(message) from None
                out[...] = value
        self._write_ob(ob)
        if self._exact is not None:
            buffers.exact_rew[:] = self._exact._buffers.exact_rew
            buffers.exact_truncated[:] = self._exact._buffers.exact_truncated
        if not self._word & ENDING:
            self.flags = 0
        elif not self.flags or buffers.first.any():
            self.ending()


def _names(*layouts: Layout) -> list[str]:
    return [leaf.name for layout in layouts for leaf in layout.leaves]


def _part_global_generators(words: list[int]) -> None:
    """Every fork has the caller's global generators, so envs that draw from those would be alike.

    The new seeds follow from the old states, so a program that has seeded them can be repeated.
    Python reseeds its own ``random`` by itself.
    """
    np.random.seed([*np.random.randint(2**32, size=4, dtype=np.uint32), *words])
    if torch := sys.modules.get("torch"):
        own = torch.randint(2**31, ()).item()
        torch.default_generator.manual_seed(
            int(np.random.SeedSequence([own, *words]).generate_state(1)[0])
        )


def _reseed(env: Env, seeds: list[int]) -> None:
    """Keep a restarted worker from playing the same episodes as the one before it."""
    if (progress := direct_progress(env)) is not None and progress.owes_resets:
        env.callmethod(OPEN, seeds, [True] * env.num, [None] * env.num)
        return
    for seed in (seeds, seeds[0] // 2):  # a VecEnv takes only one int, to which it adds the row
        with contextlib.suppress(NoMethodError, UsageError):
            return reset(env, seed)
    _log.warning(
        "%s cannot be reset with new seeds, so it repeats its old ones", type(env).__name__
    )
