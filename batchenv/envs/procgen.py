"""The games in the ``procgen`` wheel's C library, run without that package's Python or gym3."""

from __future__ import annotations

import importlib.util
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.core.concat import ConcatEnv
from batchenv.core.env import Ending, Env
from batchenv.core.saved import Saveable
from batchenv.core.seeds import Seed, row_seeds
from batchenv.envs.libenv.env import CEnv
from batchenv.errors import MissingExtraError, NoMethodError, UsageError, whole_number
from batchenv.types import Discrete, TensorType

GAMES = (
    "bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot",
    "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot",
)  # fmt: skip

# The library ends the process over an option that it does not like, so all are checked here.
_MODES = {
    "easy": (0, GAMES),
    "hard": (1, GAMES),
    "extreme": (2, ("chaser", "dodgeball", "leaper", "starpilot")),
    "memory": (10, ("caveflyer", "dodgeball", "heist", "jumper", "maze", "miner")),
}
_DEFAULTS = {
    "num_levels": 0,
    "start_level": 0,
    "center_agent": True,
    "paint_vel_info": False,
    "restrict_themes": False,
    "use_backgrounds": True,
    "use_generated_assets": False,
    "use_monochrome_assets": False,
    "use_sequential_levels": False,
}
# The keys of each action. The letters are what the games use for firing and the like.
_KEYS = [
    *([*x, *y] for x in (["LEFT"], [], ["RIGHT"]) for y in (["DOWN"], [], ["UP"])),
    *([letter] for letter in "DAWSQE"),
]
_ACTIONS = len(_KEYS)
_STATE_BYTES = 1 << 20
_STATE_FUNCTIONS = [
    "int get_state(libenv_env *, int, char *, int);",
    "void set_state(libenv_env *, int, char *, int);",
]


def is_installed() -> bool:
    return importlib.util.find_spec("procgen") is not None


def make_procgen(
    game: str,
    num: int,
    seed: Seed,
    render_mode: str | None = None,
    distribution_mode: str = "hard",
    **settings: Any,
) -> Env:
    """Each row is a library instance of its own, so that it depends on its own seed alone."""
    spec = importlib.util.find_spec("procgen")
    if spec is None or spec.origin is None:
        raise MissingExtraError(
            f"procgen/{game} needs procgen: run `pip install --no-deps procgen`. Its wheels stop "
            "at Python 3.10; for newer ones, see docs/libenv.md"
        )
    allowed = [mode for mode, (_, games) in _MODES.items() if game in games]
    if distribution_mode not in allowed:
        raise UsageError(
            f"{game}'s distribution_mode must be in {allowed}; got {distribution_mode!r}"
        )
    if render_mode not in (None, "rgb_array"):
        raise UsageError(f"render_mode must be 'rgb_array' or None; got {render_mode!r}")
    data = Path(spec.origin).parent / "data"
    options = {
        **_checked(settings),
        "env_name": game,
        "distribution_mode": _MODES[distribution_mode][0],
        "num_actions": _ACTIONS,
        "num_threads": 0,
        "render_human": render_mode is not None,
        "resource_root": f"{data / 'assets'}/",
    }
    return ConcatEnv(_Game(data / "prebuilt", options, s) for s in row_seeds(seed, num))


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    options = dict(_DEFAULTS)
    for name, value in settings.items():
        if name not in _DEFAULTS:
            raise UsageError(
                f"procgen has no option {name!r}; it has distribution_mode, {', '.join(_DEFAULTS)}"
            )
        options[name] = (
            bool(value) if isinstance(_DEFAULTS[name], bool) else whole_number(name, value, 0)
        )
    if options["start_level"] + options["num_levels"] >= 2**31:
        raise UsageError("start_level + num_levels must be below 2**31")
    return options


class _Game(Saveable, Env, row_state="_was_cut"):
    _can_be_copied = False

    def __init__(self, lib_dir: Path, options: dict[str, Any], seed: int | None) -> None:
        self._lib_dir, self._options = lib_dir, options
        self._open(seed)
        self._was_cut = np.zeros(1, bool)
        super().__init__(self._game.ob_space, TensorType(Discrete(_ACTIONS, "int32"), ()), 1)

    def _open(self, seed: int | None) -> None:
        seed = secrets.randbits(32) if seed is None else seed
        signed = (seed + 2**31) % 2**32 - 2**31
        options = {**self._options, "rand_seed": signed}
        self._game = CEnv(1, self._lib_dir, c_func_defs=_STATE_FUNCTIONS, options=options)

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        rew, ob, first = self._game.observe()
        if self._was_cut[0]:
            rew[:] = 0
        return rew, ob, first

    def act(self, ac: Any) -> None:
        self._game.act({"action": ac})
        self._was_cut[0] = False

    def ending(self) -> Ending:
        return Ending(self._was_cut.copy(), None)

    def get_info(self) -> list[dict[str, Any]]:
        return self._game.get_info()

    def restart(self, seeds: Sequence[int | None], mask: Sequence[bool]) -> list[None]:
        if mask[0]:
            if seeds[0] is None:
                self._game._ac["action"][:] = -1  # the library's own way to end a level
                self._game.call_c_func("libenv_act")
            else:
                self._game.close()
                self._open(seeds[0])
            self._was_cut[0] = True
        return [None]

    def get_keys_to_action(self) -> list[dict[tuple[str, ...], int]]:
        return [{tuple(keys): action for action, keys in enumerate(_KEYS)}]

    def get_action_meanings(self) -> list[list[str]]:
        moves = ["move" if len(keys) < 2 else "move aslant" for keys in _KEYS[:9]]
        return [[*moves, *["special"] * 6]]

    def get_state(self) -> list[bytes]:
        if self._options["use_generated_assets"]:
            raise NoMethodError("procgen cannot save its state with use_generated_assets")
        buffer = self._game._ffi.new("char[]", _STATE_BYTES)
        size = self._game.call_c_func("get_state", 0, buffer, _STATE_BYTES)
        return [bytes(self._game._ffi.buffer(buffer, size))]

    def set_state(self, states: Sequence[bytes]) -> list[None]:
        """The library ends the process over bytes that are not from this game's ``get_state``."""
        if (
            not isinstance(states[0], bytes)
            or self._options["env_name"].encode() not in states[0][:64]
        ):
            raise UsageError("a state must come from get_state, of the same game", [0])
        self._game.call_c_func("set_state", 0, states[0], len(states[0]))
        self._was_cut[0] = False
        return [None]

    def _state_kind(self) -> str:
        return "procgen"

    def _state_settings(self) -> dict[str, Any]:
        unseen = ("resource_root", "render_human", "render_mode")
        return {key: value for key, value in self._options.items() if key not in unseen}

    def _release(self) -> None:
        self._game.close()
