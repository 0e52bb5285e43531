"""What the manager holds: one env by ``reset`` and ``step``, or a batch by ``act``."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from batchenv.core.env import Env
from batchenv.core.gym_spaces import from_gym_space, to_gym_space
from batchenv.core.info import without_unread_frame
from batchenv.core.layout import ActionCheck, Layout
from batchenv.core.reset import reset, row_mask
from batchenv.core.seeds import row_seeds
from batchenv.errors import BatchEnvError, RecordingError, SpaceError, UsageError, whole_number
from batchenv.pictures.camera import Camera
from batchenv.pictures.convert import png
from batchenv.recorders.monitor.monitor import Monitor
from batchenv.recorders.monitor.run import Run
from batchenv.recorders.monitor.single import camera_for
from batchenv.recorders.space_text import dump_space
from batchenv.service.http.json_values import plain, read_value, space_info
from batchenv.service.http.storage import inside
from batchenv.system.extras import require
from batchenv.system.files import replace_file
from batchenv.types import ValType
from batchenv.wrappers.statistics import EpisodeTotals

_MAX_PICTURES, _RECENT_EPISODES = 100_000, 200


class Instance:
    """Its methods are called on its own thread. The page reads its attributes from any."""

    ob_space: ValType
    ac_space: ValType
    env: Any
    needs_reset = False  # before it has a picture

    def __init__(self, id: str, root: Path, num: int) -> None:
        self.id, self._root, self.num = id, root, num
        self.steps = self.episodes = self._pictures = 0
        self.resets = self.monitors = 0  # by these, the page knows what has become stale
        self.returns: collections.deque[float] = collections.deque(maxlen=_RECENT_EPISODES)
        self.last_info: Any = {}
        self.run: Run | None = None  # of its latest monitor
        self._totals = EpisodeTotals(num)
        self._spaces: dict[str, Any] = {}

    def _count(self, rew: Any, ended: np.ndarray) -> None:
        self.steps += self.num
        self._totals.add(rew)
        self._end(ended)

    def _end(self, rows: np.ndarray) -> None:
        if len(rows):
            episodes = self._totals.end(rows)
            returns = episodes.returns[episodes.lengths > 0].tolist()
            self.episodes += len(returns)
            self.returns += returns

    def _wrong_kind(self, *args: Any) -> NoReturn:
        raise UsageError(
            "an instance that was made with num takes act, observe and restart, and one that was "
            "made without takes reset and step"
        )

    reset = step = act = observe = restart = _wrong_kind

    def gym_space(self, name: str) -> Any:
        if name not in self._spaces:
            ours = self.ac_space if name == "action_space" else self.ob_space
            self._spaces[name] = to_gym_space(ours, require("gymnasium", "the HTTP service").spaces)
        return self._spaces[name]

    def space_info(self, name: str) -> dict[str, Any]:
        return space_info(self.gym_space(name))

    def spaces(self) -> dict[str, Any]:
        return {
            "num": self.num,
            "ob_space": dump_space(self.ob_space),
            "ac_space": dump_space(self.ac_space),
        }

    def sample(self) -> Any:
        return plain(self.gym_space("action_space").sample())

    def contains(self, data: Any) -> bool:
        try:
            return bool(self.gym_space("action_space").contains(read_value(self.ac_space, data)))
        except SpaceError:
            return False

    def picture(self, row: int = 0) -> np.ndarray:
        if whole_number("row", row, 0) >= self.num:
            raise UsageError(f"row must be from 0 to {self.num - 1}; got {row}")
        return self._picture(row)

    def _picture(self, row: int) -> np.ndarray:
        raise NotImplementedError

    def render(self) -> Path:
        if self._pictures >= _MAX_PICTURES:
            raise RecordingError(f"an instance renders at most {_MAX_PICTURES:,} pictures")
        data, directory = png(self.picture()), inside(self._root, f"monitor/{self.id}/rendered")
        path = directory / f"{self._pictures}.png"
        for target in (path, directory / "latest.png"):
            replace_file(target, data)
        self._pictures += 1
        return path

    def _rendered(self, render: bool) -> dict[str, str]:
        try:
            return {"render": f"successfully rendered: {self.render().name}"} if render else {}
        except Exception as error:  # the step has been taken, so its result must get through
            return {"render": f"Error: {error}"}

    def monitor_start(
        self, directory: Path, force: bool, resume: bool, video_callable: Any
    ) -> None:
        if self.run is not None and self.run.is_open:
            raise UsageError("this instance has a monitor already; close that first")
        self.env = Monitor(self.env, directory, video_callable, force, resume)
        self.run = self.env._run
        self.monitors += 1

    def monitor_close(self) -> None:
        if self.run is not None and self.run.is_open:
            monitor, self.env = self.env, self.env.env
            monitor._finish()

    def close(self) -> None:
        self.env.close()


class Single(Instance):
    def __init__(self, id: str, root: Path, env: Any, seed: int | None) -> None:
        super().__init__(id, root, 1)
        self.env, self._seed = env, seed
        self.ob_space, self.ac_space = map(
            from_gym_space, (env.observation_space, env.action_space)
        )
        self._spaces = {
            name: copy.deepcopy(getattr(env, name))
            for name in ("observation_space", "action_space")
        }
        self._spaces["action_space"].seed(seed)
        self._check = ActionCheck(self.ac_space, 1)
        self._choices: dict[int, np.generic] = {}  # already read, which takes longer than a step
        self._is_playing = False
        self.needs_reset = True
        self._camera: Callable[[], np.ndarray] | None = None

    def reset(self, render: bool = False, seed: Any = None) -> dict[str, Any]:  # type: ignore[override]
        self._seed = self._seed if seed is None else row_seeds(seed, 1)[0]
        self._is_playing = False
        self._end(np.zeros(1, int))
        ob, self.last_info = self.env.reset(seed=self._seed)
        self._seed, self._is_playing, self.needs_reset = None, True, False
        self.resets += 1
        return {"observation": plain(ob), **self._rendered(render)}

    def _read(self, action: Any) -> Any:
        try:
            ac = read_value(self.ac_space, action)
            self._check(self._check.layout.batch_of_one(ac))
        except SpaceError as error:
            raise SpaceError(error.message) from None  # there are no rows to name
        if type(action) is int and isinstance(ac, np.generic) and len(self._choices) < 1000:
            self._choices[action] = ac
        return ac

    def step(self, action: Any, render: bool = False) -> dict[str, Any]:  # type: ignore[override]
        if not self._is_playing:
            raise UsageError("no episode is under way; call reset first")
        ac = self._choices.get(action) if type(action) is int else None
        ac = self._read(action) if ac is None else ac
        self._is_playing = False  # if it raises, its state is not known
        try:
            ob, reward, terminated, truncated, info = self.env.step(ac)
        except SpaceError as error:  # a compiled env's refusal, which moves nothing
            self._is_playing = True
            raise SpaceError(error.message) from None
        reward, done = float(np.asarray(reward).item()), bool(terminated or truncated)
        self._is_playing, self.last_info = not done, plain(info)
        self._count(reward, np.zeros(int(done), int))
        result = {
            "observation": plain(ob),
            "reward": plain(reward),
            "done": done,
            "info": self.last_info,
        }
        return {**result, "truncated": done and not terminated, **self._rendered(render)}

    def _picture(self, row: int) -> np.ndarray:
        if self.needs_reset:
            raise UsageError("there is nothing to show yet; call reset first")
        self._camera = self._camera or camera_for(self.env)
        return self._camera()

    def monitor_start(self, *args: Any) -> None:  # type: ignore[override]
        super().monitor_start(*args)
        self._is_playing = False  # it records whole episodes


class BatchInstance(Instance):
    def __init__(self, id: str, root: Path, env: Env) -> None:
        super().__init__(id, root, env.num)
        self.env, self.ob_space, self.ac_space = env, env.ob_space, env.ac_space
        self._layout = Layout(env.ob_space, "observation")

    def observe(self, info: bool = False) -> dict[str, Any]:  # type: ignore[override]
        """The arrays are the env's own until its next call. ``last_observation`` has only the rows
        that are flagged in ``first``."""
        rew, ob, first = self.env.observe()
        result = {
            "reward": rew,
            "observation": ob,
            "first": first,
            "truncated": np.zeros_like(first),
        }
        if first.any():
            result["truncated"], last = self.env.ending()
            rows = None if last is None else [leaf[first] for leaf in self._layout.flatten(last)]
            result["last_observation"] = None if rows is None else self._layout.build(rows)
        if info:
            result["info"] = [without_unread_frame(each) for each in self.env.get_info()]
            self.last_info = result["info"][0]
        return result

    def act(self, action: Any, info: bool = False) -> dict[str, Any]:  # type: ignore[override]
        self.env.act(action)
        result = self.observe(info)
        self._count(result["reward"], result["first"].nonzero()[0])
        return result

    def restart(self, seed: Any, mask: Any, info: bool = False) -> dict[str, Any]:  # type: ignore[override]
        try:
            flags = row_mask(mask, self.num)
        except (ValueError, BatchEnvError):
            raise UsageError(f"mask must be a list of {self.num} booleans") from None
        reset(self.env, seed, flags)
        self.resets += 1
        self.last_info = {}
        self._end(flags.nonzero()[0])
        return self.observe(info)

    def monitor_start(self, *args: Any) -> None:  # type: ignore[override]
        super().monitor_start(*args)
        self.env._totals = copy.deepcopy(self._totals)  # the episodes under way count whole

    def _picture(self, row: int) -> np.ndarray:
        if "rgb" in (info := self.env.get_info()[row]) and getattr(info["rgb"], "ndim", 0) == 3:
            return Camera(self.env, info_key="rgb").pictures([row])[0].copy()
        return Camera(self.env, or_text=True).pictures([row])[0].copy()
