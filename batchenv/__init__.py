"""One small interface that steps a batch of reinforcement-learning environments, fast."""

from typing import TYPE_CHECKING

from batchenv import types as types, types_np as types_np
from batchenv.core.concat import ConcatEnv as ConcatEnv
from batchenv.core.env import Ending as Ending, Env as Env
from batchenv.core.events import Jump as Jump, Reset as Reset, Step as Step
from batchenv.core.per_row import per_row as per_row
from batchenv.core.reset import reset as reset
from batchenv.core.seeds import spawn_seeds as spawn_seeds
from batchenv.core.step_wrapper import StepWrapper as StepWrapper
from batchenv.core.wrapper import Wrapper as Wrapper, unwrap as unwrap
from batchenv.errors import (
    BatchEnvError as BatchEnvError,
    ClosedError as ClosedError,
    EnvError as EnvError,
    RecordingError as RecordingError,
    RemoteError as RemoteError,
    SpaceError as SpaceError,
    SubprocError as SubprocError,
    WorkerTimeoutError as WorkerTimeoutError,
)
from batchenv.system.import_paths import PROVIDERS as _PROVIDERS, call_func as call_func
from batchenv.system.lazy import export as _export

if TYPE_CHECKING:
    from batchenv import (
        computer as computer,
        interop as interop,
        libenv as libenv,
        native as native,
        profile as profile,
        remote as remote,
        testing as testing,
        twins as twins,
        types_th as types_th,
        wrappers as wrappers,
    )
    from batchenv.adapters.jax.to_jax import JaxStep as JaxStep, ToJaxEnv as ToJaxEnv
    from batchenv.adapters.to_baselines import ToBaselinesVecEnv as ToBaselinesVecEnv
    from batchenv.adapters.to_dm_env import ToDmEnv as ToDmEnv
    from batchenv.adapters.to_envpool import ToEnvPool as ToEnvPool
    from batchenv.adapters.to_gym import ToGymEnv as ToGymEnv
    from batchenv.adapters.to_gym3 import ToGym3Env as ToGym3Env
    from batchenv.adapters.to_gymnasium import (
        ToGymnasiumEnv as ToGymnasiumEnv,
        ToGymnasiumVectorEnv as ToGymnasiumVectorEnv,
    )
    from batchenv.adapters.to_sb3 import ToSB3VecEnv as ToSB3VecEnv
    from batchenv.adapters.to_torch import TorchWrapper as TorchWrapper
    from batchenv.checkpoints.state import (
        EnvState as EnvState,
        get_state as get_state,
        load_state as load_state,
        set_state as set_state,
    )
    from batchenv.interactive.player import Interactive as Interactive
    from batchenv.interactive.viewer import ViewerWrapper as ViewerWrapper
    from batchenv.interop.from_baselines import FromBaselinesVecEnv as FromBaselinesVecEnv
    from batchenv.interop.from_dm_env import FromDmEnv as FromDmEnv
    from batchenv.interop.from_gym import FromGymEnv as FromGymEnv
    from batchenv.interop.from_pettingzoo import FromPettingZooEnv as FromPettingZooEnv
    from batchenv.interop.from_vector import FromGymnasiumVectorEnv as FromGymnasiumVectorEnv
    from batchenv.interop.gym3 import FromGym3Env as FromGym3Env
    from batchenv.interop.vector_infos import get_info_arrays as get_info_arrays
    from batchenv.pool.cluster.env import RayEnv as RayEnv
    from batchenv.pool.env import PoolEnv as PoolEnv, SubprocEnv as SubprocEnv
    from batchenv.pool.readiness import ready as ready
    from batchenv.recorders.dashboards.meters import MeterLogger as MeterLogger
    from batchenv.recorders.datasets.dataset import Dataset as Dataset
    from batchenv.recorders.datasets.recorder import (
        DatasetRecorderWrapper as DatasetRecorderWrapper,
    )
    from batchenv.recorders.loading import load_trajectories as load_trajectories
    from batchenv.recorders.monitor.monitor import (
        EvalVisdomMonitor as EvalVisdomMonitor,
        Monitor as Monitor,
        VisdomMonitor as VisdomMonitor,
    )
    from batchenv.recorders.monitor.results import load_results as load_results
    from batchenv.recorders.show import show as show
    from batchenv.recorders.to_minari import export_minari as export_minari
    from batchenv.recorders.trajectory import TrajectoryRecorderWrapper as TrajectoryRecorderWrapper
    from batchenv.recorders.video import VideoRecorderWrapper as VideoRecorderWrapper
    from batchenv.registry.make import make as make
    from batchenv.registry.vectorize import (
        vectorize_gym as vectorize_gym,
        vectorize_pettingzoo as vectorize_pettingzoo,
    )
    from batchenv.remote.computer.env import ComputerEnv as ComputerEnv
    from batchenv.remote.desktop.env import DesktopEnv as DesktopEnv
    from batchenv.remote.env import VNCEnv as VNCEnv
    from batchenv.service.http.client import HttpEnv as HttpEnv
    from batchenv.service.http.manager import EnvironmentManager as EnvironmentManager
    from batchenv.tools.check import check_env as check_env
    from batchenv.tools.evaluation.evaluate import evaluate as evaluate
    from batchenv.tools.evaluation.result import Evaluation as Evaluation
    from batchenv.tools.explain import explain as explain
    from batchenv.wrappers import (
        AsynchronousWrapper as AsynchronousWrapper,
        ExtractDictObWrapper as ExtractDictObWrapper,
        MapOb as MapOb,
    )

