"""The twins of classic control.

They share their states, parameters and integrators with the ``native/`` envs. Those envs rearrange
some formulas to vectorize them. The twins instead keep Gymnasium's order of operations, its
precision, and the C library's ``sin`` and ``pow``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from batchenv.envs.games import acrobot, cartpole, mountain_car, pendulum
from batchenv.envs.native.maths import clip, libm_pow, libm_powf
from batchenv.envs.native.memory import Memory
from batchenv.errors import UsageError
from batchenv.twins import pcg
from batchenv.twins.base import Twin
from batchenv.twins.compiled import CompiledTask
from batchenv.twins.real_envs import RealEnvs

# An adapter may pass on a float64 action, and the real env then computes in float64.
_WIDE_ACTION = {"is_wide": bool, "wide_ac": float}


def bounds(s: Any, first: float, second: float) -> tuple[float, float]:
    """Return the two bounds from the reset's options, or else ``first`` and ``second``."""
    if not s.has_options:
        return first, second
    s.has_options = False
    return s.option_1, s.option_2


def square(x: float) -> float:
    return libm_pow(x, 2.0)


class _Classic(CompiledTask):
    kept_state = {**pcg.FIELDS, "has_options": bool, "option_1": float, "option_2": float}
    state_names = ("state", "steps_beyond_terminated", "last_u")
    has_own_params = True
    options: ClassVar[dict[str, float]]  # the options of `reset`, with their defaults
    fields: ClassVar[tuple[str, ...]]  # in the order of the real env's `state`
    # The real env's name for each parameter whose name differs.
    attribute_names: ClassVar[dict[str, str]] = {}

    @classmethod
    def for_real_envs(cls, real: RealEnvs) -> Callable[..., Twin]:
        """Return a twin factory, after checking that NumPy's sine and cosine equal C's.

        A difference in the last bit could take thousands of steps to show up in the results.
        """
        angles = np.linspace(-20, 20, 4001)
        for theirs, ours in ((np.sin, math.sin), (np.cos, math.cos)):
            if theirs(angles).tolist() != list(map(ours, angles.tolist())):
                raise real.refusal("NumPy's sine differs from the C library's on this processor")
        return super().for_real_envs(real)

    def _attributes(self, core: Any) -> dict[str, str]:
        """Return the real env's attribute for each parameter that has one."""
        names = {key: self.attribute_names.get(key, key) for key in self.params}
        return {key: name for key, name in names.items() if hasattr(core, name)}

    def params_of(self, core: Any) -> dict[str, Any]:
        params = {key: getattr(core, name) for key, name in self._attributes(core).items()}
        for key, value in params.items():
            if isinstance(value, np.float32 | np.float16):
                raise self.real.refusal(
                    f"its {key} is a {value.dtype}, in which the real env would round; give a float"
                )
        return params

    def unwritable_param(self, memory: Memory) -> str | None:
        for key in self.params.keys() - self._attributes(self.real.core):
            if (memory.get(key) != memory.blueprint.params[key].default).any():
                return key
        return None

    def _state_of(self, s: np.ndarray) -> np.ndarray:
        return np.array([s[key] for key in self.fields])

    def write(self, s: np.ndarray, core: Any) -> None:
        core.state = self._state_of(s)
        for key, name in self._attributes(core).items():
            if getattr(core, name) != s[key]:
                setattr(core, name, s[key].item())

    def load(self, s: np.ndarray, core: Any, info: Mapping[str, Any]) -> None:
        for key, value in zip(self.fields, core.state, strict=True):
            s[key] = value

    def has_state_of(self, s: np.ndarray, core: Any) -> bool:
        return np.array_equal(core.state, self._state_of(s), equal_nan=True)

    def read_options(self, options: Mapping[str, Any], row: int) -> dict[str, Any]:
        try:
            pair = [float(options.get(key, usual)) for key, usual in self.options.items()]
        except (TypeError, ValueError):
            pair = [math.nan] * 2
        is_sound = pair[0] <= pair[1] if "low" in self.options else min(pair) >= 0
        if not (is_sound and math.isfinite(sum(pair))):
            raise UsageError(
                f"the options {list(self.options)} must give a range; got {options}", [row]
            )
        return {"has_options": True, "option_1": pair[0], "option_2": pair[1]}


