"""A batch on another machine's ``batchenv serve``."""

from __future__ import annotations

import contextlib
import json
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.core.calls import expect_per_row
from batchenv.core.env import Ending, Env
from batchenv.core.info import with_frames
from batchenv.core.layout import ActionCheck, Layout
from batchenv.core.progress import Progress
from batchenv.core.saved import Saveable
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.snapshot import snapshot
from batchenv.core.traits import Traits
from batchenv.errors import (
    BatchEnvError,
    EnvError,
    ProtocolError,
    RemoteError,
    SpaceError,
    UsageError,
    row_count,
)
from batchenv.recorders.space_text import load_space
from batchenv.service.http import binary
from batchenv.system.http_link import HttpLink
from batchenv.system.web_guard import TOKEN_VARIABLE

_CLOSE_SECONDS = 5.0


class HttpEnv(Saveable, Env, changes=()):
    """``num`` rows of ``env_id`` on the server at ``url``, with the results of ``batchenv.make``.

    Args:
        render_mode: ``"rgb_array"`` fetches ``info["rgb"]`` when it is read.
        token: The server's; by default ``$BATCHENV_TOKEN``.
        timeout: The seconds that a request may take.
        env_kwargs: Those that the server allows, such as ``max_episode_steps``.
    """

    _is_opaque = True

    _stack_traits = Traits(counts_moves=True)

    def __init__(
        self,
        url: str,
        env_id: str,
        num: int = 1,
        seed: Seed = None,
        render_mode: str | None = None,
        *,
        token: str | None = None,
        timeout: float | None = 150.0,
        **env_kwargs: Any,
    ) -> None:
        num = row_count(num)
        self.env_id = env_id
        self._link, self.render_mode = HttpLink(url, timeout), render_mode
        self._headers = {"Content-Type": binary.MEDIA_TYPE, "Accept": binary.MEDIA_TYPE}
        if token := token or os.environ.get(TOKEN_VARIABLE):
            self._headers["Authorization"] = f"Bearer {token}"
        self._path = "/v1/envs/"
        self._wants_infos = False
        self._stack_progress = Progress()
        with contextlib.ExitStack() as undo:
            undo.callback(self._link.close)
            wanted = {
                "env_id": env_id,
                "num": num,
                "seed": row_seeds(seed, num),
                "kwargs": env_kwargs,
            }
            self.instance_id = str(self._ask("", wanted).get("instance_id"))
            self._path += f"{self.instance_id}/"
            self._leave = weakref.finalize(
                self, _leave, url, self._path, self._headers, os.getpid()
            )
            undo.callback(self._leave)
            spaces = self._ask("spaces/")
            super().__init__(load_space(spaces["ob_space"]), load_space(spaces["ac_space"]), num)
            self._layout = Layout(self.ob_space, "observation")
            self._check = ActionCheck(self.ac_space, num)
            self._state = self._ask("observe/")
            self._knows_last_ob = self._state.get("last_observation") is not None
            undo.pop_all()

    def _ask(self, route: str, body: Any = None) -> dict[str, Any]:
        method, data = ("GET", None) if body is None else ("POST", binary.pack(body))
        status, reply = self._link.request(method, self._path + route, data, self._headers)
        try:
            if status == 200 and isinstance(found := binary.unpack(reply), dict):
                return found
            error = json.loads(reply)
            message = str(error["message"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ProtocolError(
                f"{self._link} is not a batchenv server: it returned status {status}"
            ) from None
        if status == 400 and "rows" in error:
            refusal = SpaceError(
                message.partition(": ")[2] if error["rows"] else message, error["rows"]
            )
            raise refusal
        kind = {400: UsageError, 413: UsageError, 500: EnvError}.get(status, RemoteError)
        raise kind(f"{self._link}: {message}")

    def _move(self, route: str, body: dict[str, Any]) -> None:
        progress = self._stack_progress
        was_whole = progress.is_whole
        progress.is_whole = False  # until it is known where the rows have got to
        try:
            self._state = self._ask(route, {**body, "info": self._wants_infos})
        except UsageError:
            progress.is_whole = was_whole  # a refusal moves nothing
            raise
        progress.moves += 1
        progress.is_whole = True
        self._wants_infos = False

    def _now(self) -> dict[str, Any]:
        self._stack_progress.expect_whole()
        return self._state

    def act(self, ac: Any) -> None:
        self._now()
        self._move("act/", {"action": self._check.layout.build(self._check(ac))})

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        state = self._now()
        return state["reward"].copy(), snapshot(state["observation"]), state["first"].copy()

    def ending(self) -> Ending:
        state, layout = self._now(), self._layout
        if not self._knows_last_ob:
            return Ending(state["truncated"].copy(), None)
        leaves = layout.flatten(snapshot(state["observation"]))
        if state["first"].any():
            for leaf, last in zip(
                leaves, layout.flatten(snapshot(state["last_observation"])), strict=True
            ):
                leaf[state["first"]] = last
        return Ending(state["truncated"].copy(), layout.build(leaves))

    def get_info(self) -> list[dict[str, Any]]:
        state = self._now()
        self._wants_infos = True  # so that the next step's come with it
        if "info" not in state:
            state["info"] = self._ask("observe/?info=true")["info"]
        infos: list[dict[str, Any]] = snapshot(state["info"])
        if self.render_mode != "rgb_array":
            return infos
        return with_frames(infos, self._frame, self._stack_progress)

    def _frame(self, row: int) -> np.ndarray:
        self._stack_progress.expect_whole()
        return self._ask(f"frame/?row={row}")["frame"].copy()  # type: ignore[no-any-return]

    def restart(
        self, seeds: Sequence[int | None], mask: Sequence[bool], options: Sequence[Any] = ()
    ) -> list[None]:
        """What ``batchenv.reset`` calls."""
        expect_per_row([seeds, mask], {}, self.num)
        if any(options):
            raise UsageError("a reset over HTTP takes no options")
        if not all(mask):
            self._now()
        self._move("restart/", {"seed": list(seeds), "mask": list(map(bool, mask))})
        return [None] * self.num

    def _release(self) -> None:
        self._stack_progress.begin_move()  # which ends the lease of every frame
        self._link.close()
        self._leave()


def _leave(url: str, path: str, headers: dict[str, str], pid: int) -> None:
    """A server that does not hear of it closes the instance once it has been idle."""
    if os.getpid() == pid:
        with (
            contextlib.closing(HttpLink(url, _CLOSE_SECONDS)) as link,
            contextlib.suppress(BatchEnvError),
        ):
            link.request("POST", path + "close/", b"", headers)
