"""A Gymnasium vector env as an ``Env``, in whichever mode it resets."""

from __future__ import annotations

import functools
import importlib.metadata
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.calls import slice_arguments
from batchenv.core.env import Env
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.reset import can_restart
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.snapshot import same, snapshot
from batchenv.core.traits import Traits
from batchenv.errors import NoMethodError, SpaceError, UsageError
from batchenv.interop.foreign import ForeignRows, InfosByRow, refuse_stepping
from batchenv.interop.gym_api import autoreset_mode
from batchenv.interop.vector_infos import row_info

_KNOW_MASKS = ("SyncVectorEnv", "AsyncVectorEnv", "AtariVectorEnv", "ToGymnasiumVectorEnv")
_FORGET_EVERY_ROW = ("RecordEpisodeStatistics", "NormalizeReward", "RecordVideo")  # at any reset


class FromGymnasiumVectorEnv(Batch, changes=()):
    """The rows of a ``gymnasium.vector.VectorEnv``, or of EnvPool's. It is reset now.

    Unless it is in same-step mode, rows that end are reset by ``options={"reset_mask": ...}``, so
    that no filler step is ever taken. A vector env that cannot do that is refused.

    >>> import gymnasium
    >>> with FromGymnasiumVectorEnv(gymnasium.make_vec("Pendulum-v1", 3), seed=0) as env:
    ...     env.observe()[1].shape
    (3, 3)
    """

    _is_opaque = True

    def __init__(self, vector_env: Any, seed: Seed = None, *, copy: bool = True) -> None:
        super().__init__(VectorRows(vector_env, seed), copy)
        self.vector_env = vector_env


