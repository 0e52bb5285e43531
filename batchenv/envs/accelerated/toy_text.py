"""The twins of FrozenLake, CliffWalking, Taxi and Blackjack."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.info import InfoColumns
from batchenv.envs.accelerated import pcg
from batchenv.envs.accelerated.compiled import CompiledTwin
from batchenv.envs.accelerated.original import Original

_MOST_STATES = 1 << 16


class _Tables:
    """The real env's ``P``, with an axis for states, one for actions and one for outcomes."""

    def __init__(self, core: Any) -> None:
        outcomes = [[core.P[s][a] for a in range(core.action_space.n)] for s in range(len(core.P))]
        most = max(len(each) for by_action in outcomes for each in by_action)
        table = np.zeros((len(outcomes), core.action_space.n, most, 4))
        for state, by_action in enumerate(outcomes):
            for action, each in enumerate(by_action):
                table[state, action, : len(each)] = each
        self.chances = table[..., 0].copy()
        self.thresholds = self.chances.cumsum(axis=-1)
        self.states = table[..., 1].astype(np.int32)
        self.rewards = table[..., 2].copy()
        self.endings = table[..., 3].astype(bool)
        self.starts = core.initial_state_distrib.nonzero()[0]
        self.start_thresholds = core.initial_state_distrib.cumsum()[self.starts]


def first_above(thresholds: np.ndarray, draw: float) -> int:
    """Where rounding has left the last threshold short of ``draw``, this gives -1."""
    for index in range(len(thresholds)):
        if thresholds[index] > draw:
            return index
    return -1


def _functions(tables: _Tables) -> tuple[Any, Any]:
    """``reset`` and ``step``, with the tables as their constants."""
    starts, start_thresholds = tables.starts, tables.start_thresholds
    chances, thresholds = tables.chances, tables.thresholds
    states, rewards, endings = tables.states, tables.rewards, tables.endings

    def reset(s: Any) -> None:
        index = first_above(start_thresholds, pcg.random(s))
        s.state = 0 if index < 0 else starts[index]
        s.chance = 1.0

    def step(s: Any, ac: int) -> tuple[float, bool]:
        place = s.state, ac, max(first_above(thresholds[s.state, ac], pcg.random(s)), 0)
        s.state, s.chance, s.last_action = states[place], chances[place], ac
        return rewards[place], endings[place]

    return reset, step


class TabularTwin(CompiledTwin, changes=()):
    """Of an env whose rules are all in its table of transitions."""

    state = {"state": int, "chance": float, "last_action": int}
    info = {"prob": float}
    varies_by_row = False

    @classmethod
    def for_original(cls, original: Original) -> type[CompiledTwin]:
        arguments = original.arguments()
        if arguments.get("map_name", "") is None and arguments.get("desc") is None:
            raise original.refusal("with map_name=None, each row has a map that no seed decides")
        if len(original.core.P) > _MOST_STATES:
            raise original.refusal(f"it has more than {_MOST_STATES:,} states")
        members = cls._members(original.core, *_functions(_Tables(original.core)))
        return type(type(original.core).__name__.replace("Env", "Twin"), (cls,), members)

    @classmethod
    def _members(cls, core: Any, reset: Any, step: Any) -> dict[str, Any]:
        return {"reset": reset, "step": step}

    def pose(self, core: Any, row: int) -> None:
        record = self._memory.read(row)
        core.s = int(record["state"])
        core.lastaction = int(record["last_action"]) if record["steps"] else None

    def _info_columns(self) -> InfoColumns:
        columns = super()._info_columns()
        columns.of_reset["prob"] = np.ones(self.num, int)  # as the real env has it
        return columns

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        ob[0] = s.state

    @staticmethod
    def write_info(s: Any, info: Any) -> None:
        info.prob = s.chance


# A taxi's state is ((place * 5) + where the passenger is) * 4 + the destination.
IN_THE_TAXI = 4


