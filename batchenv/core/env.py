"""The interface: a batch of rows that is always in the middle of its episodes.

A *row* is one env of the batch. ``act`` takes an action for every row, and ``observe`` returns
what every row shows. There is no ``reset`` in the loop, since a row whose episode ends starts its
next one in the same step, and says so in ``first``.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from batchenv.core.declaration import Declaration, declare, is_ours, is_own, note_attributes
from batchenv.core.info import InfoColumns
from batchenv.core.progress import Progress
from batchenv.core.traits import Change, Traits
from batchenv.errors import ClosedError, NoMethodError, UsageError, row_count
from batchenv.types import ValType

_E = TypeVar("_E", bound="Env")

Observed: TypeAlias = tuple[np.ndarray, Any, np.ndarray]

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


class SourceCall(NamedTuple):
    """A function to call on each ``Batch`` beneath a stack, in the process where that batch is.

    ``function(batch, items)`` gets the items of the batch's own rows, and returns a list with a
    result for each of them. A worker that replaces another repeats the calls that have a
    ``change_key``. Of those that also ``overwrite``, it repeats only the latest with each key.
    """

    function: Callable[[Any, list[Any]], list[Any]]
    items: list[Any]
    change_key: Hashable = None
    overwrites: bool = False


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
    _stack_progress = Progress()  # shared by the envs that count nothing, which never change it

    _declared: ClassVar[Declaration] = Declaration()
    __released = False

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int) -> None:
        self.ob_space = ob_space
        self.ac_space = ac_space
        self.num = row_count(num)
        # A subclass is a layer on its base, but one that takes the actions of the same space.
        changes = self._declared.changes & ~Change.ACTIONS
        self._stack_traits = self._stack_traits.under(changes, self._declared.hides_last_ob)

    def __init_subclass__(
        cls,
        changes: str | Iterable[str] | None = None,
        row_state: str | Iterable[str] = (),
        shared_state: str | Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init_subclass__(**kwargs)
        cls._declared = declare(cls, Env, changes, row_state, shared_state)
        _keep_consistent(cls)
        note_attributes(cls)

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

    def _call_source(self, call: SourceCall) -> list[Any]:
        """Pass ``call`` down to the batches beneath this layer, and return their results."""
        raise NoMethodError(f"the rows of {type(self).__name__} cannot be reached one by one")

    def __enter__(self: _E) -> _E:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _keep_consistent(cls: type[Env]) -> None:
    """See to it that no method which a new class inherits contradicts those that it overrides."""
    declared = cls._declared
    has_own_ending = bool(declared.overrides & {"ending", "show_ending"})
    if declared.hides_inherited_last_ob:
        cls.ending = _without_last_ob(cls.ending)  # type: ignore[method-assign,assignment]
        has_own_ending = True

    # The short cuts must not bypass the methods that they stand for.
    if has_own_ending and declared.moves_boundaries and not is_own(cls, Env, "_truncated"):
        cls._truncated = Env._truncated  # type: ignore[method-assign]
    if declared.overrides & {"get_info", "show_infos"}:
        for name in ("_has_no_infos", "_info_columns"):
            if not is_own(cls, Env, name):
                setattr(cls, name, getattr(Env, name))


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


def expect_env(value: object, what: str) -> None:
    """Refuse anything but an ``Env``."""
    if not isinstance(value, Env):
        hint = next((f"; wrap it in {to}" for sign, to in _ADAPTERS if hasattr(value, sign)), "")
        if is_ours(type(value)) and hasattr(type(value), "envs"):
            hint = "; pass its `env`"
        raise UsageError(f"{what} must be a batchenv.Env; got {type(value).__name__}{hint}")
