"""Compares a twin with the real env, step by step."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.info import without_unread_frame
from batchenv.core.random_actions import random_actions
from batchenv.core.reset import reset
from batchenv.core.snapshot import same, snapshot
from batchenv.errors import BatchEnvError
from batchenv.interop.gym_rows import GymRows
from batchenv.system import machine_code
from batchenv.system.trial import keeping_global_generators
from batchenv.twins import real_code
from batchenv.twins.attributes import MISSING, is_plain_data
from batchenv.twins.base import NOT_RULES, Twin
from batchenv.twins.real_envs import NoTwinError, RealEnvs
from batchenv.twins.real_resets import RealResetTwin

_STEPS_OF_OURS, _STEPS_OF_A_USERS = 120, 300
# Row 0 is reset this often, and row 1 plays whole episodes.
_ROWS, _RESET_EVERY = 2, 40
_LIBRARIES = ("numpy", "gymnasium", "mujoco", "minigrid", "dm_control", "shimmy")
_SAME = "same"

MakeTwin = Callable[..., Twin]


def expect_same(
    real: RealEnvs,
    make_twin: MakeTwin,
    steps: int = _STEPS_OF_A_USERS,
    policy: Callable[[Any], Any] | None = None,
    seed: int = 0,
    *,
    on_step: Callable[[], None] = lambda: None,
) -> None:
    """Refuse a twin that differs from ``real``, whose rows must all have the same arguments."""
    if (patch := real_code.patch_in(real.env)) is not None:
        raise real.refusal(f"{patch} has been changed at run time")
    if (difference := _first_difference(real, make_twin, steps, policy, seed, on_step)) is not None:
        raise real.refusal(difference)


def expect_same_as_before(real: RealEnvs, make_twin: MakeTwin) -> None:
    """Do as ``expect_same`` does, but only the first time that a twin of ours meets a processor, a
    release of a library or a set of arguments."""
    code = real_code.code_of(real.env)
    about = repr((_surroundings(), type(real.core), code, real.time_limit, _arguments(real)))
    name = f"twin-{hashlib.sha256(about.encode()).hexdigest()[:32]}"
    verdict = machine_code.read_cached(machine_code.cache_directory() / name)
    if verdict is None:
        if (patch := real_code.first_patch(code)) is not None:
            raise real.refusal(f"{patch} has been changed at run time")
        difference = _first_difference(real, make_twin, _STEPS_OF_OURS, None, 0, lambda: None)
        verdict = (difference or _SAME).encode()
        machine_code.write_cached(machine_code.cache_directory() / name, verdict)
    if verdict.decode() != _SAME:
        raise real.refusal(verdict.decode())


def _arguments(real: RealEnvs) -> list[Any]:
    arguments = {**real.arguments(), "render_mode": None, "render_kwargs": None}
    model = vars(real.core).get("fullpath")  # a MuJoCo env's, which may be the user's
    with np.printoptions(threshold=10**9, floatmode="unique"):
        return [real.name, repr(sorted(arguments.items())), model and Path(model).read_bytes()]


@functools.cache
def _surroundings() -> str:
    versions = []
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(name))
    sources = hashlib.sha256()
    package = Path(__file__).parent.parent
    for path in sorted([*package.glob("twins/**/*.py"), *package.glob("envs/**/*.py")]):
        sources.update(path.read_bytes())
    return repr((machine_code.target(), platform.libc_ver(), versions, sources.hexdigest()))


def _first_difference(
    real: RealEnvs,
    make_twin: MakeTwin,
    steps: int,
    policy: Callable[[Any], Any] | None,
    seed: int,
    on_step: Callable[[], None],
) -> str | None:
    seeds = list(range(seed, seed + _ROWS))
    envs = [real.make(0) for _ in seeds]
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(Batch(GymRows(envs, None, list(seeds)), copy=True))
        twin = make_twin(real.with_arguments(real.kwargs), seeds, threads=1, copy=True)
        race = _Race(plain, stack.enter_context(Batch(twin, copy=True)), twin, envs)
        actions = random_actions(plain.ac_space, _ROWS, seed)
        try:
            race.do_in_both(lambda env: env.observe())
            for step in range(steps):
                on_step()
                for field, theirs, ours in race.differences():
                    return (
                        f"at step {step} of its self-check, {field} is {_shown(theirs)} in the "
                        f"real env and {_shown(ours)} in the twin"
                    )
                if step % _RESET_EVERY == _RESET_EVERY - 1:
                    race.do_in_both(functools.partial(reset, mask=[True, False]))
                else:
                    race.act(next(actions) if policy is None else policy(plain.observe()[1]))
        except NoTwinError as error:
            return error.message
        except BatchEnvError as error:  # as for a feature that MuJoCo's batches lack
            return f"its self-check failed: {error.message}"
    return None


class _Race:
    def __init__(self, plain: Batch, fast: Batch, twin: Twin, envs: list[Any]) -> None:
        self._plain, self._fast, self._twin = plain, fast, twin
        self._cores = [env.unwrapped for env in envs]
        self._stepped: set[str] = set()  # the attributes that the real env's steps have changed

    def do_in_both(self, move: Callable[[Batch], Any]) -> None:
        with keeping_global_generators():  # a reset may draw from them, and then both must alike
            move(self._plain)
        move(self._fast)
        if self._twin.obstacle is not None:
            raise NoTwinError(self._twin.obstacle)

    def act(self, ac: Any) -> None:
        before = list(map(_plain_attributes, self._cores))
        self.do_in_both(lambda env: env.act(ac))
        for row in (~self._plain.observe()[2]).nonzero()[0].tolist():
            after = _plain_attributes(self._cores[row])
            self._stepped |= {x for x in after if not same(after[x], before[row].get(x, MISSING))}

    def differences(self) -> Iterator[tuple[str, Any, Any]]:
        """Yield the name of each field that differs, with the real value and the twin's."""
        theirs, ours = _shown_by(self._plain), _shown_by(self._fast)
        for row, core in enumerate(self._cores):
            for name in theirs[row]:
                yield from _differences(name, theirs[row][name], ours[row][name])
            if not self._twin.has_state_of(core, row):
                yield "the hidden state", "one", "another"
            if isinstance(self._twin, RealResetTwin):
                written = self._twin.real_row(row).env.unwrapped
                for name in sorted(self._stepped & vars(core).keys()):
                    pair = vars(core)[name], vars(written).get(name, MISSING)
                    if is_plain_data(pair[0]) and not _is_equal_in_value(*pair):
                        yield f"the attribute {name}", *pair


