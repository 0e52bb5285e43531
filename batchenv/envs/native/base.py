"""The batch around a compiled env's functions for one game."""

from __future__ import annotations

import contextlib
import io
import secrets
import threading
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from batchenv.core.env import Ending, Observed
from batchenv.core.info import InfoColumns, with_frames
from batchenv.core.layout import Layout, Reals
from batchenv.core.per_row import PerRow
from batchenv.core.progress import Progress
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Columns, Restore, expect_like, in_turn
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.source import Buffers, Source
from batchenv.core.traits import Traits
from batchenv.envs.native.blueprint import NEXT_PARAMS, OUTPUTS, Blueprint
from batchenv.envs.native.changes import FieldCheck, NewValues, by_game
from batchenv.envs.native.engine import CompiledEngine, Engine
from batchenv.envs.native.jobs import Job, Team
from batchenv.envs.native.maths import scramble
from batchenv.envs.native.memory import EVERY_GAME, Memory
from batchenv.envs.native.plain import PlainEngine
from batchenv.envs.native.slots import Text
from batchenv.envs.native.words import CHECK, INFORM, OBSERVE, RESET, STATUS, STEP, STEPS_TAKEN
from batchenv.errors import EnvError, NoMethodError, UsageError, row_count, whole_number
from batchenv.system.interrupts import Uninterrupted

# From this size, observations are written straight into the arrays that `observe` returns.
_DIRECT_BYTES = 1 << 17


class _CompiledProgress(Progress):
    """The compiled code counts the steps that take one call, so no Ctrl-C can come between a step
    and its count."""

    def __init__(self) -> None:
        self._words: Any = {STEPS_TAKEN: 0}
        super().__init__()

    @property
    def moves(self) -> int:
        return self._counted_here + self._words[STEPS_TAKEN]  # type: ignore[no-any-return]

    @moves.setter
    def moves(self, count: int) -> None:
        self._counted_here = count - self._words[STEPS_TAKEN]

    def follow(self, job: Job) -> None:
        count, self._words = self.moves, job.words
        self.moves = count


