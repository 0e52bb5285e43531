"""A twin with its real envs' wrappers on top. Each wrapper runs for all rows as a *stage*."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.core.buffers import Buffers, any_of
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.info import InfoColumns, InfoParts
from batchenv.core.layout import ActionCheck
from batchenv.core.reset import ResetRequest
from batchenv.core.row_calls import RowCall
from batchenv.core.snapshot import copy_rows, snapshot
from batchenv.core.step_options import StepOptions, plain_options
from batchenv.errors import blame
from batchenv.interop.gym_api import GymRow
from batchenv.interop.gym_rows import GymRows
from batchenv.twins.base import Twin, TwinSavedAsRealEnvs
from batchenv.twins.hand_over import HandedOverRows
from batchenv.twins.harmless_calls import name_read_by
from batchenv.twins.real_envs import NoTwinError, RealEnvs
from batchenv.twins.wrappers.stage import EVERY_ROW, Returned, Stage

# For each wrapper, innermost first: its kind of stage, and each row's real wrapper.
Plan = list[tuple[type[Stage], list[Any]]]

# Indexed by `casts_actions`.
_WITHOUT_AUTORESET = plain_options(False, False), plain_options(False, True)
_GETTERS = ("get_total_steps", "get_episode_rewards", "get_episode_lengths", "get_episode_times")


class WrappedEnvs(RealEnvs):
    """The user's own ``envs``. ``bases`` has the same envs without the lifted wrappers."""

    def __init__(self, envs: list[Any], bases: RealEnvs, make: Callable[[int], Any] | None) -> None:
        vars(self).update(vars(bases))
        self._bases = bases
        self.make_again = make
        self.rows = {row: GymRow(env, None) for row, env in enumerate(envs)}
        self.render_mode = self.rows[0].render_mode
        self.ob_space = from_gym_space(envs[0].observation_space)
        self.ac_space = from_gym_space(envs[0].action_space)

    def row(self, row: int, *, reset: bool) -> GymRow:
        self._bases.row(row, reset=reset)  # reset the base env only, so that no wrapper sees it
        return self.rows[row]


