"""The standard Atari preprocessing, as one layer that drives the emulator directly."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from batchenv.errors import UsageError, whole_number
from batchenv.interop.atari_job import BEFORE, LAST
from batchenv.interop.atari_screen import screens_of
from batchenv.system.extras import require
from batchenv.system.import_paths import find_func

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "Atari preprocessing")

_STEPS_A_TAPE = 12
_LOADED_WITH = ("_game", "_game_mode", "_game_difficulty")


@dataclasses.dataclass(frozen=True)
class Options:
    noop_max: int = 30
    frame_skip: int = 4
    screen_size: int = 84
    grayscale: bool = True
    stack: int = 4
    episodic_life: bool = False
    fire_reset: bool = False

    @classmethod
    def read(cls, given: Any) -> Options:
        names = [field.name for field in dataclasses.fields(cls)]
        given = {} if given is True else given
        if not isinstance(given, dict) or not set(given) <= set(names):
            raise UsageError(f"atari must be True, or a dict with some of {names}; got {given!r}")
        options = cls(**given)
        for name, least in (("noop_max", 0), ("frame_skip", 1), ("screen_size", 1), ("stack", 1)):
            whole_number(f"atari[{name!r}]", getattr(options, name), least, 16384)
        for name in ("grayscale", "episodic_life", "fire_reset"):
            if getattr(options, name) not in (True, False):
                raise UsageError(f"atari[{name!r}] must be True or False; got {given[name]!r}")
        return options


def make_game(spec: Any, first_seed: int | None, env_kwargs: dict[str, Any]) -> Any:
    """The env of an ale-py ``spec``, preprocessed if ``env_kwargs`` has ``atari``."""
    given = env_kwargs.pop("atari", False)
    if given in (False, None):
        return _make_seeded(spec, first_seed, env_kwargs)
    options = Options.read(given)
    _expect_nothing_dropped(spec, env_kwargs)
    kwargs = {**env_kwargs, "frameskip": 1}
    limit = kwargs.pop("max_episode_steps", None)  # of whole steps, not of frames
    env = Preprocessed(_make_seeded(spec, first_seed, kwargs).unwrapped, options)
    return env if limit is None else gymnasium.wrappers.TimeLimit(env, limit)


def _expect_nothing_dropped(spec: Any, env_kwargs: dict[str, Any]) -> None:
    """The preprocessing takes the bare emulator, and leaves out what is around it."""
    arguments = {**spec.kwargs, "frameskip": 1, **env_kwargs}
    for name, usual in (("frameskip", 1), ("continuous", False), ("obs_type", "rgb")):
        if arguments.get(name, usual) != usual:
            raise UsageError(f"atari= replaces {name}; see its frame_skip and grayscale options")
    if arguments.get("sound_obs"):
        raise UsageError("atari= observes only the screen; drop it, or drop sound_obs")
    if spec.additional_wrappers:
        names = ", ".join(wrapper.name for wrapper in spec.additional_wrappers)
        raise UsageError(
            f"{spec.id} is registered with wrappers that atari= would leave out ({names}); use the "
            "game's own id, and give them as wrappers="
        )
    if spec.max_episode_steps is not None and "max_episode_steps" not in env_kwargs:
        raise UsageError(
            f"{spec.id} is registered with max_episode_steps={spec.max_episode_steps}, and atari= "
            "changes what a step is; give max_episode_steps yourself, in preprocessed steps"
        )


def _make_seeded(spec: Any, seed: int | None, kwargs: dict[str, Any]) -> Any:
    """``gymnasium.make``, for a game whose first reset will probably have ``seed``.

    ale-py, from 0.10 to 0.12, loads the ROM as it makes a game, and again at a seeded reset. That
    takes most of the start-up. Here the first load has the seed, and so can stand for the second.
    """
    kind: Any = find_func(spec.entry_point)
    if seed is None or not hasattr(kind, "seed_game"):
        return gymnasium.make(spec, **kwargs)

    def create(**arguments: Any) -> Any:
        game = kind.__new__(kind)
        game.seed_game = functools.partial(kind.seed_game, game, seed)
        game.__init__(**arguments)
        del game.seed_game
        first_reset = functools.partial(_first_reset, game, seed, dict(vars(game)))
        game.reset = functools.update_wrapper(
            first_reset, game.reset
        )  # Gymnasium reads its signature
        return game

    create.metadata = kind.metadata  # type: ignore[attr-defined]
    env: Any = gymnasium.make(dataclasses.replace(spec, entry_point=create), **kwargs)
    env.unwrapped.spec.entry_point = spec.entry_point
    return env


def _first_reset(game: Any, loaded_seed: int, as_made: dict[str, Any], **arguments: Any) -> Any:
    del game.reset
    is_as_made = all(getattr(game, name) is as_made[name] for name in _LOADED_WITH)
    if arguments.get("seed") != loaded_seed or not is_as_made:
        return game.reset(**arguments)
    game.load_game = lambda: None
    try:
        return game.reset(**arguments)
    finally:
        del game.load_game


class Preprocessed(gymnasium.Wrapper):  # type: ignore[type-arg]
    """Gives the bits of Gymnasium's ``AtariPreprocessing`` under ``FrameStackObservation``, but
    makes no colour frame or info for the frames that are skipped."""

    def __init__(self, game: Any, options: Options) -> None:
        super().__init__(game)
        self._game, self._ale, self._options = game, game.ale, options
        self._actions = game._action_set
        self._frameskip = options.frame_skip  # by which videos and the player find its pace
        self._fires = options.fire_reset and game.get_action_meanings()[1] == "FIRE"
        colours = () if options.grayscale else (3,)
        side = options.screen_size
        self._screens = screens_of(game.ale, side, options.grayscale)
        # Each observation is a window on a tape of frames, which spares shifting the stack.
        self._tape = np.zeros((options.stack + _STEPS_A_TAPE, side, side, *colours), np.uint8)
        self._stack = self._tape[: options.stack]
        self._start = 0
        self.observation_space = gymnasium.spaces.Box(0, 255, self._stack.shape, np.uint8)
        self._lives, self._goes_on = 0, False
        if options.episodic_life:
            self.was_real_done = True  # under the name that Stable-Baselines3's wrapper has

    def play(self, action: int) -> tuple[float, bool, bool]:
        """Repeat an action, and return the reward and the game's own two flags."""
        ale, move, reward = self._ale, self._actions[action], 0.0
        for frames_left in range(self._options.frame_skip - 1, -1, -1):
            reward += ale.act(move, 1.0)
            if ale.game_over():
                return reward, ale.game_over(with_truncation=False), ale.game_truncated()
            if frames_left < 2:
                self._screens.read(BEFORE if frames_left else LAST)
        return reward, False, False

    def _change_tape(self) -> None:
        """A new one, since the observations on the old one may still be in use."""
        self._tape = np.empty_like(self._tape)
        self._tape[: len(self._stack)] = self._stack
        self._stack = self._tape[: len(self._stack)]
        self._start = 0

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward, terminated, truncated = self.play(action)
        if self._start == _STEPS_A_TAPE:
            self._change_tape()
        self._start += 1
        self._stack = self._tape[self._start : self._start + len(self._stack)]
        self._screens.draw(self._stack[-1])
        info = self._game._get_info()
        lost_a_life = self._options.episodic_life and 0 < info["lives"] < self._lives
        self._lives, self._goes_on = info["lives"], lost_a_life and not (terminated or truncated)
        if self._options.episodic_life:
            self.was_real_done = not self._goes_on
        return self._stack, reward, terminated or lost_a_life, truncated, info

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        goes_on, self._goes_on = self._goes_on and seed is None, False
        info = {} if goes_on else self._new_game(seed, options)
        if self._fires:
            for action in (1, 2):  # some games need both to begin
                if any(self.play(action)[1:]):
                    self._new_game(None, options)
        else:
            self._screens.read(LAST)
            self._screens.forget_before()
        self._change_tape()
        self._screens.draw(self._stack[-1])
        self._stack[:-1] = self._stack[-1]
        self._lives = self._ale.lives()
        return self._stack, {**info, **self._game._get_info()}

    def _new_game(self, seed: int | None, options: dict[str, Any] | None) -> dict[str, Any]:
        _, info = self._game.reset(seed=seed, options=options)
        most = self._options.noop_max
        for _ in range(self._game.np_random.integers(1, most + 1) if most else 0):
            self._ale.act(self._actions[0], 1.0)
            if self._ale.game_over():
                _, info = self._game.reset(seed=seed, options=options)
        return info  # type: ignore[no-any-return]