class VectorRows(ForeignRows):
    traits = Traits(counts_moves=True, is_exact=True)

    def __init__(self, vector_env: Any, seed: Seed) -> None:
        if not hasattr(vector_env, "single_observation_space"):
            raise UsageError(
                f"expected a Gymnasium vector env; got {type(vector_env).__name__}. For a single "
                "env use FromGymEnv, and for EnvPool pass env_type='gymnasium'"
            )
        self.vector_env = envs = vector_env
        self._mode = autoreset_mode(envs)
        self._is_envpool = hasattr(envs, "all_env_ids")
        if getattr(envs, "batch_size", envs.num_envs) != envs.num_envs or (
            self._is_envpool and (envs.is_async or envs.config.get("max_num_players", 1) > 1)
        ):
            raise UsageError("the vector env must step every row at once, with one player in each")
        if type(getattr(envs, "unwrapped", envs)).__name__ == "AtariVectorEnv":
            _expect_sound_ale(self._mode)
        spaces = map(from_gym_space, (envs.single_observation_space, envs.single_action_space))
        super().__init__(next(spaces), next(spaces), envs.num_envs)
        self.has_frames = getattr(envs, "render_mode", None) == "rgb_array"
        self._knows_masks = self._is_envpool or type(envs).__name__ in _KNOW_MASKS
        self._statistics_keys = {vars(x).get("_stats_key", "episode") for x in _layers_of(envs)}
        ours = vars(getattr(envs, "unwrapped", envs)).get("env")
        if isinstance(ours, Env) and self.num > 1 and not can_restart(ours):
            self._resets_together = "the env under this vector env cannot reset only some rows"
            if self._mode != "SameStep":
                raise self._refusal("would be refused by the env under it")
        if self._mode != "SameStep" and self.num > 1 and not self._knows_masks:
            for layer in _layers_of(envs):
                if type(layer).__name__ in _FORGET_EVERY_ROW:
                    raise self._refusal(f"would have its {type(layer).__name__} forget every row")
            self._reset_at_start(row_seeds(seed, self.num))
            self._reset_rows([None] * self.num, np.arange(self.num) == 0, None)
        self._reset_at_start(row_seeds(seed, self.num))

    def _step_rows(self, ac: Any) -> None:
        ob, rew, terminated, truncated, infos = self.vector_env.step(ac)
        buffers = self.buffers
        self._write_ob(ob)
        if np.shape(rew) == (self.num, 1):
            rew = np.ravel(rew)
        if np.shape(rew) != (self.num,):
            raise SpaceError(
                f"the rewards must be one number for each row; got shape {np.shape(rew)}. Sum or "
                "weigh a vector of rewards in a wrapper, and keep the vector in the info"
            )
        buffers.rew[:] = buffers.exact_rew[:] = rew
        np.logical_or(terminated, truncated, out=buffers.first)
        np.logical_not(terminated, out=buffers.truncated)
        self._infos = InfosByRow(functools.partial(row_info, infos))
        rows = buffers.first.nonzero()[0]
        if not len(rows):
            return
        buffers.exact_truncated[:] = truncated
        if self._mode == "SameStep":
            self._take_final_values(infos, rows.tolist())
            return
        kept = snapshot(infos)  # since a reset may reuse them
        self._infos = InfosByRow(functools.partial(row_info, kept))
        for last, current in zip(buffers.last_ob, buffers.ob, strict=True):
            last[rows] = current[rows]
        if self._is_envpool:
            # To EnvPool, a reset starts a new game. Its own filler step knows when the game goes on
            # with the next life, and only the rows that have ended need take it.
            layout = self.ac_layout
            filler = layout.build([leaf[rows] for leaf in layout.flatten(ac)])
            ob, *_, infos = self.vector_env.step(filler, rows.astype(np.int32))
            self._take_envpool_rows(ob, infos)
        else:
            self._reset_rows([None] * self.num, buffers.first.copy(), None)

    def _take_envpool_rows(self, ob: Any, infos: dict[str, Any]) -> None:
        """It gives only the rows that it has reset, in any order."""
        order = np.asarray(infos["env_id"])
        for array, leaf in zip(self.buffers.ob, self.ob_layout.flatten(ob), strict=True):
            array[order] = leaf
        for place, row in enumerate(order.tolist()):
            self._reset_infos[row] = functools.partial(row_info, infos, place)

    def _take_final_values(self, infos: Any, rows: list[int]) -> None:
        """In same-step mode, the infos of a row that has ended are its reset's, with the rest of
        the step inside them."""
        final_infos = {}
        for row in rows:
            self._reset_infos[row] = info = row_info(infos, row)
            if "final_obs" not in info:
                raise UsageError("a vector env in same-step mode must give infos['final_obs']")
            self._write_last_row(row, info.pop("final_obs"))
            final_infos[row] = info.pop("final_info", {})
            # A vector wrapper puts an episode's statistics beside the reset's info.
            for key in info.keys() & self._statistics_keys:
                final_infos[row][key] = info.pop(key)

        def info_of(row: int) -> dict[str, Any]:
            if row in final_infos:
                return final_infos[row]  # type: ignore[no-any-return]
            info = row_info(infos, row)
            info.pop("final_obs", None)  # ale-py's has no mask
            return info

        self._infos = InfosByRow(info_of)

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        rows, is_whole = mask.nonzero()[0], bool(mask.all())
        seed = self._seed_argument([seeds[row] for row in rows.tolist()], list(seeds), is_whole)
        if not is_whole:
            options = {**(options or {}), "reset_mask": mask.copy()}
        try:
            ob, infos = self.vector_env.reset(seed=seed, options=options)
        except Exception as error:
            if is_whole or self._knows_masks:
                raise
            raise self._refusal(f"raised {error!r}") from error
        if self._is_envpool:
            self._take_envpool_rows(ob, infos)
            return
        if self._knows_masks:
            self._write_ob(ob)
        else:
            others = [array[~mask] for array in self.buffers.ob]
            self._write_ob(ob)
            if not same(others, [array[~mask] for array in self.buffers.ob]):
                raise self._refusal("changed the other rows too")
        for row in rows.tolist():
            self._reset_infos[row] = functools.partial(row_info, infos, row)

    def _expect_seedable(self, seeds: Sequence[int | None], mask: np.ndarray) -> None:
        if self._is_envpool and any(seeds[row] is not None for row in mask.nonzero()[0].tolist()):
            raise UsageError(
                "EnvPool takes seeds only when it is made. Pass seed to envpool.make, or use "
                "batchenv.make('envpool/ID'), which can seed all of its rows again at once"
            )

    def _seed_argument(self, chosen: list[Any], seeds: list[Any], is_whole: bool) -> Any:
        if all(seed is None for seed in chosen):
            return None
        if is_whole and None not in seeds and seeds == row_seeds(seeds[0], self.num):
            return seeds[0]  # every vector env takes this form
        if type(getattr(self.vector_env, "unwrapped", None)).__name__ == "AtariVectorEnv":
            return np.array([-1 if seed is None else seed % 2**31 for seed in chosen])
        return seeds

    def _refusal(self, what: str) -> UsageError:
        return UsageError(
            f"{type(self.vector_env).__name__} is in autoreset mode {self._mode}, and cannot reset "
            f"only some rows: with a reset_mask it {what}. In next-step mode its dummy steps "
            "would then be counted as real ones. Make it with autoreset_mode='SameStep', leave "
            "out the vector wrapper that is in the way, or use batchenv.make(id, num)"
        )

    def _frames(self) -> Sequence[Any]:
        if self._is_envpool:
            return self.vector_env.render(env_ids=np.arange(self.num))  # type: ignore[no-any-return]
        return self.vector_env.render()  # type: ignore[no-any-return]

    def _call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The vector env's ``call``, which gives every row the same arguments; or ``set_attr``."""
        refuse_stepping(method)
        shares = slice_arguments(args, kwargs, self.num, range(self.num))
        envs = getattr(self.vector_env, "unwrapped", self.vector_env)
        if not hasattr(envs, "call"):
            raise NoMethodError(f"{type(envs).__name__} cannot call {method!r} in its envs")
        if method == "set_attr" and len(args) == 2 and len(set(args[0])) == 1:
            envs.set_attr(args[0][0], list(args[1]))
            return [None] * self.num
        # Asked first, since an AsyncVectorEnv does not survive an error in a worker.
        if hasattr(envs, "env_fns") and not all(envs.call("has_wrapper_attr", method)):
            raise NoMethodError(f"the envs have no method or attribute {method!r}")
        if not all(same(share, shares[0]) for share in shares):
            raise UsageError(f"a vector env calls {method!r} with the same arguments in every row")
        return list(envs.call(method, *shares[0][0], **shares[0][1]))

    def close(self) -> None:
        self.vector_env.close()


def _layers_of(envs: Any) -> list[Any]:
    inner = vars(envs).get("env")
    return [envs] if inner is None else [envs, *_layers_of(inner)]


def _expect_sound_ale(mode: str) -> None:
    version = importlib.metadata.version("ale-py")
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if mode != "SameStep" and numbers < (0, 12, 1):
        raise UsageError(
            f"the vector env of ale-py {version} hangs when only some rows are reset: run "
            "`pip install -U ale-py`, or make it with autoreset_mode='SameStep'"
        )
