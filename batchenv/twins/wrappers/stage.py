"""A stage runs one wrapper for all the rows of a batch.

A stage can always run each row's real wrapper, which is correct by construction. Where that is
slow, the stage also has a batched form in NumPy. That form is used once it has matched the real
wrapper byte for byte on the batch's first few observations. This catches most changes in a new
release of the wrapper's library, but not one that only shows later in an episode.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.core.snapshot import same

_TRIALS = 4
EVERY_ROW = slice(None)


class Returned:
    """The results of a step or a reset for some rows. Each stage changes them in place.

    The lists have an item for each of ``rows``, of the type that a real wrapper would be given.
    Observations are converted between a batch and a list only when a stage needs the other form.
    """

    rewards: list[Any]
    terminated: list[Any]
    truncated: list[Any]

    def __init__(self, rows: Sequence[int], index: Any, batch: Any) -> None:
        self.rows = rows
        self.index = index  # the same rows, as a slice or an array
        self.infos: list[dict[str, Any]] | None = None  # what the wrappers add to the env's own
        self._batch = batch
        self._each: list[Any] | None = None

    def batch(self) -> Any:
        if self._batch is None:
            self._batch = stacked(self._each)
        return self._batch

    def each(self) -> list[Any]:
        if self._each is None:
            self._each = unstacked(self._batch)
        return self._each

    def set_batch(self, batch: Any) -> None:
        self._batch, self._each = batch, None

    def set_each(self, each: list[Any]) -> None:
        self._batch, self._each = None, each


def stacked(each: Any) -> Any:
    first = each[0]
    if isinstance(first, dict):
        return {key: stacked([item[key] for item in each]) for key in first}
    if isinstance(first, tuple):
        return tuple(stacked(items) for items in zip(*each, strict=True))
    return np.array(each, object if isinstance(first, str) else None)


def unstacked(batch: Any) -> list[Any]:
    if isinstance(batch, dict):
        columns = map(unstacked, batch.values())
        return [dict(zip(batch, items, strict=True)) for items in zip(*columns, strict=True)]
    if isinstance(batch, tuple):
        return list(zip(*map(unstacked, batch), strict=True))
    # A real env returns a discrete value as a Python int.
    if batch.ndim == 1 and batch.dtype.kind == "i":
        return batch.tolist()  # type: ignore[no-any-return]
    return items_of(batch)


def items_of(array: np.ndarray) -> list[Any]:
    """Return ``list(array)``, avoiding the exception that ends iteration over an array."""
    return list(map(array.__getitem__, range(len(array))))


def is_identical(a: Any, b: Any) -> bool:
    """Return whether two batches have the same structure, dtypes and bytes."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and not a.dtype.hasobject:
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(is_identical(a[key], b[key]) for key in a)
    return same(a, b)


class Stage:
    """The base class of stages.

    ``wrappers`` has each row's real wrapper. ``twin`` is the twin of the envs beneath them.
    """

    changes_actions = False
    keeps_state_in_wrappers = False  # if true, the real wrappers' attributes are always current

    def __init__(self, wrappers: list[Any], twin: Any) -> None:
        self.wrappers = wrappers
        self.twin = twin

    def act(self, actions: np.ndarray, rows: Sequence[int]) -> np.ndarray:
        """Return the actions to pass on. Only those of ``rows`` will be taken."""
        raise NotImplementedError

    def step(self, results: Returned) -> None:
        pass

    def reset(self, results: Returned, seeds: Sequence[Any], options: Sequence[Any]) -> None:
        """Process a reset. ``seeds`` and ``options`` have an item for each row of the batch."""

    def write_row(self, row: int) -> None:
        """Bring the real wrapper of ``row`` up to date."""

    def are_alike(self, *names: str) -> bool:
        """Return whether these attributes are equal in all the rows' wrappers."""
        first = [getattr(self.wrappers[0], name, None) for name in names]
        return all(same([getattr(x, name, None) for name in names], first) for x in self.wrappers)


