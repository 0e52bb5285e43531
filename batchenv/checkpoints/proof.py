"""Proves that a class which we did not write resumes exactly from the state that we save of it.

Attributes are not always all of an env's state. A simulator may be reached by a number, and a
generator may be global. So the first save makes an experiment, in sandboxes that the real env never
feels. One sandbox steps on from the saved moment. Another first moves far away from that moment,
restores the state, and takes the same steps. The results must be the same, byte for byte.

Windows cannot fork. There each sandbox builds a spare instance, and loads the state into that.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from batchenv.checkpoints.kinds import is_known_class
from batchenv.checkpoints.settings import describe
from batchenv.core.saved import StateError
from batchenv.system.sandbox import CAN_FORK, SandboxError, UnsendableError, run_in_sandbox

_T = TypeVar("_T")

_MAX_STEPS, _MAX_SECONDS = 300, 1.0
_RESET_EVERY, _STEPS_AFTER_LAST_RESET = 120, 5
_LARGE_COUNT = 1_000_003
_OTHER_SEED = 8_675_309
# One run has a pause after each step, so that every duration in an info comes out differently.
_PAUSE_SECONDS = 2e-4


class InexactError(StateError):
    """A restored copy of an env has given other results than the env itself."""


class ProofSubject:
    """What is to be proved: one Gymnasium env with its wrappers, or one layer of a stack."""

    objects: Sequence[Any]  # the instances whose attributes are saved
    # Whether a subject that cannot run in a sandbox is taken at its author's word.
    is_declared = False
    saves_itself = False  # whether it has methods get_state and set_state

    def recipe(self) -> Callable[[], ProofSubject]:
        """Return a function that can be pickled, and that builds a spare at the saved moment."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Make this copy fit to run in a sandbox."""

    def restore(self) -> None:
        """Load the state that is being proved."""
        raise NotImplementedError

    def step(self, rng: np.random.Generator) -> tuple[Any, Any, bool]:
        """Take a random action. Return the results, the info, and whether a reset is due."""
        raise NotImplementedError

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        """Start an episode. Return the results and the info."""
        raise NotImplementedError

    def make_another(self) -> ProofSubject | None:
        """Build a new instance that restores the same state, if there is a way to."""
        return None

    def watched(self) -> dict[str, Any]:
        """Return some values, so that ``prove`` can report which of them steps have changed."""
        return {}


@dataclasses.dataclass
class _Run:
    steps: int = 0
    results: list[bytes] = dataclasses.field(default_factory=list)
    infos: dict[str, list[tuple[int, bytes]]] = dataclasses.field(default_factory=dict)
    # The final states of the global generators, for those that the run has drawn from.
    generators: dict[str, bytes] = dataclasses.field(default_factory=dict)
    changed: frozenset[str] = frozenset()


def prove(subject: ProofSubject) -> frozenset[str]:
    """Raise ``StateError`` unless ``subject`` resumes exactly. Return the keys of those of its
    ``watched()`` values that its steps have changed."""
    try:
        truth = _on_a_copy(subject, _go_on, None, 0)
    except SandboxError as error:
        # A subject that could not even be sent is trusted only if it has its own state methods.
        was_tried = not isinstance(error, UnsendableError)
        if subject.saves_itself or (was_tried and subject.is_declared):
            return frozenset()
        raise _refusal(subject, f"a copy of it could not be stepped on its own ({error})") from None
    try:
        replays = _on_a_copy(subject, _replay, truth.steps)
        for replay in replays:
            _compare(subject, truth, replay)
    except SandboxError as error:
        raise _refusal(subject, f"a copy of it could not be restored ({error})") from None
    return truth.changed


def _on_a_copy(subject: ProofSubject, function: Callable[..., _T], *arguments: Any) -> _T:
    """Return ``function(copy, report_progress, *arguments)``, computed in a sandbox."""
    get_copy: Callable[[], ProofSubject] = (lambda: subject) if CAN_FORK else subject.recipe()
    return run_in_sandbox(lambda report: function(get_copy(), report, *arguments))


