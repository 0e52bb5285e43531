"""The spaces that an adapter exposes."""

from __future__ import annotations

import contextlib
from typing import Any

from batchenv.core.env import Env
from batchenv.core.gym_spaces import to_gym_space
from batchenv.core.row_calls import RowCall, call_real_envs
from batchenv.core.wrapper import unwrap
from batchenv.errors import BatchEnvError


def spaces_of(env: Env, library: Any) -> tuple[Any, Any]:
    """Return one row's observation space and action space, as classes of ``library``.

    Gymnasium's vector envs expose the space objects of their first env, and programs rely on the
    seed that an env function has given those. So if row 0's own space is seeded and equal to the
    converted one, row 0's is returned.
    """
    spaces = [to_gym_space(env.ob_space, library), to_gym_space(env.ac_space, library)]
    for index, name in enumerate(("observation_space", "action_space")):
        with contextlib.suppress(BatchEnvError):
            (own,) = call_real_envs(unwrap(env), RowCall("attribute", (name,)), [0])
            if _is_seeded(own) and type(own) is type(spaces[index]) and own == spaces[index]:
                spaces[index] = own
    return spaces[0], spaces[1]


def _is_seeded(space: Any) -> bool:
    return getattr(space, "_np_random", None) is not None
