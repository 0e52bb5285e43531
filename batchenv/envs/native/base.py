"""The base class of compiled envs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.seeds import Seed
from batchenv.envs.native.blueprint import Blueprint
from batchenv.envs.native.editor import Editor
from batchenv.envs.native.rows import CompiledRows
from batchenv.errors import NoMethodError, UsageError, whole_number


class NativeEnv(Batch, changes=()):
    """The base of compiled envs. A subclass describes one game, and this runs a batch of them.

    It declares ``ob_space`` and ``ac_space``; ``state``, a dict from field names to dtypes; and,
    if it has them, ``max_episode_steps``, ``params`` with their defaults, ``info`` with its dtypes,
    and a number of ``agents``. It defines functions of one game's state ``s``, with no ``self``:

    - ``reset(s)`` starts an episode. Every field is 0 before it, but for the parameters.
    - ``step(s, ac)`` returns ``(reward, terminated)`` or ``(reward, terminated, truncated)``.
    - ``write_ob(s, ob)`` fills in the observation, which starts as zeros. It must not change ``s``.
    - ``write_info(s, info)`` does the same for the info.
    - ``write_frame(s, frame)``, with ``frame_shape``, draws the ``"rgb"``. It is optional, and
      not needed where the observation is an image.

    For playing it, it may declare ``keys``, as ``{"LEFT": 0, ("UP", "A"): 1, (): 2}``,
    ``action_meanings``, a name for each action, and ``tps``, its steps a second.

    Args:
        num: The number of rows, which is ``agents`` for each game.
        seed: An int gives row ``i`` the seed ``seed + i``; a list gives each row its own. A game
            takes that of its first row.
        max_episode_steps: Replaces the class's time limit.
        threads: The default takes as many as the batch can keep busy.
        copy: ``False`` makes ``observe`` return arrays that the next step overwrites.
        compile: ``False`` runs the functions in plain Python, for ``pdb`` and ``print``.
        params: A value for all rows, or a ``batchenv.per_row``.
    """

    state: ClassVar[dict[str, Any]]
    params: ClassVar[dict[str, Any]] = {}
    info: ClassVar[dict[str, Any]] = {}
    agents: ClassVar[int] = 1
    max_episode_steps: int | None = None
    keys: ClassVar[dict[Any, Any]] = {}
    action_meanings: ClassVar[Sequence[str]] = ()
    tps: ClassVar[float | None] = None
    _has_own_methods = True

    def __init__(
        self,
        num: int = 1,
        seed: Seed = None,
        render_mode: str | None = None,
        *,
        max_episode_steps: int | None = None,
        threads: int | None = None,
        copy: bool = True,
        compile: bool = True,
        **params: Any,
    ) -> None:
        blueprint = Blueprint.of(self, {}, CompiledRows.traits)
        if render_mode not in (None, "rgb_array"):
            raise UsageError(f"render_mode must be 'rgb_array' or None; got {render_mode!r}")
        if render_mode is not None:
            blueprint.expect_frames()
        self.render_mode = render_mode
        if max_episode_steps is not None:
            self.max_episode_steps = max_episode_steps
        if self.max_episode_steps is not None:
            whole_number("max_episode_steps", self.max_episode_steps, 1)
        self._games = games = CompiledRows(
            blueprint, self.ob_space, num, self.max_episode_steps, params, threads, compile
        )
        games.has_frames = render_mode is not None
        games.start(seed)
        if copy:
            games.choose_how_to_copy()
        self._editor = Editor(games)
        super().__init__(games, copy)

    def agent_mask(self) -> list[bool]:
        """Return which rows have an agent. Here, every agent stays for the whole of its game."""
        if self.agents == 1:
            raise NoMethodError(f"{type(self).__name__} has only one agent")
        return [True] * self.num

    def get_keys_to_action(self) -> list[dict[Any, Any]]:
        return [self.keys] * self.num

    def get_action_meanings(self) -> list[Sequence[str]]:
        return [self.action_meanings] * self.num

    def get_tps(self) -> list[float | None]:
        return [self.tps] * self.num

    def render(self) -> list[np.ndarray]:
        """Return each row's frame."""
        return [self._games.render(row) for row in range(self.num)]

    def get_params(self) -> list[dict[str, Any]]:
        """Return each row's parameters, as its current episode has them."""
        return self._editor.get_params()

    def get_next_params(self) -> list[dict[str, Any]]:
        """Return each row's parameters, as its next episode will have them."""
        return self._editor.get_next_params()

    def set_params(
        self, params: Sequence[Mapping[str, Any] | None] | None = None, **arrays: Any
    ) -> list[None]:
        """Change parameters from each row's next episode on: by a dict or ``None`` for each row,
        or, faster, by keywords that each have a value for each row."""
        return self._editor.set_params(params, **arrays)

    def check_params(self, params: Any = None, **arrays: Any) -> list[None]:
        """Raise what ``set_params`` would, and change nothing."""
        return self._editor.check_params(params, **arrays)

    def get_state(self) -> list[dict[str, Any]]:
        """Return each row's fields and parameters, with its ``steps``, ``rng``, ``rew``, ``first``
        and ``truncated``; and ``next_params``, if those have been changed."""
        return self._editor.get_state()

    def set_state(
        self, states: Sequence[Mapping[str, Any] | None] | None = None, **arrays: Any
    ) -> list[None]:
        """Set any of the fields that ``get_state`` gives: by a dict or ``None`` for each row, or,
        faster, by keywords that each have a value for each row."""
        return self._editor.set_state(states, **arrays)

    def _rows_that_stay_together(self) -> tuple[int, str]:
        return self.agents, "the agents of one game must stay together, in their order"
