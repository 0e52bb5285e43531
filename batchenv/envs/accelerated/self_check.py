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

from batchenv.core.env import Env
from batchenv.core.info import without_unread_frame
from batchenv.core.random_actions import random_actions
from batchenv.core.reset import reset
from batchenv.core.snapshot import same
from batchenv.envs.accelerated import real_code
from batchenv.envs.accelerated.original import Original
from batchenv.errors import EnvError
from batchenv.interop.from_gym import GymBatch
from batchenv.system import machine_code

_ROWS, _STEPS, _RESET_EVERY = 2, 120, 40
_LIBRARIES = ("numpy", "gymnasium", "mujoco", "minigrid")
_SAME = "same"


def expect_same(original: Original, make_twin: Callable[[list[int]], Env]) -> None:
    """Refuse a twin that differs. ``make_twin`` builds one with the arguments of row 0."""
    code = real_code.code_of(original.env)
    kind = type(original.core)
    about = repr((_surroundings(), kind, code, original.time_limit, _arguments(original)))
    path = (
        machine_code.cache_directory() / f"twin-{hashlib.sha256(about.encode()).hexdigest()[:32]}"
    )
    verdict = machine_code.read_cached(path)
    if verdict is None:
        if (patch := real_code.first_patch(code)) is not None:
            raise original.refusal(f"{patch} has been changed at run time")
        try:
            verdict = next(_differences(original, make_twin), _SAME).encode()
        except EnvError as error:  # as for a feature that MuJoCo's batches lack
            raise original.refusal(f"its self-check failed: {error.message}") from error
        machine_code.write_cached(path, verdict)
    if verdict.decode() != _SAME:
        raise original.refusal(
            f"with this processor and these libraries, {verdict.decode()} from the real env's"
        )


def _arguments(original: Original) -> list[Any]:
    arguments = {**original.arguments(), "render_mode": None}
    model = getattr(original.core, "fullpath", None)  # a MuJoCo env's, which may be the user's
    with np.printoptions(threshold=10**9, floatmode="unique"):
        return [repr(sorted(arguments.items())), model and Path(model).read_bytes()]


@functools.cache
def _surroundings() -> str:
    versions = []
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(name))
    sources = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        sources.update(path.read_bytes())
    return repr((machine_code.target(), platform.libc_ver(), versions, sources.hexdigest()))


def _differences(original: Original, make_twin: Callable[[list[int]], Any]) -> Iterator[str]:
    seeds = list(range(_ROWS))
    envs = [original.make(0) for _ in seeds]
    with GymBatch(envs, None, list(seeds), copy=True) as real, make_twin(seeds) as twin:
        actions = random_actions(real.ac_space, _ROWS, 0)
        for step, ac in enumerate(itertools.islice(actions, _STEPS)):
            for name, theirs, ours in zip(_PARTS, _look(real), _look(twin), strict=True):
                if not same(theirs, ours):
                    yield f"its twin's {name} at step {step} differ"
            if not all(twin.has_state_of(env.unwrapped, row) for row, env in enumerate(envs)):
                yield f"its twin's states at step {step} differ"
            for env in (real, twin):
                if step % _RESET_EVERY == _RESET_EVERY - 1:
                    reset(env, mask=np.arange(_ROWS) == step % _ROWS)
                else:
                    env.act(ac)


_PARTS = ("observations", "rewards", "endings", "infos")


def _look(env: Any) -> tuple[Any, ...]:
    _, ob, first = env.observe()
    infos = list(map(without_unread_frame, env.get_info()))
    return ob, env._buffers.exact_rew.copy(), (first, env.ending()), infos
