"""Compares a twin with the real env, the first time that it meets a processor or a library."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import itertools
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.env import Env
from batchenv.core.info import without_unread_frame
from batchenv.core.random_actions import random_actions
from batchenv.core.reset import reset
from batchenv.core.snapshot import same
from batchenv.errors import EnvError
from batchenv.interop.gym_rows import GymRows
from batchenv.system import machine_code
from batchenv.twins import real_code
from batchenv.twins.real_envs import RealEnvs

_ROWS, _STEPS, _RESET_EVERY = 2, 120, 40
_LIBRARIES = ("numpy", "gymnasium", "mujoco", "minigrid")
_SAME = "same"


def expect_same(real: RealEnvs, make_twin: Callable[[list[int]], Env]) -> None:
    """Refuse a twin that differs. ``make_twin`` builds one with the arguments of row 0."""
    code = real_code.code_of(real.env)
    kind = type(real.core)
    about = repr((_surroundings(), kind, code, real.time_limit, _arguments(real)))
    path = (
        machine_code.cache_directory() / f"twin-{hashlib.sha256(about.encode()).hexdigest()[:32]}"
    )
    verdict = machine_code.read_cached(path)
    if verdict is None:
        if (patch := real_code.first_patch(code)) is not None:
            raise real.refusal(f"{patch} has been changed at run time")
        try:
            verdict = next(_differences(real, make_twin), _SAME).encode()
        except EnvError as error:  # as for a feature that MuJoCo's batches lack
            raise real.refusal(f"its self-check failed: {error.message}") from error
        machine_code.write_cached(path, verdict)
    if verdict.decode() != _SAME:
        raise real.refusal(
            f"with this processor and these libraries, {verdict.decode()} from the real env's"
        )


def _arguments(real: RealEnvs) -> list[Any]:
    arguments = {**real.arguments(), "render_mode": None}
    model = getattr(real.core, "fullpath", None)  # a MuJoCo env's, which may be the user's
    with np.printoptions(threshold=10**9, floatmode="unique"):
        return [repr(sorted(arguments.items())), model and Path(model).read_bytes()]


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


def _differences(real: RealEnvs, make_twin: Callable[[list[int]], Any]) -> Iterator[str]:
    seeds = list(range(_ROWS))
    envs = [real.make(0) for _ in seeds]
    with Batch(GymRows(envs, None, list(seeds)), copy=True) as plain, make_twin(seeds) as twin:
        actions = random_actions(plain.ac_space, _ROWS, 0)
        for step, ac in enumerate(itertools.islice(actions, _STEPS)):
            for name, theirs, ours in zip(_PARTS, _look(plain), _look(twin), strict=True):
                if not same(theirs, ours):
                    yield f"its twin's {name} at step {step} differ"
            if not all(
                twin._backend.has_state_of(env.unwrapped, row) for row, env in enumerate(envs)
            ):
                yield f"its twin's states at step {step} differ"
            for env in (plain, twin):
                if step % _RESET_EVERY == _RESET_EVERY - 1:
                    reset(env, mask=np.arange(_ROWS) == step % _ROWS)
                else:
                    env.act(ac)


_PARTS = ("observations", "rewards", "endings", "infos")


def _look(env: Any) -> tuple[Any, ...]:
    _, ob, first = env.observe()
    infos = list(map(without_unread_frame, env.get_info()))
    return ob, env._backend.buffers.exact_rew.copy(), (first, env.ending()), infos
