"""What a recorder knows of where each row's episode came from, which is what a replay needs."""

from __future__ import annotations

import functools
import secrets
from dataclasses import dataclass, field
from typing import Any

from batchenv.core.env import Env
from batchenv.core.per_row import of_row
from batchenv.core.snapshot import snapshot
from batchenv.core.traits import Origin
from batchenv.interop import gym_wrappers
from batchenv.recorders.space_text import dump_space
from batchenv.system.plain_pickle import is_plain


@dataclass
class Track:
    """What is known of one row's current episode, besides its arrays."""

    row: int
    saw_start: bool = True
    # The forced resets since the last step, as (seed, options); None if replay could not get here.
    resets: list[tuple[Any, Any]] | None = field(default_factory=list)
    # Where parameters have been changed since the env was made: those of this episode, and those
    # of each of its resets.
    params: dict[str, Any] | None = None
    reset_params: list[dict[str, Any] | None] = field(default_factory=list)
    state: bytes | None = None  # if `set_state` came before those resets: what it gave this row
    action_dtype: str | None = (
        None  # if its continuous actions were not cast to their space's dtype
    )


class Origins:
    """Works out the ``origin`` of the episodes of some rows."""

    def __init__(self, env: Env, rows: list[int]) -> None:
        self._rows = rows
        # Each row's, once they are changed.
        self.next_params: list[dict[str, Any] | None] | None = None
        self._origin = origin = env._stack_traits.origin
        self._recipes = _recipes(origin, rows)
        self._common: dict[str, Any] = {
            "run": secrets.token_hex(8),
            "ob_space": dump_space(env.ob_space),
            "ac_space": dump_space(env.ac_space),
        }
        if origin is not None and origin.is_accelerated:
            self._common["accelerated"] = True
        if origin is not None and origin.agents > 1:
            self._common["agents"] = origin.agents
        # Some envs and wrappers observe their own frames. A window is no part of a replay.
        if origin is not None and origin.wrappers and origin.render_mode not in (None, "human"):
            self._common["render_mode"] = origin.render_mode

    def usual_origin(self, index: int) -> dict[str, Any]:
        """What the origins of all of a track's episodes have."""
        origin, row = self._origin, self._rows[index]
        return {
            **self._common,
            **self._recipes[index],
            "row": row if origin is None else origin.start + row,
            "seed": None if origin is None else origin.seeds[row - row % origin.agents],
        }

    def history_of(self, track: Track) -> dict[str, Any]:
        """What the origin of its current episode has besides."""
        history: dict[str, Any] = {
            "resets": track.resets,
            **({"state": track.state} if track.state else {}),
        }
        if track.action_dtype is not None:
            history["real_dtype"] = track.action_dtype
        if self.next_params is None:
            return history
        return {
            **history,
            "params": track.params,
            "reset_params": track.reset_params,
            "next_params": self.next_params[track.row],
        }

    def note_reset(self, track: Track, seed: int | None, options: Any) -> None:
        track.saw_start = True
        track.params = self.params_of(track)
        if not is_plain(options):
            track.resets = None
        elif track.resets is not None or seed is not None:
            track.resets = [*(track.resets or ()), (seed, snapshot(options))]
            track.reset_params = [*track.reset_params, track.params][-len(track.resets) :]

    def params_of(self, track: Track) -> dict[str, Any] | None:
        """Those with which the track's next episode begins."""
        return None if self.next_params is None else self.next_params[track.row]


def _recipes(origin: Origin | None, rows: list[int]) -> list[dict[str, Any]]:
    """For each row, what ``make`` needs to make it alone."""
    recipes: list[dict[str, Any]] = [
        {"id": origin and origin.id, "kwargs": each} for each in _kwargs_by_row(origin, rows)
    ]
    describe = functools.cache(lambda *wrappers: list(map(gym_wrappers.describe, wrappers)))
    for row, recipe in zip(rows, recipes, strict=True):
        if origin is not None and origin.row_ids:
            recipe["id"] = origin.row_ids[origin.start + row]
        if origin is not None and origin.wrappers:
            recipe["wrappers"] = describe(*of_row({"": origin.wrappers}, origin.start + row)[""])
    return recipes


def _kwargs_by_row(origin: Origin | None, rows: list[int]) -> list[dict[str, Any] | None]:
    """The arguments that would make each row alone, if they are known and are plain data."""
    if origin is None:
        return [None] * len(rows)
    if is_plain(origin.kwargs):
        return [origin.kwargs] * len(rows)
    each = [of_row(origin.kwargs, origin.start + row) for row in rows]
    return list(each) if is_plain(each) else [None] * len(rows)
