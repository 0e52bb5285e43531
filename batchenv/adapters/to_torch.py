"""A wrapper that returns and accepts torch tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from batchenv.core.env import Ending, Env
from batchenv.core.layout import Layout
from batchenv.core.wrapper import Wrapper
from batchenv.errors import UsageError
from batchenv.system.extras import require

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "TorchWrapper")


class TorchWrapper(Wrapper, changes=("observations", "rewards", "boundaries", "actions")):
    """Makes ``observe`` and ``ending`` return tensors on ``device``.

    ``act`` accepts tensors on any device. On the CPU, the tensors share memory with the env's
    arrays. Objects and infos are not converted. The other wrappers work on arrays, so this one must
    be the outermost.

    >>> from batchenv.testing import CountingEnv
    >>> env = TorchWrapper(CountingEnv(2))
    >>> env.act(torch.tensor([0, 1]))
    >>> env.observe()
    (tensor([0., 1.]), tensor([1, 1]), tensor([False, False]))
    """

    def __init__(self, env: Env, device: Any = "cpu") -> None:
        super().__init__(env)
        try:
            self.device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise UsageError(f"cannot use the device {device!r}: {error}") from error
        self._is_on_cpu = self.device.type == "cpu"
        self._ob_layout = Layout(env.ob_space, "observation")
        self._ac_layout = Layout(env.ac_space, "action")

    def _tensor(self, array: Any) -> Any:
        array = np.asarray(array)
        if array.dtype.hasobject:
            return array
        flags = array.flags
        if not flags.writeable or not (flags.c_contiguous or min(array.strides) >= 0):
            array = array.copy()  # torch cannot share read-only arrays or negative strides
        tensor = torch.from_numpy(array)
        return tensor if self._is_on_cpu else tensor.to(self.device)

    def _tensors(self, ob: Any) -> Any:
        return self._ob_layout.build([self._tensor(leaf) for leaf in self._ob_layout.flatten(ob)])

    def observe(self) -> tuple[Any, Any, Any]:
        rew, ob, first = self.env.observe()
        return self._tensor(rew), self._tensors(ob), self._tensor(first)

    def ending(self) -> Ending:
        truncated, ob = self.env.ending()
        return Ending(self._tensor(truncated), None if ob is None else self._tensors(ob))

    def act(self, ac: Any) -> None:
        self.env.act(self._ac_layout.build([_array(leaf) for leaf in self._ac_layout.flatten(ac)]))


def _array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
