"""What an id names: its kind, and what can be known of its env without making it."""

from __future__ import annotations

import contextlib
import difflib
import functools
import re
from collections.abc import Callable
from typing import Any

from batchenv.core.env import Env
from batchenv.envs import games, procgen
from batchenv.envs.native.blueprint import can_render
from batchenv.errors import MissingExtraError, UsageError
from batchenv.interop import gym_ids, pettingzoo_ids
from batchenv.pool.registrations import portable
from batchenv.remote.computer import miniwob
from batchenv.system.extras import require
from batchenv.system.import_paths import find_func
from batchenv.twins.table import has_twin

NATIVE, PROCGEN, ENVPOOL = "native/", "procgen/", "envpool/"
MINIWOB, COMPUTER, PETTINGZOO = "miniwob/", "computer/", "pettingzoo/"


def is_remote(id: object) -> bool:
    """Whether it is meant for an address, be it a mistaken one."""
    return isinstance(id, str) and re.search(r":/|\?|:\d+(\+\d+)?(,|$)", id) is not None


def is_computer(id: str) -> bool:
    """With a version, an id of MiniWoB++ is that of its own Gymnasium env."""
    is_ours = id.startswith(MINIWOB) and re.search(r"-v\d+$", id) is None
    return is_ours or (id.startswith(COMPUTER) and ":" in id)


def agents_of(id: str, kwargs: dict[str, Any] | None = None) -> int:
    """Return how many rows one game has, if it is made with these arguments."""
    if id.startswith(PETTINGZOO):
        return pettingzoo_ids.count_agents(_pettingzoo_name(id), kwargs or {})
    count = getattr(native_class(id), "agents", 1) if id.startswith(NATIVE) else 1
    return count if isinstance(count, int) and count > 0 else 1


def render_mode_of(id: str) -> str | None:
    """The best way in which the env can be shown: as pixels, as text, or not at all."""
    if is_gymnasium(id):
        return gym_ids.best_render_mode(gym_ids.find_spec(id))
    if is_computer(id) or id.startswith(PETTINGZOO):
        return None
    has_frames = is_remote(id) or id.startswith((PROCGEN, ENVPOOL)) or can_render(native_class(id))
    return "rgb_array" if has_frames else None


def is_gymnasium(id: str) -> bool:
    is_a_batch = id.startswith((NATIVE, PROCGEN, ENVPOOL, PETTINGZOO))
    return not is_a_batch and not (is_remote(id) or is_computer(id))


def _pettingzoo_name(id: str) -> str:
    require("pettingzoo", f"making {id}")
    if id.removeprefix(PETTINGZOO) not in pettingzoo_ids.game_names():
        raise unknown_id(id)
    return id.removeprefix(PETTINGZOO)


def native_class(id: str) -> Callable[..., Env]:
    name = id.removeprefix(NATIVE)
    if name in games.CLASSES:
        return find_func(f"batchenv.envs.games.{games.CLASSES[name]}")
    if ":" not in name:
        raise unknown_id(id)
    try:
        found = find_func(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import the module that {id!r} names: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise UsageError(f"{name} must be a subclass of batchenv.native.NativeEnv")
    return found


def known_ids() -> list[str]:
    """The ids of our own envs, and of those whose packages are installed."""
    ids = [NATIVE + name for name in games.CLASSES]
    ids += [PROCGEN + name for name in procgen.GAMES if procgen.is_installed()]
    ids += [PETTINGZOO + name for name in pettingzoo_ids.game_names()]
    ids += [MINIWOB + name for name in miniwob.tasks()]
    with contextlib.suppress(MissingExtraError):
        ids += gym_ids.registered_ids()
    return list(dict.fromkeys(ids))


def gym_maker(id: str) -> Callable[..., Any]:
    """A function that makes one Gymnasium env of ``id``, in any process."""
    return functools.partial(gym_ids.make_gym_env, portable(spec_of(id)))


def spec_of(id: str) -> Any:
    spec = gym_ids.find_spec(id)
    if spec is None:
        raise unknown_id(id)
    return spec


def can_accelerate(id: str) -> bool:
    """Whether it has a twin, at least for its usual arguments."""
    return is_gymnasium(id) and has_twin(spec_of(id))


def unknown_id(id: str) -> UsageError:
    known = [*known_ids(), *(PROCGEN + name for name in procgen.GAMES)]
    known = sorted(dict.fromkeys(known), key=lambda name: is_gymnasium(name) != is_gymnasium(id))
    return UsageError(f"no env has the id {id!r}.{_suggest(id, known)}")


def _suggest(id: str, known: list[str]) -> str:
    def stem(name: str) -> str:
        return name.rpartition("/")[2].rpartition(":")[2].partition("-v")[0].lower()

    near = difflib.get_close_matches(stem(id), sorted({stem(name) for name in known}), 3, 0.7)
    matches = [name for match in near for name in known if stem(name) == match]
    if ":" in id and "-v" not in id and is_gymnasium(id):
        matches.insert(0, NATIVE + id)
    if matches:
        return f" Did you mean {', '.join(matches[:5])}?"
    return (
        " See `batchenv list`. If a package registers it, import that first, or write "
        "'package:Id-v0'"
    )
