"""Drives an ``Env`` by ``reset`` and ``step``, for adapters to libraries that think so."""

from __future__ import annotations

import operator
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from batchenv.core.attempt import NOTHING, Attempt
from batchenv.core.calls import EXTEND, VISIT, ask
from batchenv.core.env import Env, expect_env, is_ours
from batchenv.core.info import without_unread_frame
from batchenv.core.layout import Layout
from batchenv.core.progress import Hold
from batchenv.core.reset import OPEN, RESTART, row_mask
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.snapshot import snapshot
from batchenv.core.source import BufferedEnv, direct_progress
from batchenv.core.wrapper import layers, unwrap
from batchenv.errors import BatchEnvError, ClosedError, NoMethodError, UsageError

_T = TypeVar("_T")
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class StepResult(NamedTuple):
    """``ob`` already belongs to the next episode in the rows that ended. ``last_ob`` is a batch
    that holds their last observations, or ``None`` if no row ended."""

    ob: Any
    rew: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    last_ob: Any
    ended: np.ndarray
    rows: list[int]  # those that ended


class Stepper:
    """An adapter calls ``start`` and ``finish`` for a step, and passes what it makes of that
    through ``hand_over``. If an exception keeps a step or a reset from being handed over, the next
    action would be for an observation that the env has left, so it is refused."""

    def __init__(self, env: Env, *, uncast_actions: bool = False) -> None:
        """With ``uncast_actions``, Gymnasium rows get real actions in the caller's dtype."""
        expect_env(env, "env")
        self.env = env
        self.ob_layout = Layout(env.ob_space, "observation")
        self._direct = direct_progress(env)
        self._has_looked = self._has_started = self._has_warned = False
        self._previous: Any = None
        self._not_handed_over: Attempt | None = None
        self._nobody = np.zeros(env.num, bool)
        # The rows that stand at the start of an episode that has not been handed out yet.
        self.unclaimed = np.ones(env.num, bool)
        if not self._owes_resets():
            self.unclaimed &= np.all(env.observe()[2])
            self._look()
        ac_layout = Layout(env.ac_space, "action")
        self._flatten_action = ac_layout.flatten
        leaves = enumerate(ac_layout.leaves)
        self._real_leaves = [(i, leaf.dtype) for i, leaf in leaves if leaf.dtype.kind == "f"]
        self.has_real_actions = bool(self._real_leaves)
        self._passes_dtype_on = self.has_real_actions and uncast_actions and bool(self._direct)
        self._users_layers = [type(x).__name__ for x in layers(env) if not is_ours(type(x))]

    def _look(self) -> None:
        """Learn the env's habits. That takes an observation, so it waits for the first reset."""
        env = self.env
        self._is_blind = env.ending().ob is None
        # Trainers keep an observation across the next step, which `copy=False` would overwrite.
        twice = [self.ob_layout.flatten(env.observe()[1]) for _ in range(2)]
        reuses = any(map(np.may_share_memory, *twice))
        self._observe = (lambda: snapshot(env.observe())) if reuses else (lambda: env.observe())
        self._has_looked = True

    def _owes_resets(self) -> bool:
        source = unwrap(self.env)
        return source._stack_progress.owes_resets and source.num == self.env.num

    def patiently(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call ``function``, during which a Gymnasium row gets no reset unless asked to."""
        if self._direct is None:
            return function(*args)
        try:
            self._direct.patient_thread = threading.get_ident()
            return function(*args)
        finally:
            self._direct.patient_thread = None

    def reset(
        self, seed: Seed = None, mask: Any = None, options: Any = None
    ) -> tuple[Any, list[dict[str, Any]]]:
        """Start episodes, and give the observation and each row's reset info. A row whose episode
        is unclaimed keeps it, unless it gets a seed or options."""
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
        origin = env._stack_traits.origin
        if origin is not None and origin.is_accelerated and env._stack_progress.is_fresh():
            # To the real env this is the first reset, which has the seed that `make` was given.
            pairs = zip(seeds, origin.seeds, is_plain, strict=True)
            seeds = [made if seed is None and not plain else seed for seed, made, plain in pairs]
        due = asked & ~self._open(seeds, asked, each) & ~(self.unclaimed & is_plain)
        if due.any():
            # A Gymnasium row gets even empty options as they are, and others need not take any.
            is_given = any(each) or (env._stack_traits.is_exact and each != [None] * env.num)
            try:
                self._restart([seeds, due.tolist()], {"options": each} if is_given else {})
            except NoMethodError:
                if not is_plain.all() or not np.all(env.observe()[2]):
                    warnings.warn(
                        "reset is ignored, seed included: the env has no restart(seeds, mask)",
                        stacklevel=3,
                    )
        if not self._has_looked:
            self._look()
        self.unclaimed = self.unclaimed & ~asked
        self._has_started = True
        return self._observe()[1], [info.get("reset_info", {}) for info in env.get_info()]

    def _open(self, seeds: list[Any], mask: np.ndarray, options: list[Any]) -> np.ndarray:
        """Give the rows of ``mask`` the resets that they are owed, and tell which were owed one."""
        if not self._owes_resets():
            return self._nobody
        try:
            return np.array(self.env.callmethod(OPEN, seeds, mask.tolist(), options), bool)
        except BaseException:
            self.unclaimed = self._nobody  # some rows may have had theirs, and others not
            raise

    def _restart(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        attempt = Attempt(self.env)
        self._not_handed_over = self._not_handed_over or attempt
        attempt.call(RESTART, args, kwargs)
        if self.env._stack_traits.is_real_time:
            self.env.callmethod(EXTEND)

    def hand_over(self, result: _T) -> _T:
        """``result``, which the adapter is about to return for the last step or reset."""
        self._not_handed_over = None
        return result

    def _expect_nothing_missed(self) -> None:
        if self._not_handed_over is None:
            return
        self.env.observe()
        if self._not_handed_over.outcome() is not NOTHING:
            raise ClosedError(
                "the last step or reset was interrupted, or failed, before it could return what "
                "the env had done; call reset() to start new episodes"
            )
        self._not_handed_over = None

    def note_change(self) -> None:
        """The env has been changed, so the first reset must not hand out an older episode."""
        if not self._has_started:
            self.unclaimed = self._nobody

    def begin(self) -> None:
        """Start the first episodes, if the caller needs them before any reset."""
        if not self._has_looked:
            self._open([None] * self.env.num, ~self._nobody, [None] * self.env.num)
            self._look()

    def start(self, ac: Any, hold: Hold | None = None) -> None:
        """Act, in all rows but those of ``hold``."""
        if self._not_handed_over is not None:
            self._expect_nothing_missed()
        if not self._has_looked:
            self.begin()
        # Where the last observation cannot be known, the one before it stands in, as in gym3.
        # That is done only after a termination, from which nothing is bootstrapped.
        self._previous = snapshot(self.env.observe()[1]) if self._is_blind else None
        self._not_handed_over = attempt = Attempt(self.env)
        if self._passes_dtype_on and (dtype := self.real_dtype_of(ac)) is not None:
            try:
                attempt.progress.real_dtype = dtype
                attempt.act(ac, hold)
            finally:
                attempt.progress.real_dtype = None
        else:
            attempt.act(ac, hold)
        self.unclaimed = self._nobody

    def real_dtype_of(self, ac: Any) -> np.dtype | None:
        """The dtype of the real actions, if it is not that of their space."""
        leaves = self._flatten_action(ac)
        given = [getattr(leaves[index], "dtype", _FLOAT64) for index, _ in self._real_leaves]
        if given == [dtype for _, dtype in self._real_leaves]:
            return None
        return _FLOAT32 if all(dtype == _FLOAT32 for dtype in given) else _FLOAT64

    def skip(self) -> None:
        """Let every row sit out a step, whose result is handed over like any other."""
        self._expect_nothing_missed()
        attempt = Attempt(self.env)
        attempt.has_returned = True
        self._not_handed_over = attempt
        self._open([None] * self.env.num, ~self._nobody, [None] * self.env.num)
        self.unclaimed = self._nobody

    def finish(self, held: np.ndarray | None = None) -> StepResult:
        rew, ob, first = self._observe()
        self._has_started = True
        first = np.array(first, bool) if held is None else np.asarray(first, bool) & ~held
        rows = first.nonzero()[0].tolist()
        if not rows:
            return StepResult(ob, rew, first.copy(), first.copy(), None, first, rows)
        truncated, last_ob = self.env.ending()
        if held is not None:
            truncated = truncated & first
        if last_ob is None:
            self._refuse_or_warn_of_stand_in(truncated & first)
            last_ob = self._previous
        return StepResult(ob, rew, first & ~truncated, truncated, last_ob, first, rows)

    def as_gymnasium_has_them(self, step: StepResult) -> tuple[np.ndarray, np.ndarray]:
        """The step's rewards in float64, and its truncation flags, which may be true beside those
        of termination. They are the env's own, unless a layer has changed them."""
        if not self.env._stack_traits.is_exact:
            return np.array(step.rew, np.float64), step.truncated
        buffers = cast(BufferedEnv, unwrap(self.env))._buffers
        if self._users_layers and not np.array_equal(buffers.rew, step.rew, equal_nan=True):
            raise UsageError(
                f"{' or '.join(self._users_layers)} has changed the rewards, but says that it does "
                "not; add 'rewards' to the changes= of its class"
            )
        truncated = buffers.exact_truncated & step.ended if step.rows else step.truncated
        return buffers.exact_rew.copy(), truncated

    def _refuse_or_warn_of_stand_in(self, truncated: np.ndarray) -> None:
        name = self.env._stack_traits.last_ob_hidden_by
        cause, cure = "the env's ending() has no observation", "Have it return one"
        if name is not None:
            cause = f"{name} changes what is observed but not ending()"
            cure = (
                "If it leaves observations alone, say what it does change, as in "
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
                f"it stands in. {cure}",
                stacklevel=2,
            )

    def step(self, ac: Any) -> StepResult:
        self.start(ac)
        return self.finish()

    def where(self, mask: np.ndarray, chosen: Any, others: Any) -> Any:
        """A batch of observations from ``chosen`` in the rows of ``mask``, and else ``others``."""
        layout = self.ob_layout
        leaves = [np.array(leaf) for leaf in layout.flatten(others)]
        for leaf, source in zip(leaves, layout.flatten(chosen), strict=True):
            leaf[mask] = source[mask]
        return layout.build(leaves)

    def infos(self) -> list[dict[str, Any]]:
        """Each row's info, without rendering its frame."""
        if self.env._has_no_infos():
            return [{} for _ in range(self.env.num)]
        return [
            info.copy() if type(info) is dict else without_unread_frame(info)
            for info in self.env.get_info()
        ]

    def frames(self) -> list[Any]:
        self.begin()
        return [info.get("rgb") for info in self.env.get_info()]

    def ask(self, name: str) -> Any:
        """As ``calls.ask``, but it brings on no reset."""
        if not self._owes_resets():
            return ask(self.env, name)
        peek = operator.methodcaller("peek", name)
        try:
            return self.env.callmethod(VISIT, [peek] + [None] * (self.env.num - 1))[0]
        except NoMethodError:
            return None

    def render_mode(self) -> str | None:
        if self._owes_resets():  # so the rows are Gymnasium's, which say it without being reset
            mode = self.ask("render_mode")
            return mode if mode == "rgb_array" else None
        return "rgb_array" if "rgb" in self.env.get_info()[0] else None


class SingleStepper(Stepper):
    """For a batch of one row, with values that have no batch axis."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        if env.num != 1:
            raise UsageError(
                f"a single env needs num=1; got num={env.num}. Use ToGymnasiumVectorEnv"
            )
        self._ac_layout = Layout(env.ac_space, "action")

    def reset_one(self, seed: Seed, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        ob, infos = self.reset(seed, None, options)
        return self.hand_over((self.ob_layout.row(ob, 0), infos[0]))

    def step_one(self, ac: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Gymnasium's five values, which are still to be handed over."""
        step = self.step(self._ac_layout.batch_of_one(ac))
        info = self.infos()[0]
        info.pop("reset_info", None)
        self.unclaimed = step.ended
        ob = self.ob_layout.row(step.ob if step.last_ob is None else step.last_ob, 0)
        rew, truncated = self.as_gymnasium_has_them(step)
        return ob, float(rew[0]), bool(step.terminated[0]), bool(truncated[0]), info
