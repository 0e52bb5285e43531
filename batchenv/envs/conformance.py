"""The interface's contract, as a test that any ``Env`` can be put through."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.checkpoints.layers import plan_restore, save, undeclared
from batchenv.checkpoints.proof import InexactError
from batchenv.checkpoints.settings import describe
from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.core.reset import reset
from batchenv.core.saved import StateError
from batchenv.core.snapshot import same, snapshot
from batchenv.core.step_wrapper import StepWrapper
from batchenv.core.wrapper import layers
from batchenv.errors import BatchEnvError, NoMethodError, UsageError
from batchenv.wrappers.assert_spaces import AssertSpacesWrapper, ContractError


def check_conformance(
    make: Callable[[], Env],
    *,
    steps: int = 100,
    deterministic: bool = True,
    copies: bool = True,
    checks_actions: bool = True,
) -> None:
    """Raise an ``AssertionError`` that says how the env from ``make()`` breaks the contract.

    Args:
        make: Builds a new, seeded env each time.
        steps: How many random actions to take. Choose enough to end some episodes.
        deterministic: Whether two envs from ``make`` give the same results for the same actions.
        copies: Whether observations stay valid after a step; not so under ``copy=False``.
        checks_actions: Whether the env refuses malformed actions.

    >>> from batchenv.testing import CountingEnv
    >>> check_conformance(lambda: CountingEnv(num=3, episode_len=[2, 3, 5]))
    """
    with make() as env:
        trial = _Trial(env)
        trial.check_start()
        history = trial.check_steps(steps, copies, checks_actions)
        trial.check_restart(deterministic)
        trial.check_close()
    if deterministic:
        # This twin is asked nothing, shown no bad action, and keeps its action arrays intact.
        with make() as env:
            for time, (ac, expected) in enumerate(history):
                env.act(ac)
                _expect(
                    same(env.observe(), expected),
                    f"step {time} differs between two runs with the same actions: the env is not "
                    "seeded, keeps the caller's action array, or changes state when it is read "
                    "or when it refuses an action",
                )
        _check_checkpoints(make, history)


def _check_checkpoints(make: Callable[[], Env], history: list[tuple[Any, Any]]) -> None:
    """An env may refuse to be saved. One that is saved must go on alike in another object."""
    half = len(history) // 2
    with make() as env, make() as other:
        wrappers = [layer for layer in layers(env) if isinstance(layer, StepWrapper)]
        env.observe()
        as_made = [_undeclared_values(wrapper) for wrapper in wrappers]
        for ac, _ in history[:half]:
            env.act(ac)
            env.observe()
            for wrapper, before in zip(wrappers, as_made, strict=True):
                _expect_declared(wrapper, before)
        try:
            saved = save(env)
        except InexactError as error:
            raise ContractError(error.message) from None
        except (StateError, NoMethodError):
            return
        plan_restore(other, saved, trusted=True)()
        for time, (ac, expected) in enumerate(history[half:], half):
            other.act(ac)
            _expect(
                same(other.observe(), expected),
                f"step {time} differs after get_state and set_state at step {half}: some state is "
                "kept outside the attributes, or is left out by the env's own get_state",
            )


def _undeclared_values(wrapper: Env) -> dict[str, Any]:
    stack = set(map(id, layers(wrapper)))
    return {name: describe(getattr(wrapper, name), stack) for name in undeclared(wrapper)}


def _expect_declared(wrapper: Env, before: dict[str, Any]) -> None:
    kind = type(wrapper).__name__
    for name, value in _undeclared_values(wrapper).items():
        _expect(
            before.get(name) == value,
            f"{kind} changes its attribute {name!r}, but does not declare it for get_state. Write "
            f"`class {kind}(..., row_state={name!r})` if it has an item for each row, and "
            "shared_state otherwise",
        )


def _expect(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ContractError(otherwise)


@contextlib.contextmanager
def _must_raise(otherwise: str) -> Iterator[None]:
    try:
        yield
    except BatchEnvError:
        return
    except Exception as error:
        raise ContractError(f"{otherwise}; it raised {error!r}") from error
    raise ContractError(otherwise)


class _Trial:
    def __init__(self, env: Env) -> None:
        self.raw = env
        self.env = AssertSpacesWrapper(env)
        self.ob_layout = Layout(env.ob_space, "observation")
        self.ac_layout = Layout(env.ac_space, "action")
        self.rng = np.random.default_rng(0)

    def rows(self, ob: Any, mask: np.ndarray) -> list[np.ndarray]:
        return [leaf[mask] for leaf in self.ob_layout.flatten(ob)]

    def check_start(self) -> None:
        rew, _, first = self.env.observe()
        _expect(first.all(), "in a new env, first must be true in every row")
        _expect(not rew.any(), "in a new env, rew must be 0 in every row")
        _expect(not self.env.ending().truncated.any(), "in a new env, no row may be truncated")
        with _must_raise("callmethod with an unknown name must raise a BatchEnvError"):
            self.env.callmethod("no_such_method")

    def check_steps(self, steps: int, copies: bool, checks_actions: bool) -> list[tuple[Any, Any]]:
        history = []
        for time in range(steps):
            held = self.env.observe()
            before = snapshot(held)
            ac = types_np.sample(self.env.ac_space, (self.env.num,), self.rng)
            if checks_actions and time == 1:
                self.check_refusals(ac)
            lent = snapshot(ac)
            self.env.act(lent)
            for leaf in self.ac_layout.flatten(lent):
                leaf[...] = leaf[::-1].copy() if leaf.dtype == object else 0
            after = snapshot(self.env.observe())
            _expect(not copies or same(held, before), "act changed what observe had returned")
            self.check_questions(after)
            history.append((ac, after))
        return history

    def check_questions(self, seen: tuple[np.ndarray, Any, np.ndarray]) -> None:
        _, ob, first = seen
        truncated, last_ob = self.env.ending()
        _expect(not (truncated & ~first).any(), "ending().truncated is set where first is not")
        _expect(
            last_ob is None or same(self.rows(last_ob, ~first), self.rows(ob, ~first)),
            "ending().ob must hold the current observation in rows that did not end",
        )
        for row, info in enumerate(self.env.get_info()):
            _expect(
                first[row] or "reset_info" not in info,
                "an info has reset_info in the middle of an episode",
            )
        _expect(same(self.env.observe(), seen), "observe, ending or get_info has a side effect")

    def check_refusals(self, ac: Any) -> None:
        leaves = self.ac_layout.flatten(ac)
        bad = {
            "one row too many": self.ac_layout.build([np.concatenate([x, x[:1]]) for x in leaves]),
            "the wrong structure": {"no_such_key": ac},
        }
        if leaves and leaves[-1].dtype != object:
            *others, last = leaves
            bad["an extra axis"] = self.ac_layout.build([*others, np.stack([last, last], -1)])
            bad["text for numbers"] = self.ac_layout.build([*others, np.full(last.shape, "x")])
            if last.dtype.kind != "f":
                bad["fractions for integers"] = self.ac_layout.build([*others, last + 0.5])
        for fault, value in bad.items():
            with _must_raise(f"an action with {fault} must be refused with a BatchEnvError"):
                self.raw.act(value)

    def check_restart(self, deterministic: bool) -> None:
        before = snapshot(self.env.observe())
        mask = np.arange(self.env.num) % 2 == 0
        try:
            reset(self.env, seed=7, mask=mask)
        except NoMethodError:
            return  # it is optional
        except UsageError:  # its rows start only together, as the agents of one game do
            mask[:] = True
            reset(self.env, seed=7)
        rew, ob, first = snapshot(self.env.observe())
        truncated, last_ob = self.env.ending()
        _expect(first[mask].all() and truncated[mask].all(), "reset must truncate its rows")
        _expect(not rew[mask].any(), "reset must give its rows a reward of 0")
        _expect(
            last_ob is None or same(self.rows(last_ob, mask), self.rows(before[1], mask)),
            "after reset, ending().ob must hold the observations from before it",
        )
        _expect(
            same(
                (rew[~mask], self.rows(ob, ~mask), first[~mask]),
                (before[0][~mask], self.rows(before[1], ~mask), before[2][~mask]),
            ),
            "reset changed rows outside its mask",
        )
        reset(self.env, seed=7)
        _expect(
            not deterministic or same(self.rows(self.env.observe()[1], mask), self.rows(ob, mask)),
            "reset with the same seed must give the same observation",
        )

    def check_close(self) -> None:
        ac = types_np.sample(self.env.ac_space, (self.env.num,), self.rng)
        self.raw.close()
        self.raw.close()
        with _must_raise("observe after close must raise a BatchEnvError"):
            self.raw.observe()
        with _must_raise("act after close must raise a BatchEnvError"):
            self.raw.act(ac)
