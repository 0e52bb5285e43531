"""Runs a user's ``NativeEnv`` as the twin of their Gymnasium env.

Each field of the ``NativeEnv`` corresponds to the real env's attribute of the same name. Its random
numbers come from the real env's own ``np_random``.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from batchenv.envs.native import distributions
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.blueprint import Blueprint, Param
from batchenv.envs.native.cloning import Cloner
from batchenv.envs.native.fingerprint import names_in
from batchenv.twins.attributes import has_setting, is_plain_data, load_attribute, write_attribute
from batchenv.twins.base import Twin
from batchenv.twins.compiled_steps import CompiledStepTwin, StepRules
from batchenv.twins.real_envs import NoTwinError, RealEnvs
from batchenv.twins.rules import NOT_RULES


class NativeRules(StepRules):
    def __init__(self, kind: type[NativeEnv], real: RealEnvs) -> None:
        super().__init__(real)
        if kind.agents != 1:
            raise real.refusal(f"{kind.__name__} has several agents")
        self.can_reset = hasattr(kind, "reset")
        self.blueprint, names_read = _blueprint_of(kind, real)
        # The attributes after a reset, and after the one step that the spare env takes.
        self._types = real.attributes_after_reset, vars(real.core)
        attributes = real.attributes_after_reset
        has_no_count = real.time_limit is None and not {"steps", "_steps"} & attributes.keys()
        is_limited = (kind.max_episode_steps or np.inf) < (real.time_limit or np.inf)
        if is_limited or (has_no_count and "steps" in names_read):
            raise real.refusal(
                f"the real env does not count steps as {kind.__name__} does. In place of "
                "max_episode_steps and s.steps, count them in a field that is named after the real "
                "env's attribute, and return (reward, terminated, truncated) from step"
            )
        # The real env's attribute for each field. Its name may have a leading underscore.
        self._names = {
            field: name
            for field in (*kind.state, *kind.params, "steps")
            for name in (f"_{field}", field)
            if hasattr(real.core, name)
        }
        for field in {*kind.state, *kind.params} - self._names.keys():
            raise real.refusal(
                f"{kind.__name__} has the field {field!r}, but the real env has no attribute of "
                "that name after a reset. Name each field after the attribute that it represents"
            )
        self._params = set(kind.params)
        others = attributes.keys() - {*self._names.values(), *NOT_RULES}
        self.settings = {x: attributes[x] for x in others if is_plain_data(attributes[x])}
        self._generators: dict[int, Any] = {}  # kept alive, since the records have their addresses

    def load(self, s: np.ndarray, core: Any) -> None:
        for name, value in self.settings.items():
            if not has_setting(core, name, value):
                raise NoTwinError(
                    f"its {name} is not the same in every row and episode. Declare it in params; "
                    "and if the real reset sets it, leave out the twin's own reset"
                )
        for field, name in self._names.items():
            load_attribute(core, name, s[field])
        self._generators[id(core)] = generator = core.np_random.bit_generator
        s[distributions.GENERATOR] = generator.ctypes.bit_generator.value

    def write(self, s: np.ndarray, core: Any) -> None:
        for field in self._names.keys() - self._params:
            name = self._names[field]
            like = self._types[bool(s["steps"])].get(name)
            write_attribute(core, name, s[field], like)

    def finish_resets(self, twin: CompiledStepTwin, rows: np.ndarray) -> None:
        if example := self.real.first_results.reset_info:
            infos = twin.games.present_infos()
            for row in rows.tolist():
                values = {key: infos[key][row] for key in example if key in infos}
                twin.reset_infos[row] = {key: _like(example[key], x) for key, x in values.items()}


def _like(example: Any, value: Any) -> Any:
    return value.copy() if isinstance(example, np.ndarray | np.generic) else value.tolist()


def _blueprint_of(kind: type[NativeEnv], real: RealEnvs) -> tuple[Blueprint, set[str]]:
    """Return the class's blueprint, and the names that its code reads.

    The blueprint uses the real env's spaces and random generator. The class's parameters become
    fields that a reset keeps, since each row loads them from its real env.
    """
    without_reset = type(kind.__name__, (kind,), {"reset": lambda s: None})
    declarations: Any = object.__new__(kind if hasattr(kind, "reset") else without_reset)
    vars(declarations).update(ob_space=real.ob_space, ac_space=real.ac_space, params={})
    defaults = {
        key: np.asarray(value.default if isinstance(value, Param) else value)
        for key, value in kind.params.items()
    }
    kept = {key: (value.dtype, value.shape) for key, value in defaults.items()}
    blueprint = Blueprint.of(
        declarations, {**kept, distributions.GENERATOR: np.uint64}, Twin.traits
    )
    clone = Cloner(
        lambda function, scope: function.__code__,
        lambda original, copy: distributions.AS_IN_NUMPY.get(original, copy),
    )
    functions = {key: clone(function) for key, function in blueprint.functions.items()}
    originals = [getattr(original, "py_func", original) for original, _ in clone.pairs]
    names = {name for original in originals for name in names_in(original.__code__)}
    return dataclasses.replace(blueprint, functions=functions), names