class CartPoleTwin(_Classic):
    state = cartpole.CartPole.state
    params = {**cartpole.CartPole.params, "sutton_barto_reward": False}
    options = {"low": -0.05, "high": 0.05}
    fields = ("x", "x_dot", "theta", "theta_dot")
    attribute_names = {"sutton_barto_reward": "_sutton_barto_reward"}
    write_ob = staticmethod(cartpole.CartPole.write_ob)

    def params_of(self, core: Any) -> dict[str, Any]:
        return {**super().params_of(core), "sutton_barto_reward": bool(core._sutton_barto_reward)}

    def write(self, s: np.ndarray, core: Any) -> None:
        super().write(s, core)
        core.total_mass = core.masspole + core.masscart
        core.polemass_length = core.masspole * core.length

    @staticmethod
    def reset(s: Any) -> None:
        low, high = bounds(s, -0.05, 0.05)
        s.x, s.x_dot = pcg.uniform(s, low, high), pcg.uniform(s, low, high)
        s.theta, s.theta_dot = pcg.uniform(s, low, high), pcg.uniform(s, low, high)

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        sine, cosine = math.sin(s.theta), math.cos(s.theta)
        total_mass, moment = s.masspole + s.masscart, s.masspole * s.length
        push = s.force_mag if ac == 1 else -s.force_mag
        drive = (push + moment * s.theta_dot**2 * sine) / total_mass
        inertia = s.length * (4 / 3 - s.masspole * cosine**2 / total_mass)
        swing = (s.gravity * sine - cosine * drive) / inertia
        is_lost = cartpole.move(s, drive - moment * swing * cosine / total_mass, swing)
        return (-1.0 if is_lost else 0.0) if s.sutton_barto_reward else 1.0, is_lost


class PendulumTwin(_Classic):
    kept_state = {**_Classic.kept_state, **_WIDE_ACTION}
    params = pendulum.Pendulum.params
    # The sine takes most of a step's time, so it is cached for the observation and the next step.
    state = {**pendulum.Pendulum.state, "torque": float, "sine_is_of": float}
    state |= {"sine": float, "cosine": float, "torque_is_wide": bool}
    options = {"x_init": math.pi, "y_init": 1.0}
    fields = ("theta", "theta_dot")

    def write(self, s: np.ndarray, core: Any) -> None:
        super().write(s, core)
        kind = np.float64 if s["torque_is_wide"] else np.float32
        core.last_u = kind(s["torque"]) if s["steps"] else None

    def load(self, s: np.ndarray, core: Any, info: Mapping[str, Any]) -> None:
        super().load(s, core, info)
        s["sine_is_of"] = math.nan
        s["torque"] = core.last_u or 0
        s["torque_is_wide"] = isinstance(core.last_u, float)

    @staticmethod
    def reset(s: Any) -> None:
        angle, speed = bounds(s, math.pi, 1.0)
        s.theta, s.theta_dot = pcg.uniform(s, -angle, angle), pcg.uniform(s, -speed, speed)
        note_angle(s)

    @staticmethod
    def step(s: Any, ac: np.ndarray) -> tuple[float, bool]:
        gain = 3 / (s.m * s.l**2)
        s.torque = clip(s.wide_ac if s.is_wide else np.float64(ac[0]), -2.0, 2.0)
        s.torque_is_wide = s.is_wide
        if s.is_wide:
            effort, push = 0.001 * square(s.torque), gain * s.torque
        else:
            torque = np.float32(s.torque)
            effort = np.float64(np.float32(0.001) * libm_powf(torque, np.float32(2)))
            push = np.float64(np.float32(gain) * torque)
        angle = (s.theta + math.pi) % (2 * math.pi) - math.pi
        cost = square(angle) + 0.1 * square(s.theta_dot) + effort
        pendulum.turn(s, 3 * s.g / (2 * s.l) * sine_and_cosine(s)[0] + push)
        note_angle(s)
        return -cost, False

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        ob[1], ob[0] = sine_and_cosine(s)
        ob[2] = s.theta_dot


