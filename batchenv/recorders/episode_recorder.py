"""The base of the two recorders of episodes, which differ only in how they store them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from batchenv.checkpoints.state import state_of_row, state_within_checkpoint
from batchenv.core.batch import direct_batch
from batchenv.core.calls import GET_NEXT_PARAMS, call_in_passing
from batchenv.core.env import Env
from batchenv.core.events import Event, Jump, Reset, Step
from batchenv.core.info import STEP_LOST, WORKER_ERROR, without_unread_frame
from batchenv.core.layout import Layout, plain_form
from batchenv.core.saved import Restore
from batchenv.core.traits import Change
from batchenv.core.wrapper import unwrap
from batchenv.errors import NoMethodError, UsageError, chosen_rows
from batchenv.recorders.episode_file import OWN_KEYS
from batchenv.recorders.recorder import Recorder, Schedule, as_schedule
from batchenv.recorders.tape import Tape
from batchenv.system.locks import one_thread_at_a_time
from batchenv.system.plain_pickle import is_plain

_TAKEN = (*OWN_KEYS, "next_ob", "terminated", "has_next_ob")


class EpisodeRecorder(Recorder, changes=()):
    """A subclass gives ``_tape`` its sink, and then calls ``_start``."""

    # These are set by the hooks. A checkpoint of a subclass must know them for ours.
    _ending: tuple[np.ndarray, Any] | None
    _infos: list[dict[str, Any]]

    def __init__(
        self,
        env: Env,
        rows: Iterable[int] | None,
        episodes: Schedule,
        drop_info: Iterable[str] | bool,
        eager: bool,
    ) -> None:
        super().__init__(env, keeps="records", eager=eager)
        self._rows = chosen_rows("rows", rows, self.num)
        self._places = slice(None) if rows is None else self._rows
        if isinstance(drop_info, str) or not isinstance(drop_info, Iterable | bool):
            raise UsageError(f"drop_info must be a list of keys, or True; got {drop_info!r}")
        self._keeps_info = drop_info is not True
        self._dropped = frozenset(() if isinstance(drop_info, bool) else drop_info)
        self._source_progress = unwrap(env)._stack_progress
        self._param_changes = 0
        self._has_uncast_actions = False
        self._as_plain_data = plain_form(env.ac_space)
        self._extras: dict[str, np.ndarray] = {}  # for the coming step
        self._extra_shapes: dict[str, tuple[int, ...]] | None = None  # which the first step fixes
        self._tape = Tape(env, self._rows, None if episodes is None else as_schedule(episodes))

    def _start(self) -> None:
        _, ob, first = self.env.observe()
        infos = self.env.get_info() if self._keeps_info else []
        self._keeps_frames = "rgb" not in self._dropped and any("rgb" in info for info in infos)
        self._bare_batch = direct_batch(self.env, ignored=Change.INFOS)
        every_row = np.ones(self.num, bool)
        self._pick_up(every_row, first, resets_known=self._source_progress.is_fresh())
        self._store(every_row, ob, first, infos)
        self._start_recording()

    @one_thread_at_a_time
    def annotate(self, **extras: Any) -> None:
        """Record the agent's own values with the next step, as in ``annotate(logp=logp)``.

        Each value is an array or a tensor of numbers, with an item for each row. The saved episode
        has it under the same name, with an item for each step. So every step needs the same names.
        """
        self.catch_up()
        arrays = {name: self._extra_array(name, value) for name, value in extras.items()}
        self._extras = {**self._extras, **arrays}

    def _extra_array(self, name: str, value: Any) -> np.ndarray:
        if name in _TAKEN:
            raise UsageError(f"an episode has its own {name!r}; give this extra another name")
        try:
            array = np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
        except (TypeError, ValueError) as error:
            raise UsageError(f"the extra {name!r} cannot be read as an array: {error}") from None
        if array.dtype.kind not in "biuf" or array.shape[:1] != (self.num,):
            raise UsageError(
                f"the extra {name!r} must be numbers, with an item for each of the {self.num} "
                f"rows; got {array.dtype} of shape {array.shape}"
            )
        shapes = self._extra_shapes
        if shapes is not None and shapes.get(name) != array.shape:
            raise UsageError(
                f"the extra {name!r} has shape {array.shape}, but the first step had "
                f"{shapes or 'no extras'}; give every step the same"
            )
        return array

    def _take_extras(self) -> dict[str, np.ndarray]:
        """Those of the step that has been taken, for the recorded rows."""
        extras, self._extras = self._extras, {}
        if self._extra_shapes is None:
            self._extra_shapes = {name: array.shape for name, array in extras.items()}
        return extras and {name: extras[name][self._places] for name in self._extra_shapes}

    def _restore_with(self, restore: Restore, was_saved: bool) -> None:
        super()._restore_with(restore, was_saved)
        self._keep_states()

    def _keep_states(self) -> None:
        """So that what follows a ``set_state`` can be replayed."""
        origin = self.env._stack_traits.origin
        if origin is not None and origin.agents == 1 and is_plain(origin.kwargs):
            state = state_within_checkpoint(unwrap(self.env))
            for index in self._wanted_indices():
                track = self._tape.mark_unusual(index)
                track.state, track.resets = state_of_row(state, track.row), []

    def _expect_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError(
                "this recorder was made in another process, and a fork would lose what it records; "
                "make the recorder in the process that steps it"
            )

    def before_step(self) -> None:
        self._expect_own_process()
        if self._extra_shapes and len(self._extras) < len(self._extra_shapes):
            missing = [name for name in self._extra_shapes if name not in self._extras]
            raise UsageError(f"earlier steps had the extras {missing}; annotate this one too")
        self._follow_params()
        self._has_uncast_actions = not self._stack_progress.options.casts_actions

    def _wanted_indices(self) -> Iterable[int]:
        wanted = self._tape.wanted
        return range(len(self._rows)) if wanted is None else wanted.nonzero()[0].tolist()

    def prefetch(self, event: Event) -> None:
        self._ending = None
        if type(event) is Step and self._as_plain_data is not None:
            event.ac = np.fromiter(map(self._as_plain_data, event.ac), object, self.num)
        if type(event) is Reset:
            self._follow_params()
        elif type(event) is Step and np.count_nonzero(event.ended[self._places]):
            self._ending = self._ending_of(event)
        is_needed = self._keeps_info or self._ending is not None
        self._infos = event.infos if is_needed and (self._keeps_frames or event.has_infos) else []
        if self._keeps_frames:
            for index in self._wanted_indices():
                self._infos[self._rows[index]].get("rgb")  # which renders it, and keeps it

    def on_step(self, step: Step) -> None:
        tape, infos, places = self._tape, self._infos, self._places
        if self._has_uncast_actions:
            leaves = map(np.asarray, Layout(self.ac_space, "action").flatten(step.ac))
            dtype = next(leaf.dtype for leaf in leaves if leaf.dtype.kind == "f")
            for index in range(len(self._rows)):
                tape.mark_unusual(index).action_dtype = dtype.name
        moved = None if step.all_moved else step.moved[places].copy()
        ended = step.ended[places].copy()
        last_infos = None
        # A row that has not moved has a new worker, or has taken a step that is not to count.
        off_record = [] if moved is None else np.flatnonzero(~moved).tolist()
        if infos:
            last_infos = {}
            for index in ended.nonzero()[0].tolist():
                info = infos[self._rows[index]]
                last_infos[index] = self._last_info(info)
                if STEP_LOST in info:  # by a pool that is out of sight, behind another library
                    tape.cut(index, truncated=True)
                    moved = np.ones_like(ended) if moved is None else moved
                    moved[index] = ended[index] = False
                if WORKER_ERROR in info:
                    off_record.append(index)
        tape.add_step(step, moved, ended, self._ending, self._take_extras(), last_infos)
        for index in off_record:
            tape.mark_unusual(index).resets = None
        if infos:
            first = step.ended if step.all_moved else step.ended | ~step.moved
            tape.set_infos(self._kept_infos(first, infos))

    def _ending_of(self, step: Step) -> tuple[np.ndarray, Any]:
        """Return the truncation flags and last observations, valid in the rows that have ended."""
        backend = None if self._bare_batch is None else self._bare_batch._backend
        if backend is not None and backend.is_movable:  # its own arrays cost nothing to get
            return backend.buffers.truncated, backend.ob_layout.build(backend.buffers.last_ob)
        last_ob = step.next_ob
        return np.asarray(step.truncated), last_ob

    def _last_info(self, info: dict[str, Any]) -> dict[str, Any]:
        return self._own(without_unread_frame(info), "reset_info", "rgb") if info else {}

    def _pick_up(self, mask: np.ndarray, first: np.ndarray, resets_known: bool) -> None:
        """Have the rows of ``mask`` begin at wherever the env now is."""
        for index, row in enumerate(self._rows):
            if mask[row]:
                track = self._tape.mark_unusual(index)
                track.state = None
                track.saw_start = bool(first[track.row])
                track.resets = [] if resets_known and track.saw_start else None

    def _store(
        self, mask: np.ndarray, ob: Any, first: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        """Store the observations and infos with which the rows of ``mask`` begin."""
        self._tape.end_cuts()  # which says whether the new episodes are wanted
        self._tape.begin(mask[self._places], ob, self._kept_infos(first, infos))

    def _kept_infos(self, first: np.ndarray, infos: list[dict[str, Any]]) -> list[Any] | None:
        """For each recorded row, the info that goes with its current observation."""
        if not self._keeps_info or not any(infos):
            return None
        kept: list[Any] = [None] * len(self._rows)
        for index in self._wanted_indices():
            kept[index] = self._keep(infos[self._rows[index]], bool(first[self._rows[index]]))
        return kept

    def _keep(self, info: dict[str, Any], opens: bool) -> dict[str, Any]:
        kept = without_unread_frame(info)
        if opens and "reset_info" in kept:  # the rest is the last info of the episode before
            kept = dict(kept["reset_info"] or {})
        if "rgb" in info and "rgb" not in self._dropped:
            kept["rgb"] = info["rgb"]
        return self._own(kept)

    def _own(self, info: dict[str, Any], *also_dropped: str) -> dict[str, Any]:
        for key in (*self._dropped, *also_dropped):
            info.pop(key, None)
        return self._tape.copier.copy(info, "info") if info and self._keeps_info else {}

    def _follow_params(self) -> None:
        changes = self._source_progress.param_changes
        if changes != self._param_changes:
            with contextlib.suppress(NoMethodError):  # its state has been set, but it has none
                self._tape.origins.next_params = call_in_passing(self.env, GET_NEXT_PARAMS)
            self._param_changes = changes

    _abandons_episodes = False  # true only within `_abandoning`

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        """A reset within this block saves the episodes under way as unfinished."""
        self.catch_up()
        self._abandons_episodes = True
        try:
            yield
            self.catch_up()
        finally:
            self._abandons_episodes = False

    def on_reset(self, reset: Reset) -> None:
        tape = self._tape
        for index, row in enumerate(self._rows):
            if reset.mask[row]:
                # A worker's restart is a truncation to the agent too. An episode in which a step
                # has failed has no known end.
                is_whole = reset.is_restart or not reset.after_failure
                tape.cut(index, truncated=is_whole and not self._abandons_episodes)
                has_new_worker = bool(self._infos) and WORKER_ERROR in self._infos[row]
                track = tape.mark_unusual(index)
                if reset.after_failure or has_new_worker:
                    track.resets = None
                tape.origins.note_reset(track, reset.seeds[row], reset.options[row])
        self._store(reset.mask, reset.ob, reset.mask, self._infos)

    def on_jump(self, jump: Jump) -> None:
        mask = jump.mask if jump.after_failure else jump.mask & self._rows_that_moved(jump.ob)
        self._start_afresh(mask, jump.ob, jump.first, self._infos)

    def on_call(self, ob: Any) -> None:
        mask = self._rows_that_moved(ob)
        if mask.any():
            infos = self.env.get_info() if self._keeps_info else []
            self._start_afresh(mask, ob, self.env.observe()[2], infos)

    def _rows_that_moved(self, ob: Any) -> np.ndarray:
        mask = np.zeros(self.num, bool)
        mask[self._places] = [self._tape.has_moved(i, ob) for i in range(len(self._rows))]
        return mask

    def _start_afresh(
        self, mask: np.ndarray, ob: Any, first: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        """No transition may span a jump, so the episodes of ``mask`` are saved as unfinished."""
        for index in mask[self._places].nonzero()[0].tolist():
            self._tape.cut(index, truncated=False)
        self._pick_up(mask, first, resets_known=False)
        self._store(mask, ob, first, infos)
