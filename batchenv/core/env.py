"""The interface: a batch of rows that is always mid-episode."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from batchenv.core.seeds import Seed, row_seeds
from batchenv.errors import BatchEnvError, ClosedError, NoMethodError, UsageError, whole_number
from batchenv.types import ValType

_E = TypeVar("_E", bound="Env")

Observed: TypeAlias = tuple[np.ndarray, Any, np.ndarray]

CHANGES_STATE = ("restart", "set_state")  # of the names that callmethod may be given
# A callmethod of real-time envs: add what has happened since to the current step. Right after a
# reset, it takes in the boundary that the next step would otherwise show again.
EXTEND = "extend_step"

# An attribute by which another library's env is known, and its adapter.
_ADAPTERS = (
    ("ob_space", "FromGym3Env"),
    ("possible_agents", "FromPettingZooEnv"),
    ("single_observation_space", "FromGymnasiumVectorEnv"),
    ("step_wait", "FromBaselinesVecEnv"),
    ("observation_spec", "FromDmEnv"),
    ("step", "FromGymEnv"),
)


class Ending(NamedTuple):
    """How the episodes that are flagged in ``first`` ended.

    ``truncated`` is true where an episode was cut short rather than finished, so that its value
    should be bootstrapped. ``ob`` holds the last observation of those episodes, and the current
    one in the other rows. It is ``None`` where it cannot be known.
    """

    truncated: np.ndarray
    ob: Any


class Recipe(NamedTuple):
    """What ``make`` was given, which is enough to make any one row again."""

    id: str
    kwargs: dict[str, Any]
    seeds: Sequence[int | None]
    start: int = 0  # where these rows stand in the batch that was made


class Idling(enum.Flag):
    """The ways in which a row at the start of an episode can sit out a step, as next-step
    autoreset needs."""

    NEVER = 0
    BY_RESTART = 1  # it takes the step, and is then reset; so nothing may count or record steps
    BY_HOLDING = 2  # `_act_except` leaves it as it is
    EITHER = 3


class Env:
    """A batch of ``num`` rows. A subclass defines ``observe`` and ``act``; the rest is optional.

    >>> import batchenv
    >>> with batchenv.make("CartPole-v1", num=2, seed=0) as env:
    ...     env.act([0, 1])
    ...     rew, ob, first = env.observe()
    >>> rew, ob.shape, first
    (array([1., 1.], dtype=float32), (2, 4), array([False, False]))
    """

    closed = False
    # Whether `act` refuses reals that are NaN or out of bounds. A layer that joins envs must then
    # do so first, or some of them would step before another refused.
    _strict_actions = False
    _recipe: Recipe | None = None
    _is_as_made = True  # what `make` returns clears this when it is first stepped or reset
    _steps_apart = False  # true of a pool's part: no layer over it may wait in `act`
    # Changed with each step by a source that takes it whole or not at all, and by a wrapper that
    # waits after it. See `Tickets`.
    _ticket: int | None = None
    __released = False

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int) -> None:
        self.ob_space = ob_space
        self.ac_space = ac_space
        self.num = whole_number("num", num, 1)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # A class that changes observations, and says nothing of endings, must not pass on a last
        # observation that it has not changed.
        super().__init_subclass__(**kwargs)
        nearest = next(c for c in cls.__mro__ if {"observe", "ending"} & vars(c).keys())
        if "ending" not in vars(nearest):
            cls.ending = _without_ob(cls.ending)  # type: ignore[method-assign,assignment]
        # Nor may a short cut bypass a method that has been changed.
        for method, short_cut in (("ending", "_truncated"), ("get_info", "_has_no_infos")):
            if short_cut not in vars(_owner(cls, method)) and short_cut not in vars(cls):
                setattr(cls, short_cut, getattr(Env, short_cut))

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        """``(rew, ob, first)``, with no side effect.

        ``first[i]`` says that ``ob[i]`` opens an episode; ``rew[i]`` then belongs to the last
        action of the episode before.
        """
        raise NotImplementedError(f"{type(self).__name__} must define observe()")

    def act(self, ac: Any) -> None:
        """Take one action in every row. It may return early; the next call waits for the work."""
        raise NotImplementedError(f"{type(self).__name__} must define act()")

    def ending(self) -> Ending:
        """How the episodes that are flagged in ``first`` ended."""
        return Ending(np.zeros(self.num, bool), None)

    def _truncated(self) -> np.ndarray:
        """``ending().truncated``. A class may give it without the cost of the observation."""
        return self.ending().truncated

    def _has_no_infos(self) -> bool:
        """Whether every info, and every reset's, is known to be empty but for a frame."""
        return type(self).get_info is Env.get_info

    def _idling(self) -> Idling:
        return Idling.BY_RESTART

    def _act_except(self, ac: Any, held: np.ndarray) -> None:
        """``act``, but the rows of the mask ``held``, all flagged ``first``, stay as they are."""
        raise NotImplementedError

    def get_info(self) -> list[dict[str, Any]]:
        """A dict for each row. On a boundary it is the ended episode's last info, with the info
        of the reset under ``"reset_info"``."""
        return [{} for _ in range(self.num)]

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        """Call a method of the source. Each argument, and the result, has an item for each row."""
        function = getattr(self, method, None)
        if not callable(function):
            raise NoMethodError(f"{type(self).__name__} has no method {method!r}")
        return function(*args, **kwargs)  # type: ignore[no-any-return]

    def close(self) -> None:
        """Release every layer. A second call does nothing, and any other use is an error."""
        if self.__released:
            return
        self.__released = True
        try:
            self._release()
        finally:
            self.closed = True
            # Shadowing the methods guards every subclass, at no cost to a step.
            refuse = _refusal(type(self).__name__)
            for name in ("observe", "act", "ending", "get_info", "callmethod"):
                setattr(self, name, refuse)

    def _release(self) -> None:
        """Free what this layer holds. ``close`` calls it once."""

    def __enter__(self: _E) -> _E:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _owner(cls: type, method: str) -> type:
    return next(base for base in cls.__mro__ if method in vars(base))