def _plain_attributes(core: Any) -> dict[str, Any]:
    items = vars(core).items()
    return {key: snapshot(x) for key, x in items if key not in NOT_RULES and is_plain_data(x)}


def _is_equal_in_value(a: Any, b: Any) -> bool:
    """A real env's integer may be Python's in one step and NumPy's in the next."""
    if isinstance(a, tuple | list | np.ndarray) and isinstance(b, tuple | list | np.ndarray):
        items = [list(x.flat) if isinstance(x, np.ndarray) else x for x in (a, b)]
        return len(items[0]) == len(items[1]) and all(map(_is_equal_in_value, *items))
    return same(a.item() if isinstance(a, np.generic) else a, b)


def _shown_by(env: Batch) -> list[dict[str, Any]]:
    (_, ob, first), ending, infos = env.observe(), env.ending(), env.get_info()
    backend = env._backend
    return [
        {
            "the reward": backend.buffers.exact_rew[row].item(),
            "terminated": bool(first[row] and not ending.truncated[row]),
            "truncated": bool(first[row] and backend.buffers.exact_truncated[row]),
            "the last observation": backend.ob_layout.row(ending.ob, row) if first[row] else None,
            "the observation": backend.ob_layout.row(ob, row),
            "info": without_unread_frame(infos[row]),
        }
        for row in range(env.num)
    ]


def _differences(name: str, theirs: Any, ours: Any) -> Iterator[tuple[str, Any, Any]]:
    if same(theirs, ours):
        return
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in {**theirs, **ours}:
            pair = theirs.get(key, MISSING), ours.get(key, MISSING)
            yield from _differences(f"{name}[{key!r}]", *pair)
    elif isinstance(theirs, np.ndarray) and np.shape(ours) == theirs.shape:
        for index in np.ndindex(theirs.shape):
            yield from _differences(f"{name}{list(index)}", theirs[index], np.asarray(ours)[index])
    yield name, theirs, ours


def _shown(value: Any) -> str:
    return value if value is MISSING else f"{value!r:.200}"
