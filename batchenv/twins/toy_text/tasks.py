"""The twins of FrozenLake, CliffWalking, Taxi and Blackjack."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchenv.core.info import InfoColumns
from batchenv.twins import pcg
from batchenv.twins.base import Twin
from batchenv.twins.compiled import CompiledTask, CompiledTwin
from batchenv.twins.real_envs import RealEnvs

_MAX_STATES = 1 << 16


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
    """Return the index of the first threshold above ``draw``, or -1 if rounding left none."""
    for index in range(len(thresholds)):
        if thresholds[index] > draw:
            return index
    return -1


def _functions(tables: _Tables) -> tuple[Any, Any]:
    """Return ``reset`` and ``step`` functions that have the tables as constants."""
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


class TabularTwin(CompiledTask):
    """The twin of an env whose rules are all in its table of transitions."""

    state = {"state": int, "chance": float, "last_action": int}
    info = {"prob": float}
    varies_by_row = False
    state_names = ("s", "lastaction", "fickle_step", "taxi_orientation")

    @classmethod
    def for_real_envs(cls, real: RealEnvs) -> Callable[..., Twin]:
        arguments = real.arguments()
        if arguments.get("map_name", "") is None and arguments.get("desc") is None:
            raise real.refusal(
                "with map_name=None, each row gets a random map that does not depend on the seed"
            )
        if len(real.core.P) > _MAX_STATES:
            raise real.refusal(f"it has more than {_MAX_STATES:,} states")
        members = cls._members(real.core, *_functions(_Tables(real.core)))
        kind = type(type(real.core).__name__.replace("Env", "Twin"), (cls,), members)
        return lambda real, seeds, **options: CompiledTwin(kind(real), seeds, **options)

    @classmethod
    def _members(cls, core: Any, reset: Any, step: Any) -> dict[str, Any]:
        return {"reset": reset, "step": step}

    def write(self, s: np.ndarray, core: Any) -> None:
        kind = type(core.P[0][0][0][1]) if s["steps"] else np.int64
        core.s = kind(s["state"])
        core.lastaction = np.int64(s["last_action"]) if s["steps"] else None

    def load(self, s: np.ndarray, core: Any, info: Mapping[str, Any]) -> None:
        if not 0 <= core.s < len(core.P):
            raise ValueError(f"there is no state {core.s}")
        s["state"] = core.s
        s["last_action"] = core.lastaction or 0
        s["chance"] = info.get("prob", 1.0) if s["steps"] else 1.0

    def adjust_infos(self, columns: InfoColumns) -> None:
        if columns.of_reset:
            columns.of_reset["prob"] = np.ones(len(columns.has_step), int)

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        ob[0] = s.state

    @staticmethod
    def write_info(s: Any, info: Any) -> None:
        info.prob = s.chance


# A taxi's state is ((place * 5) + where the passenger is) * 4 + the destination.
IN_THE_TAXI = 4


class TaxiTwin(TabularTwin):
    state = {**TabularTwin.state, "is_fickle": bool, "has_been_drawn": bool}
    info = {"prob": float, "action_mask": (np.int8, 6)}
    pure_methods = ("action_mask", "encode", "decode")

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

    def write(self, s: np.ndarray, core: Any) -> None:
        super().write(s, core)
        core.fickle_step = bool(s["is_fickle"])
        # The real taxi faces in the direction of the last move that was rendered in this episode.
        if not s["has_been_drawn"]:
            core.taxi_orientation = 0
            s["has_been_drawn"] = True

    def load(self, s: np.ndarray, core: Any, info: Mapping[str, Any]) -> None:
        super().load(s, core, info)
        s["is_fickle"] = core.fickle_step
        s["has_been_drawn"] = True

    def adjust_infos(self, columns: InfoColumns) -> None:
        """Do nothing, since Taxi's reset info has the same types as its step info."""


def card(s: Any) -> int:
    return min(pcg.integers(s, 1, 14), 10)


def worth(total: int, has_ace: bool) -> int:
    """Return the value of a hand whose cards add up to ``total`` with aces counted as 1."""
    return total + 10 if has_ace and total <= 11 else total


