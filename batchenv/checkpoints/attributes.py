"""Saves the attributes of live objects, and puts them back into objects of the same classes.

The objects themselves, the *owners*, are never pickled. So one that pickles as its constructor's
arguments, as Gymnasium's ``EzPickle`` does, cannot come back fresh. Set-up, such as a window or a
log file, stays as the live owner has it. ``inventory.py`` says which objects keep their identity.
"""

from __future__ import annotations

import dataclasses
import pickle
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.checkpoints import kinds, memory
from batchenv.checkpoints.contents import expect_fillable, fill
from batchenv.checkpoints.inventory import GIVEN_LATER, Inventory
from batchenv.checkpoints.kinds import ATOMS
from batchenv.checkpoints.reader import Reader
from batchenv.checkpoints.settings import Description, are_alike, describe
from batchenv.checkpoints.writer import ContainerWriter, Writer
from batchenv.core.saved import Restore, StateError
from batchenv.system import plain_pickle
from batchenv.system.plain_pickle import NotPlainError


@dataclasses.dataclass
class Visit:
    """What the rows of a batch have in common during one save or restore, each dict by id.

    With it, an object that they share is read once, and is written once.
    """

    bulk: dict[int, bytes] = dataclasses.field(default_factory=dict)
    descriptions: dict[int, Description] = dataclasses.field(default_factory=dict)
    planned: dict[int, Any] = dataclasses.field(default_factory=dict)  # the contents to be written