def note_angle(s: Any) -> None:
    s.sine, s.cosine, s.sine_is_of = math.sin(s.theta), math.cos(s.theta), s.theta


def sine_and_cosine(s: Any) -> tuple[float, float]:
    if s.sine_is_of == s.theta:  # true unless the angle was loaded from a real env
        return s.sine, s.cosine
    return math.sin(s.theta), math.cos(s.theta)


def acrobot_rates(s: Any, motion: acrobot.Motion, torque: float) -> acrobot.Motion:
    angle_1, angle_2, speed_1, speed_2 = motion
    sin_2, cos_2 = math.sin(angle_2), math.cos(angle_2)
    mass_1, mass_2, length = s.link_mass_1, s.link_mass_2, s.link_length_1
    arm_1, arm_2, moi = s.link_com_pos_1, s.link_com_pos_2, s.link_moi
    reach = length**2 + arm_2**2 + 2 * length * arm_2 * cos_2
    inertia = mass_1 * arm_1**2 + mass_2 * reach + moi + moi
    coupling = mass_2 * (arm_2**2 + length * arm_2 * cos_2) + moi
    lever = mass_2 * length * arm_2
    pull_2 = mass_2 * arm_2 * s.gravity * math.cos(angle_1 + angle_2 - math.pi / 2)
    whirl = -lever * square(speed_2) * sin_2 - 2 * lever * speed_2 * speed_1 * sin_2
    weight = (mass_1 * arm_1 + mass_2 * length) * s.gravity * math.cos(angle_1 - math.pi / 2)
    pull_1 = whirl + weight + pull_2
    net_2 = torque + coupling / inertia * pull_1 - lever * square(speed_1) * sin_2 - pull_2
    gain_2 = net_2 / (mass_2 * arm_2**2 + moi - square(coupling) / inertia)
    return speed_1, speed_2, -(coupling * gain_2 + pull_1) / inertia, gain_2


def unwind(angle: float) -> float:
    """Wrap an angle into [-pi, pi] a turn at a time. A remainder would round differently."""
    if abs(angle) > 1e9:
        raise OverflowError("the acrobot's angle has diverged")
    while angle > math.pi:
        angle -= 2 * math.pi
    while angle < -math.pi:
        angle += 2 * math.pi
    return angle


swing = acrobot.stepper(acrobot_rates, unwind)
_OPENING = ("cos_1", "sin_1", "cos_2", "sin_2")


class AcrobotTwin(_Classic):
    """The twin of Acrobot.

    The real env's initial state is float32, for which NumPy has its own implementation of the sine.
    So the first observation of each episode is computed with NumPy.
    """

    state = {**acrobot.Acrobot.state, **dict.fromkeys(_OPENING, np.float32)}
    options = {"low": -0.1, "high": 0.1}
    fields = ("theta1", "theta2", "theta1_dot", "theta2_dot")
    params = acrobot.Acrobot.params
    attribute_names = {key: key.upper() for key in params if key.startswith("link_")}

    def finish_resets(self, memory: Memory, games: np.ndarray) -> None:  # type: ignore[override]
        for index, key in enumerate(self.fields[:2], 1):
            angles = memory.get(key, games).astype(np.float32)
            memory.put(f"cos_{index}", games, np.cos(angles))
            memory.put(f"sin_{index}", games, np.sin(angles))

    def write(self, s: np.ndarray, core: Any) -> None:
        super().write(s, core)
        core.state = core.state.astype(float if s["steps"] else np.float32)

    @staticmethod
    def reset(s: Any) -> None:
        low, high = bounds(s, -0.1, 0.1)
        s.theta1 = np.float32(pcg.uniform(s, low, high))
        s.theta2 = np.float32(pcg.uniform(s, low, high))
        s.theta1_dot = np.float32(pcg.uniform(s, low, high))
        s.theta2_dot = np.float32(pcg.uniform(s, low, high))

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        swing(s, ac - 1.0)
        is_up = -math.cos(s.theta1) - math.cos(s.theta2 + s.theta1) > 1
        return 0.0 if is_up else -1.0, is_up

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        ob[0], ob[1] = math.cos(s.theta1), math.sin(s.theta1)
        ob[2], ob[3] = math.cos(s.theta2), math.sin(s.theta2)
        ob[4], ob[5] = s.theta1_dot, s.theta2_dot
        if s.steps == 0 and s.cos_1:  # `finish_resets` computed these with NumPy
            ob[0], ob[1], ob[2], ob[3] = s.cos_1, s.sin_1, s.cos_2, s.sin_2


