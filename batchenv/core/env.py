"""The ``Env`` interface: a batch of envs that reset automatically.

A *row* is one env of the batch. ``act`` takes an action for every row, and ``observe`` returns
every row's reward and observation. There is no ``reset`` in the loop. A row whose episode ends
starts its next one in the same step, and reports this in ``first``.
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

# Pairs of an attribute that identifies another library's env, and the adapter for that env.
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

    ``truncated`` is true where an episode was cut short rather than terminated, so that its value
    should be bootstrapped. ``ob`` holds the final observation in the rows whose episodes ended, and
    the current observation in the other rows. It is ``None`` if the final ones are unknown.
    """

    truncated: np.ndarray
    ob: Any


class SourceCall(NamedTuple):
    """A function to call on each ``Batch`` under the wrappers, in that batch's own process.

    ``function(batch, items)`` gets the items for the batch's own rows, and returns a list with a
    result for each of them. When a worker is restarted, the calls that have a ``change_key`` are
    replayed in it. Of the calls with ``overwrites``, only the latest for each key is replayed.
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

    # Layers share information only through these two attributes. See docs/architecture.md.
    _stack_traits = Traits()
    # Envs that do not count their steps share this instance, and never change it.
    _stack_progress = Progress()

    _declared: ClassVar[Declaration] = Declaration()
    __released = False

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int) -> None:
        self.ob_space = ob_space
        self.ac_space = ac_space
        self.num = row_count(num)
        # Treat a subclass like a wrapper around its base class, except that it accepts the same
        # actions as the base.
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
        """Return ``(rew, ob, first)``, with no side effects.

        ``first[i]`` is true if ``ob[i]`` is the first observation of an episode. ``rew[i]`` is then
        the reward for the last action of the previous episode.
        """
        raise NotImplementedError(f"{type(self).__name__} must define observe()")

    def act(self, ac: Any) -> None:
        """Take one action in every row. It may return early; the next call waits for the work."""
        raise NotImplementedError(f"{type(self).__name__} must define act()")

    def ending(self) -> Ending:
        """Return the truncation flags and final observations of the rows flagged in ``first``."""
        return Ending(np.zeros(self.num, bool), None)

    def get_info(self) -> list[dict[str, Any]]:
        """Return a list with an info dict for each row.

        Where an episode has just ended, the dict is that episode's last info, and the info of the
        reset is under ``"reset_info"``.
        """
        return [{} for _ in range(self.num)]

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        """Call a method of the unwrapped env. Each argument and the result has an item per row."""
        function = getattr(self, method, None)
        if not callable(function):
            raise NoMethodError(f"{type(self).__name__} has no method {method!r}")
        return function(*args, **kwargs)  # type: ignore[no-any-return]

    def close(self) -> None:
        """Close the env and all it wraps. Closing again does nothing; any other use is an error."""
        if self.__released:
            return
        self.__released = True
        try:
            self._release()
        finally:
            self.closed = True
            # Shadowing the methods on the instance protects every subclass, without a check in each
            # step.
            refuse = _refusal(type(self).__name__)
            for name in ("observe", "act", "ending", "get_info", "callmethod"):
                setattr(self, name, refuse)

    def _release(self) -> None:
        """Free this layer's resources. ``close`` calls it once."""

    def _truncated(self) -> np.ndarray:
        """Return ``ending().truncated``. A subclass can do so without copying observations."""
        return self.ending().truncated

    def _has_no_infos(self) -> bool:
        """Return True if all step and reset infos are known to be empty, apart from frames."""
        return type(self).get_info is Env.get_info

    def _info_columns(self) -> InfoColumns | None:
        """Return the infos as arrays if the unwrapped env stores them that way, or ``None``."""
        return None

    def _call_source(self, call: SourceCall) -> list[Any]:
        """Pass ``call`` down to the batches beneath this layer, and return their results."""
        raise NoMethodError(f"the rows of {type(self).__name__} cannot be reached one by one")

    def __enter__(self: _E) -> _E:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _keep_consistent(cls: type[Env]) -> None:
    """Adjust the methods that a new class inherits, so that they agree with those it overrides."""
    declared = cls._declared
    has_own_ending = bool(declared.overrides & {"ending", "show_ending"})
    if declared.hides_inherited_last_ob:
        cls.ending = _without_last_ob(cls.ending)  # type: ignore[method-assign,assignment]
        has_own_ending = True

    # The private shortcuts must not bypass the public methods that the class overrides.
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
    """Raise a ``UsageError`` unless ``value`` is an ``Env``."""
    if not isinstance(value, Env):
        hint = next((f"; wrap it in {to}" for sign, to in _ADAPTERS if hasattr(value, sign)), "")
        if is_ours(type(value)) and hasattr(type(value), "envs"):
            hint = "; pass its `env`"
        raise UsageError(f"{what} must be a batchenv.Env; got {type(value).__name__}{hint}")
