"""Turn-based tasks on real desktops."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.calls import expect_per_row
from batchenv.core.reset import ResetRequest
from batchenv.core.seeds import Seed, row_seeds
from batchenv.errors import BatchEnvError, EnvError, UsageError, blame, number, whole_number
from batchenv.interop.foreign import ForeignRows
from batchenv.remote.address import MAX_REMOTES, parse_remotes
from batchenv.remote.computer.actions import Done
from batchenv.remote.computer.machines import (
    Episode,
    Machine,
    ProgramMachine,
    VncMachine,
)
from batchenv.remote.computer.parsing import ActionSpace, parse
from batchenv.remote.desktop.xvnc import Command, read_command
from batchenv.remote.env import VNCEnv, check_size
from batchenv.types import DictType, Discrete, ObjectType, TensorType

_USUAL_SIZE = (1024, 768)


class ComputerEnv(Batch, changes=()):
    """Each row runs ``command`` on a desktop of its own, anew for each episode, and waits for its
    agent. It observes ``{"screen": ..., "task": ...}``, and takes ``batchenv.computer``'s actions.

    Args:
        command: A list of words; text that is split as a shell would, but not run by one; or a
            function from the episode to either. Or a ``vnc://`` address, with a row for each
            screen.
        size: The screen's (width, height); by default 1024x768, or the remote's.
        setup: ``setup(episode)`` prepares the files in ``episode.home``, and gives the task's text.
        check: ``check(episode)`` gives the reward: at ``Done``, at the last action, or when the
            program exits with status 0.
        max_actions: An episode is truncated after this many.
        settle: A step ends when the screen has been still, and the program idle, for this long.
        settle_timeout: Or else after this long, and then ``info["settled"]`` is false.
    """

    _is_opaque = True

    def __init__(
        self,
        command: Command | Callable[[Episode], Command],
        num: int = 1,
        size: tuple[int, int] | None = None,
        setup: Callable[[Episode], str | None] | None = None,
        check: Callable[[Episode], float] | None = None,
        max_actions: int | None = 50,
        seed: Seed = None,
        *,
        settle: float = 0.1,
        settle_timeout: float = 2.0,
        render_mode: str | None = None,
    ) -> None:
        num = whole_number("num", num, 1, MAX_REMOTES)
        size = None if size is None else check_size(size)
        for name, function in (("setup", setup), ("check", check)):
            if not (function is None or callable(function)):
                raise UsageError(f"{name} must be a function of an episode; got {function!r:.80}")
        limit = math.inf if max_actions is None else whole_number("max_actions", max_actions, 1)
        settling = (
            number("settle", settle, 0, 60),
            number("settle_timeout", settle_timeout, 0, 3600),
        )
        with contextlib.ExitStack() as stack:
            threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(MAX_REMOTES))
            self._machines = self._start_machines(command, num, size, stack)
            rows = DesktopRows(self._machines, threads, setup, check, limit, settling)
            stack.callback(rows.give_up_work)
            rows.has_frames = render_mode == "rgb_array"
            rows.start(seed)
            super().__init__(rows, copy=True)
            self._held = stack.pop_all()

    def _start_machines(
        self, command: Any, num: int, size: tuple[int, int] | None, stack: contextlib.ExitStack
    ) -> list[Machine]:
        makers: list[Callable[[], Any]]
        if isinstance(command, str) and command.startswith("vnc://"):
            addresses = parse_remotes(command)[0]
            if num not in (1, len(addresses)) or addresses[0].rewarder_port is not None:
                raise UsageError("give an address for each row, with its VNC port alone")
            remotes = stack.enter_context(
                VNCEnv(command, keys=[], size=size, metadata_encoding=None)
            )
            makers = [
                functools.partial(VncMachine, row.connection, remotes._size)
                for row in remotes._screens.rows
            ]
        else:
            makers = [self._machine_for(command, size or _USUAL_SIZE)] * num
        return [stack.enter_context(contextlib.closing(make())) for make in makers]

    def _machine_for(self, command: Any, size: tuple[int, int]) -> Callable[[], Any]:
        return functools.partial(
            ProgramMachine, command if callable(command) else read_command(command), size
        )

    def _release(self) -> None:
        super()._release()
        self._held.close()


class DesktopRows(ForeignRows):
    """The rows of a ``ComputerEnv``. Each works on its machine in a thread of its own."""

    def __init__(
        self,
        machines: list[Machine],
        threads: concurrent.futures.Executor,
        setup: Callable[[Episode], str | None] | None,
        check: Callable[[Episode], float] | None,
        max_actions: float,
        settling: tuple[float, float],
    ) -> None:
        width, height = machines[0].size
        screen = TensorType(Discrete(256, "uint8"), (height, width, 3))
        ob_space = DictType({"screen": screen, "task": ObjectType(kind=str)})
        super().__init__(ob_space, ObjectType(ActionSpace(width, height)), len(machines))
        self._machines = machines
        self._threads = threads
        self._setup = setup
        self._check_episode = check
        self._max_actions = max_actions
        self._settling = settling
        self._work: list[concurrent.futures.Future[Any]] = []
        self._episodes: dict[int, Episode] = {}
        self._rngs = [np.random.default_rng() for _ in range(self.num)]

    def start(self, seed: Seed) -> None:
        self._reset_at_start(row_seeds(seed, self.num))

    def _side_by_side(
        self, function: Callable[[int], Any], rows: Iterable[int], call: str
    ) -> list[Any]:
        """``function`` of each row, on a thread of its own. Each of its waits has a limit."""
        rows = list(rows)
        self._work = [self._threads.submit(self._as_row, function, row, call) for row in rows]
        concurrent.futures.wait(self._work, return_when=concurrent.futures.FIRST_EXCEPTION)
        for work in sorted(self._work, key=lambda work: not work.done()):
            work.result()
        return [work.result() for work in self._work]

    @staticmethod
    def _as_row(function: Callable[[int], Any], row: int, call: str) -> Any:
        try:
            return function(row)
        except BatchEnvError as error:
            error.rows = (row,)
            raise
        except Exception as error:
            raise blame(error, row, call) from error

    def give_up_work(self) -> None:
        for machine in self._machines:
            machine.stopping.set()
        concurrent.futures.wait(self._work)
        for machine in self._machines:
            machine.stopping.clear()

    @contextlib.contextmanager
    def _ending_programs_on_failure(self) -> Iterator[None]:
        """The env then needs a reset of every row, so nothing is left to run meanwhile."""
        try:
            yield
        except BaseException:
            self.give_up_work()
            for machine in self._machines:
                machine.end_program()
            raise

    def _step_rows(self, ac: Any) -> None:
        actions, buffers = list(map(parse, ac)), self.buffers

        def take(row: int) -> bool:
            machine, episode, start = self._machines[row], self._episodes[row], time.monotonic()
            for part in actions[row]._parts():
                machine.perform(part)
                has_settled = machine.settle(*self._settling)
                if is_over := machine.is_over() or isinstance(part, Done):
                    break
            self._infos[row] = {
                "settled": has_settled,
                "seconds": time.monotonic() - start,
                "pointer": (machine.hand.x, machine.hand.y),
            }
            episode.screen = machine.screen
            episode.answer = getattr(part, "answer", None)
            episode.actions += 1
            return is_over

        with self._ending_programs_on_failure():
            terminated = np.array(self._side_by_side(take, range(self.num), "the step"))
            is_late = [self._episodes[row].actions >= self._max_actions for row in range(self.num)]
            ended = terminated | is_late
            for row in range(self.num):
                self._show(row)
            buffers.cut_short(ended)
            buffers.first[:] = ended
            buffers.truncated[:] = ~terminated
            buffers.rew[:] = 0
            for row in ended.nonzero()[0].tolist():
                buffers.rew[row] = self._as_row(self._reward_of, row, "check")
        self._reset_rows([None] * self.num, ended, None)

    def _reward_of(self, row: int) -> float:
        if self._check_episode is None or self._machines[row].has_quit:
            return 0.0
        reward = self._check_episode(self._episodes[row])
        if not isinstance(reward, int | float | np.number | np.bool_) or not math.isfinite(reward):
            raise EnvError(f"check must return a finite number, or a bool; got {reward!r:.80}")
        self._infos[row]["success"] = bool(reward >= 1)
        return float(reward)

    def _options_of(self, request: ResetRequest) -> Any:
        return request.options

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        def prepare(row: int) -> None:
            seed = seeds[row]
            if seed is None:
                seed = int(self._rngs[row].integers(2**31))
            else:
                self._rngs[row] = np.random.default_rng(seed)
            machine, own = self._machines[row], (options and options[row]) or {}
            self._episodes[row] = episode = Episode(
                machine.new_home(), seed, row, own, _machine=machine
            )
            task = None if self._setup is None else self._setup(episode)
            if not isinstance(task, str | None):
                raise EnvError(f"setup must return the task's text; got {task!r:.80}")
            episode.task = task or ""

        rows = mask.nonzero()[0].tolist()
        with self._ending_programs_on_failure():
            for row in rows:  # on this thread, so that the user's functions need no locks
                self._as_row(prepare, row, "setup")
            self._side_by_side(
                lambda row: self._machines[row].begin(self._episodes[row]), rows, "the launch"
            )
        for row in rows:
            self._show(row)
            self._reset_infos[row] = {"seed": self._episodes[row].seed}

    def _show(self, row: int) -> None:
        self._write_row(
            row, {"screen": self._machines[row].screen, "task": self._episodes[row].task}
        )

    def _frames(self) -> Sequence[Any]:
        return self.buffers.ob[0]  # type: ignore[return-value]

    def _call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        expect_per_row(args, kwargs, self.num)
        if method == "evaluate" and len(args) == 1:
            evaluate = lambda row: self._machines[row].evaluate(args[0][row])  # noqa: E731
            return [self._as_row(evaluate, row, method) for row in range(self.num)]
        if method == "get_size":
            return [machine.size for machine in self._machines]
        if method == "get_tps":
            return [2] * self.num  # the pace at which its steps can be followed
        return super()._call(method, args, kwargs)