class NativeEnv(Source, changes=()):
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
    _kept_state: ClassVar[dict[str, Any]] = {}  # fields that, like `rng`, a reset does not clear
    _stack_traits = Traits(reals=Reals.IN_BOUNDS, counts_moves=True, can_hold=True)
    _stack_progress: _CompiledProgress
    _new_progress = _CompiledProgress
    _may_have_state_methods = False  # those leave out the endings and the infos
    _can_be_copied = False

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
        self._blueprint = blueprint = Blueprint.of(self)
        num = row_count(num)
        if num % blueprint.agents:
            raise UsageError(
                f"a game of {blueprint.name} has {blueprint.agents} rows, so num must be a "
                f"multiple of that; got {num}. A pool needs agents={blueprint.agents}"
            )
        self._expect_render_mode(render_mode)
        self.render_mode = render_mode
        if max_episode_steps is not None:
            self.max_episode_steps = max_episode_steps
        if self.max_episode_steps is not None:
            whole_number("max_episode_steps", self.max_episode_steps, 1)
        self._threads = None if threads is None else whole_number("threads", threads, 1)
        self._teams: list[Team] = []
        self._is_direct = False
        self._observing = (
            threading.RLock()
        )  # a checkpoint from another thread writes observations too
        self._engine: Engine | None = None
        self._use_spaces(num, copy)
        self._memory = memory = Memory(blueprint, num)
        memory.buffers = self._buffers
        self._ac = memory.acs[0]
        self._ac_shape = self._ac.shape
        self._ac_dtype = self._ac.dtype if self._check.layout.is_leaf else None

        outputs = {key: getattr(self._buffers, key).dtype for key in OUTPUTS}
        self._check_state = FieldCheck("state", blueprint.fields | outputs, blueprint.params, num)
        dtypes = {key: blueprint.fields[key] for key in blueprint.params}
        self._check_params = FieldCheck("params", dtypes, blueprint.params, num)
        for key in params.keys() - blueprint.params:
            known = (
                f"its params are {list(blueprint.params)}"
                if blueprint.params
                else "it has no params"
            )
            raise UsageError(
                f"{blueprint.name} got an unexpected keyword argument {key!r}; {known}"
            )
        given = self._by_game(self._check_params(None, _for_each_row(params, num)))
        for key, column in given.items():
            memory.next_params[key] = column.values
        self._engine = (
            CompiledEngine(memory, self._differ(given)) if compile else PlainEngine(memory)
        )
        self._bind(self._buffers)

        entropy = secrets.randbits(64)
        seeds = [entropy + i if s is None else s for i, s in enumerate(row_seeds(seed, num))]
        self.restart(seeds, [True] * num)
        self._open_episodes()
        # Writing directly takes a second pass over the states, so it must spare more than that.
        size = sum(leaf.nbytes for leaf in self._buffers.ob)
        is_worth_it = size >= _DIRECT_BYTES and (blueprint.lanes > 1 or size > memory.blocks.nbytes)
        if copy and compile and is_worth_it:
            self._bind(self._buffers, direct=True)

    def _use_spaces(self, num: int, copy: bool) -> None:
        """The buffers hold each text as its number, which is looked up on the way out."""
        shown = self.ob_space
        super().__init__(self._blueprint.ob_space, self.ac_space, num, copy)
        self.ob_space = shown
        leaves = enumerate(Layout(shown, "observation").leaves)
        self._texts = [(i, x.name, x.space.texts) for i, x in leaves if isinstance(x.space, Text)]
        self._is_movable = not self._texts
        self._is_tensor = self._is_tensor and not self._texts

    def _expect_render_mode(self, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise UsageError(f"render_mode must be 'rgb_array' or None; got {render_mode!r}")
        if render_mode is not None and self._blueprint.frame_shape is None:
            raise UsageError(f"{self._blueprint.name} cannot render; define write_frame(s, frame)")

    def _bind(self, buffers: Buffers, direct: bool = False) -> None:
        super()._bind(buffers)
        if (engine := self._engine) is None:
            return
        self._run: Any = None  # the one call that does a whole step, once that is known to be best
        self._memory.buffers = buffers
        self._is_direct = direct
        self._copies_one_array = self._is_tensor and self._copy and not direct
        self._outputs = buffers.rew, buffers.ob[0], buffers.first
        template = self._memory.job(self.max_episode_steps)
        tasks = STEP if direct else STEP | OBSERVE
        self._checker, self._whole, self._resetter, self._informer = (
            Job(engine, these, range(self._memory.games), template)
            for these in (CHECK, CHECK | tasks, RESET, INFORM)
        )
        for team in self._teams:
            team.close()
        threads = self._threads if isinstance(engine, CompiledEngine) else 1
        self._teams = [Team(engine, these, template, threads) for these in (tasks, OBSERVE)]
        self._stepper, self._observer = self._teams
        self._status = self._whole.words
        self._stack_progress.follow(self._whole)

    def _switch_to(self, engine: Engine) -> None:
        with Uninterrupted():
            self._engine = engine
            self._bind(self._buffers, self._is_direct)

    def _switch_to_plain_python(self) -> None:
        self._write_obs()
        self._is_direct = False
        self._switch_to(PlainEngine(self._memory))

    # Steps.

    def act(self, ac: Any) -> None:
        if type(ac) is np.ndarray and ac.dtype is self._ac_dtype and ac.shape == self._ac_shape:
            self._ac[...] = ac  # whose range the compiled code checks
        else:
            for target, leaf in zip(self._memory.acs, self._check(ac), strict=True):
                target[...] = leaf
        run = self._run
        if run is None or self._stack_progress.hold is not None:
            self._step_in_stages()
        elif run():
            self._begin_move()
            raise self._whole.error()
        elif self._status[STATUS]:
            self._check(self._ac)  # which says what is wrong

    def _advance(self, actions: list[np.ndarray]) -> None:
        NativeEnv.act(self, self._check.layout.build(actions))

    def _step_in_stages(self) -> None:
        self._stack_progress.expect_whole()
        self._checker.run()
        if self._checker.words[STATUS]:
            self._check(self._check.layout.build(self._memory.acs))  # which says what is wrong
        agents = self._blueprint.agents
        watched = self._watched(range(self.num)) if self._watchers else ()
        before = {row: self._memory.read(row // agents) for row in watched}
        if isinstance(self._engine, PlainEngine):  # Ctrl-C must be able to stop a debugger
            super()._advance([])
        else:
            with Uninterrupted():
                self._run = None  # until the step has succeeded
                super()._advance([])
            if self._stepper.is_alone and not watched:
                self._run = self._whole.run
        if watched and self._stack_progress.hold is None:
            ended = [row for row in watched if self._buffers.first[row]]
            self._render_last_frames(ended, lambda row: self._frame_after(row, before[row]))

    def _keep_last_frames(self, names: Sequence[str], mask: Sequence[bool]) -> None:
        super()._keep_last_frames(names, mask)
        self._run = None

    def _frame_after(self, row: int, record: np.ndarray) -> Any:
        """The compiled step has reset this game, so it is taken again in Python, and drawn."""
        memory, game = self._memory, row // self._blueprint.agents
        rows, now = memory.rows_of(game), memory.read(game)
        with contextlib.redirect_stdout(io.StringIO()):  # it has printed already
            PlainEngine(memory).step(
                game, record, [ac[rows.start : rows.stop] for ac in memory.acs]
            )
        with Uninterrupted():
            try:
                memory.write(game, record)
                return self._frame(row)
            finally:
                memory.write(game, now)

    def _step(self, actions: list[np.ndarray]) -> None:
        self._stepper.run()

    def _step_holding(self, actions: list[np.ndarray], held: np.ndarray) -> None:
        # The kernel steps whole blocks, so these games are stepped too, and then put back.
        memory = self._memory
        games = self._games_of(held)
        fields = {key: memory.get(key, games) for key in self._blueprint.fields}
        infos = [leaf[held] for leaf in memory.last_infos]
        has_last_info = memory.has_last_info[games]
        super()._step_holding(actions, held)
        for key, values in fields.items():
            memory.put(key, games, values)
        for leaf, values in zip(memory.last_infos, infos, strict=True):
            leaf[held] = values
        memory.has_last_info[games] = has_last_info

    def _games_of(self, mask: np.ndarray) -> np.ndarray:
        """The games of the rows of ``mask``, which must have all of a game's rows or none."""
        by_agent = mask.reshape(-1, self._blueprint.agents)
        if self._blueprint.agents > 1 and (by_agent != by_agent[:, :1]).any():
            game = int((by_agent != by_agent[:, :1]).any(axis=1).argmax())
            raise UsageError(
                "the agents of one game cannot be reset one by one; give the mask all of its rows",
                self._memory.rows_of(game),
            )
        return by_agent[:, 0].nonzero()[0]

    def _begin_move(self) -> None:
        self._run = None  # so that the next step looks at whether this move has ended
        self._stack_progress.begin_move()

    # What there is to see.

    def observe(self) -> Observed:
        if self._run is None:  # otherwise the last move was a step that has ended
            self._stack_progress.expect_whole()
        rew, ob, first = self._outputs
        if self._copies_one_array:
            return rew.copy(), ob.copy(), first.copy()
        if self._is_tensor and not self._copy:
            return self._outputs
        if self._is_direct:
            leaves = [np.empty_like(leaf) for leaf in self._buffers.ob]
            with self._observing:
                self._observer.run(leaves)
        elif self._copy:
            leaves = list(map(np.ndarray.copy, self._buffers.ob))
        else:
            return rew, self._shown(list(self._buffers.ob)), first
        return rew.copy(), self._shown(leaves), first.copy()

    def _shown(self, leaves: list[np.ndarray]) -> Any:
        for index, name, texts in self._texts:
            try:
                leaves[index] = texts.take(leaves[index])
            except IndexError:
                row = int(leaves[index].argmax())
                chosen = f"text {leaves[index][row]} for {name}"
                raise EnvError(f"write_ob chose {chosen}, which has {len(texts)}", [row]) from None
        return self._ob_layout.build(leaves)

    def ending(self) -> Ending:
        if self._is_direct and self._stack_progress.is_whole:
            self._write_obs()
        truncated, ob = super().ending()
        return Ending(truncated, self._shown(self._ob_layout.flatten(ob)))

    def _write_obs(self) -> None:
        if not self._is_direct:
            self._observer.run(None)
            return
        with self._observing:
            self._observer.run(self._buffers.ob)

    def _write_in_place(self, buffers: Buffers) -> None:
        self._write_obs()
        super()._write_in_place(buffers)

    def _has_no_infos(self) -> bool:
        return not self._memory.infos and self._blueprint.agents == 1

    def _info_columns(self) -> InfoColumns:
        self._stack_progress.expect_whole()
        memory, first = self._memory, self._buffers.first
        agents = self._blueprint.agents
        if memory.infos and self._informer.run():
            raise self._informer.error()
        keys = self._blueprint.info_space.keys()
        current = {key: leaf.copy() for key, leaf in zip(keys, memory.infos, strict=True)}
        of_step = {key: leaf.copy() for key, leaf in current.items()}
        rows = first.nonzero()[0]
        for leaf, last in zip(of_step.values(), memory.last_infos, strict=True):
            leaf[rows] = last[rows]
        if agents > 1:
            current["agent"] = of_step["agent"] = np.arange(self.num) % agents
        return InfoColumns(of_step, ~first | memory.has_last_info.repeat(agents), current)

    def get_info(self) -> list[dict[str, Any]]:
        self._stack_progress.expect_whole()
        # By the class, since a subclass that has its own `get_info` loses these short cuts.
        if NativeEnv._has_no_infos(self):
            infos = super().get_info()
        else:
            columns = self._info_columns() or NativeEnv._info_columns(self)
            infos = columns.as_dicts(self._buffers.first)
        for row, info in enumerate(infos if self._blueprint.agents > 1 else ()):
            info.update(agent=row % self._blueprint.agents, agent_mask=True)
        if self.render_mode is None:
            return infos
        return with_frames(infos, self._frame, self._stack_progress)

    def agent_mask(self) -> list[bool]:
        """As in ``FromPettingZooEnv``. Here, every agent stays for the whole of its game."""
        if self._blueprint.agents == 1:
            raise NoMethodError(f"{self._blueprint.name} has only one agent")
        return [True] * self.num

    def get_keys_to_action(self) -> list[dict[Any, Any]]:
        return [self.keys] * self.num

    def get_action_meanings(self) -> list[Sequence[str]]:
        return [self.action_meanings] * self.num

    def get_tps(self) -> list[float | None]:
        return [self.tps] * self.num

    def render(self) -> list[np.ndarray]:
        """Each row's frame."""
        return [self._frame(row) for row in range(self.num)]

    def _frame(self, row: int) -> Any:
        self._expect_render_mode("rgb_array")
        assert self._engine is not None
        return self._engine.frame(row // self._blueprint.agents)

    # Resets, parameters and states.

    def restart(
        self, seeds: Sequence[int | None], mask: Sequence[bool], options: Sequence[Any] = ()
    ) -> list[None]:
        """What ``batchenv.reset`` calls."""
        request = ResetRequest.of(self.num, seeds, mask, options)
        self._expect_options(request)
        games = self._games_of(request.mask)
        if not len(games):
            return [None] * self.num
        was_whole = self._stack_progress.is_whole
        if self._is_direct and was_whole:
            self._write_obs()
        self._render_last_frames(request.rows if was_whole else (), self._frame)
        self._run = None
        buffers = self._buffers
        with Uninterrupted(), self._resetting(request):
            if not was_whole:  # no info is to be made of a state that a failure has left
                self._memory.put("steps", games, 0)
            game_seeds = request.seeds[:: self._blueprint.agents]
            seeded = [game for game in games.tolist() if game_seeds[game] is not None]
            self._seed(np.array(seeded, np.intp), [game_seeds[game] or 0 for game in seeded])
            was_first = buffers.first.copy()
            buffers.first[:] = request.mask  # which is how the code is told of the games
            self._reset_flagged_games(request)
            buffers.first[:] = was_first
            buffers.cut_short(request.mask)
            self._write_obs()
        return [None] * self.num

    def _expect_options(self, request: ResetRequest) -> None:
        if any(request.options):
            raise UsageError("a compiled env's reset takes no options; use set_params or set_state")

    def _seed(self, games: np.ndarray, seeds: list[int]) -> None:
        keys = np.array([int(seed) % 2**64 for seed in seeds], np.uint64)
        self._memory.put("rng", games, scramble(keys))

    def _reset_flagged_games(self, request: ResetRequest) -> None:
        if self._resetter.run():
            raise self._resetter.error()

    def get_params(self) -> list[dict[str, Any]]:
        """Each row's parameters, as its current episode has them."""
        return self._as_rows({key: self._memory.get(key) for key in self._blueprint.params})

    def get_next_params(self) -> list[dict[str, Any]]:
        """Each row's parameters, as its next episode will have them."""
        next_params = self._memory.next_params
        return self._as_rows({key: next_params[key].copy() for key in self._blueprint.params})

    def set_params(
        self, params: Sequence[Mapping[str, Any] | None] | None = None, **arrays: Any
    ) -> list[None]:
        """Change parameters from each row's next episode on: by a dict or ``None`` for each row,
        or, faster, by keywords that each have a value for each row."""
        columns = self._by_game(self._check_params(params, arrays))
        self._prepare_for(columns)
        with Uninterrupted():
            self._store_next_params(columns)
        return [None] * self.num

    def check_params(self, params: Any = None, **arrays: Any) -> list[None]:
        """Raise what ``set_params`` would, and change nothing."""
        self._by_game(self._check_params(params, arrays))
        return [None] * self.num

    def _by_game(self, columns: dict[str, NewValues]) -> dict[str, NewValues]:
        agents = self._blueprint.agents
        return {k: v if k in OUTPUTS else by_game(k, v, agents) for k, v in columns.items()}

    def _differ(self, columns: dict[str, NewValues]) -> bool:
        """Whether ``columns`` have a parameter that is not at its default."""
        params = self._blueprint.params
        return any((columns[k].values != params[k].default).any() for k in columns.keys() & params)

    def _prepare_for(self, columns: dict[str, NewValues]) -> None:
        engine = self._engine
        if isinstance(engine, CompiledEngine) and engine.has_fixed_params and self._differ(columns):
            self._switch_to(CompiledEngine(self._memory, params_vary=True))

    def _store_next_params(self, columns: dict[str, NewValues]) -> None:
        for key in columns.keys() & self._blueprint.params:
            self._memory.next_params[key][columns[key].rows] = columns[key].values
            self._stack_progress.param_changes += 1

    def _as_rows(self, by_game: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        columns = [values.repeat(self._blueprint.agents, 0) for values in by_game.values()]
        rows = zip(*columns, strict=True) if columns else [()] * self.num
        return [dict(zip(by_game, values, strict=True)) for values in rows]

    def get_state(self) -> list[dict[str, Any]]:
        """Each row's fields and parameters, with its ``steps``, ``rng``, ``rew``, ``first`` and
        ``truncated``; and ``next_params``, if those have been changed."""
        self._stack_progress.expect_whole()
        memory = self._memory
        states = self._as_rows({key: memory.get(key) for key in self._blueprint.fields})
        for key in OUTPUTS:
            for state, value in zip(states, getattr(self._buffers, key).copy(), strict=True):
                state[key] = value
        if any((memory.get(k) != memory.next_params[k]).any() for k in self._blueprint.params):
            for state, params in zip(states, self.get_next_params(), strict=True):
                state[NEXT_PARAMS] = params
        return states

    def set_state(
        self, states: Sequence[Mapping[str, Any] | None] | None = None, **arrays: Any
    ) -> list[None]:
        """Set any of the fields that ``get_state`` gives: by a dict or ``None`` for each row, or,
        faster, by keywords that each have a value for each row."""
        self._stack_progress.expect_whole()
        later = None
        if isinstance(states, list | tuple) and any(_has_next_params(state) for state in states):
            later = [state[NEXT_PARAMS] if _has_next_params(state) else None for state in states]
            states = [_without_next_params(state) for state in states]
        by_row = self._check_state(states, arrays)
        columns = self._by_game(by_row)
        next_params = self._by_game(self._check_params(later, {}))
        self._prepare_for(columns)
        self._prepare_for(next_params)
        # A row that was on a boundary keeps its ending. One that is put on a boundary has none.
        has_no_ending = np.zeros(self.num, bool)
        if "first" in by_row:
            has_no_ending[by_row["first"].rows] = by_row["first"].values
            has_no_ending &= ~self._buffers.first
        with Uninterrupted():
            self._store_state(columns)
            self._store_next_params(columns)
            self._store_next_params(next_params)
            if has_no_ending.any():
                self._memory.has_last_info[has_no_ending[:: self._blueprint.agents]] = False
                for last, current in zip(self._buffers.last_ob, self._buffers.ob, strict=True):
                    last[has_no_ending] = current[has_no_ending]
        return [None] * self.num

    def _store_state(self, columns: dict[str, NewValues]) -> None:
        memory, buffers = self._memory, self._buffers

        def store(these: dict[str, NewValues]) -> None:
            for key, (rows, values) in these.items():
                if key in OUTPUTS:
                    getattr(buffers, key)[rows] = values
                else:
                    memory.put(key, rows, values)
            self._write_obs()

        before = {
            key: NewValues(
                EVERY_GAME, getattr(buffers, key).copy() if key in OUTPUTS else memory.get(key)
            )
            for key in columns
        }
        self._begin_move()
        try:
            store(columns)
        except EnvError:  # no such state can be
            store(before)
            self._stack_progress.is_whole = True
            raise
        for key in columns.keys() & {"rew", "truncated"}:
            getattr(buffers, f"exact_{key}")[columns[key].rows] = columns[key].values
        self._stack_progress.is_whole = True

    def _state_kind(self) -> str:
        return self._blueprint.name

    def _state_settings(self) -> dict[str, Any]:
        return {"max_episode_steps": self.max_episode_steps, "agents": self._blueprint.agents}

    def _rows_that_stay_together(self) -> tuple[int, str]:
        return self._blueprint.agents, "the agents of one game must stay together, in their order"

    def _state_arrays(self) -> dict[str, np.ndarray]:
        infos = zip(self._blueprint.info_space.keys(), self._memory.last_infos, strict=True)
        return {**super()._state_arrays(), **{f"last info {key}": leaf for key, leaf in infos}}

    def _state_of_games(self) -> dict[str, np.ndarray]:
        memory, blueprint = self._memory, self._blueprint
        return {
            **{f"field {key}": memory.get(key) for key in blueprint.fields},
            **{f"next {key}": memory.next_params[key].copy() for key in blueprint.params},
            "has last info": memory.has_last_info.copy(),
        }

    def _own_state(self) -> Columns:
        if self._is_direct and self._stack_progress.is_whole:
            self._write_obs()
        agents = self._blueprint.agents
        by_game = self._state_of_games().items()
        return {**super()._own_state(), **{key: x.repeat(agents, 0) for key, x in by_game}}

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        memory, blueprint = self._memory, self._blueprint
        saved = {
            name: expect_like(name, rows[name][:: blueprint.agents], own)
            for name, own in self._state_of_games().items()
        }
        for which in ("field", "next"):
            self._prepare_for(
                {k: NewValues(EVERY_GAME, saved[f"{which} {k}"]) for k in blueprint.params}
            )

        def restore_games() -> None:
            self._begin_move()
            for key in blueprint.fields:
                memory.put(key, EVERY_GAME, saved[f"field {key}"])
            for key in blueprint.params:
                memory.next_params[key] = saved[f"next {key}"]
            memory.has_last_info[:] = saved["has last info"]

        return in_turn([restore_games, super()._plan_own_state(rows, trusted)])

    def _release(self) -> None:
        self._begin_move()
        for team in self._teams:
            team.close()


def _for_each_row(params: dict[str, Any], num: int) -> dict[str, Any]:
    return {
        key: value.for_rows(key, num) if isinstance(value, PerRow) else [value] * num
        for key, value in params.items()
    }


def _has_next_params(state: Any) -> bool:
    return isinstance(state, dict) and NEXT_PARAMS in state


def _without_next_params(state: Any) -> Any:
    if not _has_next_params(state):
        return state
    return {key: value for key, value in state.items() if key != NEXT_PARAMS}
