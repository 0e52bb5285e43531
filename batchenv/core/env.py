"""The interface: a batch of rows that is always mid-episode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, SupportsIndex, TypeAlias, TypeVar

import numpy as np

from batchenv.core.info import InfoColumns
from batchenv.core.progress import Progress
from batchenv.core.saved import Columns, Restore
from batchenv.core.traits import Change, Traits
from batchenv.errors import ClosedError, NoMethodError, UsageError, row_count
from batchenv.types import ValType

_E = TypeVar("_E", bound="Env")

Observed: TypeAlias = tuple[np.ndarray, Any, np.ndarray]

AS_MADE = "_attributes_as_made"

# An attribute by which another library's env is known, and its adapter.
_ADAPTERS = (
    ("ob_space", "FromGym3Env"),
    ("possible_agents", "FromPettingZooEnv"),
    ("single_observation_space", "FromGymnasiumVectorEnv"),
    ("step_wait", "FromBaselinesVecEnv"),
    ("observation_spec", "FromDmEnv"),
    ("step", "FromGymEnv"),
)


class NoCopyError(UsageError, TypeError):
    """A ``TypeError`` is what pickling raises of other objects that it cannot take."""


class Ending(NamedTuple):
    """How the episodes that are flagged in ``first`` ended.

    ``truncated`` is true where an episode was cut short rather than finished, so that its value
    should be bootstrapped. ``ob`` holds the last observation of those episodes, and the current
    one in the other rows. It is ``None`` where it cannot be known.
    """

    truncated: np.ndarray
    ob: Any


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

    # These two are all that layers know of each other. docs/architecture.md explains them.
    _stack_traits = Traits()
    _stack_progress = (
        Progress()
    )  # shared by every env that counts nothing, and never changed by one

    _layer_changes: ClassVar[Change] = Change.NOTHING
    _hides_last_ob: ClassVar[str | None] = None
    __released = False

    # How a layer is saved; `checkpoints/layers.py` reads these.
    _row_state: ClassVar[tuple[str, ...]] = ()
    _shared_state: ClassVar[tuple[str, ...]] = ()
    _may_have_state_methods: ClassVar[bool] = True
    _is_opaque: ClassVar[bool] = False  # whether it has state that its attributes do not hold
    _can_be_copied: ClassVar[bool] = True

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int) -> None:
        self.ob_space = ob_space
        self.ac_space = ac_space
        self.num = row_count(num)
        # A subclass is a layer on its base, but one that takes the actions of the same space.
        self._stack_traits = self._stack_traits.under(
            self._layer_changes & ~Change.ACTIONS, self._hides_last_ob
        )

    def __init_subclass__(
        cls,
        changes: str | Iterable[str] | None = None,
        row_state: str | Iterable[str] = (),
        shared_state: str | Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init_subclass__(**kwargs)
        _declare(cls, changes)
        if "__init__" in vars(cls) and not is_ours(cls):
            cls.__init__ = _noting_attributes(cls.__init__)  # type: ignore[method-assign]
        cls._row_state += (row_state,) if isinstance(row_state, str) else tuple(row_state)
        cls._shared_state += (
            (shared_state,) if isinstance(shared_state, str) else tuple(shared_state)
        )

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

    def _truncated(self) -> np.ndarray:
        """``ending().truncated``, which a source can give without copying observations."""
        return self.ending().truncated

    def _has_no_infos(self) -> bool:
        """Whether every info, and every reset's, is known to be empty but for a frame."""
        return type(self).get_info is Env.get_info

    def _info_columns(self) -> InfoColumns | None:
        """The infos as arrays, if the source has them so."""
        return None

    def _finish_calls(self) -> None:
        """Wait for the calls that this layer has passed on, before a save or a restore."""

    def _restore_with(self, restore: Restore, was_saved: bool) -> None:
        """Call ``restore``, which puts back this layer if it ``was_saved``, and all beneath it."""
        restore()

    def _own_state(self) -> Columns:
        """Copies of what this layer keeps of each row, besides the attributes that it declares."""
        return {}

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        return lambda: None

    def _state_kind(self) -> str:
        """Return the name that a saved layer must have, for its state to fit this one."""
        return type(self).__name__

    def _state_settings(self) -> dict[str, Any] | None:
        """Return the arguments that must have the same values in a saved layer. ``None`` says that
        a wrapper without state decides nothing about the future."""
        return None

    def _rows_that_stay_together(self) -> tuple[int, str]:
        """How many neighbouring rows cannot be restored apart, and why."""
        return 1, ""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self._is_opaque or not self._can_be_copied:
            raise NoCopyError(
                f"a {type(self).__name__} cannot be pickled or copied. Make another env, and give "
                "it this one's state: batchenv.set_state(other, batchenv.get_state(env))"
            )
        return super().__reduce_ex__(protocol)

    def __enter__(self: _E) -> _E:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _noting_attributes(init: Callable[..., None]) -> Callable[..., None]:
    """A restore must tell the attributes that a user's class starts with from those made later."""

    @functools.wraps(init)
    def init_and_note(self: Env, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        vars(self)[AS_MADE] = {name: id(value) for name, value in vars(self).items()}

    return init_and_note


_SHOWN = Change.OBSERVATIONS | Change.REWARDS | Change.BOUNDARIES
# What a class may change by overriding a method, if it does not say. The last four are hooks of
# `StepWrapper`, and mean nothing in a class whose bases lack them.
_MAY_CHANGE = {
    "observe": _SHOWN,
    "act": Change.ACTIONS | Change.STEPS,
    "ending": Change.BOUNDARIES,
    "get_info": Change.INFOS,
    "on_step": Change.REWARDS | Change.BOUNDARIES,
    "show_observed": _SHOWN,
    "show_ending": Change.BOUNDARIES,
    "show_infos": Change.INFOS,
}


def _declare(cls: type[Env], declared: str | Iterable[str] | None) -> None:
    """Note what a new class changes, and see to it that nothing it inherits contradicts that."""
    bases = [base for base in cls.__bases__ if issubclass(base, Env)]
    overrides = {
        name
        for name in (*_MAY_CHANGE, "_truncated", "_has_no_infos", "_info_columns")
        if _is_own(cls, name) and any(hasattr(base, name) for base in bases)
    }
    changes = Change.NOTHING
    if declared is not None:
        changes = Change.parse(declared)
    else:
        for name in overrides & _MAY_CHANGE.keys():
            changes |= _MAY_CHANGE[name]
    cls._layer_changes = changes
    for base in bases:
        cls._layer_changes |= base._layer_changes

    has_own_ending = bool(overrides & {"ending", "show_ending"})
    if has_own_ending:
        cls._hides_last_ob = None
    elif overrides & {"observe", "show_observed"} and changes & (
        Change.OBSERVATIONS | Change.BOUNDARIES
    ):
        # It would pass on a last observation that it has not changed as it does the others.
        if cls.ending is not Env.ending:
            cls._hides_last_ob = cls.__name__
        cls.ending = _without_last_ob(cls.ending)  # type: ignore[method-assign,assignment]
        has_own_ending = True

    # The short cuts must not bypass the methods that they stand for.
    if has_own_ending and Change.BOUNDARIES in changes and "_truncated" not in overrides:
        cls._truncated = Env._truncated  # type: ignore[method-assign]
    if overrides & {"get_info", "show_infos"}:
        for name in {"_has_no_infos", "_info_columns"} - overrides:
            setattr(cls, name, getattr(Env, name))


def _is_own(cls: type[Env], name: str) -> bool:
    """Whether ``cls`` gets that method from its own body, or from a mixin that is no ``Env``."""
    owner = next((kind for kind in cls.__mro__ if name in vars(kind)), Env)
    return owner is cls or not issubclass(owner, Env)


def _without_last_ob(inherited: Callable[[Any], Ending]) -> Callable[[Env], Ending]:
    def ending(self: Env) -> Ending:
        truncated = inherited(self).truncated
        first = np.asarray(self.observe()[2], bool)
        same_rows = truncated.shape == first.shape
        return Ending(truncated & first if same_rows else np.zeros_like(first), None)

    return ending


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ClosedError(f"this {name} is closed; make a new env")

    return refuse


def is_ours(kind: type) -> bool:
    """Return whether it is a class of this package, and not a user's."""
    return kind.__module__.startswith("batchenv.")


def expect_env(value: object, what: str) -> None:
    """Refuse anything but an ``Env``."""
    if not isinstance(value, Env):
        hint = next((f"; wrap it in {to}" for sign, to in _ADAPTERS if hasattr(value, sign)), "")
        raise UsageError(f"{what} must be a batchenv.Env; got {type(value).__name__}{hint}")
