"""Drives an ``Env`` by ``reset`` and ``step``, for adapters to libraries that work that way."""

from __future__ import annotations

import secrets
import warnings
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from batchenv.core.attempt import NOTHING, Attempt
from batchenv.core.batch import Batch, ManualReset, direct_batch, keep_last_frames, last_frames
from batchenv.core.calls import EXTEND, ask
from batchenv.core.declaration import is_ours
from batchenv.core.env import Env, expect_env
from batchenv.core.info import InfoParts, without_unread_frame
from batchenv.core.layout import Layout
from batchenv.core.reset import RESTART, ResetRequest, row_mask
from batchenv.core.row_calls import RowCall, call_real_envs
from batchenv.core.saved import Columns, Restore, StateError
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.snapshot import snapshot
from batchenv.core.step_options import StepOptions, plain_options
from batchenv.core.wrapper import layers, unwrap
from batchenv.errors import BatchEnvError, ClosedError, NoMethodError, UsageError

_T = TypeVar("_T")
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class StepResult(NamedTuple):
    """The results of one step.

    In the rows that ended, ``ob`` already belongs to the next episode. ``last_ob`` is a batch that
    holds their final observations, or ``None`` if no row ended.
    """

    ob: Any
    rew: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    last_ob: Any
    ended: np.ndarray
    rows: list[int]  # the indices of the rows that ended