class _Inner:
    """Stands in for the env beneath a real wrapper, and returns what the twin has computed."""

    result: Any = None
    row = 0

    def __init__(self, render: Callable[[int], Any]) -> None:
        self._render = render

    def step(self, action: Any) -> Any:
        return self.result

    def reset(self, **kwargs: Any) -> Any:
        return self.result

    def render(self) -> Any:
        return self._render(self.row)


class RealWrappers(Stage):
    """Calls each row's real ``step`` and ``reset``, for wrappers that never read observations.

    They keep their own state, and write their own files. A row's wrapper may be ``None``.
    """

    keeps_state_in_wrappers = True

    def __init__(self, wrappers: list[Any], twin: Any) -> None:
        super().__init__(wrappers, twin)
        self._inner = _Inner(twin.render)
        self._reads_infos = any(getattr(wrapper, "info_keywords", ()) for wrapper in wrappers)

    def step(self, results: Returned) -> None:
        inner, wrappers = self._inner, self.wrappers
        rewards, terminated, truncated = results.rewards, results.terminated, results.truncated
        if results.infos is None:
            results.infos = [{} for _ in results.rows]
        infos = results.infos
        if self._reads_infos and (any(terminated) or any(truncated)):
            own = self.twin.infos()
            for place, row in enumerate(results.rows):
                own[row].pop("reset_info", None)
                infos[place] = {**own[row], **infos[place]}
        for place, row in enumerate(results.rows):
            if (wrapper := wrappers[row]) is None:
                continue
            inner.row = row
            inner.result = None, rewards[place], terminated[place], truncated[place], infos[place]
            env, wrapper.env = wrapper.env, inner
            try:
                _, rewards[place], terminated[place], truncated[place], _ = wrapper.step(None)
            finally:
                wrapper.env = env

    def reset(self, results: Returned, seeds: Sequence[Any], options: Sequence[Any]) -> None:
        inner = self._inner
        for row in results.rows:
            if (wrapper := self.wrappers[row]) is None:
                continue
            inner.row, inner.result = row, (None, {})
            env, wrapper.env = wrapper.env, inner
            try:
                wrapper.reset(seed=seeds[row], options=options[row])
            finally:
                wrapper.env = env


class Checked(Stage):
    """A stage with a batched form, which is used only after it has matched the real wrappers."""

    def __init__(self, wrappers: list[Any], twin: Any) -> None:
        super().__init__(wrappers, twin)
        self.has_batched_form = self.can_be_batched()
        self.is_trusted = False
        self._trials_left = _TRIALS

    def can_be_batched(self) -> bool:
        return False

    def note_trial(self, batched: Any, real: Any) -> None:
        self._trials_left -= 1
        self.has_batched_form = is_identical(batched, real)
        self.is_trusted = self.has_batched_form and not self._trials_left


class Observations(Checked):
    """The stage of an ``ObservationWrapper``. Without ``batched``, it runs the real wrappers."""

    reads_env = False  # whether the real wrapper reads the env's state directly

    def batched(self, batch: Any, index: Any) -> Any:
        raise NotImplementedError

    def is_ready(self, results: Returned) -> bool:
        """Prepare for a trial of the batched form, and return whether it can be tried yet."""
        return True

    def load(self) -> None:
        """Copy the real wrappers' state into the stage, after a trial."""

    def step(self, results: Returned) -> None:
        if self.reads_env and self.twin.obstacle is not None:  # the twin lacks a row's state
            self.run_real_wrappers(results)
        elif self.is_trusted:
            results.set_batch(self.batched(results.batch(), results.index))
        elif self.has_batched_form and self.is_ready(results):
            batched = self.batched(results.batch(), results.index)
            self.run_real_wrappers(results)
            self.note_trial(batched, results.batch())
            self.load()
        else:
            self.run_real_wrappers(results)

    def reset(self, results: Returned, seeds: Sequence[Any], options: Sequence[Any]) -> None:
        self.step(results)

    def run_real_wrappers(self, results: Returned) -> None:
        for row in results.rows if self.reads_env else ():
            self.twin.real_row(row)
        pairs = zip(results.rows, results.each(), strict=True)
        results.set_each([self.wrappers[row].observation(ob) for row, ob in pairs])
