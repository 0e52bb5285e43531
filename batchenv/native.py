"""What it takes to write a compiled env."""

from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.blueprint import Param
from batchenv.envs.native.distributions import (
    beta,
    binomial,
    choice,
    exponential,
    gamma,
    geometric,
    integers,
    lognormal,
    poisson,
    shuffle,
)
from batchenv.envs.native.maths import clip, cos, integer, normal, sin, sin_cos, uniform, wrap_angle
from batchenv.envs.native.slots import Text

__all__ = [
    "NativeEnv",
    "Param",
    "Text",
    "beta",
    "binomial",
    "choice",
    "clip",
    "cos",
    "draw",
    "exponential",
    "gamma",
    "geometric",
    "integer",
    "integers",
    "lognormal",
    "normal",
    "poisson",
    "shuffle",
    "sin",
    "sin_cos",
    "uniform",
    "wrap_angle",
]