class Stepper:
    """Provides ``reset`` and ``step`` over an ``Env``, for use by an adapter.

    For each step, the adapter calls ``start`` and ``finish``, and passes its return value through
    ``deliver``. If an exception keeps a step or a reset from being delivered, the caller's next
    action would be based on a stale observation. That action is rejected.

    Args:
        autoreset: False if the adapter returns final observations, and resets in a later call. The
            rows of an unwrapped batch then wait for that call. Under wrappers they start their next
            episodes at once, and the stepper hides the first observations of those episodes until
            the adapter asks for a reset.
        uncast_actions: True if the envs should get continuous actions in the caller's dtype.
    """

    def __init__(self, env: Env, *, autoreset: bool = True, uncast_actions: bool = False) -> None:
        expect_env(env, "env")
        batch = direct_batch(env)
        self.env = env if batch is None else ManualReset(batch)
        self.ob_layout = Layout(env.ob_space, "observation")
        self._source = unwrap(env)
        self._users_layers = [type(x).__name__ for x in layers(env) if not is_ours(type(x))]
        self._shows_last_obs = not autoreset
        self._autoreset = autoreset or batch is None or not batch._backend.can_wait
        self._has_habits = self.has_started = self._has_warned = self._keeps_last_frames = False
        self._previous: Any = None
        self.undelivered: Attempt | None = None
        self._nobody = np.zeros(env.num, bool)
        # A mask of the rows whose next episode the caller has not seen yet.
        self.unclaimed = np.ones(env.num, bool)
        # If those rows have just ended an episode, this batch holds their final observations.
        self.last_ob: Any = None
        if not self._has_waiting_rows():
            self.unclaimed &= np.all(env.observe()[2])
            self._detect_habits()
        self._ac_layout = Layout(env.ac_space, "action")
        leaves = enumerate(self._ac_layout.leaves)
        self._float_leaves = {i: leaf.dtype for i, leaf in leaves if leaf.dtype.kind == "f"}
        self._ac_dtype = self._float_leaves.get(0) if self._ac_layout.is_leaf else None
        self.keeps_action_dtype = uncast_actions and batch is not None

    def _detect_habits(self) -> None:
        """Detect reused buffers and missing final observations. This needs an observation."""
        env = self.env
        self._is_blind = env.ending().ob is None
        # Trainers keep an observation across the next step, which `copy=False` would overwrite.
        twice = [self.ob_layout.flatten(env.observe()[1]) for _ in range(2)]
        reuses = any(map(np.may_share_memory, *twice))
        self._observe = (lambda: snapshot(env.observe())) if reuses else (lambda: env.observe())
        self._has_habits = True
        if self._shows_last_obs and self._autoreset and "rgb" in env.get_info()[0]:
            self._ask_for_last_frames()

    def _ask_for_last_frames(self) -> None:
        try:
            keep_last_frames(self.env, secrets.token_hex(4), [True] * self.env.num)
            self._keeps_last_frames = True
        except NoMethodError:
            pass  # the env resets its rows internally, so final frames are not available

    def _has_waiting_rows(self) -> bool:
        source = self._source
        if not isinstance(source, Batch) or source.num != self.env.num:
            return False
        if not source._backend.has_pending_rows:
            return False
        source._backend.wait()
        return bool(source._backend.buffers.waiting.any())

    def reset(
        self, seed: Seed = None, mask: Any = None, options: Any = None
    ) -> tuple[Any, list[dict[str, Any]]]:
        """Start episodes, and return the observation and each row's reset info.

        A row whose new episode the caller has not seen yet keeps that episode, unless the row gets
        a seed or options.
        """
        env = self.env
        seeds = row_seeds(seed, env.num)
        asked = row_mask(mask, env.num)
        each = list(options) if isinstance(options, list) else [options] * env.num
        is_plain = np.array([s is None and not o for s, o in zip(seeds, each, strict=True)])
        try:
            self._expect_nothing_missed()
        except BatchEnvError:
            if not asked.all():
                raise
            self.unclaimed = self._nobody
        were_waiting = self.reset_waiting(ResetRequest(seeds, asked, each))
        due = asked & ~were_waiting & ~(self.unclaimed & is_plain)
        if due.any():
            # Gymnasium envs get the options unchanged, even empty ones. Other envs may not accept
            # options at all.
            is_given = any(each) or (env._stack_traits.is_exact and each != [None] * env.num)
            try:
                self._restart([seeds, due.tolist()], {"options": each} if is_given else {})
            except NoMethodError:
                if not is_plain.all() or not np.all(env.observe()[2]):
                    warnings.warn(
                        "reset is ignored, seed included: the env has no restart(seeds, mask)",
                        stacklevel=3,
                    )
        if not self._has_habits:
            self._detect_habits()
        self.unclaimed = self.unclaimed & ~asked
        self.has_started = True
        return self._observe()[1], [info.get("reset_info", {}) for info in env.get_info()]

    def reset_waiting(self, request: ResetRequest | None = None) -> np.ndarray:
        """Reset the requested rows that are waiting for it, and return their mask."""
        source = self._source
        if not isinstance(source, Batch) or source.num != self.env.num:
            return self._nobody
        try:
            return source._reset_waiting(request or ResetRequest.unseeded(~self._nobody))
        except BaseException:
            self.unclaimed = self._nobody  # the failure may have left only some of the rows reset
            raise

    def _restart(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        attempt = Attempt(self.env)
        self.undelivered = self.undelivered or attempt
        attempt.call(RESTART, args, kwargs)
        if self.env._stack_traits.is_real_time:
            self.env.callmethod(EXTEND)

    def deliver(self, result: _T) -> _T:
        """Record that the last step or reset has reached the caller, and return ``result``."""
        self.undelivered = None
        return result

    def _expect_nothing_missed(self) -> None:
        if self.undelivered is None:
            return
        self.env.observe()
        if self.undelivered.outcome() is not NOTHING:
            raise ClosedError(
                "the last step or reset was interrupted, or failed, before it could return what "
                "the env had done; call reset() to start new episodes"
            )
        self.undelivered = None

    def reads_buffers(self) -> bool:
        """Return True if a step's results can be read straight from the batch's buffers."""
        is_bare = isinstance(self.env, ManualReset) and not self.env._batch._backend.is_remote
        return is_bare and not self._is_blind

    def note_change(self) -> None:
        """Record a change to the env, so that the first reset does not reuse an older episode."""
        if not self.has_started:
            self.unclaimed = self._nobody

    def begin(self) -> None:
        """Start the first episodes, if the caller needs them before any reset."""
        if not self._has_habits:
            self.reset_waiting()
            self._detect_habits()

    def start(self, ac: Any, held: np.ndarray | None = None) -> None:
        """Begin a step in all rows except those in the mask ``held``."""
        if self.undelivered is not None:
            self._expect_nothing_missed()
        if not self._has_habits:
            self.begin()
        # If the final observation is unknown, the previous one is used instead, as in gym3. That is
        # allowed only after a termination, where nothing is bootstrapped from it.
        self._previous = snapshot(self.env.observe()[1]) if self._is_blind else None
        ac, options = self.prepare_step(ac, held)
        self.undelivered = attempt = Attempt(self.env)
        attempt.act(ac, options)
        self.unclaimed = self._nobody

    def prepare_step(self, ac: Any, held: np.ndarray | None) -> tuple[Any, StepOptions]:
        """Return the arguments of ``Attempt.act``."""
        casts_actions = True
        is_as_in_space = type(ac) is np.ndarray and ac.dtype is self._ac_dtype
        if self.keeps_action_dtype and self._float_leaves and not is_as_in_space:
            ac, casts_actions = self._in_one_dtype(ac)
        if held is None:
            return ac, plain_options(self._autoreset, casts_actions)
        is_dummy = not self.env._stack_traits.can_hold
        return ac, StepOptions(held, is_dummy, self._autoreset, casts_actions)

    def _in_one_dtype(self, ac: Any) -> tuple[Any, bool]:
        """Return the action, and whether its continuous leaves have their spaces' dtypes.

        If they do not, all of them are made float32, or all float64.
        """
        leaves = self._ac_layout.flatten(ac)
        given = {i: getattr(leaves[i], "dtype", _FLOAT64) for i in self._float_leaves}
        if given == self._float_leaves:
            return ac, True
        wanted = _FLOAT32 if all(dtype == _FLOAT32 for dtype in given.values()) else _FLOAT64
        for index in given:
            array = self._ac_layout.leaves[index].fit(leaves[index], self.env.num)
            leaves[index] = array.astype(wanted, copy=False)
        return self._ac_layout.build(leaves), False

    def skip(self) -> None:
        """Make every row skip a step. The result must be delivered like that of any step."""
        self._expect_nothing_missed()
        attempt = Attempt(self.env)
        attempt.has_returned = True
        self.undelivered = attempt
        self.reset_waiting()
        self.unclaimed = self._nobody

    def finish(self, held: np.ndarray | None = None) -> StepResult:
        rew, ob, first = self._observe()
        self.has_started = True
        first = np.array(first, bool) if held is None else np.greater(first, held)
        rows = first.nonzero()[0].tolist()
        if not rows:
            return StepResult(ob, rew, first.copy(), first.copy(), None, first, rows)
        if (
            not self._autoreset
        ):  # The rows that ended have not been reset, so `ob` holds their final observations.
            truncated = self.env._truncated() & first
            return StepResult(ob, rew, first ^ truncated, truncated, ob, first, rows)
        truncated, last_ob = self.env.ending()
        if held is not None:
            truncated = truncated & first
        if last_ob is None:
            self._refuse_or_warn_of_stand_in(truncated & first)
            last_ob = self._previous
        return StepResult(ob, rew, first & ~truncated, truncated, last_ob, first, rows)

    def as_gymnasium_has_them(self, step: StepResult) -> tuple[np.ndarray, np.ndarray]:
        """Return the step's rewards in float64 and its truncation flags, as Gymnasium would.

        A row may be both truncated and terminated. The values are the env's own, unless a layer has
        changed them.
        """
        if not self.env._stack_traits.is_exact:
            return np.array(step.rew, np.float64), step.truncated
        buffers = cast(Batch, self._source)._backend.buffers
        if self._users_layers and not np.array_equal(buffers.rew, step.rew, equal_nan=True):
            raise UsageError(
                f"{' or '.join(self._users_layers)} has changed the rewards, but its class does "
                "not declare that; add 'rewards' to the changes= of its class"
            )
        truncated = buffers.exact_truncated & step.ended if step.rows else step.truncated
        return buffers.exact_rew.copy(), truncated

    def exact_rewards(self) -> np.ndarray:
        """Return the batch's own array of float64 rewards. This needs the trait ``is_exact``."""
        return cast(Batch, self._source)._backend.buffers.exact_rew

    def _refuse_or_warn_of_stand_in(self, truncated: np.ndarray) -> None:
        name = self.env._stack_traits.last_ob_hidden_by
        cause, cure = "the env's ending() has no observation", "Have it return one"
        if name is not None:
            cause = f"{name} changes the observations, but not the final observations in ending()"
            cure = (
                "If it does not change observations, declare what it does change, as in "
                f"`class {name}(..., changes='rewards')`; otherwise subclass batchenv.MapOb, or "
                "define ending()"
            )
        if truncated.any():
            raise UsageError(
                f"{cause}, so the last observation of this truncated episode is not known, and a "
                f"trainer would bootstrap from it. {cure}",
                truncated.nonzero()[0],
            )
        if name is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{cause}, so the last observation of an episode is not known, and the one before "
                f"it is used instead. {cure}",
                stacklevel=2,
            )

    def step(self, ac: Any) -> StepResult:
        self.start(ac)
        return self.finish()

    def where(self, mask: np.ndarray, chosen: Any, others: Any) -> Any:
        """Return observations from ``chosen`` in the rows of ``mask``, and else from ``others``."""
        if chosen is others:
            return others
        layout = self.ob_layout
        leaves = [np.array(leaf) for leaf in layout.flatten(others)]
        for leaf, source in zip(leaves, layout.flatten(chosen), strict=True):
            leaf[mask] = source[mask]
        return layout.build(leaves)

    def infos(self) -> list[dict[str, Any]]:
        """Return each row's info, without rendering its frame."""
        if self.env._has_no_infos():
            return [{} for _ in range(self.env.num)]
        if isinstance(self.env, ManualReset):
            return self.env.infos_without_frames()
        return [
            info.copy() if type(info) is dict else without_unread_frame(info)
            for info in self.env.get_info()
        ]

    def info_parts(self) -> InfoParts | None:
        """Return the infos in their cheapest form, or ``None`` if there are none."""
        if self.env._has_no_infos():
            return None
        columns = self.env._info_columns()
        return InfoParts.of(self.infos()) if columns is None else InfoParts(columns, {}, {})

    def keep_ended(self, step: StepResult) -> None:
        """Record the rows that ended in ``step`` and their final observations, until a reset."""
        self.unclaimed = step.ended
        self.last_ob = step.last_ob

    def with_last_obs(self, ob: Any) -> Any:
        """Return ``ob``, with the final observations filled in for the rows that have ended."""
        ended = self.ended_rows()
        return self.where(ended, self.last_ob, ob) if self._autoreset and ended.any() else ob

    def ended_rows(self) -> np.ndarray:
        """Return a mask of the rows that have ended, and have not had a reset since."""
        return self._nobody if self.last_ob is None else self.unclaimed

    def frames(self) -> list[Any]:
        self.begin()
        frames = [info.get("rgb") for info in self.env.get_info()]
        if self._keeps_last_frames and self.ended_rows().any():
            kept = last_frames(self.env)
            for row in self.ended_rows().nonzero()[0].tolist():
                # If the shapes differ, a wrapper transforms frames, and the kept one bypassed it.
                if getattr(kept[row], "shape", 0) == getattr(frames[row], "shape", None):
                    frames[row] = kept[row]
        return frames

    def ask(self, name: str) -> Any:
        """Return an attribute of row 0, or ``None``, without triggering that row's first reset."""
        if not self._has_waiting_rows():
            return ask(self.env, name)
        try:
            return call_real_envs(self.env, RowCall("peek", (name,)), [0])[0]
        except NoMethodError:
            return ask(self.env, name)

    def render_mode(self) -> str | None:
        if self._has_waiting_rows():
            return "rgb_array" if self.ask("render_mode") == "rgb_array" else None
        return "rgb_array" if "rgb" in self.env.get_info()[0] else None

    # Checkpoints.

    @property
    def is_between_steps(self) -> bool:
        return self.undelivered is None

    def save(self) -> Columns:
        return {
            "unclaimed": self.unclaimed.copy(),
            "has ended": self.ended_rows().copy(),
            "has started": np.full(self.env.num, self.has_started),
        }

    def plan_load(self, rows: Columns) -> Restore:
        """Return a function that restores the stepper. Call it after the env is restored."""
        has_ended = rows["has ended"]
        if has_ended.any() and not self._shows_last_obs:
            raise StateError(
                "the state was saved at the end of an episode, by an adapter that resets in a "
                "later call; restore it into an adapter of the same class and autoreset mode",
                has_ended.nonzero()[0],
            )

        def restore() -> None:
            if not self._has_habits:
                self._detect_habits()
            self.undelivered = None
            self.has_started = bool(rows["has started"].any())
            self.unclaimed = rows["unclaimed"].copy()
            self.last_ob = None
            if has_ended.any():
                last_ob = self.env.ending().ob
                self.last_ob = self._observe()[1] if last_ob is None else last_ob

        return restore


class SingleStepper(Stepper):
    """A ``Stepper`` for a batch of one row, whose values have no batch axis."""

    def __init__(self, env: Env) -> None:
        super().__init__(env, autoreset=False)
        if env.num != 1:
            raise UsageError(
                f"a single env needs num=1; got num={env.num}. Use ToGymnasiumVectorEnv"
            )

    def reset_one(self, seed: Seed, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        ob, infos = self.reset(seed, None, options)
        return self.deliver((self.ob_layout.row(ob, 0), infos[0]))

    def step_one(self, ac: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step, and return Gymnasium's five values. The caller must pass them to ``deliver``."""
        step = self.step(self._ac_layout.batch_of_one(ac))
        info = self.infos()[0]
        info.pop("reset_info", None)
        self.keep_ended(step)
        ob = self.ob_layout.row(step.ob if step.last_ob is None else step.last_ob, 0)
        rew, truncated = self.as_gymnasium_has_them(step)
        return ob, float(rew[0]), bool(step.terminated[0]), bool(truncated[0]), info