__version__ = "0.1.0"

_PROVIDERS["vnc server"] = "batchenv.service.vnc:serve_env"
_PROVIDERS["real state of a twin"] = "batchenv.twins.states:real_state_of"

# Imported on first use, which keeps importing the package quick and free of extras.
_LAZY = {
    "AsynchronousWrapper": "wrappers",
    "ComputerEnv": "remote.computer.env",
    "Dataset": "recorders.datasets.dataset",
    "DatasetRecorderWrapper": "recorders.datasets.recorder",
    "DesktopEnv": "remote.desktop.env",
    "EnvState": "checkpoints.state",
    "EnvironmentManager": "service.http.manager",
    "EvalVisdomMonitor": "recorders.monitor.monitor",
    "Evaluation": "tools.evaluation.result",
    "ExtractDictObWrapper": "wrappers",
    "FromBaselinesVecEnv": "interop.from_baselines",
    "FromDmEnv": "interop.from_dm_env",
    "FromGym3Env": "interop.gym3",
    "FromGymEnv": "interop.from_gym",
    "FromGymnasiumVectorEnv": "interop.from_vector",
    "FromPettingZooEnv": "interop.from_pettingzoo",
    "HttpEnv": "service.http.client",
    "Interactive": "interactive.player",
    "JaxStep": "adapters.jax.to_jax",
    "MapOb": "wrappers",
    "MeterLogger": "recorders.dashboards.meters",
    "Monitor": "recorders.monitor.monitor",
    "PoolEnv": "pool.env",
    "RayEnv": "pool.cluster.env",
    "SubprocEnv": "pool.env",
    "ToBaselinesVecEnv": "adapters.to_baselines",
    "ToDmEnv": "adapters.to_dm_env",
    "ToEnvPool": "adapters.to_envpool",
    "ToGym3Env": "adapters.to_gym3",
    "ToGymEnv": "adapters.to_gym",
    "ToGymnasiumEnv": "adapters.to_gymnasium",
    "ToGymnasiumVectorEnv": "adapters.to_gymnasium",
    "ToJaxEnv": "adapters.jax.to_jax",
    "ToSB3VecEnv": "adapters.to_sb3",
    "TorchWrapper": "adapters.to_torch",
    "TrajectoryRecorderWrapper": "recorders.trajectory",
    "VNCEnv": "remote.env",
    "VideoRecorderWrapper": "recorders.video",
    "ViewerWrapper": "interactive.viewer",
    "VisdomMonitor": "recorders.monitor.monitor",
    "check_env": "tools.check",
    "computer": "computer",
    "evaluate": "tools.evaluation.evaluate",
    "explain": "tools.explain",
    "export_minari": "recorders.to_minari",
    "get_info_arrays": "interop.vector_infos",
    "get_state": "checkpoints.state",
    "interop": "interop",
    "libenv": "libenv",
    "load_results": "recorders.monitor.results",
    "load_state": "checkpoints.state",
    "load_trajectories": "recorders.loading",
    "make": "registry.make",
    "native": "native",
    "profile": "profile",
    "ready": "pool.readiness",
    "remote": "remote",
    "set_state": "checkpoints.state",
    "show": "recorders.show",
    "testing": "testing",
    "twins": "twins",
    "types": "types",
    "types_np": "types_np",
    "types_th": "types_th",
    "vectorize_gym": "registry.vectorize",
    "vectorize_pettingzoo": "registry.vectorize",
    "wrappers": "wrappers",
}
_NEEDS = {
    "adapters.jax.to_jax": "jax",
    "adapters.to_dm_env": "dm_env",
    "adapters.to_gym3": "gym3",
    "adapters.to_gymnasium": "gymnasium",
    "adapters.to_sb3": "stable_baselines3",
    "adapters.to_torch": "torch",
    "computer": "numba",
    "remote.computer.env": "numba",
    "remote.desktop.env": "numba",
    "remote.env": "numba",
    "types_th": "torch",
}
_export(globals(), _LAZY, _NEEDS)
