"""What the classic control envs have in common: their colours and their kind of space."""

from collections.abc import Sequence

from batchenv.envs.native.blueprint import Param
from batchenv.types import Real, TensorType

PAPER, INK, GREY = (250, 248, 242), (40, 44, 52), (170, 172, 178)
WOOD, TEAL, GOLD = (222, 140, 70), (36, 150, 160), (240, 190, 40)


def within(high: Sequence[float]) -> TensorType:
    """Vectors whose elements lie between ``-high`` and ``high``."""
    return TensorType(Real(low=[-x for x in high], high=high), (len(high),))


def positive(default: float) -> Param:
    """A mass, a length or a time."""
    return Param(default, 1e-9, 1e9)
