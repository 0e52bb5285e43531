"""Describes an env and its wrappers in sentences."""

from __future__ import annotations

from batchenv.core.batch import Batch
from batchenv.core.concat import ConcatEnv
from batchenv.core.env import Env
from batchenv.core.wrapper import layers


def explain_lines(env: Env) -> list[str]:
    """Return sentences that say what runs, and then what keeps it from being faster."""
    *wrappers, source = layers(env)
    if isinstance(source, ConcatEnv):
        lines = list(dict.fromkeys(line for part in source.envs for line in explain_lines(part)))
    elif isinstance(source, Batch):
        lines = [f"{source._summary()}.", *source._backend.notes()]
    else:
        lines = [f"The rows are those of a {type(source).__name__}."]
    if wrappers:
        names = ", ".join(type(wrapper).__name__ for wrapper in reversed(wrappers))
        lines.insert(1, f"The batch is under these wrappers: {names}.")
    return lines
