"""One small interface that steps a batch of reinforcement-learning environments, fast."""

import importlib
from typing import TYPE_CHECKING, Any

from batchenv import types, types_np
from batchenv.concat import ConcatEnv
from batchenv.env import Ending, Env, Wrapper, reset, unwrap
from batchenv.errors import (
    BatchEnvError,
    ClosedError,
    EnvError,
    RecordingError,
    SpaceError,
    SubprocError,
    WorkerTimeoutError,
)
from batchenv.factory import call_func
from batchenv.seeds import spawn_seeds

if TYPE_CHECKING:
    from batchenv import libenv, native, testing
    from batchenv.interactive.player import Interactive
    from batchenv.interactive.viewer import ViewerWrapper
    from batchenv.interop.from_gym import FromGymEnv
    from batchenv.interop.to_gym import ToGymEnv
    from batchenv.interop.to_gymnasium import ToGymnasiumEnv, ToGymnasiumVectorEnv
    from batchenv.interop.vectorize import vectorize_gym
    from batchenv.pool import PoolEnv, SubprocEnv, ready
    from batchenv.recorders.loading import load_trajectories
    from batchenv.recorders.show import show
    from batchenv.recorders.to_minari import export_minari
    from batchenv.recorders.trajectory import TrajectoryRecorderWrapper
    from batchenv.recorders.video import VideoRecorderWrapper
    from batchenv.registry import make
    from batchenv.wrappers import AsynchronousWrapper, ExtractDictObWrapper, MapOb

__version__ = "0.1.0"

# Imported on first use, which keeps `import batchenv` quick and free of extras.
_LAZY = {
    "AsynchronousWrapper": "wrappers",
    "ExtractDictObWrapper": "wrappers",
    "FromGymEnv": "interop.from_gym",
    "Interactive": "interactive.player",
    "MapOb": "wrappers",
    "PoolEnv": "pool",
    "SubprocEnv": "pool",
    "ToGymEnv": "interop.to_gym",
    "ToGymnasiumEnv": "interop.to_gymnasium",
    "ToGymnasiumVectorEnv": "interop.to_gymnasium",
    "TrajectoryRecorderWrapper": "recorders.trajectory",
    "VideoRecorderWrapper": "recorders.video",
    "ViewerWrapper": "interactive.viewer",
    "export_minari": "recorders.to_minari",
    "load_trajectories": "recorders.loading",
    "make": "registry",
    "ready": "pool",
    "show": "recorders.show",
    "vectorize_gym": "interop.vectorize",
}
_LAZY_MODULES = ("libenv", "native", "testing")

__all__ = [
    "AsynchronousWrapper",
    "BatchEnvError",
    "ClosedError",
    "ConcatEnv",
    "Ending",
    "Env",
    "EnvError",
    "ExtractDictObWrapper",
    "FromGymEnv",
    "Interactive",
    "MapOb",
    "PoolEnv",
    "RecordingError",
    "SpaceError",
    "SubprocEnv",
    "SubprocError",
    "ToGymEnv",
    "ToGymnasiumEnv",
    "ToGymnasiumVectorEnv",
    "TrajectoryRecorderWrapper",
    "VideoRecorderWrapper",
    "ViewerWrapper",
    "WorkerTimeoutError",
    "Wrapper",
    "call_func",
    "export_minari",
    "libenv",
    "load_trajectories",
    "make",
    "native",
    "ready",
    "reset",
    "show",
    "spawn_seeds",
    "testing",
    "types",
    "types_np",
    "unwrap",
    "vectorize_gym",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"batchenv.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'batchenv' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"batchenv.{_LAZY[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
