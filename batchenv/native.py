"""What it takes to write a compiled env."""

from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.blueprint import Param
from batchenv.envs.native.maths import clip, cos, integer, normal, sin, sin_cos, uniform, wrap_angle
from batchenv.envs.native.slots import Text

__all__ = [
    "NativeEnv",
    "Param",
    "Text",
    "clip",
    "cos",
    "draw",
    "integer",
    "normal",
    "sin",
    "sin_cos",
    "uniform",
    "wrap_angle",
]
