"""Compares a twin with the real env, step by step."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.info import without_unread_frame
from batchenv.core.random_actions import random_actions
from batchenv.core.reset import reset
from batchenv.core.snapshot import same
from batchenv.core.step_options import plain_options
from batchenv.errors import BatchEnvError
from batchenv.interop.gym_rows import GymRows
from batchenv.system import machine_code
from batchenv.system.trial import keeping_global_generators
from batchenv.twins import real_code
from batchenv.twins.attributes import MISSING
from batchenv.twins.base import Twin
from batchenv.twins.real_envs import NoTwinError, RealEnvs
from batchenv.twins.real_resets import RealResetTwin
from batchenv.twins.rules import NOT_RULES
from batchenv.twins.shared_state import data_in

_STEPS_OF_OURS, _STEPS_OF_A_USERS, _EXTRA_STEPS = 120, 300, 10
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
    """Raise ``NoTwinError`` if the twin differs from ``real``, whose rows share their arguments."""
    if (patch := real_code.patch_in(real.env)) is not None:
        raise real.refusal(f"{patch} has been changed at run time")
    if (difference := _first_difference(real, make_twin, steps, policy, seed, on_step)) is not None:
        raise real.refusal(difference)


def expect_same_as_before(real: RealEnvs, make_twin: MakeTwin) -> None:
    """Run the check of ``expect_same`` on a built-in twin, and cache the result on disk.

    It runs again only for a new processor, release of a library, or set of arguments.
    """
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
    model = vars(real.core).get("fullpath")  # a MuJoCo env's model file, which may be the user's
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
        try:
            twin = make_twin(real.with_arguments(real.kwargs), seeds, threads=1, copy=True)
            race = _Race(plain, stack.enter_context(Batch(twin, copy=True)), twin, on_step)
            actions = random_actions(plain.ac_space, _ROWS, seed)
            race.play(
                steps, lambda: next(actions) if policy is None else policy(plain.observe()[1])
            )
            if isinstance(twin, RealResetTwin):
                race.play_out_of_bounds(lambda: next(actions))
                race.play_after_a_hand_over(lambda: next(actions))
        except NoTwinError as error:
            return error.message
        except BatchEnvError as error:  # for example, a feature that MuJoCo's batches lack
            return f"its self-check failed: {error.message}"
    return None


class _Race:
    """Steps the real envs and the twin together. A difference raises ``NoTwinError``."""

    def __init__(self, plain: Batch, fast: Batch, twin: Twin, on_step: Callable[[], None]) -> None:
        self._plain, self._fast, self._twin, self._on_step = plain, fast, twin, on_step
        self._cores = [row.env.unwrapped for row in cast(GymRows, plain._backend).rows]
        self._step, self._circumstance = 0, ""
        self._changed: set[str] = set()  # the attributes that the twin must keep up to date
        self._compares_attributes = isinstance(twin, RealResetTwin)
        self._do_in_both(Batch.observe, are_changes_ours=False)
        self._compare()

    def play(self, steps: int, choose: Callable[[], Any]) -> None:
        for _ in range(steps):
            if self._step % _RESET_EVERY == _RESET_EVERY - 1:
                self._step += 1
                self._reset(functools.partial(reset, mask=[True, False]))
            else:
                self._act(choose(), casts_actions=True)

    def play_out_of_bounds(self, choose: Callable[[], Any]) -> None:
        """Test actions outside the space and in float64, as a Gaussian policy may produce."""
        if not self._plain._backend.ac_layout.is_leaf or choose().dtype.kind != "f":
            return
        self._circumstance = ", with an action outside its space"
        takes_float64 = self._twin.why_not_to_step(casts_actions=False) is None
        for step in range(_EXTRA_STEPS):
            ac, is_wide = choose(), takes_float64 and bool(step % 2)
            try:
                self._act(ac.astype(float) * 2.1 if is_wide else ac * 3, casts_actions=not is_wide)
            except BatchEnvError:
                if self._plain._stack_progress.is_whole:
                    raise
                self._reset(functools.partial(reset, seed=0))  # the real env rejects such actions
                return

    def play_after_a_hand_over(self, choose: Callable[[], Any]) -> None:
        self._circumstance = ", after the real env has taken over from the twin"
        self._twin.hand_over("the self-check asks for it")
        self._compares_attributes = False
        self.play(_EXTRA_STEPS, choose)

    def _act(self, ac: Any, casts_actions: bool) -> None:
        self._step += 1
        # Without autoreset, the state after an episode's last step can still be compared.
        options = plain_options(not self._compares_attributes, casts_actions)
        self._do_in_both(lambda env: env._act(ac, options), are_changes_ours=True)
        self._compare_attributes()
        self._reset(Batch.observe)

    def _reset(self, move: Callable[[Batch], Any]) -> None:
        self._do_in_both(move, are_changes_ours=self._twin.real.has_a_users_twin)
        self._compare()

    def _do_in_both(self, move: Callable[[Batch], Any], *, are_changes_ours: bool) -> None:
        self._on_step()
        watches = are_changes_ours and self._compares_attributes
        before = list(map(_attributes_of, self._cores)) if watches else []
        # A reset may use the global generators, so both sides must see the same state.
        with keeping_global_generators():
            move(self._plain)
        move(self._fast)
        if self._twin.obstacle is not None:
            raise NoTwinError(self._twin.obstacle)
        for old, core in zip(before, self._cores, strict=False):
            new = _attributes_of(core)
            self._changed |= {name for name in new if not same(new[name], old.get(name, MISSING))}

    def _compare(self) -> None:
        theirs, ours = _shown_by(self._plain), _shown_by(self._fast)
        for row, core in enumerate(self._cores):
            for name in theirs[row]:
                for difference in _differences(name, theirs[row][name], ours[row][name]):
                    self._report(*difference)
            if not self._twin.has_state_of(core, row):
                self._report("the hidden state", "one thing", "another")
        self._compare_attributes()

    def _compare_attributes(self) -> None:
        for row, core in enumerate(self._cores if self._compares_attributes else ()):
            written = self._twin.real_row(row).env.unwrapped
            for name in sorted(self._changed & vars(core).keys()):
                pair = data_in(vars(core)[name]), data_in(vars(written).get(name, MISSING))
                if not _is_equal_in_value(*pair):
                    self._report(f"the attribute {name}", *pair)

    def _report(self, field: str, theirs: Any, ours: Any) -> NoReturn:
        raise NoTwinError(
            f"at step {self._step} of its self-check{self._circumstance}, {field} is "
            f"{_shown(theirs)} in the real env and {_shown(ours)} in the twin"
        )


def _attributes_of(core: Any) -> dict[str, Any]:
    return {name: data_in(value) for name, value in vars(core).items() if name not in NOT_RULES}


def _is_equal_in_value(a: Any, b: Any) -> bool:
    """Compare by value, since a real env may switch between Python and NumPy integers."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_is_equal_in_value(a[key], b[key]) for key in a)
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