def idling_of(env: Env, inner: Idling = Idling.EITHER) -> Idling:
    """``inner``, unless a subclass has changed the step, and so would miss ``_act_except``."""
    act, observe = (_owner(type(env), name) for name in ("act", "observe"))
    holds = "_act_except" in vars(act) and observe.__module__.startswith("batchenv.")
    return inner if holds else inner & Idling.BY_RESTART


def common_idling(ways: Iterable[Idling]) -> Idling:
    return functools.reduce(Idling.__and__, ways)


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ClosedError(f"this {name} is closed; make a new env")

    return refuse


def _without_ob(inherited: Callable[[Any], Ending]) -> Callable[[Env], Ending]:
    def ending(self: Env) -> Ending:
        truncated, first = inherited(self).truncated, np.asarray(self.observe()[2], bool)
        same_rows = truncated.shape == first.shape
        return Ending(truncated & first if same_rows else np.zeros_like(first), None)

    return ending


class Wrapper(Env):
    """An ``Env`` that passes every call on to ``self.env``. Override what should differ.

    To change observations, subclass ``MapOb`` instead, which keeps ``ending().ob`` right.
    """

    # Both are said of a class's own methods, and so are not inherited. The second says that its
    # `act` is one `act` of its env.
    _changes_nothing = _passes_steps_on = True

    def __init__(
        self, env: Env, ob_space: ValType | None = None, ac_space: ValType | None = None
    ) -> None:
        expect_env(env, f"{type(self).__name__}'s env")
        super().__init__(
            env.ob_space if ob_space is None else ob_space,
            env.ac_space if ac_space is None else ac_space,
            env.num,
        )
        self.env, self._steps_apart = env, env._steps_apart
        act, observe = (_changes_nothing(type(self), name) for name in ("act", "observe"))
        self._strict_actions = act and env._strict_actions
        self._recipe = env._recipe if act and observe else None

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        return self.env.observe()

    def act(self, ac: Any) -> None:
        self.env.act(ac)

    def ending(self) -> Ending:
        return self.env.ending()

    def _truncated(self) -> np.ndarray:
        return self.env._truncated()

    def _has_no_infos(self) -> bool:
        return self.env._has_no_infos()

    def _idling(self) -> Idling:
        return idling_of(self, self.env._idling())

    def _act_except(self, ac: Any, held: np.ndarray) -> None:
        self.env._act_except(ac, held)

    def get_info(self) -> list[dict[str, Any]]:
        return self.env.get_info()

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        return self.env.callmethod(method, *args, **kwargs)

    def _release(self) -> None:
        self.env.close()


def _changes_nothing(cls: type, method: str) -> bool:
    return "_changes_nothing" in vars(_owner(cls, method))


