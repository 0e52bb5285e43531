"""A job is an array of words, and the only argument of an env's code. This says what each means."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from batchenv.envs.native.blueprint import Blueprint
from batchenv.envs.native.slots import each_slot

# What the code reports. If it raises: in which game and task, and the stream before a reset.
STATUS, EXCEPTION, STEPS_TAKEN, GAME, TASK, RNG = range(6)
# What it is asked to do: its tasks, for a range of games.
TASKS, START, STOP, MAX_STEPS = range(6, 10)
# The addresses of arrays. Those of the leaves follow.
(
    STATE, NEXT_PARAMS, TRAIL, HAS_LAST_INFO, TALLY,
    REW, FIRST, TRUNCATED, EXACT_REW, EXACT_TRUNCATED, WAITING,
) = range(10, 21)  # fmt: skip

# The tasks, in the order in which they are done. RESET is for the games flagged as waiting.
CHECK, STEP, RESET, OBSERVE, INFORM = 1, 2, 4, 8, 16
WAIT = 32  # with STEP: flag the games that end as waiting, and do not reset them
HOLD = 64  # with STEP: leave out the games that are flagged as waiting, and clear their flags
BAD_ACTION = 1  # a status

# The array at TALLY begins with the address of a table of these, or with 0 if nothing is counted.
# For each game, it then has the index of the episode that is being played.
EPISODE = np.dtype([("rng", "u8"), ("next", "i8"), ("return", "f8"), ("length", "i8")])


class LeafWords(NamedTuple):
    """Where the addresses of each kind of leaf begin, and where the job ends."""

    ac: int
    ob: int
    last_ob: int
    info: int
    last_info: int
    end: int

    @classmethod
    def of(cls, blueprint: Blueprint) -> LeafWords:
        starts = [WAITING + 1]
        for slots in (blueprint.ac, blueprint.ob, blueprint.ob, blueprint.info, blueprint.info):
            starts.append(starts[-1] + len(list(each_slot(slots))))
        return cls(*starts)
