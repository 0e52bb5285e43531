"""Saves an adapter together with its env.

An adapter has a little state of its own, such as which rows are waiting for a next-step reset. That
must stay in step with the env. So it is saved and restored whether ``get_state`` and ``set_state``
are given the adapter, or the env beneath it.
"""

from __future__ import annotations

import weakref
from typing import ClassVar

from batchenv.checkpoints.tree import Layer, Saved
from batchenv.core.env import Env
from batchenv.core.explanation import explain_lines
from batchenv.core.saved import Columns, Restore, in_turn
from batchenv.core.snapshot import snapshot
from batchenv.core.stepper import Stepper

_KIND = "an adapter"
# By the id of an env: the latest adapter over it, which keeps that env alive.
_adapters: weakref.WeakValueDictionary[int, Adapter] = weakref.WeakValueDictionary()


class Adapter:
    """The base of our adapters to other libraries. A subclass calls ``_adapt`` as it is made."""

    _stepper: Stepper
    # The attributes to save: lists with an item for each row, and values for the whole adapter.
    _row_attributes: ClassVar[tuple[str, ...]] = ()
    _whole_attributes: ClassVar[tuple[str, ...]] = ()

    def _adapt(self, env: Env) -> None:
        self._adapted = env
        _adapters[id(env)] = self

    def explain_lines(self) -> list[str]:
        return explain_lines(self._adapted)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} over {vars(self).get('_adapted')!r}>"

    def _wait_for_queued_steps(self) -> None:
        """Wait for any steps that a library, such as JAX, has accepted and not yet taken."""

    def _is_between_steps(self) -> bool:
        return self._stepper.is_between_steps

    def _save_adapter(self) -> Columns:
        num = self._adapted.num
        return {
            **self._stepper.save(),
            **{name: snapshot(list(getattr(self, name))) for name in self._row_attributes},
            **{name: [snapshot(getattr(self, name))] * num for name in self._whole_attributes},
        }

    def _plan_load_adapter(self, rows: Columns) -> Restore:
        """``rows`` may have been saved by an adapter of another class."""

        def restore_attributes() -> None:
            for name in rows.keys() & self._row_attributes:
                setattr(self, name, snapshot(list(rows[name])))
            for name in rows.keys() & self._whole_attributes:
                setattr(self, name, snapshot(rows[name][0]))

        return in_turn([self._stepper.plan_load(rows), restore_attributes])


def adapter_over(env: Env) -> Adapter | None:
    return _adapters.get(id(env))


def with_adapter(rows: Columns, saved: Saved) -> Saved:
    return Layer(_KIND, saved.num, rows, inner=saved, settings={}) if rows else saved


def without_adapter(saved: Saved) -> tuple[Columns, Saved]:
    """Return the arguments of ``with_adapter``."""
    if isinstance(saved, Layer) and saved.kind == _KIND and saved.inner is not None:
        return saved.rows, saved.inner
    return {}, saved