# A hand is also stored card by card, in four bits each, with the latest card in the lowest bits.
_CARDS_IN_A_WORD = 15


def take(s: Any, drawn: int) -> None:
    """Add a card to the player's hand."""
    s.player += drawn
    s.player_has_ace |= drawn == 1
    s.more_cards = s.more_cards << 4 | s.cards >> 4 * (_CARDS_IN_A_WORD - 1)
    s.cards = (s.cards << 4 | drawn) & (16**_CARDS_IN_A_WORD - 1)


def deal(s: Any, drawn: int) -> None:
    """Add a card to the dealer's hand."""
    s.dealer += drawn
    s.dealer_has_ace |= drawn == 1
    s.dealer_cards = s.dealer_cards << 4 | drawn


def _packed(hand: list[int]) -> int:
    return int("".join(f"{card:x}" for card in hand), 16)


def _unpacked(cards: int, hand: list[int], total: int, has_ace: bool, count: int) -> list[int]:
    """Return a hand's cards. A version 1 state has none, so build an equivalent hand."""
    known = [int(digit, 16) for digit in f"{cards:x}"]
    if sum(known) == total:
        return known
    hand = [*hand, 1] if has_ace and 1 not in hand else hand
    rest, missing = total - sum(hand), count - len(hand)
    return hand + [(rest + index) // missing for index in range(missing)]


class BlackjackTwin(CompiledTask):
    state = {
        **dict.fromkeys(["player", "dealer", "shown", "suit", "face"], int),
        **dict.fromkeys(["cards", "more_cards", "dealer_cards"], int),
        **dict.fromkeys(["player_has_ace", "dealer_has_ace"], bool),
    }
    params = {"natural": False, "sab": False}
    state_names = ("player", "dealer", "dealer_top_card_suit", "dealer_top_card_value_str")

    def params_of(self, core: Any) -> dict[str, Any]:
        return {"natural": bool(core.natural), "sab": bool(core.sab)}

    def write(self, s: np.ndarray, core: Any) -> None:
        fields = {key: s[key].item() for key in (*self.state, "steps")}
        shown = fields["shown"]
        cards = fields["more_cards"] * 16**_CARDS_IN_A_WORD + fields["cards"]
        core.player = _unpacked(
            cards, [], fields["player"], fields["player_has_ace"], 2 + fields["steps"]
        )
        core.dealer = _unpacked(
            fields["dealer_cards"], [shown], fields["dealer"], fields["dealer_has_ace"], 2
        )
        core.dealer_top_card_suit = np.str_("CDHS"[fields["suit"]])
        face = np.str_("JQK"[fields["face"]])
        core.dealer_top_card_value_str = {1: "A", 10: face}.get(shown, str(shown))

    def load(self, s: np.ndarray, core: Any, info: Mapping[str, Any]) -> None:
        s["more_cards"], s["cards"] = divmod(_packed(core.player), 16**_CARDS_IN_A_WORD)
        s["dealer_cards"] = _packed(core.dealer)
        s["player"], s["player_has_ace"] = sum(core.player), 1 in core.player
        s["dealer"], s["dealer_has_ace"] = sum(core.dealer), 1 in core.dealer
        s["shown"] = core.dealer[0]
        s["suit"] = "CDHS".index(core.dealer_top_card_suit)
        s["face"] = max("JQK".find(core.dealer_top_card_value_str), 0)
        s["steps"] = max(s["steps"], len(core.player) - 2)

    @staticmethod
    def reset(s: Any) -> None:
        s.shown = card(s)
        deal(s, s.shown)
        deal(s, card(s))
        take(s, card(s))
        take(s, card(s))
        s.suit = pcg.integers(s, 0, 4)
        s.face = pcg.integers(s, 0, 3) if s.shown == 10 else 0

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        if ac:
            take(s, card(s))
            return -1.0 if s.player > 21 else 0.0, s.player > 21
        mine = worth(s.player, s.player_has_ace)
        is_natural = s.steps == 0 and mine == 21
        dealer_has_natural = worth(s.dealer, s.dealer_has_ace) == 21
        while worth(s.dealer, s.dealer_has_ace) < 17:
            deal(s, card(s))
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
