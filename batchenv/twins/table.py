"""Which envs have a twin, and of which kind."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from batchenv.system.import_paths import find_func
from batchenv.twins import registered
from batchenv.twins.base import Twin
from batchenv.twins.mujoco.task import MujocoTask
from batchenv.twins.real_envs import NoTwinError, RealEnvs
from batchenv.twins.releases import why_too_old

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
# The twins that also do their resets, by the real env's entry point.
_WHOLE_TWINS = {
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
_SHIMMY = "shimmy.dm_control_compatibility:DmControlCompatibilityV0"
_MINIGRID = "minigrid.minigrid_env:MiniGridEnv"
_BABYAI = "minigrid.envs.babyai.core.roomgrid_level:RoomGridLevel"
_GO_TO_LOCAL = "minigrid.envs.babyai.goto:GoToLocal"
# The methods that affect only how an episode begins.
_OF_MUJOCO = ("reset_model",)
_OF_MINIGRID = ("_gen_grid", "_gen_mission", "gen_mission")
_LIBRARIES = ("gymnasium.", "minigrid.", "shimmy.", "ale_py.")


class TwinKind(NamedTuple):
    """A kind of twin.

    ``prepare(*arguments, real)`` returns a factory, or raises ``NoTwinError``.
    """

    prepare: Callable[..., Callable[..., Twin]]
    arguments: tuple[Any, ...] = ()
    own_arguments: tuple[str, ...] = ()  # the arguments of `make` that are for the twin only


def _own(path: str) -> Any:
    return find_func(f"{__package__}.{path}")


def _path_of(kind: type) -> str:
    is_stock_grid = kind.__module__.rpartition(".")[0] == "minigrid.envs"
    return f"{'minigrid.envs' if is_stock_grid else kind.__module__}:{kind.__qualname__}"


def whole_twin_of(spec: Any) -> TwinKind | None:
    """Return the built-in twin of an ``EnvSpec`` that also does its resets, or ``None``."""
    entry_point = getattr(spec, "entry_point", None)
    if not isinstance(entry_point, str) or entry_point not in _WHOLE_TWINS:
        return None
    if registered.TWINS and find_func(entry_point) in registered.TWINS:
        return None
    kind = _own(_WHOLE_TWINS[entry_point])
    return TwinKind(kind.for_real_envs, (), getattr(kind, "own_arguments", ()))


def twin_of_env(core: Any) -> TwinKind:
    """Return the steps-only twin for an unwrapped real env, or raise ``NoTwinError``."""
    twin = _twin_of_class(type(core))
    if inspect.isfunction(twin):
        twin = twin(core)
        registered.expect_twin_class(twin)
    if isinstance(twin, TwinKind):
        return twin
    if issubclass(twin, MujocoTask):
        return TwinKind(_own("mujoco.task_twin:twin_of_task"), (twin,))
    return TwinKind(_compiled_steps, (_own("native_rules:NativeRules"), twin))


def _compiled_steps(rules: Any, *arguments: Any) -> Callable[..., Twin]:
    """Return a factory for a ``CompiledStepTwin``. The last argument is the ``RealEnvs``."""
    make_rules = functools.partial(rules, *arguments[:-1])
    make_rules(arguments[-1])  # this may raise NoTwinError
    return functools.partial(_own("compiled_steps:CompiledStepTwin"), make_rules)


def _twin_of_class(kind: type) -> Any:
    """Return a ``TwinKind``, or anything that ``register`` takes."""
    for base in kind.__mro__:
        path = _path_of(base)
        if base in registered.TWINS:
            twin = registered.TWINS[base]
            is_native = isinstance(twin, type) and not issubclass(twin, MujocoTask)
            registered.expect_same_step(kind, base, () if is_native else _OF_MUJOCO)
            return twin
        if path == _SHIMMY:
            registered.expect_same_step(kind, base, ())
            return _own("dm_control.tasks:task_for")
        if path in _WHOLE_TWINS and ".mujoco." in path:
            registered.expect_same_step(kind, base, _OF_MUJOCO)
            return _own("mujoco.twin:task_of")(base)
        # MiniGrid puts a placeholder, which has no step, in place of an env that needs an extra.
        if base.__module__.startswith("minigrid.") and hasattr(base, "step"):
            registered.expect_same_step(kind, base, _OF_MINIGRID)
            return TwinKind(_compiled_steps, _rules_of_minigrid(kind))
        if path in _WHOLE_TWINS:
            raise NoTwinError(f"only the {base.__name__} that gymnasium.make gives has a twin")
    raise NoTwinError(f"{kind.__name__} has no twin")


def _rules_of_minigrid(kind: type) -> tuple[Any, ...]:
    """Return the rules for a MiniGrid class. Stock classes differ only in levels and ``step``."""
    owner = next(base for base in kind.__mro__ if "step" in vars(base))
    if _path_of(kind) == _GO_TO_LOCAL:
        return (_own("minigrid.babyai:GoToLocalRules"),)
    if _path_of(owner) == _BABYAI:
        return (_own("minigrid.babyai:BabyAIRules"),)
    if _path_of(owner) == _MINIGRID:
        return (_own("minigrid.levels:LevelRules"),)
    if _path_of(owner) in _WHOLE_TWINS:
        return _own("minigrid.levels:TaskLevelRules"), _own(_WHOLE_TWINS[_path_of(owner)])
    raise NoTwinError(f"the step of {owner.__name__} has no twin")


def is_users(kind: Any) -> bool:
    """Return True if a real env's class, or its twin, is a user's code."""
    is_a_librarys = str(getattr(kind, "__module__", "")).startswith(_LIBRARIES)
    return registered.has_a_users_twin(kind) or not is_a_librarys


def creator_of(spec: Any) -> Any:
    """Return the class or the function that makes the envs of an ``EnvSpec``."""
    creator = find_func(spec.entry_point)
    creator = getattr(creator, "__wrapped__", creator)
    return getattr(creator, "func", creator)


def expect_twin(spec: Any) -> None:
    """Raise ``NoTwinError`` if an ``EnvSpec`` is known to have no twin. This makes no env."""
    if getattr(spec, "additional_wrappers", ()):
        raise NoTwinError(f"{spec.id} has wrappers of its own")
    path = spec.entry_point if isinstance(spec.entry_point, str) else ""
    if path in _WHOLE_TWINS:
        return
    # Finding a class imports its package, which is slow.
    may_have_one = registered.TWINS or not path.startswith(("gymnasium.", "ale_py.", "shimmy."))
    creator = None
    with contextlib.suppress(Exception):  # making the env will report the error
        creator = creator_of(spec) if may_have_one else None
    if getattr(creator, "__name__", "") == "_make_dm_control_suite_env":
        if _own("dm_control.tasks:is_twinned")(spec.name):
            return
    elif isinstance(creator, type):
        try:
            _twin_of_class(creator)
            return
        except NoTwinError as error:
            if not error.message.endswith(f"{creator.__name__} has no twin"):
                raise NoTwinError(f"{spec.id} has no twin, since {error.message}") from None
    elif creator is not None and registered.TWINS:
        return  # the class is not known until this function has made an env
    raise NoTwinError(f"{spec.id} has no twin")


def has_twin(spec: Any) -> bool:
    """Return True if a Gymnasium ``EnvSpec`` has a twin, at least for its usual arguments."""
    try:
        expect_twin(spec)
    except NoTwinError:
        return False
    return why_too_old(str(spec.entry_point)) is None


def prepare(real: RealEnvs, whole: TwinKind | None) -> Callable[..., Twin]:
    """Return a factory for twins of ``real``, or raise ``NoTwinError``."""
    kind = whole or twin_of_env(real.core)
    for base in type(real.core).__mro__:
        if (reason := why_too_old(base.__module__)) is not None:
            raise real.refusal(reason)

    def expect_same_twin(core: Any) -> None:
        if twin_of_env(core) != kind:
            raise NoTwinError("its task is not the same in every row and episode")

    real.expect_same_twin = expect_same_twin
    real.has_a_users_twin = registered.has_a_users_twin(type(real.core))
    return kind.prepare(*kind.arguments, real)
