"""The directory of one viewer's connection."""

from __future__ import annotations

import contextlib
from pathlib import Path

from batchenv.remote.demo.fbs import FbsWriter
from batchenv.remote.demo.rewards_file import RewardsWriter
from batchenv.system.files import replace_file, writing

SERVER, CLIENT, REWARDS, ENV_ID = "server.fbs", "client.fbs", "rewards.demo", "env_id.txt"


class Session:
    def __init__(self, directory: Path, has_password: bool) -> None:
        self.directory = directory
        with writing(directory):
            directory.mkdir()
        with contextlib.ExitStack() as files:
            self.server = files.enter_context(contextlib.closing(FbsWriter(directory / SERVER)))
            client = FbsWriter(directory / CLIENT, authenticated=has_password)
            self.client = files.enter_context(contextlib.closing(client))
            self.rewards = files.enter_context(
                contextlib.closing(RewardsWriter(directory / REWARDS))
            )
            self._env_id: str | None = None
            self.name_env("")
            self.close = files.pop_all().close

    def name_env(self, env_id: str) -> None:
        if env_id != self._env_id:
            self._env_id = env_id
            replace_file(self.directory / ENV_ID, env_id.encode(errors="replace"))
