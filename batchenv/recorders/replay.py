"""Runs recorded actions again, and confirms that they lead to what was recorded."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchenv.checkpoints.state import read_state, set_state
from batchenv.core.attempt import Attempt
from batchenv.core.calls import SET_PARAMS
from batchenv.core.env import Ending, Env, Observed
from batchenv.core.layout import Layout
from batchenv.core.reset import reset
from batchenv.core.snapshot import same
from batchenv.core.step_options import plain_options
from batchenv.errors import BatchEnvError, RecordingError
from batchenv.interop import gym_wrappers
from batchenv.recorders.loading import Trajectories, load_some
from batchenv.recorders.show import StoredPictures, stored_pictures
from batchenv.recorders.video import VideoRecorderWrapper, film_options
from batchenv.registry.ids import is_gymnasium, render_mode_of
from batchenv.registry.make import make
from batchenv.types import discrete_scalar, tensor_of


class ReplayMismatchError(RecordingError):
    """The env did not do again what it did in the recording."""


@dataclass
class Report:
    episodes: int = 0
    steps: int = 0
    filmed: int = 0  # from their own frames, where nothing can be replayed
    skipped: list[str] = field(default_factory=list)  # a line for each file, with the reason
    # For each episode that can be replayed: those of all its game's agents, by their indices.
    games: dict[int, list[int]] = field(default_factory=dict)


def replay(
    path: str | os.PathLike[str],
    *,
    video: str | os.PathLike[str] | None = None,
    video_options: dict[str, Any] | None = None,
    trusted: bool = False,
    accelerate: bool | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """Replay every episode that can be, or raise at the first difference.

    An env's generator carries on from one episode to the next, so each row of each run is replayed
    from its start, or from a seeded reset. It is accelerated if it was, unless ``accelerate`` says.
    """
    episodes = load_some(path, True, trusted)
    report = Report()
    for chain in chains(episodes, trusted, report):
        with contextlib.ExitStack() as stack:
            env = None
            for index in chain:
                episode = episodes[index]
                if env is None:
                    env = stack.enter_context(
                        _make(episode["origin"], accelerate, video, video_options or {})
                    )
                list(play(env, episodes, index, report))
                report.episodes += 1
                report.steps += len(episode["reward"])
                progress(report.episodes + len(report.skipped), len(episodes))
    if video is not None and not report.episodes:
        report.filmed = sum(
            _film_stored(episode, video, video_options or {}) for _, episode in episodes._numbered()
        )
    if not report.episodes and not report.filmed:
        raise RecordingError(f"nothing can be replayed: {report.skipped[0]}")
    return report


class _Stored(Env):
    """Shows the pictures and rewards of one episode."""

    def __init__(self, pictures: StoredPictures, rewards: Any) -> None:
        super().__init__(tensor_of(np.uint8, pictures(0).shape), discrete_scalar(1), 1)
        self._pictures = pictures
        self._rewards = [0, *rewards]
        self._step = 0

    def observe(self) -> Observed:
        step = self._step
        last = len(self._rewards) - 1
        rew, first = np.array([self._rewards[step]], np.float32), np.array([step in (0, last)])
        return rew, self._pictures(min(step, len(self._pictures) - 1))[None], first

    def ending(self) -> Ending:
        has_end = len(self._pictures) == len(self._rewards)
        return Ending(np.zeros(1, bool), self.observe()[1] if has_end else None)

    def act(self, ac: Any) -> None:
        self._step += 1


def _film_stored(episode: dict[str, Any], video: Any, options: dict[str, Any]) -> bool:
    if (pictures := stored_pictures(episode)) is None:
        return False
    options = {
        "fps": 2 if pictures.is_computer else 30,
        **options,
        "last_frame": True,
        "episodes": lambda number: number == 0,
    }
    with VideoRecorderWrapper(_Stored(pictures, episode["reward"]), video, **options) as env:
        for _ in episode["reward"]:
            env.act([0])
    return True


def chains(episodes: Trajectories, trusted: bool, report: Report) -> Iterator[list[int]]:
    """For each row of each run, the indices of the episodes that can be replayed, in order."""
    rows: dict[tuple[str, int], dict[int, tuple[int, Any]]] = {}
    agents_by_run: dict[str, int] = {}
    for index, episode in episodes._numbered():
        origin = episode["origin"]
        if reason := why_not_makeable(origin, trusted):
            report.skipped.append(f"{episodes.paths[index]} {reason}")
        else:
            agents_by_run[origin["run"]] = origin.get("agents", 1)
            found = rows.setdefault((origin["run"], origin["row"]), {})
            if found.setdefault(origin["episode"], (index, origin))[0] != index:
                report.skipped.append(f"{episodes.paths[index]} is a copy of another file")
    report.skipped += episodes.damaged.values()
    for (run, row), found in rows.items():
        chain = []
        due = 0
        for number, (index, origin) in sorted(found.items()):
            resets = origin["resets"]
            starts_afresh = "state" in origin or any(seed is not None for seed, _ in resets or ())
            agents = agents_by_run[run]
            game = [rows.get((run, row - row % agents + i), {}).get(number) for i in range(agents)]
            if None in game:
                report.skipped.append(
                    f"{episodes.paths[index]} lacks the episodes of its game's other agents"
                )
            elif resets is not None and (number == due or starts_afresh):
                report.games[index] = [each[0] for each in game if each]
                chain.append(index)
                due = number + 1
            else:
                report.skipped.append(
                    f"{episodes.paths[index]} comes after something in its row that is not "
                    "among these files: an episode, a reset or step before recording began, a "
                    "change of state, or a worker's restart"
                )
        yield chain


def why_not_makeable(origin: dict[str, Any] | None, trusted: bool) -> str | None:
    if origin is None or origin["id"] is None:
        return (
            "comes from a desktop, or was not recorded directly from batchenv.make, so its env "
            "cannot be made again"
        )
    if origin["kwargs"] is None:
        return "comes from an env whose arguments were not plain data"
    module, colon, _ = origin["id"].partition(":")
    # Gymnasium only imports it, and then looks the name up. A compiled env's id names what to call.
    is_harmless = module in sys.modules and is_gymnasium(origin["id"])
    if colon and not (trusted or is_harmless):
        return f"names a module to import, in {origin['id']!r}. If you trust it, pass --trusted"
    reasons = (gym_wrappers.why_not_rebuilt(each, trusted) for each in origin.get("wrappers", ()))
    return next(filter(None, reasons), None)


def make_again(origin: dict[str, Any], renders: bool, accelerate: bool | None = None) -> Env:
    # Older recordings do not have the mode, though a wrapper may need one to observe frames.
    observes_frames = any("Render" in each["name"] for each in origin.get("wrappers", ()))
    best = render_mode_of(origin["id"]) if renders or observes_frames else None
    render_mode = origin.get("render_mode", best)
    num = origin.get("agents", 1)
    as_recorded: Any = "auto" if origin.get("accelerated") else False
    return make(
        origin["id"],
        num,
        [origin["seed"]] * num,
        workers=0,
        render_mode=render_mode,
        accelerate=as_recorded if accelerate is None else accelerate,
        wrappers=[gym_wrappers.rebuild(each) for each in origin.get("wrappers", ())],
        env_kwargs=origin["kwargs"],
    )


def _make(
    origin: dict[str, Any], accelerate: bool | None, video: Any, video_options: dict[str, Any]
) -> Env:
    env = make_again(origin, video is not None, accelerate)
    if video is None:
        return env
    try:
        return VideoRecorderWrapper(env, video, **film_options(env, video_options))
    except BaseException:
        env.close()
        raise


def play(env: Env, episodes: Trajectories, index: int, report: Report) -> Iterator[None]:
    """Take an episode's actions and confirm their results, pausing before each. ``report`` is the
    one that ``chains`` was given."""
    game = [episodes[each] for each in report.games[index]]
    row = report.games[index].index(index)
    episode, path = game[row], episodes.paths[index]
    ob_layout, ac_layout = Layout(env.ob_space, "ob"), Layout(env.ac_space, "act")
    origin = episode["origin"]
    length = len(episode["reward"])
    step = 0

    def confirm(key: str, recorded: Any, replayed: Any) -> None:
        if not same(recorded, replayed):
            raise ReplayMismatchError(f"step {step}: {key}{_difference(recorded, replayed)}")

    def confirm_ob(key: str, recorded: list[Any], batch: Any) -> None:
        values = zip(ob_layout.leaves, recorded, ob_layout.flatten(batch), strict=True)
        for leaf, expected, found in values:
            confirm(key + leaf.name.removeprefix("ob"), expected, found[row])

    def set_params(params: dict[str, Any] | None) -> None:
        if params:
            env.callmethod(SET_PARAMS, [params] * env.num)

    try:
        if "state" in origin:
            set_state(env, read_state(io.BytesIO(origin["state"]), str(path), episodes._trusted))
        resets = game[0]["origin"]["resets"]
        each_params = origin.get("reset_params") or [None] * len(resets)
        for (seed, options), params in zip(resets, each_params, strict=True):
            set_params(params)
            reset(env, [seed] * env.num, options=options)
        set_params(origin.get("next_params"))
        obs = ob_layout.flatten(episode["ob"])
        by_agent = [ac_layout.flatten(each["act"]) for each in game]
        acs = [np.stack(leaves, axis=1) for leaves in zip(*by_agent, strict=True)]
        ob = env.observe()[1]
        for step in range(length):
            confirm_ob("ob", [leaf[step] for leaf in obs], ob)
            yield
            _act(env, ac_layout.build([leaf[step] for leaf in acs]), origin.get("real_dtype"))
            rew, ob, first = env.observe()
            confirm("reward", np.float32(episode["reward"][step]), rew[row])
            confirm(
                "the episode's end", step == length - 1 and origin["ended_by_env"], bool(first[0])
            )
        if origin["ended_by_env"]:
            truncated, ob = env.ending()
            confirm("truncated", episode["truncated"], bool(truncated[0]))
        if episode["last_ob"] is not None and ob is not None:
            confirm_ob("last_ob", ob_layout.flatten(episode["last_ob"]), ob)
    except ReplayMismatchError as error:
        where = f"{path} (row {origin['row']}, episode {origin['episode']})"
        raise ReplayMismatchError(f"{where} differs at {error}") from None
    except RecordingError:
        raise
    except BatchEnvError as error:
        raise RecordingError(
            f"{path} cannot be replayed at step {step}: {error.message}"
        ) from error


def _act(env: Env, ac: Any, dtype: str | None) -> None:
    """An evaluation gives an env its continuous actions uncast, in the dtype that it has noted."""
    if dtype not in ("float32", "float64"):
        env.act(ac)
        return
    layout = Layout(env.ac_space, "act")
    leaves = [x.astype(dtype) if x.dtype.kind == "f" else x for x in layout.flatten(ac)]
    Attempt(env).act(layout.build(leaves), plain_options(autoreset=True, casts_actions=False))


def _difference(recorded: Any, replayed: Any) -> str:
    place = ""
    if isinstance(recorded, np.ndarray) and isinstance(replayed, np.ndarray):
        if (recorded.shape, recorded.dtype) != (replayed.shape, replayed.dtype):
            recorded, replayed = (f"{x.dtype} of shape {x.shape}" for x in (recorded, replayed))
        else:
            both_nan = (recorded != recorded) & (replayed != replayed)
            index = tuple(np.argwhere((recorded != replayed) & ~both_nan)[0].tolist())
            place = str(list(index))
            recorded = recorded[index]
            replayed = replayed[index]
    return f"{place} was {recorded!s} in the recording, and is {replayed!s} now"
