"""Steps rows in worker processes."""

from batchenv.pool.env import PoolEnv, SubprocEnv
from batchenv.pool.readiness import ready

__all__ = ["PoolEnv", "SubprocEnv", "ready"]
