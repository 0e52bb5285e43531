"""What a worker does with its env: builds it, steps it, and writes the results out."""

from __future__ import annotations

import contextlib
import logging
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from batchenv.core.env import Env, expect_env, reset
from batchenv.core.info import LazyInfo, without_unread_frame
from batchenv.core.layout import Layout
from batchenv.core.source import move_into
from batchenv.errors import NoMethodError, SpaceError
from batchenv.pool import registrations
from batchenv.pool.channel import (
    BROKEN,
    ENDING,
    FLAG_BITS,
    HOLD,
    INFOS,
    MESSAGE,
    NO_INFOS,
    NO_LAST_OB,
    STEP,
)
from batchenv.pool.memory import Shared, objects_in
from batchenv.pool.messages import Description, Failure, Infos, Reply, dump_rows

_log = logging.getLogger("batchenv")

# Given the layouts of observations and actions, the size of the whole batch, and this host's rows.
FindArrays = Callable[[Layout, Layout, int, range], Shared]
_CALL_NAMES = {"build": "make", "load": "unpickling make"}


class EnvRunner:
    """The caller's requests name these methods. ``flags`` go with every reply."""

    env: Env

    def __init__(self, find_arrays: FindArrays, make: Callable[[range], Env] | None) -> None:
        self._find_arrays = find_arrays
        self._make = make
        self._advance: Callable[[list[np.ndarray]], None] | None = None
        self.flags = 0
        self.wants_ending = self.holds = 0
        self.objects: list[np.ndarray] = []
        self.last_call = ""  # of those that came with a message

    def answer(self, word: int, message: bytes | None) -> tuple[int, bytes | None]:
        """Carry out a request, and give the word and message of the reply."""
        self.wants_ending, self.holds = word & ENDING, word & HOLD
        ticket, call, value, quiet = word >> FLAG_BITS << FLAG_BITS, "act", None, 0
        try:
            if message is None:
                self.act()
            else:
                call = "unpickling a request"
                call, args = pickle.loads(message)
                self.last_call = call
                value = getattr(self, call)(*args)
            if word & STEP:
                quiet = word & NO_INFOS and self.env._has_no_infos() and NO_INFOS
                if not word & INFOS and not self.objects:
                    return ticket | self.flags | quiet, None
            infos = None
            if word & INFOS:
                with contextlib.suppress(Exception):  # the caller hears of it if it does ask
                    infos = self.get_info()
            message = cloudpickle.dumps(Reply(value, None, self.objects, infos))
        except Exception as error:
            message = pickle.dumps(Reply(failure=Failure.of(error, _CALL_NAMES.get(call, call))))
        return ticket | self.flags | quiet | MESSAGE, message

    def load(self, packed: registrations.Registrations, make: bytes | None) -> None:
        registrations.install(packed)
        if make is not None:
            self._make = pickle.loads(make)

    def build(self, rows: range, fresh_seeds: list[int] | None) -> Description:
        assert self._make is not None
        env = self._make(rows)
        expect_env(env, "the result of make")
        self.env = env
        if fresh_seeds is not None:
            try:
                reset(env, fresh_seeds)
            except NoMethodError:
                _log.warning("%s has no restart(), so it repeats its seeds", type(env).__name__)
        return Description(env.ob_space, env.ac_space, env.num, env._strict_actions, env._idling())

    def attach(self, spaces: Description, rows: range) -> None:
        # Row 0's spaces, since equal dict spaces may list their keys in different orders.
        self._ob_layout = Layout(spaces.ob_space, "observation")
        self._ac_layout = Layout(spaces.ac_space, "action")
        shared = self._find_arrays(self._ob_layout, self._ac_layout, spaces.num, rows)
        self._buffers, self._actions, self._held = shared.buffers, shared.actions, shared.held
        self._rews: Any = self._buffers.rew.data
        self._firsts: Any = self._buffers.first.data
        self._write_ob = self._ob_layout.batch_writer(self._buffers.ob)
        self._write_last_ob = self._ob_layout.batch_writer(self._buffers.last_ob)
        self.objects = objects_in(self._buffers.arrays())
        if str((spaces.ob_space, spaces.ac_space)) == str((self.env.ob_space, self.env.ac_space)):
            self._advance = move_into(self.env, self._buffers)
        if self._advance is None:
            self._publish()
        else:
            self.flags = ENDING

    def act(self, objects: list[np.ndarray] | None = None) -> None:
        if objects:
            for target, array in zip(objects_in(self._actions), objects, strict=True):
                target[...] = array
        if self._advance is not None and not self.holds:
            self._advance(self._actions)
            return
        # Copies, since the env may keep them.
        if self._ac_layout.is_leaf:
            ac = self._actions[0].copy()
        else:
            ac = self._ac_layout.build([array.copy() for array in self._actions])
        if self.holds:
            self.env._act_except(ac, self._held.copy())
        else:
            self.env.act(ac)
        if self._advance is None:
            self._publish()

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
        try:
            result = self.env.callmethod(method, *args, **kwargs)
        except Exception:
            try:
                self._refresh()
            except Exception:
                self.flags |= BROKEN
            raise
        self._refresh()
        rows = result if isinstance(result, list) else []
        return dump_rows(rows, result, f"the result of {method}")

    def _refresh(self) -> None:
        """A method may have changed what there is to observe, or left nothing."""
        if self._advance is None:
            self._publish()
        elif self.env._unsettled:  # type: ignore[attr-defined]
            self.env.observe()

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
        if not self.wants_ending:
            self.flags = 0
        elif not self.flags or buffers.first.any():
            self.ending()