def _compare(subject: ProofSubject, truth: _Run, replay: _Run) -> None:
    for name, state in truth.generators.items():
        if replay.generators.get(name) != state:
            raise _refusal(
                subject,
                f"it draws from the global generator of {name}, which it shares with the rest of "
                "the program",
                "Draw from self.np_random, or from another generator in an attribute",
            )
    if replay.results != truth.results:
        pairs = zip(truth.results, replay.results, strict=False)
        step = next((i for i, (a, b) in enumerate(pairs, 1) if a != b), len(replay.results))
        raise InexactError(_refusal(subject, _differs(f"different results at step {step}")).message)
    keys = [key for key in truth.infos if truth.infos[key] != replay.infos.get(key)]
    if keys:
        # A value that also differs without any restore, as a clock does, is no part of the state.
        again = _on_a_copy(subject, _go_on, truth.steps, _PAUSE_SECONDS)
        for key in keys:
            if truth.infos[key] == again.infos.get(key):
                raise _refusal(subject, _differs(f"another info{key}"))


def _differs(what: str) -> str:
    return (
        f"a restored copy gave {what}. Some of its state is outside its attributes, such as in "
        "a simulator that it refers to by id, a global variable, a file, or the order of a set"
    )


def _refusal(subject: ProofSubject, reason: str, advice: str = "") -> StateError:
    names = [type(x).__name__ for x in subject.objects if not is_known_class(type(x))]
    name = " around ".join(names or [type(subject.objects[-1]).__name__])
    advice = advice or "Give it methods get_state() and set_state(state) that cover all its state"
    return StateError(f"{name} cannot be saved exactly: {reason}. {advice}")


def _go_on(
    subject: ProofSubject, report: Callable[[], None], steps: int | None, pause: float
) -> _Run:
    subject.prepare()
    before = subject.watched()
    run = _play(subject, report, steps, seed=0, pause=pause)
    run.changed = frozenset(key for key, now in subject.watched().items() if now != before[key])
    return run


def _replay(subject: ProofSubject, report: Callable[[], None], steps: int) -> list[_Run]:
    """Restore the state into the same instance, and into a new one if that can be made."""
    subject.prepare()
    runs = [_replay_in(subject, report, steps)]
    another = None
    # An env may allow only one instance in a process, or need the outside to be built.
    with contextlib.suppress(Exception):
        another = subject.make_another()
    if another is not None:
        another.prepare()
        runs.append(_replay_in(another, report, steps))
    return runs


