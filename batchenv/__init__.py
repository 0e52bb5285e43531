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
    RemoteError,
    SpaceError,
    SubprocError,
    WorkerTimeoutError,
)
from batchenv.factory import call_func
from batchenv.seeds import spawn_seeds

if TYPE_CHECKING:
    from batchenv import interop, libenv, native, profile, remote, testing, types_th, wrappers
    from batchenv.check import check_env
    from batchenv.interactive.player import Interactive
    from batchenv.interactive.viewer import ViewerWrapper
    from batchenv.interop.baselines import FromBaselinesVecEnv, ToBaselinesVecEnv
    from batchenv.interop.from_dm_env import FromDmEnv
    from batchenv.interop.from_gym import FromGymEnv
    from batchenv.interop.from_pettingzoo import FromPettingZooEnv
    from batchenv.interop.from_vector import FromGymnasiumVectorEnv
    from batchenv.interop.gym3 import FromGym3Env
    from batchenv.interop.to_dm_env import ToDmEnv
    from batchenv.interop.to_envpool import ToEnvPool
    from batchenv.interop.to_gym import ToGymEnv
    from batchenv.interop.to_gym3 import ToGym3Env
    from batchenv.interop.to_gymnasium import ToGymnasiumEnv, ToGymnasiumVectorEnv
    from batchenv.interop.to_sb3 import ToSB3VecEnv
    from batchenv.interop.to_torch import TorchWrapper
    from batchenv.interop.vectorize import vectorize_gym
    from batchenv.pool import PoolEnv, SubprocEnv, ready
    from batchenv.pool.cluster.env import RayEnv
    from batchenv.recorders.dashboards.meters import MeterLogger
    from batchenv.recorders.loading import load_trajectories
    from batchenv.recorders.monitor.monitor import EvalVisdomMonitor, Monitor, VisdomMonitor
    from batchenv.recorders.monitor.results import load_results
    from batchenv.recorders.show import show
    from batchenv.recorders.to_minari import export_minari
    from batchenv.recorders.trajectory import TrajectoryRecorderWrapper
    from batchenv.recorders.video import VideoRecorderWrapper
    from batchenv.registry import make
    from batchenv.remote.desktop.env import DesktopEnv
    from batchenv.remote.env import VNCEnv
    from batchenv.service.client import HttpEnv
    from batchenv.service.manager import EnvironmentManager
    from batchenv.wrappers import AsynchronousWrapper, ExtractDictObWrapper, MapOb

__version__ = "0.1.0"

# Imported on first use, which keeps `import batchenv` quick and free of extras.
_LAZY = {
    "AsynchronousWrapper": "wrappers",
    "DesktopEnv": "remote.desktop.env",
    "EnvironmentManager": "service.manager",
    "EvalVisdomMonitor": "recorders.monitor.monitor",
    "ExtractDictObWrapper": "wrappers",
    "FromBaselinesVecEnv": "interop.baselines",
    "FromDmEnv": "interop.from_dm_env",
    "FromGym3Env": "interop.gym3",
    "FromGymEnv": "interop.from_gym",
    "FromGymnasiumVectorEnv": "interop.from_vector",
    "FromPettingZooEnv": "interop.from_pettingzoo",
    "HttpEnv": "service.client",
    "Interactive": "interactive.player",
    "MapOb": "wrappers",
    "MeterLogger": "recorders.dashboards.meters",
    "Monitor": "recorders.monitor.monitor",
    "PoolEnv": "pool",
    "RayEnv": "pool.cluster.env",
    "SubprocEnv": "pool",
    "ToBaselinesVecEnv": "interop.baselines",
    "ToDmEnv": "interop.to_dm_env",
    "ToEnvPool": "interop.to_envpool",
    "ToGym3Env": "interop.to_gym3",
    "ToGymEnv": "interop.to_gym",
    "ToGymnasiumEnv": "interop.to_gymnasium",
    "ToGymnasiumVectorEnv": "interop.to_gymnasium",
    "ToSB3VecEnv": "interop.to_sb3",
    "TorchWrapper": "interop.to_torch",
    "TrajectoryRecorderWrapper": "recorders.trajectory",
    "VNCEnv": "remote.env",
    "VideoRecorderWrapper": "recorders.video",
    "ViewerWrapper": "interactive.viewer",
    "VisdomMonitor": "recorders.monitor.monitor",
    "check_env": "check",
    "export_minari": "recorders.to_minari",
    "load_results": "recorders.monitor.results",
    "load_trajectories": "recorders.loading",
    "make": "registry",
    "ready": "pool",
    "show": "recorders.show",
    "vectorize_gym": "interop.vectorize",
}
_LAZY_MODULES = (
    "profile",
    "remote",
    "interop",
    "types_th",
    "wrappers",
    "libenv",
    "native",
    "testing",
)

__all__ = [
    "AsynchronousWrapper",
    "BatchEnvError",
    "ClosedError",
    "ConcatEnv",
    "DesktopEnv",
    "Ending",
    "Env",
    "EnvError",
    "EnvironmentManager",
    "EvalVisdomMonitor",
    "ExtractDictObWrapper",
    "FromBaselinesVecEnv",
    "FromDmEnv",
    "FromGym3Env",
    "FromGymEnv",
    "FromGymnasiumVectorEnv",
    "FromPettingZooEnv",
    "HttpEnv",
    "Interactive",
    "MapOb",
    "MeterLogger",
    "Monitor",
    "PoolEnv",
    "RayEnv",
    "RecordingError",
    "RemoteError",
    "SpaceError",
    "SubprocEnv",
    "SubprocError",
    "ToBaselinesVecEnv",
    "ToDmEnv",
    "ToEnvPool",
    "ToGym3Env",
    "ToGymEnv",
    "ToGymnasiumEnv",
    "ToGymnasiumVectorEnv",
    "ToSB3VecEnv",
    "TorchWrapper",
    "TrajectoryRecorderWrapper",
    "VNCEnv",
    "VideoRecorderWrapper",
    "ViewerWrapper",
    "VisdomMonitor",
    "WorkerTimeoutError",
    "Wrapper",
    "call_func",
    "check_env",
    "export_minari",
    "interop",
    "libenv",
    "load_results",
    "load_trajectories",
    "make",
    "native",
    "profile",
    "ready",
    "remote",
    "reset",
    "show",
    "spawn_seeds",
    "testing",
    "types",
    "types_np",
    "types_th",
    "unwrap",
    "vectorize_gym",
    "wrappers",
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
