"""What it takes to write a compiled env."""

from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.maths import clip, cos, integer, normal, sin, sin_cos, uniform, wrap_angle

__all__ = [
    "NativeEnv",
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
