"""BabyAI's twins give the real levels' results, for agents that carry out their instructions."""

import gymnasium
import minigrid
import numpy as np
import pytest
from minigrid import wrappers
from minigrid.envs.babyai.core import verifier
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.utils.baby_ai_bot import BabyAIBot

from batchenv.twins.table import has_twin
from tests.interop.test_lifting import hand_over, maker, save_wander_and_restore
from tests.twins.beside import play

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")

LEVELS = [id for id in gymnasium.registry if id.startswith("BabyAI-")]
# Between them, these have every kind of clause, order and strictness, and a box with a key in it.
SAMPLE = [
    "GoToLocal",
    "GoToLocalS5N2",
    "PickupDistDebug",
    "OpenDoorDebug",
    "OpenDoorsOrderN4Debug",
    "PutNextS5N2Carrying",
    "MoveTwoAcrossS5N2",
    "KeyInBox",
    "UnlockPickupDist",
    "GoToSeqS5R2",
    "MiniBossLevel",
]


def bot(mistakes):
    """BabyAI's own bot, which acts at random now and then, and for good once it is lost."""
    rng, bots = np.random.default_rng(0), {}

    def policy(core):
        if bots.get(id(core), [None])[0] is not core.instrs:
            bots[id(core)] = [core.instrs, BabyAIBot(core), None]
        state = bots[id(core)]
        try:
            state[2] = state[1].replan(state[2]) if state[1] else rng.integers(7)
        except Exception:
            state[1:] = None, rng.integers(7)
        if rng.random() < mistakes:
            state[2] = rng.integers(7)
        return state[2]

    return policy


def can_be_solved(level):
    """The bot neither opens boxes, nor starts with a full hand. In UnlockToUnlock it can hang."""
    return not any(word in level for word in ("KeyInBox", "Carrying", "UnlockToUnlock"))


def test_every_level_has_a_twin():
    assert len(LEVELS) > 90 and all(has_twin(gymnasium.spec(id)) for id in LEVELS)


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("level", SAMPLE)
def test_an_agent_that_carries_out_its_instruction(level):
    events = {40: save_wander_and_restore, 41: save_wander_and_restore, 135: hand_over}
    policy = bot(0.1) if can_be_solved(level) else None
    _, rewards = play(maker(f"BabyAI-{level}", []), 150, policy, mode="NextStep", events=events)
    assert policy is None or (rewards > 0).any()


@pytest.mark.sweep
@pytest.mark.parametrize("id", LEVELS)
def test_every_level(id):
    policy = bot(0.1) if can_be_solved(id) else None
    seed = 4 if "SynthS5R2" in id else 3  # with 3, the real env's own second reset never ends
    assert "the twin of" in play(maker(id, [], max_episode_steps=150), 300, policy, seed=seed)[0]


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("wrapper", [wrappers.FlatObsWrapper, wrappers.RGBImgObsWrapper])
def test_minigrids_wrappers(wrapper):
    assert "the twin of" in play(maker("BabyAI-GoToLocal-v0", [wrapper]), 80)[0]


class AnyInstruction(RoomGridLevel):
    """Tiny rooms, in which random actions reach every branch of the verifier."""

    def __init__(self):
        super().__init__(room_size=4, num_rows=1, num_cols=2, max_steps=40)

    def gen_mission(self):
        door, _ = self.add_door(0, 0, 0, locked=False)
        self.place_agent(0, 0)
        things = [self.place_any(kind) for kind in ("ball", "box")]

        def clause():
            is_strict, (one, other) = self._rand_bool(), self._rand_subset(things, 2)
            choices = [
                verifier.GoToInstr(one),
                verifier.OpenInstr(verifier.ObjDesc("door", door.color), is_strict),
                verifier.PickupInstr(one, is_strict),
                verifier.PutNextInstr(one, verifier.ObjDesc("door"), is_strict),
                verifier.PutNextInstr(one, other, is_strict),
            ]
            return self._rand_elem(choices)

        def part():
            return verifier.AndInstr(clause(), clause()) if self._rand_int(0, 3) == 0 else clause()

        order = self._rand_elem([verifier.BeforeInstr, verifier.AfterInstr, None])
        self.instrs = part() if order is None else order(part(), part(), self._rand_bool())

    def place_any(self, kind):
        thing = minigrid.core.world_object.WorldObj.decode({"ball": 6, "box": 7}[kind], 0, 0)
        self.place_obj(thing, (1, 1), (2, 2), max_tries=100)
        return verifier.ObjDesc(kind)


def test_random_instructions():
    summary, rewards = play(AnyInstruction, 1200, num=4, events={333: save_wander_and_restore})
    assert "the twin of" in summary and (rewards > 0).sum() > 20
