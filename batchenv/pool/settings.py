"""The settings of the caller's interpreter that are applied in a worker, on any machine."""

from __future__ import annotations

import builtins
import logging
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class InterpreterSettings:
    argv: list[str]
    warning_filters: list[tuple[Any, ...]]  # with each category as its module and name
    logs_warnings: bool
    float_errors: dict[str, Any]
    log_levels: dict[str, int]
    disabled_log_level: int
    silent_loggers: list[str]

    @classmethod
    def capture(cls) -> InterpreterSettings:
        return cls(
            argv=list(sys.argv),
            warning_filters=[
                (action, message, _name_of(category), module, line)
                for action, message, category, module, line in warnings.filters
            ],
            logs_warnings=getattr(warnings.showwarning, "__module__", "") == "logging",
            # The modes "call" and "log" need a callback, which would run in the wrong process.
            float_errors={k: v for k, v in np.geterr().items() if v not in ("call", "log")},
            log_levels={name: logger.level for name, logger in loggers().items() if logger.level},
            disabled_log_level=logging.root.manager.disable,
            silent_loggers=[name for name, logger in loggers().items() if _is_silent(logger)],
        )

    def apply(self) -> None:
        sys.argv[:] = self.argv
        warnings.resetwarnings()
        warnings.filters.extend(  # type: ignore[attr-defined]
            (action, message, _category(name), module, line)
            for action, message, name, module, line in self.warning_filters
        )
        logging.captureWarnings(self.logs_warnings)
        np.seterr(**self.float_errors)
        logging.root.setLevel(logging.NOTSET)
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self.disabled_log_level)
        for name in self.silent_loggers:
            logging.getLogger(name).disabled = True


def _is_silent(logger: logging.Logger) -> bool:
    only_discards = {type(handler) for handler in logger.handlers} == {logging.NullHandler}
    return logger.disabled or (only_discards and not logger.propagate)


def loggers() -> dict[str, logging.Logger]:
    """Return every logger by name, with the root under ``""``."""
    named = list(logging.root.manager.loggerDict.items())
    return {"": logging.root, **{k: v for k, v in named if isinstance(v, logging.Logger)}}


def _name_of(category: Any) -> tuple[str, str]:
    if isinstance(category, _CategoryByName):  # this process is itself a worker
        return category.name
    return getattr(category, "__module__", ""), getattr(category, "__qualname__", "")


def _category(name: tuple[str, str]) -> type:
    if name[0] == "builtins":
        return getattr(builtins, name[1])  # type: ignore[no-any-return]
    return _CategoryByName(name[1], (Warning,), {"name": name})


class _CategoryByName(type):
    """A stand-in for a warning category in a filter, which matches by name.

    With it, a worker can ignore torch's warnings, for example, without importing torch.
    """

    name: tuple[str, str]

    def __subclasscheck__(cls, category: type) -> bool:
        return cls.name in map(_name_of, category.__mro__)
