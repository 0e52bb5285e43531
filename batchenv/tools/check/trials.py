"""The experiments that a check makes on an env."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchenv.core.random_actions import random_actions
from batchenv.core.snapshot import same, snapshot
from batchenv.core.wrapper import unwrap
from batchenv.envs.conformance import check_conformance
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.fields import FractionError
from batchenv.errors import EnvError, MissingExtraError, UsageError, raised_at
from batchenv.tools.check import leaks
from batchenv.tools.check.problems import Problem
from batchenv.tools.check.subjects import CallResult, Subject, subject_of
from batchenv.tools.check.values import check_result
from batchenv.wrappers.assert_spaces import ContractError

_SEED, _OTHER_SEED = 11, 1012
_USE_OWN_STATE = (
    "Keep all state on self, not on the class, in a module or in a default argument, and draw "
    "from self.np_random (in a compiled env, native.uniform and the like), not from np.random or "
    "random"
)


def find_problems(make: Callable[[], Any], steps: int) -> list[Problem]:
    trials = _Trials(make, steps)
    found: list[Problem] = []
    try:
        found += trials.values()
        found += list(trials.independence()) or trials.contract(is_sound=not found)
        found += trials.fractions()
        found += trials.leaks()
        found += trials.frames()
    except MissingExtraError:
        raise
    except Exception as error:
        where = f"{type(error).__name__} at {raised_at(error)}: "
        found.append(
            Problem("error", ("" if isinstance(error, UsageError) else where) + str(error))
        )
    return found


class _Trials:
    def __init__(self, make: Callable[[], Any], steps: int) -> None:
        self._make, self._steps = make, steps

    def _new(self) -> contextlib.closing[Subject]:
        return contextlib.closing(subject_of(self._make()))

    def _play(
        self, subject: Subject, seed: int = _SEED, mix: Callable[[Any], Any] = lambda ac: ac
    ) -> Iterator[CallResult]:
        yield subject.reset(seed)
        actions = random_actions(subject.ac_space, subject.num or 1, seed)
        for ac in itertools.islice(actions, self._steps):
            yield subject.step(mix(ac))

    def _trace(self, results: Iterator[CallResult]) -> list[Any]:
        return [snapshot((result.ob, result.rew, result.flags)) for result in results]

    def values(self) -> Iterator[Problem]:
        seen: set[tuple[str, str]] = set()
        with self._new() as subject:
            earlier: list[tuple[str, Any, Any]] = []
            for step, result in enumerate(self._play(subject)):
                findings = [*check_result(subject, result), *_reused(earlier)]
                for name, problem in findings:
                    if (name, problem.kind) not in seen:
                        seen.add((name, problem.kind))
                        yield problem._replace(message=f"at step {step}, {problem.message}")
                held = [("observation", result.ob), *(("info", info) for info in result.infos)]
                if subject.num is not None:
                    held += [("rew", result.rew), ("first", result.flags[0])]
                earlier = [(name, _plain(value), snapshot(_plain(value))) for name, value in held]
                earlier += [("info", i, copy.copy(i)) for i in result.infos if _is_flat(i)]

    def independence(self) -> Iterator[Problem]:
        with self._new() as subject:
            alone = self._trace(self._play(subject))
            again = self._trace(self._play(subject)) if subject.can_seed else alone
        with self._new() as subject:
            twin = self._trace(self._play(subject))
        if (step := _first_difference(alone, twin)) is not None:
            yield Problem(
                "seed",
                f"two envs with the same seed and actions differ at step {step}. Call "
                f"super().reset(seed=seed), or seed your generator in restart(). {_USE_OWN_STATE}",
            )
            return
        if (step := _first_difference(alone, again)) is not None:
            yield Problem(
                "seed",
                f"after a second reset with the same seed, step {step} differs. Seed every "
                "generator from the seed that reset is given, and reinitialize all state there",
            )
        with self._new() as subject, self._new() as other:
            pairs = zip(self._play(subject), self._play(other, _OTHER_SEED), strict=True)
            beside = self._trace(result for result, _ in pairs)
        if (step := _first_difference(alone, beside)) is not None:
            yield Problem(
                "shared",
                f"an env's step {step} changes when a second one runs beside it, so the rows of a "
                f"batch would disturb each other. {_USE_OWN_STATE}",
            )
        elif subject.rows_are_apart:
            yield from self._rows_apart(alone)

    def _rows_apart(self, alone: list[Any]) -> Iterator[Problem]:
        with self._new() as subject:
            layout = subject.ac_layout
            others = random_actions(subject.ac_space, subject.num or 1, 0)

            def keep_last_row(ac: Any) -> Any:
                pairs = zip(layout.flatten(next(others)), layout.flatten(ac), strict=True)
                return layout.build([np.concatenate([new[:-1], own[-1:]]) for new, own in pairs])

            mixed = self._trace(self._play(subject, mix=keep_last_row))
        row = subject.ob_layout.row
        last_rows = ([(row(ob, -1), rew[-1], f[0][-1]) for ob, rew, f in t] for t in (alone, mixed))
        if (step := _first_difference(*last_rows)) is not None:
            yield Problem(
                "shared",
                f"the last row's step {step} depends on the actions of other rows, so results "
                "would change with the number of workers. Give each row its own state and "
                "generator",
            )

    def contract(self, is_sound: bool) -> Iterator[Problem]:
        with self._new() as subject:
            is_batch = subject.num is not None
        try:
            if is_batch and is_sound:  # or else it would say the same in other words
                check_conformance(
                    self._make, steps=self._steps, deterministic=False, checks_actions=False
                )
        except ContractError as error:
            yield Problem("contract", str(error))

    def fractions(self) -> Iterator[Problem]:
        """Only in plain Python can a compiled env be seen to store a fraction in an integer."""
        with self._new() as subject:
            source = unwrap(subject.env) if subject.num is not None else None
            if isinstance(source, NativeEnv):
                source._games.switch_to_plain_python()
                try:
                    for _ in self._play(subject):
                        pass
                except EnvError as error:
                    if isinstance(error.__cause__, FractionError):
                        yield Problem("fraction", error.message.partition("\nThe state")[0])

    def frames(self) -> Iterator[Problem]:
        with self._new() as subject:
            for _ in itertools.islice(self._play(subject), 3):
                for frame in subject.frames():
                    if not isinstance(frame, np.ndarray) or frame.ndim not in (2, 3):
                        got = getattr(frame, "shape", type(frame).__name__)
                        fix = "Return an array of uint8, of shape (height, width, 3)"
                        yield Problem(
                            "render", f"render returns {got}, which is not a picture. {fix}"
                        )
                        return

    def leaks(self) -> Iterator[Problem]:
        def live_once() -> Subject:
            with self._new() as subject:
                list(itertools.islice(self._play(subject), 5))
            return subject

        yield from leaks.left_behind(live_once)
        with self._new() as subject:
            yield from leaks.piling_up(lambda: sum(1 for _ in self._play(subject)), self._steps)


def _first_difference(a: list[Any], b: list[Any]) -> int | None:
    return next((step for step, pair in enumerate(zip(a, b, strict=True)) if not same(*pair)), None)


def _plain(value: Any) -> Any:
    """The arrays in ``value``: the very same objects."""
    if isinstance(value, dict | list | tuple):
        return [_plain(item) for item in (value.values() if isinstance(value, dict) else value)]
    return value if isinstance(value, np.ndarray) and not value.dtype.hasobject else None


def _is_flat(info: Any) -> bool:
    simple = int | float | str | np.number
    return isinstance(info, dict) and all(isinstance(value, simple) for value in info.values())


def _reused(earlier: list[tuple[str, Any, Any]]) -> Iterator[tuple[str, Problem]]:
    for name, value, copied in earlier:
        if not same(value, copied):
            fault = f"the last step's {name} was changed in place, so code that kept it has"
            fix = "Return a new one each time, such as self.state.copy()"
            yield name, Problem("reuse", f"{fault} wrong data. {fix}")
