"""Finds which rows of a batch are known to play the same task.

Rows of one task may share its episodes in any way. But if rows differ, the one with the shortest
episodes would play most of them. So each function here returns a value for each row, which is equal
in two rows only if they are known to be alike.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

from batchenv.checkpoints.layers import described_settings, hooks_of, seems_per_row, undeclared
from batchenv.core.batch import Batch
from batchenv.core.declaration import is_ours
from batchenv.core.env import Env
from batchenv.core.traits import Change
from batchenv.envs.native.rows import CompiledRows
from batchenv.errors import blame
from batchenv.interop.gym_rows import GymRows
from batchenv.twins.mujoco.twin import MujocoTwin


def _all_different(num: int) -> list[Any]:
    mark = secrets.token_hex(8)
    return [(mark, row) for row in range(num)]


def of_gym_rows(rows: GymRows) -> list[Any]:
    """Compare the envs' attributes by value, after a reset with one seed has made them
    comparable."""
    tasks = []
    for row, state in enumerate(rows.checkpoints.states):
        core = state.layers[-1]
        try:
            if not hasattr(core, "ale"):  # a game's attributes do not change, and its reset is slow
                rows.rows[row].reset_core(seed=0)
            tasks.append(state.digest_of_task())
        except Exception as error:
            raise blame(error, row, "reset") from error
    return tasks


def of_source(source: Env) -> list[Any]:
    kind = _kind_of(source)
    backend = source._backend if isinstance(source, Batch) else None
    if isinstance(backend, CompiledRows) and not _has_attributes_by_row(source):
        params = backend.memory.next_params
        if params.tobytes() == params[:1].tobytes() * len(params):
            return [(kind, params[:1].tobytes())] * source.num
        agents = backend.memory.blueprint.agents
        return [(kind, params[row // agents].tobytes()) for row in range(source.num)]
    if isinstance(backend, MujocoTwin):
        each = backend.params.get_next_params()
        return [(kind, *((key, x.tobytes()) for key, x in sorted(row.items()))) for row in each]
    if hooks_of(source)._state_kind() == "procgen":
        return [kind] * source.num
    return _all_different(source.num)


def under_wrappers(tasks: list[Any], wrappers: Sequence[Env], num: int) -> list[Any]:
    """Rewards are read beneath the wrappers, so only those count that change something else."""
    deciding = [x for x in wrappers if x._declared.changes & ~(Change.REWARDS | Change.INFOS)]
    if len(tasks) != num or any(map(_has_attributes_by_row, deciding)):
        return _all_different(num)
    kinds = tuple(map(_kind_of, deciding))
    return [(kinds, task) for task in tasks] if kinds else tasks


def _kind_of(layer: Env) -> str:
    settings = described_settings(layer)
    return repr(
        [hooks_of(layer)._state_kind(), [(name, each[0]) for name, each in settings.items()]]
    )


def _has_attributes_by_row(layer: Env) -> bool:
    names = [] if is_ours(type(layer)) else undeclared(layer)
    return layer.num > 1 and any(seems_per_row(getattr(layer, name), layer.num) for name in names)
