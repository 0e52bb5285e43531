"""Which envs have a twin, and how one is made."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.env import Env
from batchenv.core.per_row import of_row, of_rows
from batchenv.interop.gym_ids import make_gym_env
from batchenv.pool.registrations import portable
from batchenv.system.import_paths import find_func
from batchenv.twins.base import Twin
from batchenv.twins.real_envs import NoTwinError, RealEnvs
from batchenv.twins.self_check import expect_same

_CLASSIC, _TOY_TEXT = "gymnasium.envs.classic_control", "gymnasium.envs.toy_text"
_MUJOCO = {
    "ant": "Ant",
    "half_cheetah": "HalfCheetah",
    "hopper": "Hopper",
    "humanoid": "Humanoid",
    "humanoidstandup": "HumanoidStandup",
    "inverted_double_pendulum": "InvertedDoublePendulum",
    "inverted_pendulum": "InvertedPendulum",
    "pusher": "Pusher",
    "reacher": "Reacher",
    "swimmer": "Swimmer",
    "walker2d": "Walker2d",
}
_OPEN_GRIDS = (
    *("Crossing", "DistShift", "DoorKey", "DynamicObstacles", "Empty", "Fetch", "FourRooms"),
    *("GoToDoor", "LavaGap", "Memory", "RedBlueDoor"),
)
_ROOM_GRIDS = ("KeyCorridor", "MultiRoom", "Unlock", "UnlockPickup")
# By the real env's entry point, where its twin is in this package.
_TWINS = {
    f"{_CLASSIC}.acrobot:AcrobotEnv": "classic.tasks:AcrobotTwin",
    f"{_CLASSIC}.cartpole:CartPoleEnv": "classic.tasks:CartPoleTwin",
    f"{_CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv": (
        "classic.tasks:MountainCarContinuousTwin"
    ),
    f"{_CLASSIC}.mountain_car:MountainCarEnv": "classic.tasks:MountainCarTwin",
    f"{_CLASSIC}.pendulum:PendulumEnv": "classic.tasks:PendulumTwin",
    f"{_TOY_TEXT}.blackjack:BlackjackEnv": "toy_text.tasks:BlackjackTwin",
    f"{_TOY_TEXT}.cliffwalking:CliffWalkingEnv": "toy_text.tasks:TabularTwin",
    f"{_TOY_TEXT}.frozen_lake:FrozenLakeEnv": "toy_text.tasks:TabularTwin",
    f"{_TOY_TEXT}.taxi:TaxiEnv": "toy_text.tasks:TaxiTwin",
    **{
        f"gymnasium.envs.mujoco.{module}_{version}:{name}Env": "mujoco.twin:MujocoTwin"
        for module, name in _MUJOCO.items()
        for version in ("v4", "v5")
        if (name, version) != ("Pusher", "v4")
    },
    **{f"minigrid.envs:{name}Env": f"minigrid.open_tasks:{name}Twin" for name in _OPEN_GRIDS},
    **{f"minigrid.envs:{name}Env": f"minigrid.room_tasks:{name}Twin" for name in _ROOM_GRIDS},
}


def has_twin(spec: Any) -> bool:
    """Whether an ``EnvSpec`` of Gymnasium's has one, at least for its usual arguments."""
    is_known = isinstance(spec.entry_point, str) and spec.entry_point in _TWINS
    return is_known and not getattr(spec, "additional_wrappers", ())


def twin_factory(
    spec: Any, kwargs: Mapping[str, Any], seeds: list[Any], copy: bool
) -> Callable[[range], Env]:
    """What builds any run of a batch's rows as a twin, in any process."""
    if not has_twin(spec):
        raise NoTwinError(
            f"{spec.id} has no twin, so it cannot be accelerated; `batchenv list --accelerated` "
            "shows the ids that have. With accelerate='auto', others run as usual"
        )
    if kwargs.get("render_mode") == "human":
        raise NoTwinError(
            "a twin has no window of its own; use render_mode='rgb_array' and a ViewerWrapper"
        )
    if str(kwargs.get("render_mode")).endswith("_list"):
        raise NoTwinError("a twin draws only the present frame; use render_mode='rgb_array'")
    return functools.partial(_make_rows, portable(spec), dict(kwargs), seeds, copy)


def _make_rows(spec: Any, kwargs: dict[str, Any], seeds: list[int], copy: bool, rows: range) -> Env:
    return Batch(
        checked_twin(spec, of_rows(kwargs, rows), seeds[rows.start : rows.stop], copy), copy
    )


def checked_twin(
    spec: Any, arguments: Mapping[str, Any], seeds: Sequence[int | None], copy: bool
) -> Twin:
    """Return a twin with a row for each seed, once it is known to give the real env's results."""
    kind: Any = find_func(f"{__package__}.{_TWINS[spec.entry_point]}")
    kwargs = dict(arguments)
    threads = kwargs.pop("threads", None)
    own = {key: kwargs.pop(key) for key in getattr(kind, "own_arguments", ()) if key in kwargs}
    make_env = functools.partial(make_gym_env, spec)
    real = RealEnvs(make_env, kwargs)
    try:
        make_twin = kind.for_real_envs(real)
        for row in _rows_to_check(kwargs, real.varies, len(seeds)):
            _check_row(make_twin, make_env, of_row(kwargs, row), real if row == 0 else None)
        return make_twin(real, seeds, threads=threads, copy=copy, **own)  # type: ignore[no-any-return]
    except BaseException:
        real.close()
        raise


def _check_row(
    make_twin: Any, make_env: Any, arguments: dict[str, Any], real: RealEnvs | None
) -> None:
    def make_sample(seeds: list[int]) -> Batch:
        return Batch(make_twin(RealEnvs(make_env, arguments), seeds, threads=1, copy=True), True)

    with contextlib.ExitStack() as stack:
        if real is None:
            real = stack.enter_context(contextlib.closing(RealEnvs(make_env, arguments)))
        expect_same(real, make_sample)


def _rows_to_check(kwargs: dict[str, Any], varies: list[str], num: int) -> list[int]:
    """One for each mix of types and signs among the arguments, which is what a real env may treat
    in another way."""

    def sort_of(value: Any) -> tuple[Any, ...]:
        return type(value), np.sign(float(value)) if isinstance(value, numbers.Real) else None

    rows: dict[tuple[Any, ...], int] = {}
    for row in range(num if varies else 1):
        rows.setdefault(tuple(sort_of(kwargs[name].values[row]) for name in varies), row)
    return list(rows.values())