class TaxiTwin(TabularTwin, changes=()):
    state = {**TabularTwin.state, "is_fickle": bool, "has_been_drawn": bool}
    info = {"prob": float, "action_mask": (np.int8, 6)}
    _info_columns = CompiledTwin._info_columns  # type: ignore[assignment]

    @classmethod
    def _members(cls, core: Any, reset: Any, step: Any) -> dict[str, Any]:
        masks = np.array([core.action_mask(state) for state in range(len(core.P))])
        may_be_fickle = bool(getattr(core, "fickle_passenger", False))
        fickleness = float(getattr(core, "fickle_probability", 0.3))

        def reset_taxi(s: Any) -> None:
            reset(s)
            s.is_fickle = may_be_fickle and pcg.random(s) < fickleness

        def step_taxi(s: Any, ac: int) -> tuple[float, bool]:
            before = s.state
            result = step(s, ac)
            if s.is_fickle and before // 4 % 5 == IN_THE_TAXI and before // 20 != s.state // 20:
                s.is_fickle = False
                destination = pcg.integers(s, 0, 3)
                s.state += destination + (destination >= before % 4) - s.state % 4
            return result  # type: ignore[no-any-return]

        def write_info(s: Any, info: Any) -> None:
            info.prob = s.chance
            for action in range(6):
                info.action_mask[action] = masks[s.state, action]

        return {"reset": reset_taxi, "step": step_taxi, "write_info": write_info}

    def pose(self, core: Any, row: int) -> None:
        """The real taxi faces the way of the last move that was drawn in this episode."""
        super().pose(core, row)
        if not self._memory.read(row)["has_been_drawn"]:
            core.taxi_orientation = 0
            self._memory.put("has_been_drawn", np.array([row]), True)


def card(s: Any) -> int:
    return min(pcg.integers(s, 1, 14), 10)


def worth(total: int, has_ace: bool) -> int:
    """Of a hand whose cards add up to ``total``, with aces as 1."""
    return total + 10 if has_ace and total <= 11 else total


class BlackjackTwin(CompiledTwin, changes=()):
    state = {
        **dict.fromkeys(["player", "dealer", "shown", "suit", "face"], int),
        **dict.fromkeys(["player_has_ace", "dealer_has_ace"], bool),
    }
    params = {"natural": False, "sab": False}

    def params_of(self, core: Any) -> dict[str, Any]:
        return {"natural": bool(core.natural), "sab": bool(core.sab)}

    def pose(self, core: Any, row: int) -> None:
        record = self._memory.read(row)
        total, shown = int(record["player"]), int(record["shown"])
        core.player = [1, total - 1] if record["player_has_ace"] else [total]
        core.dealer = [shown]
        core.dealer_top_card_suit = "CDHS"[record["suit"]]
        core.dealer_top_card_value_str = {1: "A", 10: "JQK"[record["face"]]}.get(shown, str(shown))

    @staticmethod
    def reset(s: Any) -> None:
        s.shown, hidden, first, second = card(s), card(s), card(s), card(s)
        s.dealer, s.dealer_has_ace = s.shown + hidden, s.shown == 1 or hidden == 1
        s.player, s.player_has_ace = first + second, first == 1 or second == 1
        s.suit = pcg.integers(s, 0, 4)
        s.face = pcg.integers(s, 0, 3) if s.shown == 10 else 0

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        if ac:
            drawn = card(s)
            s.player += drawn
            s.player_has_ace |= drawn == 1
            return -1.0 if s.player > 21 else 0.0, s.player > 21
        mine = worth(s.player, s.player_has_ace)
        is_natural = s.steps == 0 and mine == 21
        dealer_has_natural = worth(s.dealer, s.dealer_has_ace) == 21
        while worth(s.dealer, s.dealer_has_ace) < 17:
            drawn = card(s)
            s.dealer += drawn
            s.dealer_has_ace |= drawn == 1
        theirs = 0 if s.dealer > 21 else worth(s.dealer, s.dealer_has_ace)
        reward = 1.0 if mine > theirs else -1.0 if mine < theirs else 0.0
        if is_natural and s.sab and not dealer_has_natural:
            reward = 1.0
        elif is_natural and s.natural and not s.sab and reward == 1:
            reward = 1.5
        return reward, True

    @staticmethod
    def write_ob(s: Any, ob: Any) -> None:
        ob[0] = worth(s.player, s.player_has_ace)
        ob[1] = s.shown
        ob[2] = s.player_has_ace and s.player <= 11
