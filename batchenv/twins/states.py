"""Turns the saved state of a twin into that of its real envs."""

from __future__ import annotations

from typing import Any, cast

from batchenv.checkpoints.layers import plan_restore
from batchenv.checkpoints.tree import Layer
from batchenv.core.batch import Batch
from batchenv.core.saved import Columns, StateError
from batchenv.errors import UsageError
from batchenv.twins.base import Twin
from batchenv.twins.lifting import varying_arguments
from batchenv.twins.making import twin_factory
from batchenv.twins.table import whole_twin_of


def real_state_of(layer: Layer, envs: list[Any], trusted: bool) -> Columns:
    """Convert a twin's saved ``layer`` to the state that ``GymRows.save`` gives for ``envs``.

    A temporary twin loads the state, and hands over to its own real envs. ``envs`` are not changed.
    """
    specs = [getattr(env, "spec", None) for env in envs]
    if not all(map(whole_twin_of, specs)):
        raise StateError(
            f"the state was saved from {layer.kind}, but this env is {envs[0]}; make the env as it "
            "was made when the state was saved"
        )
    make_twin = twin_factory(specs[0], varying_arguments(specs), [0] * len(envs), True)
    with cast(Batch, make_twin(range(len(envs)))) as batch:
        plan_restore(batch, layer, trusted)()
        try:
            return cast(Twin, batch._backend).hand_over("a twin's state is being restored").save()
        except UsageError as error:
            raise StateError(
                error.message.rpartition(". ")[0] + ". Restore it into a twin"
            ) from None
