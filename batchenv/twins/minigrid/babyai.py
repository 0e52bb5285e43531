"""BabyAI: MiniGrid's steps, with an instruction that is checked after each of them.

An instruction has one *part*, or two that must be done in order. A part has one *clause*, such as
"open the red door", or two that may be done in either order. So there are at most four clauses,
each in its slot. A clause has one or two *descriptions* of objects, and each of those has a bit.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from batchenv.system.extras import require
from batchenv.twins import pcg
from batchenv.twins.compiled_steps import CompiledStepTwin
from batchenv.twins.minigrid import things, world
from batchenv.twins.minigrid.levels import LevelRules
from batchenv.twins.minigrid.world import DX, DY, EMPTY, KIND, LARGEST, ahead
from batchenv.twins.real_envs import NoTwinError

NO_CLAUSE, GO_TO, OPEN_DOOR, PICK_UP, PUT_NEXT = range(5)
_CLAUSES = {"GoToInstr": GO_TO, "OpenInstr": OPEN_DOOR, "PickupInstr": PICK_UP}
_CLAUSES["PutNextInstr"] = PUT_NEXT
# The status of a clause or a part, and the value that the real verifier stores for each.
UNTRIED, GOES_ON, SUCCESS, FAILURE = range(4)
_STATUSES = (False, "continue", "success", "failure")

STATE = {
    **things.STATE,
    # For each slot: its kind of clause, whether a wrong object fails it, its status, and the object
    # that the agent held when it was last checked.
    **dict.fromkeys(["clauses", "is_strict", "status", "held_before"], (np.uint8, 4)),
    "part_status": (np.uint8, 2),
    "is_order_strict": bool,
    # For each movable object, and each fixed one, the bits of the descriptions that it matches.
    "thing_fits": (np.uint8, things.MAX_THINGS + 1),
    "cell_fits": (np.uint8, (LARGEST, LARGEST)),
    # Where the verifier believes the matching objects are. It updates this only on a drop action.
    "marks": (np.uint8, (LARGEST, LARGEST)),
}


def mark_objects(s: Any) -> None:
    for x in range(s.width):
        for y in range(s.height):
            s.marks[x, y] = s.cell_fits[x, y] | s.thing_fits[s.things[x, y]]


def is_beside_a_mark(s: Any, thing: int, bit: int) -> bool:
    for way in range(4):
        x, y = s.places[thing, 0] + DX[way], s.places[thing, 1] + DY[way]
        if 0 <= x < s.width and 0 <= y < s.height and s.marks[x, y] & bit:
            return True
    return False


def check_clause(s: Any, slot: int, ac: int) -> int:
    clause, is_strict, bit = s.clauses[slot], s.is_strict[slot], 1 << 2 * slot
    x, y = ahead(s)
    if clause == GO_TO:
        is_inside = 0 <= x < s.width and 0 <= y < s.height
        return SUCCESS if is_inside and s.marks[x, y] & bit else GOES_ON
    if clause == OPEN_DOOR:
        if ac != world.TOGGLE or not world.OPEN <= s.grid[x, y] & KIND <= world.LOCKED:
            return GOES_ON
        fits = (s.cell_fits[x, y] | s.thing_fits[s.things[x, y]]) & bit
        if fits and s.grid[x, y] & KIND == world.OPEN:
            return SUCCESS
        return FAILURE if is_strict else GOES_ON
    before = s.held_before[slot]
    s.held_before[slot] = s.held
    holds_a_match = s.thing_fits[s.held] & bit
    if clause == PICK_UP:
        if ac == world.PICK_UP and holds_a_match and not before:
            return SUCCESS
        return FAILURE if ac == world.PICK_UP and is_strict and s.held else GOES_ON
    if ac == world.PICK_UP and is_strict and s.held and not holds_a_match:
        return FAILURE
    has_put_a_match = ac == world.DROP and s.thing_fits[before] & bit
    return SUCCESS if has_put_a_match and is_beside_a_mark(s, before, bit << 1) else GOES_ON


def check_part(s: Any, part: int, ac: int) -> int:
    """Return the status of a part. A part of two clauses never fails, even if a clause does."""
    is_alone = s.clauses[2 * part + 1] == NO_CLAUSE
    done = 0
    for slot in range(2 * part, 2 * part + (1 if is_alone else 2)):
        if is_alone or s.status[slot] != SUCCESS:
            s.status[slot] = check_clause(s, slot, ac)
        done += s.status[slot] == SUCCESS
    if is_alone:
        return int(np.int64(s.status[2 * part]))
    return SUCCESS if done == 2 else GOES_ON


def check_instruction(s: Any, ac: int) -> int:
    had_done_first = s.part_status[0] == SUCCESS and s.clauses[2] != NO_CLAUSE
    for part in range(1 if had_done_first else 0, 2):
        is_out_of_turn = part == 1 and s.part_status[0] != SUCCESS
        if is_out_of_turn and not s.is_order_strict:
            break
        status = check_part(s, part, ac)
        if is_out_of_turn:
            return FAILURE if status == SUCCESS else GOES_ON
        s.part_status[part] = status
        if s.clauses[2] == NO_CLAUSE or (part == 0 and status == FAILURE):
            return status
        if part == 1:  # in the step that finishes the first part, the second cannot fail
            return status if had_done_first or status == SUCCESS else GOES_ON
    return GOES_ON


def _verifier() -> Any:
    return require("minigrid.envs.babyai.core.verifier", "BabyAI")


def _is_a(instruction: Any, name: str) -> bool:
    return type(instruction) is getattr(_verifier(), name)


def _parts_of(instruction: Any) -> list[tuple[Any, str | None]]:
    """Return the parts in order, each with the name of the attribute that stores its status."""
    if _is_a(instruction, "BeforeInstr"):
        return [(instruction.instr_a, "a_done"), (instruction.instr_b, "b_done")]
    if _is_a(instruction, "AfterInstr"):
        return [(instruction.instr_b, "b_done"), (instruction.instr_a, "a_done")]
    return [(instruction, None)]


def _clauses_of(instruction: Any) -> Iterator[tuple[int, Any, Any, str | None]]:
    """Yield each slot and its clause, with the object and attribute that store any status."""
    for index, (part, _) in enumerate(_parts_of(instruction)):
        if _is_a(part, "AndInstr"):
            yield 2 * index, part.instr_a, part, "a_done"
            yield 2 * index + 1, part.instr_b, part, "b_done"
        else:
            yield 2 * index, part, None, None


def _descriptions_of(slot: int, clause: Any) -> list[tuple[int, Any]]:
    if hasattr(clause, "desc"):
        return [(1 << 2 * slot, clause.desc)]
    return [(1 << 2 * slot, clause.desc_move), (2 << 2 * slot, clause.desc_fixed)]


class BabyAIRules(LevelRules):
    state = STATE

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool, bool]:
        reward, terminated = things.act(s, ac)
        if ac == world.DROP:
            mark_objects(s)
        status = check_instruction(s, ac)
        if status >= SUCCESS:
            reward, terminated = world.prize(s) if status == SUCCESS else 0.0, True
        return reward, terminated, world.is_last_step(s)

    def load(self, s: np.ndarray, core: Any) -> None:
        if _verifier().use_done_actions:
            raise NoTwinError("BABYAI_DONE_ACTIONS is set")
        super().load(s, core)
        numbers = {id(thing): number for number, thing in enumerate(self._things[id(core)])}
        parts, clauses = _parts_of(core.instrs), list(_clauses_of(core.instrs))
        s["is_order_strict"] = len(parts) == 2 and core.instrs.strict
        for index, (_, name) in enumerate(parts if len(parts) == 2 else ()):
            s["part_status"][index] = _STATUSES.index(getattr(core.instrs, name or ""))
        if len({id(clause) for _, clause, _, _ in clauses}) < len(clauses):
            raise NoTwinError("its instruction has one clause twice")
        for slot, clause, owner, name in clauses:
            kind = type(clause).__name__
            if kind not in _CLAUSES or not _is_a(clause, kind):
                raise NoTwinError(f"its instruction has a {kind} that is not BabyAI's own")
            s["clauses"][slot] = _CLAUSES[kind]
            s["is_strict"][slot] = getattr(clause, "strict", False)
            s["status"][slot] = _STATUSES.index(getattr(owner, name)) if name else UNTRIED
            # An object that is gone, such as an opened box, is loaded as one that matches no
            # description.
            before = getattr(clause, "preCarrying", None)
            s["held_before"][slot] = numbers.get(id(before), things.MAX_THINGS)
            for bit, description in _descriptions_of(slot, clause):
                self._load_description(s, core, description, bit, numbers)

    def _load_description(
        self, s: np.ndarray, core: Any, description: Any, bit: int, numbers: dict[int, int]
    ) -> None:
        if not _is_a(description, "ObjDesc"):
            raise NoTwinError(f"its instruction has a {type(description).__name__}")
        matches = set(map(id, description.obj_set))
        for key in matches & numbers.keys():
            s["thing_fits"][numbers[key]] |= bit
        if fixed := matches - numbers.keys():
            for index, each in enumerate(core.grid.grid):
                if id(each) in fixed:
                    s["cell_fits"][index % core.grid.width, index // core.grid.width] |= bit
        for place in description.obj_poss:
            s["marks"][place] |= bit

    def write(self, s: np.ndarray, core: Any) -> None:
        super().write(s, core)
        listed = self._things[id(core)]
        for index, (_, name) in enumerate(_parts_of(core.instrs)):
            if name is not None:
                setattr(core.instrs, name, _STATUSES[s["part_status"][index]])
        for slot, clause, owner, name in _clauses_of(core.instrs):
            if name is not None:
                setattr(owner, name, _STATUSES[s["status"][slot]])
            if hasattr(clause, "preCarrying") and s["held_before"][slot] < len(listed):
                clause.preCarrying = listed[s["held_before"][slot]]
            for bit, description in _descriptions_of(slot, clause):
                description.obj_poss = list(map(tuple, np.argwhere(s["marks"] & bit).tolist()))


# GoToLocal's episodes are so short that its levels are generated in compiled code too.

_KINDS = ("key", "ball", "box")
_MISSIONS = np.array(
    [
        f"go to {article} {colour} {kind}"
        for article in ("the", "a")
        for kind in _KINDS
        for colour in world.COLOURS
    ],
    object,
)
_TRIES = 1000


def scatter_objects(s: Any) -> bool:
    """Place the agent and the objects, and list those in ``s.scattered``. False on failure."""
    room = world.everywhere(s)
    world.fill(s, 0, 0, s.width, s.height, EMPTY)
    world.enclose(s, 0, 0, s.width, s.height)
    s.x = s.y = -1
    world.place_agent(s, room, _TRIES)
    for index in range(s.num_dists):
        colour = world.any_colour(s)
        s.scattered[index] = world.KEY + 8 * pcg.integers(s, 0, 3) + colour
        x, y = world.find_room(s, room, _TRIES, 2)
        if x < 0:
            return False
        s.grid[x, y] = s.scattered[index]
    return True


def can_reach_every_object(s: Any) -> bool:
    """Return True if the agent can reach every object. This overwrites ``s.marks``."""
    for x in range(s.width):
        for y in range(s.height):
            s.marks[x, y] = x == s.x and y == s.y
    found, has_spread = 0, True
    while has_spread:
        has_spread = False
        for x in range(1, s.width - 1):
            for y in range(1, s.height - 1):
                for way in range(4 if not s.marks[x, y] else 0):
                    beside = x + DX[way], y + DY[way]
                    if s.marks[beside] and s.grid[beside] == EMPTY:
                        s.marks[x, y] = has_spread = True
                        found += s.grid[x, y] != EMPTY
                        break
    return found == s.num_dists  # type: ignore[no-any-return]


class GoToLocalRules(BabyAIRules):
    """The rules of GoToLocal, including its reset.

    When a row's real env is needed, it regenerates the level from the same random numbers.
    """

    can_reset = True
    state = {**STATE, "scattered": (np.uint8, things.MAX_THINGS)}
    kept_state = {**BabyAIRules.kept_state, **pcg.FIELDS, **pcg.OPENING, "num_dists": int}

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        # By a real env's id: the RNG state from which its level was generated.
        self._openings: dict[int, Any] = {}

    @staticmethod
    def reset(s: Any) -> None:
        pcg.note_opening(s)
        while not (scatter_objects(s) and can_reach_every_object(s)):
            pass
        target = s.scattered[pcg.integers(s, 0, s.num_dists)]
        things.number_things(s)
        matches = 0
        for thing in range(1, s.num_dists + 1):
            s.thing_fits[thing] = s.thing_cells[thing] == target
            matches += s.thing_fits[thing]
        s.clauses[0] = GO_TO
        mark_objects(s)
        s.mission = 18 * (matches > 1) + 6 * ((target - world.KEY) // 8) + (target & world.COLOUR)

    def finish_resets(self, twin: CompiledStepTwin, rows: np.ndarray) -> None:
        missions = twin.build_ob(twin.buffers.ob)["mission"]
        missions[rows] = _MISSIONS[twin.memory.blocks["mission"][rows, 0]]

    def load(self, s: np.ndarray, core: Any) -> None:
        super().load(s, core)
        if (core.num_rows, core.num_cols, core.room_size) != (1, 1, core.grid.width):
            raise NoTwinError("its rooms have been changed")
        try:
            for key, value in pcg.fields_of(core.np_random.bit_generator.state).items():
                s[key] = value
        except ValueError as error:
            raise NoTwinError(str(error)) from None
        s["num_dists"] = core.num_dists
        self._openings[id(core)] = None

    def write(self, s: np.ndarray, core: Any) -> None:
        opening = pcg.opening_state(s)
        if opening != self._openings[id(core)]:
            core.np_random.bit_generator.state = opening
            core.reset()
            self._things[id(core)] = things.list_things(core)
            self._openings[id(core)] = opening
        super().write(s, core)
        core.np_random.bit_generator.state = pcg.present_state(s)