def _replay_in(subject: ProofSubject, report: Callable[[], None], steps: int) -> _Run:
    counters = list(_global_numbers(subject.objects))
    subject.reset(_OTHER_SEED)
    _play(subject, report, steps // 4 + 2, seed=1)
    # A global counter may matter only once it is large, as in a curriculum.
    for read, write, before in counters:
        with contextlib.suppress(LookupError, TypeError):
            if read() != before:
                write(read() + _LARGE_COUNT)
    subject.restore()
    _reverse_sets_of_text(subject.objects)
    return _play(subject, report, steps, seed=0)


def _play(
    subject: ProofSubject,
    report: Callable[[], None],
    steps: int | None,
    seed: int,
    pause: float = 0,
) -> _Run:
    """Take ``steps`` random steps, or as many as fit the time; then a reset, and a few more."""
    rng, run = np.random.default_rng(seed), _Run()
    generators = _global_generators()
    errors: dict[str, Exception | None] = {}  # by method; None once a call has succeeded

    def attempt(method: str, argument: Any) -> bool:
        """Make one call, note its outcome, and return whether a reset is due."""
        report()
        if pause:
            time.sleep(pause)
        try:
            results, info, *is_over = getattr(subject, method)(argument)
            errors[method] = None
        except OSError:
            raise  # it has tried to reach outside the sandbox
        except Exception as error:  # a random action may be an illegal move
            errors.setdefault(method, error)
            results, info, is_over = type(error).__name__, {}, [method == "step"]
        for key, value in _leaves(info, ""):
            run.infos.setdefault(key, []).append((len(run.results), digest(value)))
        run.results.append(digest(results))
        return any(is_over)

    def step() -> None:
        if attempt("step", rng):
            attempt("reset", None)

    deadline = time.monotonic() + _MAX_SECONDS
    while run.steps < (steps or _MAX_STEPS):
        step()
        run.steps += 1
        if run.steps % _RESET_EVERY == 0:
            attempt("reset", None)
        if steps is None and run.steps > _STEPS_AFTER_LAST_RESET and time.monotonic() > deadline:
            break
    attempt("reset", None)
    for _ in range(_STEPS_AFTER_LAST_RESET):
        step()
    for error in filter(None, errors.values() if seed == 0 else ()):
        raise error
    run.generators = {name: x for name, x in _global_generators().items() if x != generators[name]}
    return run


def _leaves(info: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(info, dict):
        for key, value in info.items():
            yield from _leaves(value, f"{path}[{key!r}]")
    elif isinstance(info, list) and info and isinstance(info[0], dict):  # one for each row
        for each in info:
            yield from _leaves(each, path)
    else:
        yield path, info


def digest(value: Any) -> bytes:
    """Equal only for values of the same types and bits, so 0.0 is neither -0.0 nor 0."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        data = f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, dict):
        data = digest(list(value.items()))
    elif isinstance(value, list | tuple):
        data = b"".join(map(digest, value))
    elif isinstance(value, bytes):
        data = b"b" + value
    elif value is None or isinstance(value, int | float | str):
        data = repr(value).encode()
    else:
        data = repr(describe(value)).encode()
    return hashlib.sha1(data).digest()


def _global_generators() -> dict[str, bytes]:
    states: dict[str, Any] = {"np.random": np.random.get_state(), "random": random.getstate()}
    torch = sys.modules.get("torch")
    states["torch"] = torch and torch.get_rng_state().numpy()
    return {name: hashlib.sha1(pickle.dumps(state)).digest() for name, state in states.items()}


def _global_numbers(objects: Sequence[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """For each number in the objects' classes and modules: a reader, a writer and its value."""

    def in_container(container: Any, depth: int) -> Iterator[tuple[Any, Any, Any]]:
        items = container.items() if isinstance(container, dict) else enumerate(container[:100])
        for key, value in list(items)[:1000]:
            if type(value) in (int, float):
                yield (
                    lambda key=key: container[key],
                    lambda new, key=key: container.__setitem__(key, new),
                    value,
                )
            elif depth and isinstance(value, dict | list) and key != "__builtins__":
                yield from in_container(value, depth - 1)

    for kind in {kind for x in objects for kind in type(x).__mro__ if not is_known_class(kind)}:
        modules = {}
        for name, value in vars(kind).items():
            if type(value) in (int, float):
                yield (
                    lambda kind=kind, name=name: getattr(kind, name),
                    lambda new, kind=kind, name=name: setattr(kind, name, new),
                    value,
                )
            elif isinstance(value, dict | list):
                yield from in_container(value, 0)
            elif hasattr(value, "__globals__"):
                modules[id(value.__globals__)] = value.__globals__
        for module in modules.values():
            yield from in_container(module, 1)


def _reverse_sets_of_text(objects: Sequence[Any]) -> None:
    """In another process, a set of strings has another order. An env must not depend on it."""
    for owner in objects:
        for name, value in list(vars(owner).items()):
            kind = type(value)
            if kind in (set, frozenset) and any(isinstance(item, str) for item in value):
                methods = {"__iter__": lambda self, kind=kind: reversed([*kind.__iter__(self)])}
                vars(owner)[name] = type(kind.__name__, (kind,), methods)(value)