def reset_car(s: Any) -> None:
    low, high = bounds(s, -0.6, -0.4)
    s.position = pcg.uniform(s, low, high)


class _Car(_Classic):
    state = mountain_car.MountainCar.state
    options = {"low": -0.6, "high": -0.4}
    fields = ("position", "velocity")
    reset = staticmethod(reset_car)
    write_ob = staticmethod(mountain_car.MountainCar.write_ob)


class MountainCarTwin(_Car):
    params = mountain_car.MountainCar.params

    def write(self, s: np.ndarray, core: Any) -> None:
        super().write(s, core)
        if s["steps"]:
            core.state = tuple(core.state)

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        steepness = math.cos(3 * s.position)
        return -1.0, mountain_car.drive(s, (ac - 1) * s.force, steepness, mountain_car.GOAL)


def rounded(x: float, is_single: bool) -> float:
    return float(np.float64(np.float32(x))) if is_single else x


class MountainCarContinuousTwin(_Car):
    """The twin of MountainCarContinuous.

    The real env mixes float32, float64 and Python numbers. A Python number takes the precision of
    the other operand. The state is float32 from the first step on, and a clipped value is a Python
    number.
    """

    kept_state = {**_Classic.kept_state, **_WIDE_ACTION}
    params = mountain_car.MountainCarContinuous.params

    def write(self, s: np.ndarray, core: Any) -> None:
        super().write(s, core)
        core.state = core.state.astype(np.float32 if s["steps"] else float)

    @staticmethod
    def step(s: Any, ac: np.ndarray) -> tuple[float, bool]:
        given = s.wide_ac if s.is_wide else np.float64(ac[0])
        is_clipped, state_is_single = abs(given) > 1, s.steps > 0
        single: Any = not (is_clipped or s.is_wide)
        push = rounded(clip(given, -1.0, 1.0) * rounded(s.power, single), single)
        pull = s.gravity * math.cos(rounded(3 * s.position, state_is_single))
        change = rounded(push - rounded(pull, single), single)

        single = state_is_single and (is_clipped or not s.is_wide)
        velocity = rounded(s.velocity + rounded(change, single), single)
        fast_enough = velocity >= rounded(s.goal_velocity, single)
        if abs(velocity) > rounded(mountain_car.TOP_SPEED, single):
            velocity = math.copysign(mountain_car.TOP_SPEED, velocity)
            fast_enough, single = velocity >= s.goal_velocity, state_is_single

        position = rounded(s.position + rounded(velocity, single), single)
        left_wall = rounded(mountain_car.LEFT_WALL, single)
        position = clip(position, left_wall, rounded(mountain_car.RIGHT_WALL, single))
        if position == left_wall and velocity < 0:
            velocity = 0.0
        arrived = fast_enough and position >= rounded(mountain_car.CONTINUOUS_GOAL, single)
        s.position, s.velocity = np.float32(position), np.float32(velocity)
        return 100.0 * arrived - square(given) * 0.1, arrived