class LiftedTwin(TwinSavedAsRealEnvs):
    """Runs the wrappers' stages over ``inner``, the twin of the envs under the wrappers.

    ``inner`` is always stepped without autoreset, since the wrappers must see an episode's final
    observation before the reset.
    """

    def __init__(
        self, inner: Twin, plan: Plan, real: WrappedEnvs, seeds: Sequence[int | None]
    ) -> None:
        super().__init__(real.ob_space, real.ac_space, inner.num)
        self.inner = inner
        inner.is_lifted = True
        self.progress = inner.progress
        self.may_hang = True  # a user's function or a video encoder can block
        self.uses_threads = inner.uses_threads
        self.state_names = inner.state_names
        self.pure_methods = (*inner.pure_methods, *_GETTERS)
        self._plan = plan
        self._make_stages()
        if self._changes_obs and not inner.real.first_results.has_dtypes_of_space:
            raise NoTwinError(
                "the env's observations have a different dtype from its observation_space, so its "
                "wrappers would round them differently over a twin"
            )
        self._ac_dtype = self.ac_layout.leaves[0].dtype
        self._inner_ac_dtype = inner.ac_layout.leaves[0].dtype
        self._check_inner_actions = ActionCheck(inner.ac_space, self.num)
        self._all_rows = range(self.num)
        self._added_infos: dict[int, dict[str, Any]] = {}  # by row: what the wrappers have added
        self._begin(real, seeds)

    def _make_stages(self) -> None:
        self.stages = [kind(wrappers, self.inner) for kind, wrappers in self._plan]
        self._action_stages = [x for x in reversed(self.stages) if x.changes_actions]
        self._result_stages = [x for x in self.stages if not x.changes_actions]
        self._changes_obs = not all(x.keeps_state_in_wrappers for x in self._result_stages)

    def bind(self, buffers: Buffers) -> None:
        super().bind(buffers)
        self._write_ob = self.ob_layout.batch_writer(buffers.ob)

    def describe(self) -> str:
        names = [type(next(filter(None, wrappers))).__name__ for _, wrappers in self._plan]
        return (
            f"{self.inner.describe()}, under {', '.join(names)}" if names else self.inner.describe()
        )

    def make_like_new(self) -> Twin:
        return LiftedTwin(self.inner.make_like_new(), self._plan, self.real, self._first_seeds)  # type: ignore[arg-type]

    def release(self) -> None:
        self.inner.release()

    # Steps and resets.

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        inner, buffers, held = self.inner, self.buffers, options.held
        inner.progress = self.progress
        index: Any = EVERY_ROW if held is None else (~held).nonzero()[0]
        rows = self._all_rows if held is None else index.tolist()
        casts_actions = options.casts_actions
        inner_actions = actions
        if self._action_stages and rows:
            try:
                inner_actions, casts_actions = self._inner_actions(actions[0], rows, casts_actions)
            except Exception as error:
                # The real envs will either raise the same error or accept the action.
                why = f"of an action that the twin cannot take ({error})"
                self.step_real_envs_instead(why, actions, options)
                return
        if (obstacle := inner.why_not_to_step(casts_actions)) is not None:
            self.step_real_envs_instead(obstacle, actions, options)
            return
        if held is not None and any_of(buffers.waiting):
            self._reset_rows(ResetRequest.unseeded(buffers.waiting.copy()))
        if not rows:
            return
        if held is None:
            inner.step(inner_actions, _WITHOUT_AUTORESET[casts_actions])
        else:
            inner.step(inner_actions, StepOptions(held, False, False, casts_actions))

        results = self._results_of(rows, index)
        inner_buffers = inner.buffers
        results.rewards = inner.real_rewards(inner_buffers.exact_rew[index])
        ended = inner_buffers.first if held is None else inner_buffers.first > held
        if has_ended := any_of(ended):
            results.terminated = (ended > inner_buffers.truncated)[index].tolist()
            results.truncated = (ended & inner_buffers.exact_truncated)[index].tolist()
        else:
            results.terminated, results.truncated = [False] * len(rows), [False] * len(rows)
        try:
            for stage in self._result_stages:
                stage.step(results)
            buffers.exact_rew[index] = results.rewards
        except Exception as error:
            raise blame(error, rows[0], "a wrapper's step") from error
        buffers.rew[...] = buffers.exact_rew
        self._show(results)
        if self._added_infos or (results.infos is not None and any(results.infos)):
            self._keep_infos(results, held)
        buffers.first[index] = False
        if has_ended or any(results.truncated):
            self._end_episodes(results, options)

    def _inner_actions(
        self, actions: np.ndarray, rows: Sequence[int], casts: bool
    ) -> tuple[list[np.ndarray], bool]:
        keeps_dtype = not casts and self._ac_dtype.kind == "f"
        actions = actions.astype(actions.dtype if keeps_dtype else self._ac_dtype)
        for stage in self._action_stages:
            actions = stage.act(actions, rows)
        if self._inner_ac_dtype.kind != "f":
            return self._check_inner_actions(actions), True
        if actions.dtype != self._inner_ac_dtype and actions.dtype != np.float64:
            raise TypeError(f"its dtype is {actions.dtype}")
        return self._check_inner_actions(actions), actions.dtype == self._inner_ac_dtype

    def _results_of(self, rows: Sequence[int], index: Any) -> Returned:
        if not self._changes_obs:  # no stage reads the observations
            return Returned(rows, index, None)
        leaves = self.inner.buffers.ob
        if index is not EVERY_ROW:
            leaves = [leaf[index] for leaf in leaves]
        else:  # copy, since a wrapper may keep or modify its input
            leaves = list(map(copy_rows, leaves))
        return Returned(rows, index, self.inner.build_ob(leaves))

    def _show(self, results: Returned) -> None:
        if not self._changes_obs:
            self._write_ob(self.inner.build_ob(list(self.inner.buffers.ob)))
            return
        if results.index is EVERY_ROW:
            self._write_ob(results.batch())
            return
        layout = self.ob_layout
        values = layout.flatten(results.batch())
        for leaf, target, value in zip(layout.leaves, self.buffers.ob, values, strict=True):
            target[results.index] = leaf.fit(value, len(results.rows))

    def _keep_infos(self, results: Returned, held: np.ndarray | None) -> None:
        if self._added_infos:
            kept = self._added_infos.items()
            self._added_infos = {} if held is None else {row: x for row, x in kept if held[row]}
        if results.infos is not None and any(results.infos):
            pairs = zip(results.rows, results.infos, strict=True)
            self._added_infos.update({row: info for row, info in pairs if info})

    def _end_episodes(self, results: Returned, options: StepOptions) -> None:
        buffers = self.buffers
        ended = np.zeros(self.num, bool)
        outcomes = zip(results.rows, results.terminated, results.truncated, strict=True)
        for row, terminated, truncated in outcomes:
            if terminated or truncated:
                ended[row] = buffers.first[row] = True
                buffers.truncated[row], buffers.exact_truncated[row] = not terminated, truncated
                for last, current in zip(buffers.last_ob, buffers.ob, strict=True):
                    last[row] = current[row]
        self.inner.note_endings(ended)
        if options.autoreset:
            for row in ended.nonzero()[0].tolist() if options.before_autoreset else ():
                options.before_autoreset(row)  # type: ignore[misc]
            self._reset_rows(ResetRequest.unseeded(ended))

    def check_reset(self, request: ResetRequest) -> None:
        self.inner.check_reset(request)

    def recover(self) -> None:
        self.inner.recover()

    def cut_short(self, mask: np.ndarray) -> None:
        for row in (mask & self.buffers.first).nonzero()[0].tolist():
            self._added_infos.pop(row, None)
        self.inner.cut_short(mask)
        super().cut_short(mask)

    def reset(self, request: ResetRequest) -> None:
        self._note_reset(request)
        self._reset_rows(request)

    def _reset_rows(self, request: ResetRequest) -> None:
        inner, rows = self.inner, request.rows
        inner.progress = self.progress
        inner.reset(request)
        inner.buffers.waiting[request.mask] = False
        inner.never_reset.difference_update(rows)
        results = self._results_of(rows, EVERY_ROW if len(rows) == self.num else np.array(rows))
        try:
            for stage in self._result_stages:
                stage.reset(results, request.seeds, request.options)
        except Exception as error:
            raise blame(error, rows[0], "a wrapper's reset") from error
        self._show(results)

    def has_no_infos(self) -> bool:
        return not self._added_infos and self.inner.has_no_infos()

    def info_columns(self) -> InfoColumns | None:
        return None if self._added_infos else self.inner.info_columns()

    def info_parts(self) -> InfoParts | None:
        parts = self.inner.info_parts()
        if not self._added_infos:
            return parts
        if parts is None:
            return InfoParts(None, self._added_infos, {})
        own = None if parts.columns is None else parts.columns.of_step.keys()
        if own is None or not all(map(own.isdisjoint, self._added_infos.values())):
            return InfoParts.of(self.infos())
        return InfoParts(parts.columns, self._added_infos, {})

    def infos(self) -> list[dict[str, Any]]:
        infos = self.inner.infos()
        for row, added in self._added_infos.items():
            infos[row].update(snapshot(added))
        return infos

    # The real envs.

    def real_row(self, row: int) -> GymRow:
        self.inner.progress = self.progress
        self.inner.real_row(row)
        for stage in self.stages:
            stage.write_row(row)
        return self.real.rows[row]

    def _can_answer(self, row: int, call: RowCall) -> bool:
        """Also allow reads from wrappers that run unchanged, as their attributes stay current."""
        name = name_read_by(call)
        for stage in self.stages if name not in (None, "env") else ():
            wrapper = stage.wrappers[row]
            if stage.keeps_state_in_wrappers and name in getattr(wrapper, "__dict__", ()):
                return True
        return super()._can_answer(row, call)

    def load_from(self, rows: GymRows) -> bool:
        if not self.inner.load_rows(rows):
            return False
        for target, source in zip(
            self.inner.buffers.scalars(), rows.buffers.scalars(), strict=True
        ):
            target[...] = source
        self._make_stages()  # the new stages start from the real wrappers' state
        self.never_reset.clear()
        self.bind(rows.buffers)
        self.has_pending_rows = rows.has_pending_rows
        return True

    def lend_real_envs(self, undo: contextlib.ExitStack) -> HandedOverRows:
        """Run the real envs instead of the twin, until ``undo`` is closed."""
        next_twin = self.make_like_new()
        rows = self.hand_over("the rewards inside their wrappers must be read")
        undo.callback(setattr, rows, "next_twin", next_twin)
        return rows
