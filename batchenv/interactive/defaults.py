"""The keys and the pace that suit an env, when the player gives none."""

from __future__ import annotations

import functools
from typing import Any

from batchenv.core.calls import ask, own_rate
from batchenv.core.env import Env
from batchenv.core.layout import Layout, plain_form
from batchenv.core.wrapper import unwrap
from batchenv.errors import NoMethodError, SpaceError
from batchenv.interactive.desktop import ComputerControls, DesktopControls
from batchenv.interactive.keymaps import Chords, Elements, FunctionKeyMap, KeyMap
from batchenv.types import DictType, Discrete

DEFAULT_TPS = 15.0
_HUMAN_TPS = {"CartPole": 7.0, "LunarLander": 25.0, "Hopper": 30.0, "Walker2d": 30.0}

# Gymnasium envs that name no keys themselves, by the start of their ids: each action's key and
# meaning, in order. An empty key is for no key.
_KNOWN = {
    ("CartPole",): "LEFT:left RIGHT:right",
    ("Acrobot", "MountainCar-"): "LEFT:left :rest RIGHT:right",
    ("FrozenLake",): "LEFT:left DOWN:down RIGHT:right UP:up",
    ("CliffWalking",): "UP:up RIGHT:right DOWN:down LEFT:left",
    ("Taxi",): "DOWN:south UP:north RIGHT:east LEFT:west SPACE:pick_up ENTER:drop_off",
    ("Blackjack",): "S:stick H:hit",
    ("LunarLander-",): ":rest LEFT:left_engine UP:main_engine RIGHT:right_engine",
    ("MiniGrid-", "BabyAI-"): (
        "LEFT:turn_left RIGHT:turn_right UP:forward PAGE_UP:pick_up "
        "PAGE_DOWN:drop SPACE:toggle ENTER:done"
    ),
}
_TURN_BASED = ("gymnasium.envs.toy_text", "gym.envs.toy_text", "minigrid")
_STICK = {"UP": "UP", "DOWN": "DOWN", "LEFT": "LEFT", "RIGHT": "RIGHT", "FIRE": "SPACE"}
_WASD = {"UP": "W", "DOWN": "S", "LEFT": "A", "RIGHT": "D", "FIRE": "SPACE"}


def default_keys(env: Env) -> KeyMap:
    """The env's own ``keys_to_act``, as in gym3; or else the best map that can be found for it."""
    try:
        env.callmethod("keys_to_act", [[]])
    except (NoMethodError, AttributeError):
        pass
    else:
        return FunctionKeyMap(lambda keys: env.callmethod("keys_to_act", [keys])[0])
    if plain_form(env.ac_space) is not None:
        return ComputerControls(ask(env, "get_size"))
    if (codes := ask(env, "get_keysyms")) is not None and isinstance(env.ac_space, DictType):
        return DesktopControls(env.ac_space, codes)
    meanings = ask(env, "get_action_meanings") or []
    labels = {action: str(meaning).lower() for action, meaning in enumerate(meanings)}
    known = _known_table(env)
    for table, names in [
        (_joystick(meanings), labels),
        known,
        (ask(env, "get_keys_to_action"), labels),
    ]:
        try:
            if table and (chords := Chords(env.ac_space, table, names)).help:
                return chords
        except SpaceError:
            pass  # a wrapper has changed the actions
    return Elements(env.ac_space)


def _joystick(meanings: list[Any]) -> dict[tuple[str, ...], int]:
    """Atari's meanings, such as ``UPLEFTFIRE``, on the arrows and on WASD."""
    table: dict[tuple[str, ...], int] = {}
    for keys in (_STICK, _WASD):
        for action, meaning in enumerate(map(str, meanings)):
            words = [word for word in keys if word in meaning]
            if sum(map(len, words)) != len(meaning) and meaning != "NOOP":
                return {}
            table[tuple(keys[word] for word in words)] = action
    return table


def _known_table(env: Env) -> tuple[dict[tuple[str, ...], int], dict[int, str]]:
    id = getattr(ask(env, "spec"), "id", "")
    entry = next((text for starts, text in _KNOWN.items() if id.startswith(starts)), "")
    pairs = list(enumerate(item.split(":") for item in entry.split()))
    pairs = pairs[: getattr(getattr(env.ac_space, "eltype", None), "n", 0)] if pairs else []
    table: dict[tuple[str, ...], int] = {
        (key,) if key else (): action for action, (key, _) in pairs
    }
    return table, {action: meaning.replace("_", " ") for action, (_, meaning) in pairs}


def default_tps(env: Env) -> float:
    return float(own_rate(functools.partial(ask, env)) or DEFAULT_TPS)


def human_tps(env: Env) -> float:
    """The env's own pace, unless that is too fast for a person to win at."""
    origin = unwrap(env)._stack_traits.origin
    id = origin.id.removeprefix("native/") if origin else getattr(ask(env, "spec"), "id", "")
    return next((x for start, x in _HUMAN_TPS.items() if id.startswith(start)), default_tps(env))


def is_turn_based(env: Env) -> bool:
    """Whether the env waits for its player: it is one of the known ones, or has only text or a
    few integers to observe."""
    if plain_form(env.ac_space) is not None:  # a computer
        return True
    entry_point = str(getattr(ask(env, "spec"), "entry_point", ""))
    leaves = Layout(env.ob_space, "ob").leaves
    is_tabular = all(
        leaf.is_object
        or (isinstance(getattr(leaf.space, "eltype", None), Discrete) and not leaf.shape)
        for leaf in leaves
    )
    return entry_point.startswith(_TURN_BASED) or is_tabular or ask(env, "render_mode") == "ansi"
