"""The backend of compiled games. It runs jobs over a ``Memory``, as ``words.py`` describes."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.core.backend import Backend
from batchenv.core.buffers import Buffers, any_of
from batchenv.core.info import InfoColumns
from batchenv.core.layout import ActionCheck, Layout, Reals
from batchenv.core.per_row import PerRow
from batchenv.core.progress import Progress
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Columns, Restore, expect_like, in_turn
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.step_options import USUAL_STEP, WITHOUT_AUTORESET, StepOptions
from batchenv.core.traits import Traits
from batchenv.envs.native.blueprint import Blueprint
from batchenv.envs.native.changes import FieldCheck, NewValues, by_game
from batchenv.envs.native.engine import CompiledEngine, Engine
from batchenv.envs.native.jobs import Job, Team
from batchenv.envs.native.maths import scramble
from batchenv.envs.native.memory import EVERY_GAME, Memory
from batchenv.envs.native.plain import PlainEngine
from batchenv.envs.native.slots import Text
from batchenv.envs.native.words import (
    CHECK,
    HOLD,
    INFORM,
    OBSERVE,
    RESET,
    STATUS,
    STEP,
    STEPS_TAKEN,
    TASKS,
    WAIT,
)
from batchenv.errors import EnvError, UsageError, row_count, whole_number
from batchenv.system.interrupts import Uninterrupted
from batchenv.types import ValType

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


class CompiledRows(Backend):
    """``num`` rows of the game that ``blueprint`` describes.

    The buffers hold each text of ``ob_space`` as its number, which is looked up on the way out.
    Each of ``params`` is a value for all rows, or a ``PerRow``.
    """

    traits = Traits(reals=Reals.IN_BOUNDS, counts_moves=True, can_hold=True)
    can_wait = True
    progress: _CompiledProgress

    def __init__(
        self,
        blueprint: Blueprint,
        ob_space: ValType,
        num: int,
        max_steps: int | None,
        params: dict[str, Any],
        threads: int | None,
        compile: bool,
    ) -> None:
        num = row_count(num)
        if num % blueprint.agents:
            raise UsageError(
                f"a game of {blueprint.name} has {blueprint.agents} rows, so num must be a "
                f"multiple of that; got {num}. A pool needs agents={blueprint.agents}"
            )
        self._blueprint = blueprint
        self._info_keys = list(blueprint.info_space.keys())
        self.max_steps = max_steps
        self._threads = None if threads is None else whole_number("threads", threads, 1)
        self._teams: list[Team] = []
        self._is_direct = False
        self._observed_at = -1  # if direct: the count of moves at which the buffers were written
        self._observing = threading.RLock()  # a checkpoint from another thread writes them too
        self.engine: Engine | None = None
        leaves = enumerate(Layout(ob_space, "observation").leaves)
        self._texts = [(i, x.name, x.space.texts) for i, x in leaves if isinstance(x.space, Text)]
        self.is_movable = not self._texts
        super().__init__(blueprint.ob_space, blueprint.ac_space, num)
        self.ob_space = ob_space
        self.progress = _CompiledProgress()
        self.memory = Memory(blueprint, num)
        self.memory.buffers = self.buffers
        self._check_actions = ActionCheck(self.ac_space, num, self.traits.reals)
        dtypes = {key: blueprint.fields[key] for key in blueprint.params}
        self.check_params = FieldCheck("params", dtypes, blueprint.params, num)
        given = self._first_params(params)
        for key, column in given.items():
            self.memory.next_params[key] = column.values
            self.memory.put(key, EVERY_GAME, self.memory.next_params[key])
        if compile:
            self._switch_to(CompiledEngine(self.memory, self._differ(given)))
        else:
            self._switch_to(PlainEngine(self.memory))

    def _first_params(self, params: dict[str, Any]) -> dict[str, NewValues]:
        blueprint = self._blueprint
        for key in params.keys() - blueprint.params:
            names = list(blueprint.params)
            known = f"its params are {names}" if names else "it has no params"
            raise UsageError(
                f"{blueprint.name} got an unexpected keyword argument {key!r}; {known}"
            )
        each = {
            key: value.for_rows(key, self.num) if isinstance(value, PerRow) else [value] * self.num
            for key, value in params.items()
        }
        checked = self.check_params(None, each)
        return {key: by_game(key, column, blueprint.agents) for key, column in checked.items()}

    def start(self, seed: Seed) -> None:
        """Reset every row for the first time."""
        entropy = secrets.randbits(64)
        seeds = [entropy + i if s is None else s for i, s in enumerate(row_seeds(seed, self.num))]
        self.reset(ResetRequest.of(self.num, seeds, [True] * self.num, None))
        self.begin_running()

    def choose_how_to_copy(self) -> None:
        """Have large observations written straight into the arrays that ``observe`` returns."""
        # That takes a second pass over the states, so it must spare more than that.
        size = sum(leaf.nbytes for leaf in self.buffers.ob)
        is_worth_it = self._blueprint.lanes > 1 or size > self.memory.blocks.nbytes
        if size >= _DIRECT_BYTES and is_worth_it and isinstance(self.engine, CompiledEngine):
            self._make_jobs(is_direct=True)

    # Jobs.

    def bind(self, buffers: Buffers) -> None:
        super().bind(buffers)
        if self.engine is not None:
            self._make_jobs(is_direct=False)

    def _switch_to(self, engine: Engine) -> None:
        with Uninterrupted():
            self.engine = engine
            self.may_hang = isinstance(engine, PlainEngine)  # Ctrl-C must stop a debugger
            self._make_jobs(self._is_direct)

    def switch_to_plain_python(self) -> None:
        self.write_obs()
        self._is_direct = False
        self._switch_to(PlainEngine(self.memory))

    def _make_jobs(self, is_direct: bool) -> None:
        engine, memory = self.engine, self.memory
        assert engine is not None
        self.quick_step = None
        self._is_direct = is_direct
        if is_direct or self._texts:
            self.plain_outputs = None
        memory.buffers = self.buffers
        template = memory.job(self.max_steps)
        self._step_tasks = STEP if is_direct else STEP | OBSERVE
        self._whole, self._resetter, self._informer = (
            Job(engine, tasks, range(memory.games), template)
            for tasks in (CHECK | self._step_tasks, RESET, INFORM)
        )
        for team in self._teams:
            team.close()
        threads = self._threads if isinstance(engine, CompiledEngine) else 1
        self._teams = [Team(engine, x, template, threads) for x in (self._step_tasks, OBSERVE)]
        self._stepper, self._observer = self._teams
        self._quick_step = self._make_quick_step()

    def _differ(self, columns: dict[str, NewValues]) -> bool:
        """Return whether ``columns`` have a parameter that is not at its default."""
        params = self._blueprint.params
        return any((columns[k].values != params[k].default).any() for k in columns.keys() & params)

    def prepare_for(self, columns: dict[str, NewValues]) -> None:
        """Switch to code that can take these parameters, if the present code has them built in."""
        engine = self.engine
        if isinstance(engine, CompiledEngine) and engine.has_fixed_params and self._differ(columns):
            self._switch_to(CompiledEngine(self.memory, params_vary=True))

    # Steps.

    def _make_quick_step(self) -> Callable[[Any, StepOptions], bool]:
        """Return a function that does a step in one call of the compiled code, which no Ctrl-C can
        cut in two. It is a closure, since looking up attributes would add a tenth to its time."""
        targets, check = self.memory.acs, self._check_actions
        target, run, words = targets[0], self._whole.run, self._whole.words
        dtype = target.dtype if self.ac_layout.is_leaf else None
        shape = target.shape

        def quick_step(ac: Any, options: StepOptions) -> bool:
            if type(ac) is np.ndarray and ac.dtype is dtype and ac.shape == shape:
                target[...] = ac  # whose range the compiled code checks
            else:
                for each, leaf in zip(targets, check(ac), strict=True):
                    each[...] = leaf
            if options is not USUAL_STEP:
                return options is WITHOUT_AUTORESET and self._step_quickly_and_wait()
            if run():
                self._raise_error_of_quick_step()
            return not words[STATUS]

        return quick_step

    def _step_quickly_and_wait(self) -> bool:
        words = self._whole.words
        # If a Ctrl-C comes now, the next step goes the usual way, and looks for waiting rows.
        quick_step, self.quick_step = self.quick_step, None
        self.has_pending_rows = True
        words[TASKS] |= WAIT
        if self._whole.run():
            self._raise_error_of_quick_step()
        words[TASKS] &= ~WAIT
        if not any_of(self.buffers.waiting):
            self.has_pending_rows = False
            self.quick_step = quick_step
        return not words[STATUS]

    def _raise_error_of_quick_step(self) -> None:
        self.begin_move()  # which has no end, until a reset
        raise self._whole.error()

    def begin_move(self) -> None:
        self.quick_step = None  # so that the next step looks at whether this move has ended
        self.progress.begin_move()

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        self.quick_step = None  # until the step has succeeded
        for target, leaf in zip(self.memory.acs, actions, strict=True):
            target[...] = leaf
        waits = not options.autoreset or options.before_autoreset is not None
        tasks = self._step_tasks | WAIT if waits else self._step_tasks
        if options.held is not None:
            self._flag_as_held(options.held)
            tasks |= HOLD
        self._stepper.set_tasks(tasks)
        self._stepper.run()
        if options.before_autoreset is not None:
            ended = self.buffers.waiting.copy()
            for row in ended.nonzero()[0].tolist():
                options.before_autoreset(row)
            self.reset_games(ended)
            return
        if not waits:
            self._after_autoreset(options.held)
        if self._stepper.is_alone and not self.may_hang:
            self._whole.words[TASKS] = CHECK | self._step_tasks
            self.progress.follow(self._whole)
            self.quick_step = self._quick_step

    def _flag_as_held(self, held: np.ndarray) -> None:
        waiting = self.buffers.waiting
        if self._blueprint.agents > 1:
            self._games_of(held)  # which checks that no game is split
        if any_of(waiting):
            self.reset_games(waiting.copy())
        waiting[:] = held

    def _after_autoreset(self, held: np.ndarray | None) -> None:
        """A subclass may finish here the resets that the compiled step has made."""

    def _games_of(self, mask: np.ndarray) -> np.ndarray:
        """The games of the rows of ``mask``, which must have all of a game's rows or none."""
        by_agent = mask.reshape(-1, self._blueprint.agents)
        if self._blueprint.agents > 1 and (by_agent != by_agent[:, :1]).any():
            game = int((by_agent != by_agent[:, :1]).any(axis=1).argmax())
            raise UsageError(
                "the agents of one game cannot be reset one by one; give the mask all of its rows",
                self.memory.rows_of(game),
            )
        return by_agent[:, 0].nonzero()[0]

    # Resets.

    def check_reset(self, request: ResetRequest) -> None:
        if any(request.options):
            raise UsageError("a compiled env's reset takes no options; use set_params or set_state")
        self._games_of(request.mask)

    def recover(self) -> None:
        # No info is to be made of a state that a failure has left.
        self.memory.put("steps", EVERY_GAME, np.zeros(self.memory.games, np.int64))

    def reset(self, request: ResetRequest) -> None:
        game_seeds = request.seeds[:: self._blueprint.agents]
        if game_seeds.count(None) < len(game_seeds):
            games = self._games_of(request.mask).tolist()
            if seeded := [game for game in games if game_seeds[game] is not None]:
                self._seed(np.array(seeded, np.intp), [game_seeds[game] or 0 for game in seeded])
        self.reset_games(request.mask)

    def _seed(self, games: np.ndarray, seeds: Sequence[Any]) -> None:
        keys = np.array([int(seed) % 2**64 for seed in seeds], np.uint64)
        self.memory.put("rng", games, scramble(keys))

    def reset_games(self, mask: np.ndarray) -> None:
        waiting = self.buffers.waiting
        others = waiting > mask
        waiting[:] = mask  # which is how the code is told of the games
        if self._resetter.run():
            raise self._resetter.error()
        waiting[:] = others
        self._after_reset(mask)
        self.write_obs()

    def _after_reset(self, mask: np.ndarray) -> None:
        """A subclass may finish here a reset of these rows, before they are observed."""

    # Reading the results.

    def wait(self) -> None:
        progress = self.progress
        if self._is_direct and self._observed_at != progress.moves and progress.is_whole:
            self.write_obs()

    def write_obs(self) -> None:
        if not self._is_direct:
            self._observer.run(None)
            return
        with self._observing:
            self._observer.run(self.buffers.ob)
            self._observed_at = self.progress.moves if self.progress.is_whole else -1

    def observations(self, copy: bool) -> Any:
        if not self._is_direct:
            return super().observations(copy)
        leaves = [np.empty_like(leaf) for leaf in self.buffers.ob]
        with self._observing:
            self._observer.run(leaves)
        return self.build_ob(leaves)

    def build_ob(self, leaves: list[np.ndarray]) -> Any:
        for index, name, texts in self._texts:
            try:
                leaves[index] = texts.take(leaves[index])
            except IndexError:
                row = int(leaves[index].argmax())
                chosen = f"text {leaves[index][row]} for {name}"
                raise EnvError(f"write_ob chose {chosen}, which has {len(texts)}", [row]) from None
        return self.ob_layout.build(leaves)

    def has_no_infos(self) -> bool:
        return not self.memory.infos and self._blueprint.agents == 1

    def describe(self) -> str:
        return "a compiled env"

    def present_infos(self) -> dict[str, np.ndarray]:
        """Return new arrays with the info of each row's present state."""
        infos = self.memory.infos
        if infos and self._informer.run():
            raise self._informer.error()
        return {key: infos[index].copy() for index, key in enumerate(self._info_keys)}

    def info_columns(self) -> InfoColumns:
        memory, first = self.memory, self.buffers.first
        agents = self._blueprint.agents
        current = self.present_infos()
        if agents == 1 and not any_of(first):
            return InfoColumns(current, ~first, {})
        of_step = {key: leaf.copy() for key, leaf in current.items()}
        rows = first.nonzero()[0]
        for leaf, last in zip(of_step.values(), memory.last_infos, strict=True):
            leaf[rows] = last[rows]
        if agents > 1:
            current["agent"] = of_step["agent"] = np.arange(self.num) % agents
        return InfoColumns(of_step, ~first | memory.has_last_info.repeat(agents), current)

    def infos(self) -> list[dict[str, Any]]:
        if self.has_no_infos():
            return super().infos()
        infos = self.info_columns().as_dicts(self.buffers.first)
        for row, info in enumerate(infos if self._blueprint.agents > 1 else ()):
            info.update(agent=row % self._blueprint.agents, agent_mask=True)
        return infos

    def render(self, row: int) -> Any:
        self._blueprint.expect_frames()
        assert self.engine is not None
        return self.engine.frame(row // self._blueprint.agents)

    # Checkpoints.

    def state_kind(self) -> str:
        return self._blueprint.name

    def state_settings(self) -> dict[str, Any]:
        return {"max_episode_steps": self.max_steps, "agents": self._blueprint.agents}

    def state_arrays(self) -> dict[str, np.ndarray]:
        infos = zip(self._blueprint.info_space.keys(), self.memory.last_infos, strict=True)
        return {**super().state_arrays(), **{f"last info {key}": leaf for key, leaf in infos}}

    def _state_of_games(self) -> dict[str, np.ndarray]:
        memory, blueprint = self.memory, self._blueprint
        return {
            **{f"field {key}": memory.get(key) for key in blueprint.fields},
            **{f"next {key}": memory.next_params[key].copy() for key in blueprint.params},
            "has last info": memory.has_last_info.copy(),
        }

    def save(self) -> Columns:
        agents = self._blueprint.agents
        by_game = self._state_of_games().items()
        return {**super().save(), **{key: x.repeat(agents, 0) for key, x in by_game}}

    def plan_load(self, rows: Columns, trusted: bool) -> Restore:
        memory, blueprint = self.memory, self._blueprint
        saved = {
            name: expect_like(name, rows[name][:: blueprint.agents], own)
            for name, own in self._state_of_games().items()
        }
        for which in ("field", "next"):
            self.prepare_for(
                {k: NewValues(EVERY_GAME, saved[f"{which} {k}"]) for k in blueprint.params}
            )

        def restore_games() -> None:
            for key in blueprint.fields:
                memory.put(key, EVERY_GAME, saved[f"field {key}"])
            for key in blueprint.params:
                memory.next_params[key] = saved[f"next {key}"]
            memory.has_last_info[:] = saved["has last info"]

        return in_turn([restore_games, super().plan_load(rows, trusted)])

    def close(self) -> None:
        for team in self._teams:
            team.close()