def layers(env: Env) -> list[Env]:
    """``env`` and everything that it wraps, outermost first."""
    return [env, *layers(env.env)] if isinstance(env, Wrapper) else [env]


class Tickets:
    """Tells a wrapper, whose ``act`` was cut off by Ctrl-C, whether ``env`` has taken the step."""

    def __init__(self, env: Env) -> None:
        *wrappers, source = every = layers(env)
        self._holders = [layer for layer in every if layer._ticket is not None]
        # Whether a change of tickets means one whole step, and whether no change means none.
        self.prove_a_step = all(
            "_passes_steps_on" in vars(_owner(type(wrapper), "act")) for wrapper in wrappers
        )
        self.prove_no_step = source._ticket is not None

    def now(self) -> list[int | None]:
        return self._holders and [holder._ticket for holder in self._holders]  # type: ignore[return-value]


def unwrap(env: Env) -> Env:
    """The env under all the wrappers."""
    return layers(env)[-1]


def reset(
    env: Env,
    seed: Seed = None,
    mask: Sequence[bool] | np.ndarray | None = None,
    *,
    options: dict[str, Any] | Sequence[dict[str, Any] | None] | None = None,
) -> None:
    """Start new episodes now, in the rows of ``mask`` or in all of them.

    Those rows then show an ordinary boundary: ``first`` is true, ``rew`` is 0 and the ending is
    truncated. The others do not change. ``options``, one dict or a list with one for each row, go
    to a Gymnasium env's ``reset``.

    A source supports this with a method ``restart(seeds, mask)``, which takes two lists.
    """
    flags = row_mask(mask, env.num)
    each = [options] * env.num if isinstance(options, dict) else options
    extra = {} if each is None else {"options": each}
    env.callmethod("restart", row_seeds(seed, env.num), flags.tolist(), **extra)


def row_mask(mask: Sequence[bool] | np.ndarray | None, num: int) -> np.ndarray:
    """``mask`` as an array, with ``None`` for every row."""
    flags = np.ones(num, bool) if mask is None else np.asarray(mask)
    if flags.dtype != bool or flags.shape != (num,):
        raise UsageError(
            f"mask must be {num} bools, one for each row; got {flags.dtype} of shape {flags.shape}"
        )
    return flags


def restart_mask(args: Sequence[Any], kwargs: dict[str, Any]) -> np.ndarray:
    """The rows that a ``callmethod("restart", ...)`` with these arguments has reset."""
    return np.array(args[1] if len(args) > 1 else kwargs["mask"], bool)


def can_restart(env: Env, one_by_one: bool = True) -> bool:
    """Whether ``reset`` works on ``env``, for some rows alone too. It asks for a reset of none."""
    try:
        reset(env, mask=np.zeros(env.num, bool))
    except NoMethodError:
        return False
    except UsageError:
        return not one_by_one
    return True


def ask(env: Env, name: str) -> Any:
    """What row 0 has under ``name``, be it an attribute or a method; ``None`` if it has nothing."""
    try:
        return env.callmethod(name)[0]
    except (BatchEnvError, AttributeError):
        return None


def is_real_time(env: Env) -> bool:
    return ask(env, "get_keysyms") is not None


def expect_env(value: object, what: str) -> None:
    """Refuse anything but an ``Env``."""
    if not isinstance(value, Env):
        hint = next((f"; wrap it in {to}" for sign, to in _ADAPTERS if hasattr(value, sign)), "")
        raise UsageError(f"{what} must be a batchenv.Env; got {type(value).__name__}{hint}")


def is_per_row(value: Any, num: int) -> bool:
    """Whether ``value`` is a list, or the like, of ``num`` items."""
    is_list = hasattr(value, "__getitem__") and not isinstance(value, str | bytes | dict)
    return is_list and getattr(value, "ndim", 1) > 0 and len(value) == num


def slice_arguments(
    args: Sequence[Any], kwargs: dict[str, Any], num: int, pieces: Sequence[Any]
) -> list[tuple[list[Any], dict[str, Any]]]:
    """Check the arguments of a ``callmethod``, and index them by each of ``pieces``."""
    for name, value in [*enumerate(args, 1), *kwargs.items()]:
        if not is_per_row(value, num):
            raise UsageError(
                f"callmethod's argument {name!r} must be a list with an item for each of the "
                f"{num} rows; to give every row the same, pass [value] * {num}"
            )
    return [
        ([arg[piece] for arg in args], {key: arg[piece] for key, arg in kwargs.items()})
        for piece in pieces
    ]
