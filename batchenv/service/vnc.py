"""From an env's id to a remote that serves it over VNC."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from batchenv.core.calls import ask
from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.errors import UsageError
from batchenv.interactive.defaults import default_keys
from batchenv.interactive.desktop import key_of
from batchenv.interactive.key_file import load_keys
from batchenv.interactive.keymaps import idle_action
from batchenv.pictures.camera import Camera
from batchenv.registry.ids import is_remote, known_ids, render_mode_of
from batchenv.registry.make import make
from batchenv.remote.address import DEFAULT_PASSWORD, expect_safe
from batchenv.remote.keysyms import keysym
from batchenv.remote.server.controller import MAX_FPS
from batchenv.remote.server.hosted_env import Game, HostedEnv, Mode
from batchenv.remote.server.remote import Remote
from batchenv.system.sockets import listen

_UNIVERSE_ID = re.compile(r"gym-core\.(.+?)(LowD)?(Sync)?(-v\d+)")
_STICK = {"UP": "up", "DOWN": "down", "LEFT": "left", "RIGHT": "right", "FIRE": "z"}


def _stem(id: str) -> str:
    return id.removeprefix("ALE/").rpartition("-v")[0]


def _plain_id(id: str) -> str:
    """The id of ours that one of Universe's, such as ``gym-core.PongSync-v3``, stands for."""
    if not (match := _UNIVERSE_ID.fullmatch(id)):
        return id
    alike = [known for known in known_ids() if _stem(known) == match[1]]
    same_version = match[1] + match[4]
    if same_version in alike or not alike:
        return same_version
    return max(alike, key=lambda known: (known.startswith("ALE/"), known))


def _actions(env: Env, id: str, key_file: Any) -> Callable[[list[int]], Any]:
    meanings = list(ask(env, "get_action_meanings") or ())
    if key_file is None and "NOOP" in meanings:  # Atari, as Universe has it

        def joystick(held: list[int]) -> Any:
            held = [keysym("z") if code == keysym("space") else code for code in held]
            meaning = "".join(word for word, key in _STICK.items() if keysym(key) in held)
            return [meanings.index(meaning) if meaning in meanings else 0]

        return joystick
    if key_file is None and _stem(id).endswith("CartPole"):
        return lambda held: [int(keysym("left") not in held)]
    keys = default_keys(env) if key_file is None else load_keys(key_file, env.ac_space)
    idle = Layout(env.ac_space, "action").build(idle_action(env.ac_space))

    def mapped(held: list[int]) -> Any:
        ac = keys([name for name in map(key_of, held) if name])
        return idle if ac is None else ac

    return mapped


def _game(
    id: str, shows: bool, key_file: Any, kwargs: dict[str, Any], undo: contextlib.ExitStack
) -> Game:
    if is_remote(id):
        raise UsageError("that is a remote already; give the id of an env")
    mode = render_mode_of(id) if shows else None
    env = undo.enter_context(make(id, 1, None, 0, **{"render_mode": mode, **kwargs}))
    if not shows:
        return Game(env, None, _actions(env, id, key_file))
    camera = Camera(env, or_text=True)
    return Game(env, lambda: camera.pictures([0])[0], _actions(env, id, key_file))


def serve_env(
    id: str,
    password: str = DEFAULT_PASSWORD,
    host: str = "127.0.0.1",
    vnc_port: int = 0,
    rewarder_port: int = 0,
    *,
    others: Sequence[str] = (),
    synchronous: bool = False,
    low_dimensional: bool = False,
    fps: float = MAX_FPS,
    idle_timeout: float | None = None,
    key_file: str | os.PathLike[str] | None = None,
    **env_kwargs: Any,
) -> Remote:
    """A client may switch to ``others``, and choose the mode by Universe's ids. It can name no
    other env, since making one can import a module."""
    expect_safe(host, password)
    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(listen(host, vnc_port, "viewers"))
        games: dict[str, Game] = {}
        for name in (id, *others):
            match = _UNIVERSE_ID.fullmatch(name)
            shows = not (low_dimensional or (match and match[2]))
            games[_plain_id(name)] = _game(_plain_id(name), shows, key_file, env_kwargs, undo)

        def find(name: str) -> Mode | None:
            if name in games:
                return Mode(games[name], synchronous, low_dimensional)
            if match := _UNIVERSE_ID.fullmatch(name):
                is_low = low_dimensional or bool(match[2])
                for known, game in games.items():
                    if _stem(known) == match[1] and (is_low or game.picture):
                        return Mode(game, synchronous or bool(match[3]), is_low)
            return None

        remote = Remote(
            lambda io: HostedEnv(io, listener, password, id, list(games.values()), find),
            *(host, password, rewarder_port, fps, idle_timeout),
        )
        undo.pop_all()
        return remote