class Attributes:
    """The attributes of an inventory's owners, which are saved together so that what they share
    with each other stays shared.

    Each call takes ``values``, which has a dict of the present attributes for each owner. It also
    takes ``live``, which has by name the objects that someone else saves, such as a simulator and
    the arrays of its memory. A reference to one of those is restored as such.
    """

    def __init__(self, inventory: Inventory, common: dict[Any, Any]) -> None:
        """The rows of a batch share the dict ``common``, to store equal values only once."""
        self.inventory = inventory
        self._common = common
        self.refresh()

    def refresh(self) -> None:
        """Call this when the inventory has changed."""
        inventory = self.inventory
        kept = {**inventory.unsaved, **inventory.compared, **inventory.in_place}
        self._paths = {id(value): path for path, value in kept.items()}
        has_containers = any(type(x) in (list, dict, set, bytearray, tuple) for x in kept.values())
        self._writer = ContainerWriter if has_containers else Writer
        self._shared_arrays = [
            x
            for x in inventory.in_place.values()
            if isinstance(x, np.ndarray) and x.nbytes and not x.dtype.hasobject
        ]
        self._live = {id(x): f"owner {i}" for i, x in enumerate(inventory.owners)}
        self._live |= {id(x): f"other {i}" for i, x in enumerate(inventory.others)}
        self._by_name = dict(
            [(f"owner {i}", x) for i, x in enumerate(inventory.owners)]
            + [(f"other {i}", x) for i, x in enumerate(inventory.others)]
        )
        # The attributes that the owners, and the classes of their parts, have from the start.
        first_names = {
            **{str(index): " ".join(sorted(x)) for index, x in enumerate(inventory.names)},
            **{kind: " ".join(sorted(example)) for kind, example in inventory.examples.items()},
        }
        self._first_names = self._common.setdefault(repr(first_names), first_names)

    def dump(
        self, values: Sequence[dict[str, Any]], live: Mapping[str, Any], visit: Visit
    ) -> tuple[Any, ...]:
        """Return the state, as plain data."""
        set_up = [
            [name for name, x in each.items() if type(x) not in ATOMS and kinds.is_set_up(x)]
            for each in values
        ]
        for each, names in zip(values, set_up, strict=True):
            for name in names:
                del each[name]
        try:
            writer, data = self._write((values, set_up), live, visit)
        except Exception as error:
            raise self._blame(values, live, error) from None
        inventory = self.inventory
        notes = {}
        for path in writer.met_paths:
            if path in inventory.compared:
                notes[path] = "compared", self._describe(inventory.compared[path], visit)
            elif path in inventory.as_given and self._is_unchanged(path, visit):
                notes[path] = "unchanged", inventory.as_given[path]
        return data, writer.has_code, writer.bulk, notes, self._first_names

    def _write(self, value: Any, live: Mapping[str, Any], visit: Visit) -> tuple[Writer, bytes]:
        names = {**self._live, **{id(x): name for name, x in live.items()}} if live else self._live
        blocks = [*(x for x in live.values() if type(x) is np.ndarray), *self._shared_arrays]
        writer = self._writer(self.inventory, self._paths, names, blocks, {}, visit.bulk)
        data = writer.write(value)
        if overlaps := memory.overlapping_blocks(writer.arrays):
            writer = self._writer(self.inventory, self._paths, names, blocks, overlaps, visit.bulk)
            data = writer.write(value)
        return writer, data

    def _blame(
        self, values: Sequence[dict[str, Any]], live: Mapping[str, Any], error: Exception
    ) -> StateError:
        for owner, each in zip(self.inventory.owners, values, strict=True):
            for name, value in each.items():
                try:
                    self._write([value], live, Visit())
                except Exception as cause:
                    return StateError(
                        f"{type(owner).__name__} cannot be saved, because of its attribute "
                        f"{name!r} ({cause}). Give it methods get_state and set_state"
                    )
        return StateError(f"{self._name} cannot be saved: {error}")

    @property
    def _name(self) -> str:
        return type(self.inventory.owners[0]).__name__

    def _describe(self, value: Any, visit: Visit) -> Description:
        if id(value) not in visit.descriptions:
            visit.descriptions[id(value)] = describe(value, self.inventory.stops)
        return visit.descriptions[id(value)]

    def _is_unchanged(self, path: str, visit: Visit) -> bool:
        value = self.inventory.in_place[path]
        if id(value) not in visit.descriptions:
            visit.descriptions[id(value)] = self.inventory.describe_setting(value)
        return visit.descriptions[id(value)] == self.inventory.as_given[path]  # type: ignore[no-any-return]

    def plan_load(
        self,
        saved: tuple[Any, ...],
        values: Sequence[dict[str, Any]],
        live: Mapping[str, Any],
        trusted: bool,
        visit: Visit,
    ) -> Restore:
        """Check that the state fits, and return a function that puts it back."""
        data, has_code, bulk, notes, first_names = saved
        new_names = self._names_gained_since(first_names)
        unlinked = self._check_shared(notes, visit)
        reader = Reader(self.inventory, {**self._by_name, **live}, trusted, new_names, unlinked)
        try:
            (saved_values, set_up), *batches = reader.read(data, has_code)
            fills = [
                planned
                for batch in batches
                for target, contents, place in batch
                if (planned := self._plan_fill(target, contents, place, bulk, visit)) is not None
            ]
        except NotPlainError as error:
            raise untrusted(f"the state of {self._name}", error) from None
        if len(saved_values) != len(values):
            raise StateError(f"the saved {self._name} had different wrappers from this one")
        kept = [[*names, *new_names.get(str(i), ())] for i, names in enumerate(set_up)]
        restore_owners = self.plan_assignments(saved_values, values, kept)

        def restore() -> None:
            for target, contents in fills:
                fill(target, contents, new_names.get(type(target).__qualname__, ()))
            restore_owners()

        return restore

    def plan_assignments(
        self,
        saved: Sequence[dict[str, Any]],
        values: Sequence[dict[str, Any]],
        kept: Sequence[Collection[str]],
    ) -> Restore:
        """Plan to give each owner its saved attributes. Of its others, it keeps only those in
        ``kept``, since an attribute that the saved owner had yet to make must be made again."""
        changes = []
        for owner, data, now, names in zip(
            self.inventory.owners, saved, values, kept, strict=False
        ):
            set_up = {k for k, x in now.items() if type(x) not in ATOMS and kinds.is_set_up(x)}
            for name in set_up:
                data.pop(name, None)
            changes.append((owner, data, now.keys() - data.keys() - set_up - set(names)))

        def restore() -> None:
            for owner, data, extra in changes:
                for name in extra:
                    object.__delattr__(owner, name)
                for name, value in data.items():
                    object.__setattr__(owner, name, value)

        return restore

    def _names_gained_since(self, first_names: Mapping[str, str]) -> dict[str, set[str]]:
        """Return the attributes that a newer version of a class has from the start."""
        if first_names == self._first_names:
            return {}
        return {
            key: set(names.split()) - set(first_names[key].split())
            for key, names in self._first_names.items()
            if key in first_names
        }

    def _check_shared(self, notes: Mapping[str, Any], visit: Visit) -> list[str]:
        """Refuse to write over a shared object that is a different setting, and not an earlier or
        later state of the saved one. Return the paths of those that can get a copy instead."""
        inventory, unlinked = self.inventory, []
        for path, (note, description) in notes.items():
            name = path.partition(".")[2]
            if note == "compared" and path in inventory.compared:
                if not are_alike(description, self._describe(inventory.compared[path], visit)):
                    raise StateError(
                        f"{self._name} shares its {name} with the rest of the program, and that "
                        "has changed since the save. batchenv cannot write into a "
                        f"{type(inventory.compared[path]).__name__}, so restore it first"
                    )
            elif path in inventory.as_given and not are_alike(
                description, inventory.as_given[path]
            ):
                if not self._is_unchanged(path, visit):
                    continue
                if not path.startswith(GIVEN_LATER):
                    raise StateError(
                        f"the saved {self._name} was made with a different {name}; make "
                        "the env as it was made when the state was saved"
                    )
                unlinked.append(path)
        return unlinked

    def _plan_fill(
        self, target: Any, contents: Any, place: int | None, bulk: Sequence[bytes], visit: Visit
    ) -> tuple[Any, Any] | None:
        """Return the object and its contents, unless an earlier row has planned to write those."""
        stored = contents if place is None else bulk[place]
        path = self._paths.get(id(target))
        if path is None:  # it is a new object
            if isinstance(target, type | types.ModuleType) or id(target) in self._live:
                raise NotPlainError("change to a class or a module")
        elif path not in self.inventory.in_place:
            return None
        elif id(target) in visit.planned:
            earlier, stops = visit.planned[id(target)], self.inventory.stops
            if earlier is not stored and describe(earlier, stops) != describe(stored, stops):
                raise StateError(
                    f"the rows of this env share their {path.partition('.')[2]}, but the saved "
                    "rows had different ones. Use as many workers as the state was saved with"
                )
            return None
        else:
            visit.planned[id(target)] = stored
        is_pickled = place is not None and not isinstance(target, np.ndarray)
        contents = plain_pickle.loads(stored, trusted=False) if is_pickled else stored
        expect_fillable(path or "", target, contents)
        return target, contents


def untrusted(what: str, error: pickle.UnpicklingError) -> StateError:
    return StateError(
        f"{what} holds a {error}, and reading that could run any code. If you trust the file, load "
        "it with trusted=True"
    )
