"""Makes, joins and splits the torch values of a space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchenv import types_np
from batchenv.errors import UsageError
from batchenv.system.extras import require
from batchenv.types import TensorType, ValType, multimap
from batchenv.types_np import split

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "batchenv.types_th")

__all__ = ["concat", "dtype", "sample", "split", "stack", "zeros"]


def concat(xs: Sequence[Any], dim: int = 0) -> Any:
    """Concatenate values that have the same structure, along an existing axis."""
    return multimap(lambda *leaves: torch.cat(leaves, dim=dim), *xs)


def stack(xs: Sequence[Any], dim: int = 0) -> Any:
    """Stack values that have the same structure, along a new axis."""
    return multimap(lambda *leaves: torch.stack(leaves, dim=dim), *xs)


def dtype(tt: TensorType) -> torch.dtype:
    """Return the dtype of a leaf's tensors."""
    if not isinstance(tt, TensorType):
        raise UsageError(f"only a TensorType has a torch dtype; got {tt!r}")
    return getattr(torch, tt.eltype.dtype_name)  # type: ignore[no-any-return]


def zeros(vt: ValType, bshape: tuple[int, ...]) -> Any:
    """Return zeros with the batch shape ``bshape``."""
    return multimap(lambda tt: torch.zeros((*bshape, *tt.shape), dtype=dtype(tt)), vt)


def sample(vt: ValType, bshape: tuple[int, ...], rng: torch.Generator | None = None) -> Any:
    """Return random values, with the same distributions as ``types_np.sample``.

    ``rng`` defaults to torch's global generator.

    >>> from batchenv.types import discrete_scalar
    >>> sample(discrete_scalar(4), (3,)).dtype
    torch.int64
    """
    multimap(dtype, vt)  # refuses objects
    seed = int(torch.randint(2**62, (), generator=rng))
    return multimap(torch.from_numpy, types_np.sample(vt, bshape, np.random.default_rng(seed)))
