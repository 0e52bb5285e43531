"""Replaces a user's wrapped envs with a twin, and *lifts* their wrappers to run on top of it.

The envs are built first, and then inspected layer by layer. Each layer must be of exactly a known
class, with the unmodified code of its library. Anything else raises a ``NoTwinError`` that gives
the reason.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from batchenv.core.per_row import per_row
from batchenv.core.snapshot import same
from batchenv.interop.gym_api import CHECKERS, GymRow
from batchenv.interop.isolation import part_held_elsewhere, why_function_is_tied
from batchenv.system.import_paths import find_func
from batchenv.twins import real_code, table
from batchenv.twins.base import Twin
from batchenv.twins.lifted import LiftedTwin, Plan, WrappedEnvs
from batchenv.twins.making import twin_of_copies, twin_of_spec
from batchenv.twins.real_envs import NoTwinError
from batchenv.twins.wrappers import of_gymnasium as ours, of_minigrid
from batchenv.twins.wrappers.stage import Observations, RealWrappers, Stage

# The stage that implements each wrapper, by the package and name of the wrapper's class.
_STAGES: dict[tuple[str, str], type[Stage]] = {
    ("gymnasium", "TimeLimit"): RealWrappers,
    ("gymnasium", "RecordEpisodeStatistics"): RealWrappers,
    ("gymnasium", "FlattenObservation"): ours.Flattening,
    ("gymnasium", "FilterObservation"): ours.Elementwise,
    ("gymnasium", "RescaleObservation"): ours.Elementwise,
    ("gymnasium", "DtypeObservation"): ours.Elementwise,
    ("gymnasium", "ReshapeObservation"): Observations,
    ("gymnasium", "ResizeObservation"): Observations,
    ("gymnasium", "GrayscaleObservation"): Observations,
    ("gymnasium", "TransformObservation"): Observations,
    ("gymnasium", "AddRenderObservation"): ours.Rendering,
    ("gymnasium", "NormalizeObservation"): ours.NormalizingObservations,
    ("gymnasium", "FrameStackObservation"): ours.Stacking,
    ("gymnasium", "ClipAction"): ours.ElementwiseActions,
    ("gymnasium", "RescaleAction"): ours.ElementwiseActions,
    ("gymnasium", "TransformAction"): ours.Actions,
    ("gymnasium", "ClipReward"): ours.Rewards,
    ("gymnasium", "TransformReward"): ours.Rewards,
    ("gymnasium", "NormalizeReward"): ours.NormalizingRewards,
    ("stable_baselines3", "Monitor"): RealWrappers,
    ("rl_zoo3", "PatchedTimeLimit"): RealWrappers,
    ("minigrid", "ImgObsWrapper"): of_minigrid.ImageOnly,
    ("minigrid", "FullyObsWrapper"): of_minigrid.WholeGrid,
    ("minigrid", "FlatObsWrapper"): of_minigrid.ImageAndMission,
    ("minigrid", "OneHotPartialObsWrapper"): of_minigrid.OneHotImage,
    ("minigrid", "RGBImgObsWrapper"): of_minigrid.PixelsOfGrid,
    ("minigrid", "RGBImgPartialObsWrapper"): of_minigrid.PixelsOfView,
}
_CHECKERS = {("gymnasium", name) for name in CHECKERS}
_TIME_LIMIT, _VIDEO = ("gymnasium", "TimeLimit"), ("gymnasium", "RecordVideo")
_METHODS = frozenset({"step", "reset", "render", "observation", "action", "reward"})


@dataclasses.dataclass
class _EnvInParts:
    """One env, split into its layers.

    ``base`` is the env with its time limit, as ``gymnasium.make`` returns it. ``wrappers`` are the
    remaining wrappers, innermost first.
    """

    base: Any
    time_limit: int | None
    wrappers: list[Any]
    video: Any


def lift(
    envs: list[Any], seeds: Sequence[int | None], make_again: Callable[[int], Any] | None
) -> Twin:
    """Return a twin that replaces ``envs``, and owns them. If this raises, they are unchanged.

    The list ``envs`` must be the caller's only reference to them.
    """
    expect_liftable(envs)
    stacks = list(map(_take_apart, envs))
    # If there is no wrapper to run, the twin is used directly.
    is_bare = not any(stack.wrappers or stack.video or stack.base.render_mode for stack in stacks)
    if (spec := _spec_of(envs[0].unwrapped)) is None:
        inner = twin_of_copies(stacks[0].base, seeds, copy=is_bare)
    else:
        arguments = varying_arguments([env.unwrapped.spec for env in envs])
        arguments["max_episode_steps"] = stacks[0].time_limit or -1
        inner = twin_of_spec(spec, arguments, seeds, copy=is_bare)
    with contextlib.ExitStack() as undo:
        undo.callback(inner.real.sample.env.close)
        undo.callback(inner.release)
        bases = {row: GymRow(stack.base, None) for row, stack in enumerate(stacks)}
        inner.adopt(bases)
        if is_bare:
            undo.pop_all()
            return inner
        plan: Plan = [
            (_STAGES[_name_of(column[0])], list(column))
            for column in zip(*(stack.wrappers for stack in stacks), strict=True)
        ]
        if any(stack.video for stack in stacks):
            plan.insert(0, (RealWrappers, [stack.video for stack in stacks]))
        twin = LiftedTwin(inner, plan, WrappedEnvs(envs, inner.real, make_again), seeds)
        undo.pop_all()
    return twin


def expect_liftable(envs: list[Any]) -> None:
    """Raise ``NoTwinError`` if the envs cannot be lifted. This does not make or check a twin."""
    _expect_known_layers(envs)
    if (part := part_held_elsewhere(envs)) is not None:
        raise NoTwinError(
            f"the program keeps a reference to an env's {part}, and a twin would not update that"
        )
    if (patch := real_code.patch_in(envs[0])) is not None:
        raise NoTwinError(f"{patch} has been changed at run time")


def _expect_known_layers(envs: list[Any]) -> None:
    stacks = list(map(_take_apart, envs))
    for env, stack in zip(envs, stacks, strict=True):
        is_alike = (
            _identity_of(env.unwrapped) == _identity_of(envs[0].unwrapped)
            and list(map(type, stack.wrappers)) == list(map(type, stacks[0].wrappers))
            and stack.time_limit == stacks[0].time_limit
            and env.observation_space == envs[0].observation_space
            and env.action_space == envs[0].action_space
        )
        if not is_alike:
            raise NoTwinError("the rows differ in their ids, wrappers, time limits or spaces")


def _take_apart(env: Any) -> _EnvInParts:
    core, *wrappers = reversed(GymRow(env, None).layers())
    _expect_twin(core)
    for layer in (core, *wrappers):
        for name in _METHODS & vars(layer).keys():
            raise NoTwinError(f"the {name} of a {type(layer).__name__} has been replaced")
    base, time_limit = core, None
    while wrappers and _name_of(wrappers[0]) in _CHECKERS:
        base = wrappers.pop(0)
    if wrappers and _name_of(wrappers[0]) == _TIME_LIMIT:
        base = wrappers.pop(0)
        time_limit = base._max_episode_steps
    videos = [wrapper for wrapper in wrappers if _name_of(wrapper) == _VIDEO]
    if len(videos) > 1:
        raise NoTwinError("an env has more than one RecordVideo")
    wrappers = [wrapper for wrapper in wrappers if _name_of(wrapper) != _VIDEO]
    for wrapper in wrappers:
        _expect_stage(wrapper)
    return _EnvInParts(base, time_limit, wrappers, videos[0] if videos else None)


def _spec_of(core: Any) -> Any:
    """Return the ``EnvSpec`` by which the env was made, if it was made by one."""
    spec = getattr(core, "spec", None)
    return spec if getattr(spec, "entry_point", None) is not None else None


def _identity_of(core: Any) -> tuple[Any, ...]:
    return type(core), getattr(_spec_of(core), "id", None)


def _expect_twin(core: Any) -> None:
    spec = _spec_of(core)
    if spec is not None:
        table.expect_twin(spec)
    if table.whole_twin_of(spec) is None:
        table.twin_of_env(core)
    elif type(core) is not find_func(spec.entry_point):
        raise NoTwinError(f"{spec.id} has been given another class")
    if core.render_mode == "human" or str(core.render_mode).endswith("_list"):
        raise NoTwinError(f"a twin cannot render in the mode {core.render_mode!r}")


def _expect_stage(wrapper: Any) -> None:
    package, name = _name_of(wrapper)
    if (package, name) not in _STAGES:
        raise NoTwinError(f"the wrapper {name} is not one that can run over a twin")
    function = vars(wrapper).get("func")
    if name.startswith("Transform"):
        if (reason := why_function_is_tied(function)) is not None:
            raise NoTwinError(f"the function of its {name} {reason}")
    elif function is not None and not function.__module__.startswith("gymnasium.wrappers"):
        raise NoTwinError(f"the function of its {name} has been replaced")


def _name_of(layer: Any) -> tuple[str, str]:
    return _name_of_class(type(layer))  # type: ignore[arg-type]


@functools.cache
def _name_of_class(kind: type) -> tuple[str, str]:
    is_vector = ".vector" in kind.__module__
    return "" if is_vector else kind.__module__.partition(".")[0], kind.__qualname__


def varying_arguments(specs: list[Any]) -> dict[str, Any]:
    """Return the arguments that differ between the rows' specs, each as a ``PerRow``.

    A twin that is made with these arguments does not render.
    """
    names = {name for spec in specs for name in spec.kwargs} - {"render_mode"}
    if any(names - spec.kwargs.keys() for spec in specs):
        raise NoTwinError("only some of the rows were given an argument")
    columns = {name: [spec.kwargs[name] for spec in specs] for name in names}
    varying = {
        name: per_row(values)
        for name, values in columns.items()
        if not all(same(value, values[0]) for value in values)
    }
    return {**varying, "render_mode": None} if "render_mode" in specs[0].kwargs else varying
