"""The batch loops around one env's functions, written in LLVM's instructions.

Written so, their memory accesses leave no trace, the loop over lanes can be given hints, and Numba
has only the author's functions to work out.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from batchenv.envs.native import views, words
from batchenv.envs.native.blueprint import Blueprint
from batchenv.envs.native.plain import drawing_message
from batchenv.envs.native.slots import Group, Slot, each_slot
from batchenv.envs.native.views import WORD

_BYTE = ir.IntType(8)
_BYTES = _BYTE.as_pointer()
_PARAM_CHANGED = "a parameter was assigned to, which only set_params may do"


def out_slots(slots: Slot | Group) -> Slot | Group:
    """A lone number cannot be written through, so it is an array of one."""
    return slots._replace(shape=(1,)) if isinstance(slots, Slot) and not slots.shape else slots


class LoopWriter:
    """Writes the body of a function of a job. ``functions`` are the author's, compiled."""

    def __init__(
        self,
        context: Any,
        builder: Any,
        job: Any,
        blueprint: Blueprint,
        functions: dict[str, Any],
        has_fixed_params: bool,
    ) -> None:
        self._context = context
        self._builder = builder
        self._job = builder.bitcast(job, WORD.as_pointer())
        self._blueprint = blueprint
        self._functions = functions
        self._has_fixed_params = has_fixed_params
        self._leaf_words = words.LeafWords.of(blueprint)
        # Read once, at the start, since LLVM cannot know that no store changes them.
        self._words = [builder.load(self._word(index)) for index in range(self._leaf_words.end)]

    def write_frame(self) -> None:
        builder, lanes = self._builder, WORD(self._blueprint.lanes)
        game = self._words[words.GAME]
        s = self._load(self._block_of(game), builder.urem(game, lanes))
        slot = Slot("uint8", self._blueprint.frame_shape or ())
        self._write(self._blueprint.frame_key, s, slot, self._leaf_words.ob, WORD(0))

    def write_steps(self) -> None:
        builder, blueprint = self._builder, self._blueprint
        start, stop, lanes = self._words[words.START], self._words[words.STOP], blueprint.lanes
        if bounds := blueprint.action_bounds():
            with self._if_asked(words.CHECK):
                self._check_actions(*bounds)
        with self._if_asked(words.STEP):
            self._report(words.STEPS_TAKEN, builder.add(self._words[words.STEPS_TAKEN], WORD(1)))
        ended = cgutils.alloca_once(builder, WORD)  # a bit for each lane
        self._episodes = builder.load(self._tally_word(WORD(-1)))
        with cgutils.for_range_slice(builder, start, stop, WORD(lanes)) as (base, _):
            block, left = self._block_of(base), builder.sub(stop, base)
            is_whole = builder.icmp_signed(">", left, WORD(lanes))
            count = WORD(1) if lanes == 1 else builder.select(is_whole, WORD(lanes), left)
            builder.store(WORD(0), ended)
            with self._if_asked(words.STEP):
                with self._runs_not_held(base, count) as (first_lane, stop_lane):
                    self._step_lanes(block, base, first_lane, stop_lane, ended)
                with self._if_tallying(), self._lanes(base, count) as (lane, game):
                    self._add_to_tally(game)
            with self._if_asked(words.RESET), self._lanes(base, count) as (lane, game):
                flag = builder.load(self._at(words.WAITING, game, blueprint.agents))
                self._note_ending(ended, lane, flag)
            self._begin_episodes(block, base, ended)
            with self._if_asked(words.OBSERVE):
                self._write_block(words.OBSERVE, block, base, count)
            if "write_info" in self._functions:
                with self._if_asked(words.INFORM):
                    self._write_block(words.INFORM, block, base, count)

    # The parts of a job.

    def _check_actions(self, low: np.ndarray, high: np.ndarray) -> None:
        """Return at once if any is out of range."""
        context, builder = self._context, self._builder
        kind = numba.from_dtype(low.dtype)
        tables = [
            context.make_array(array_type)(
                context, builder, context.make_constant_array(builder, array_type, bound)
            ).data
            for bound in (low, high)
            for array_type in [numba.typeof(bound)]
        ]
        at_most = context.get_function(operator.le, types.boolean(kind, kind))
        is_fine = cgutils.alloca_once_value(builder, cgutils.true_bit)
        start, stop = self._words[words.START], self._words[words.STOP]
        with cgutils.for_range(builder, stop, start) as games:
            address = self._at(self._leaf_words.ac, games.index, low.nbytes)
            values = views.typed(context, builder, address, kind)
            with cgutils.for_range(builder, WORD(len(low))) as loop:
                least, value, most = (
                    context.unpack_value(builder, kind, builder.gep(array, [loop.index]))
                    for array in (tables[0], values, tables[1])
                )
                fits = builder.and_(
                    at_most(builder, (least, value)), at_most(builder, (value, most))
                )
                builder.store(builder.and_(builder.load(is_fine), fits), is_fine)
        with builder.if_then(builder.not_(builder.load(is_fine)), likely=False):
            context.call_conv.return_value(builder, WORD(words.BAD_ACTION))

    @contextlib.contextmanager
    def _runs_not_held(self, base: Any, count: Any) -> Iterator[tuple[Any, Any]]:
        """A loop that gives the start and stop of each run of lanes between the held ones. A test
        in the loop over lanes would keep that from vectorizing."""
        builder, agents = self._builder, self._blueprint.agents
        held = cgutils.alloca_once(builder, WORD)  # a bit for each lane
        start = cgutils.alloca_once(builder, WORD)
        builder.store(WORD(0), held)
        builder.store(WORD(0), start)
        with self._if_asked(words.HOLD), self._lanes(base, count) as (lane, game):
            flags = self._at(words.WAITING, game, agents)
            self._note_ending(held, lane, builder.load(flags))
            cgutils.memset(builder, flags, WORD(agents), 0)
        body, done = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        bits = builder.load(held)
        has_more = builder.icmp_unsigned("!=", bits, WORD(0))
        stop = builder.select(has_more, builder.cttz(bits, cgutils.false_bit), count)
        yield builder.load(start), stop
        builder.store(builder.and_(bits, builder.sub(bits, WORD(1))), held)
        builder.store(builder.add(stop, WORD(1)), start)
        builder.cbranch(has_more, body, done)
        builder.position_at_end(done)

    def _step_lanes(self, block: Any, base: Any, start: Any, stop: Any, ended: Any) -> None:
        builder, blueprint = self._builder, self._blueprint
        with self._lanes(base, stop, start) as (lane, game):
            s = self._load(block, lane)
            addresses = self._addresses(blueprint.ac, self._leaf_words.ac, game)
            if blueprint.trail is not None:
                self._extend_trail(s, game, addresses)
            ac = views.action(self._context, builder, blueprint.ac, iter(addresses))
            params = self._param_bits(s)
            result = self._call("step", [s, ac], words.STEP, game)
            self._expect_same(params, self._param_bits(s), _PARAM_CHANGED, words.STEP, game)
            steps = builder.add(builder.load(self._field(s, "steps")), WORD(1))
            builder.store(steps, self._field(s, "steps"))
            self._store(s, block, lane, with_params=False)
            self._note_ending(ended, lane, self._write_outputs(result, steps, game))
            latch = builder.block
        if blueprint.lanes > 1 and not blueprint.is_exact:
            _hint_vectorization(builder.module, latch)

    def _write_outputs(self, result: Any, steps: Any, game: Any) -> Any:
        """Store what ``step`` has returned, and give whether the episode is over."""
        context, builder, blueprint = self._context, self._builder, self._blueprint
        kinds = self._functions["step"].signature.return_type
        reward, *flags = cgutils.unpack_tuple(builder, result, len(kinds))
        terminated, *own = (
            context.is_true(builder, kind, flag)
            for kind, flag in zip(kinds[1:], flags, strict=True)
        )
        truncated = builder.icmp_signed(">=", steps, self._words[words.MAX_STEPS])
        truncated = builder.or_(truncated, own[0]) if own else truncated
        is_over = builder.or_(terminated, truncated)
        for agent, (rew, kind) in enumerate(self._rewards(reward, kinds[0], game)):
            row = builder.add(builder.mul(game, WORD(blueprint.agents)), WORD(agent))
            outputs = {
                words.REW: (rew, kind, types.float32),
                words.FIRST: (is_over, types.boolean, types.boolean),
                words.TRUNCATED: (builder.not_(terminated), types.boolean, types.boolean),
            }
            if blueprint.is_exact:
                outputs[words.EXACT_REW] = rew, kind, types.float64
                outputs[words.EXACT_TRUNCATED] = truncated, types.boolean, types.boolean
            for word, (value, given, wanted) in outputs.items():
                array = views.typed(context, builder, self._at(word, WORD(0), 0), wanted)
                place = builder.gep(array, [row], inbounds=True)
                context.pack_value(
                    builder, wanted, context.cast(builder, value, given, wanted), place
                )
        context.nrt.decref(builder, kinds, result)
        return is_over

    def _rewards(self, reward: Any, kind: Any, game: Any) -> list[tuple[Any, Any]]:
        """Each agent's, with its type, from one for all, a tuple or an array."""
        context, builder, agents = self._context, self._builder, self._blueprint.agents
        if isinstance(kind, types.BaseTuple):
            return list(zip(cgutils.unpack_tuple(builder, reward, agents), kind, strict=True))
        if not isinstance(kind, types.Array):
            return [(reward, kind)] * agents
        array = context.make_array(kind)(context, builder, reward)
        message = f"step must return {self._blueprint.step_result}"
        self._expect_same([array.nitems], [WORD(agents)], message, words.STEP, game)
        places = (
            cgutils.get_item_pointer(context, builder, kind, array, [WORD(agent)])
            for agent in range(agents)
        )
        return [(context.unpack_value(builder, kind.dtype, place), kind.dtype) for place in places]

    def _note_ending(self, ended: Any, lane: Any, flag: Any) -> None:
        builder = self._builder
        bit = builder.shl(builder.zext(flag, WORD), lane)
        builder.store(builder.or_(builder.load(ended), bit), ended)

    def _begin_episodes(self, block: Any, base: Any, ended: Any) -> None:
        """Few games end, so they are visited by their bits, with no branch for each game."""
        builder, blueprint = self._builder, self._blueprint
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        bits = builder.load(ended)
        builder.cbranch(builder.icmp_unsigned("!=", bits, WORD(0)), body, done)
        builder.position_at_end(body)
        builder.store(builder.and_(bits, builder.sub(bits, WORD(1))), ended)
        lane = WORD(0) if blueprint.lanes == 1 else builder.cttz(bits, cgutils.true_bit)
        game = builder.add(base, lane)
        s = self._load(block, lane)
        with self._if_asked(words.STEP):
            self._write("write_ob", s, blueprint.ob, self._leaf_words.last_ob, game)
        if "write_info" in self._functions or blueprint.agents > 1:
            had_steps = builder.icmp_signed(">", builder.load(self._field(s, "steps")), WORD(0))
            builder.store(builder.zext(had_steps, _BYTE), self._at(words.HAS_LAST_INFO, game, 1))
        if "write_info" in self._functions:
            with builder.if_then(had_steps):
                self._write("write_info", s, blueprint.info, self._leaf_words.last_info, game)
        with builder.if_else(self._is_asked(words.WAIT), likely=False) as (waits, goes_on):
            with waits:
                flags = self._at(words.WAITING, game, blueprint.agents)
                cgutils.memset(builder, flags, WORD(blueprint.agents), 1)
            with goes_on:
                with self._if_tallying():
                    self._go_to_next_episode(s, game)
                self._reset(s, game)
                self._store(s, block, lane, with_params=not self._has_fixed_params)
        builder.branch(test)
        builder.position_at_end(done)

    def _reset(self, s: Any, game: Any) -> None:
        builder, blueprint = self._builder, self._blueprint
        cgutils.memset(builder, s, WORD(_offset(blueprint.record, "rng")), 0)
        record = blueprint.param_record
        for key in () if self._has_fixed_params else blueprint.params:
            source = self._at(words.NEXT_PARAMS, game, record.itemsize, _offset(record, key))
            self._copy(self._field(s, key), source, record[key].itemsize)
        if blueprint.trail is not None:
            builder.store(WORD(0), self._trail_count(game))
        self._report(words.RNG, builder.load(self._field(s, "rng")))
        params = self._param_bits(s)
        self._call("reset", [s], words.RESET, game)
        self._expect_same(params, self._param_bits(s), _PARAM_CHANGED, words.RESET, game)

    def _tally_word(self, game: Any) -> Any:
        address = self._at(words.TALLY, game, 8, 8)
        return self._builder.bitcast(address, WORD.as_pointer())

    def _if_tallying(self) -> Any:
        is_on = self._builder.icmp_unsigned("!=", self._episodes, WORD(0))
        return self._builder.if_then(is_on, likely=False)

    def _of_episode(self, game: Any, key: str, kind: Any = WORD) -> Any:
        """Return the address of a field of the episode that ``game`` is playing."""
        builder = self._builder
        start = builder.mul(builder.load(self._tally_word(game)), WORD(words.EPISODE.itemsize))
        address = builder.add(self._episodes, builder.add(start, WORD(_offset(words.EPISODE, key))))
        return builder.inttoptr(address, kind.as_pointer())

    def _add_to_tally(self, game: Any) -> None:
        builder, double = self._builder, ir.DoubleType()
        reward = builder.load(
            builder.bitcast(self._at(words.REW, game, 4), ir.FloatType().as_pointer())
        )
        total, length = self._of_episode(game, "return", double), self._of_episode(game, "length")
        builder.store(builder.fadd(builder.load(total), builder.fpext(reward, double)), total)
        builder.store(builder.add(builder.load(length), WORD(1)), length)

    def _go_to_next_episode(self, s: Any, game: Any) -> None:
        builder = self._builder
        builder.store(builder.load(self._of_episode(game, "next")), self._tally_word(game))
        builder.store(builder.load(self._of_episode(game, "rng")), self._field(s, "rng"))

    def _write_block(self, task: int, block: Any, base: Any, count: Any) -> None:
        blueprint, leaf_words = self._blueprint, self._leaf_words
        with self._lanes(base, count) as (lane, game):
            s = self._load(block, lane)
            if task == words.OBSERVE:
                self._write("write_ob", s, blueprint.ob, leaf_words.ob, game)
            else:
                self._write("write_info", s, blueprint.info, leaf_words.info, game)

    def _write(self, key: str, s: Any, slots: Slot | Group, word: int, game: Any) -> None:
        """Call a writer, as a function of the state alone. For one that is, and that fills a small
        array, both precautions compile to nothing."""
        builder = self._builder
        addresses = self._addresses(slots, word, game)
        for slot, address in zip(each_slot(slots), addresses, strict=True):
            cgutils.memset(builder, address, WORD(slot.nbytes), 0)
        out = views.member(self._context, builder, out_slots(slots), iter(addresses))
        is_frame = word == self._leaf_words.ob and slots != self._blueprint.ob
        task = words.INFORM if key == "write_info" else 0 if is_frame else words.OBSERVE
        stream = builder.load(self._field(s, "rng"))
        self._call(key, [s, out], task, game)
        after = builder.load(self._field(s, "rng"))
        self._expect_same([stream], [after], drawing_message(key), task, game)

    def _extend_trail(self, s: Any, game: Any, actions: list[Any]) -> None:
        builder, trail = self._builder, self._blueprint.trail
        assert trail is not None
        count = builder.load(self._trail_count(game))
        is_full = builder.icmp_signed("==", count, WORD(trail["ac0"].shape[0]))
        count = builder.select(is_full, WORD(0), count)
        with builder.if_then(builder.icmp_signed("==", count, WORD(0)), likely=False):
            copy = self._at(words.TRAIL, game, trail.itemsize, _offset(trail, "state"))
            self._copy(copy, s, self._blueprint.record.itemsize)
        for index, slot in enumerate(each_slot(self._blueprint.ac)):
            log = self._at(words.TRAIL, game, trail.itemsize, _offset(trail, f"ac{index}"))
            place = builder.gep(log, [builder.mul(count, WORD(slot.nbytes))])
            self._copy(place, actions[index], slot.nbytes)
        builder.store(builder.add(count, WORD(1)), self._trail_count(game))

    def _trail_count(self, game: Any) -> Any:
        assert self._blueprint.trail is not None
        address = self._at(words.TRAIL, game, self._blueprint.trail.itemsize)
        return self._builder.bitcast(address, WORD.as_pointer())

    # Calls, and failures.

    def _call(self, key: str, arguments: list[Any], task: int, game: Any) -> Any:
        context, builder, compiled = self._context, self._builder, self._functions[key]
        context.add_linking_libs([compiled.library])
        status, result = context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, arguments
        )
        with self._failing_if(status.is_error, task, game):
            context.call_conv.return_status_propagate(builder, status)
        return result

    def _expect_same(
        self, old: list[Any], new: list[Any], message: str, task: int, game: Any
    ) -> None:
        for before, after in zip(old, new, strict=True):
            with self._failing_if(self._builder.icmp_unsigned("!=", before, after), task, game):
                self._context.call_conv.return_user_exc(self._builder, ValueError, (message,))

    @contextlib.contextmanager
    def _failing_if(self, condition: Any, task: int, game: Any) -> Iterator[None]:
        with self._builder.if_then(condition, likely=False):
            self._report(words.TASK, WORD(task))
            self._report(words.GAME, game)
            yield

    # The state.

    def _load(self, block: Any, lane: Any) -> Any:
        """``s`` as a record on the stack, whose fields become registers once the author's function
        is inlined; or the block itself, if that is one game's."""
        context, builder, blueprint = self._context, self._builder, self._blueprint
        record = numba.from_dtype(blueprint.record)
        if blueprint.lanes == 1:
            return builder.bitcast(block, context.get_value_type(record))
        s = cgutils.alloca_once(builder, context.get_data_type(record))
        s.align = blueprint.record.alignment
        for key in blueprint.fields:
            field = self._field(s, key)
            if self._has_fixed_params and key in blueprint.params:
                default = blueprint.params[key].default.item()
                value = field.type.pointee(int(default) if isinstance(default, bool) else default)
            else:
                value = builder.load(self._cell(block, key, lane))
            builder.store(value, field)
        return s

    def _store(self, s: Any, block: Any, lane: Any, *, with_params: bool) -> None:
        blueprint = self._blueprint
        for key in blueprint.fields if blueprint.lanes > 1 else ():
            if with_params or key not in blueprint.params:
                value = self._builder.load(self._field(s, key))
                self._builder.store(value, self._cell(block, key, lane))

    def _param_bits(self, s: Any) -> list[Any]:
        """Of those that are numbers. As integers, LLVM can tell that they have not changed."""
        fields = self._blueprint.fields
        return [
            self._builder.bitcast(
                self._builder.load(self._field(s, key)), ir.IntType(8 * fields[key].itemsize)
            )
            for key in self._blueprint.params
            if not fields[key].shape
        ]

    def _field(self, s: Any, key: str) -> Any:
        return self._member(s, self._blueprint.record, key)

    def _cell(self, block: Any, key: str, lane: Any) -> Any:
        column = self._member(block, self._blueprint.block, key)
        return self._builder.gep(column, [lane], inbounds=True)

    def _member(self, address: Any, dtype: np.dtype, key: str) -> Any:
        builder = self._builder
        place = builder.gep(builder.bitcast(address, _BYTES), [WORD(_offset(dtype, key))], True)
        return views.typed(self._context, builder, place, numba.from_dtype(dtype[key].base))

    def _block_of(self, game: Any) -> Any:
        index = self._builder.udiv(game, WORD(self._blueprint.lanes))
        return self._at(words.STATE, index, self._blueprint.block.itemsize)

    # The job's words, and the arrays that they point to.

    def _word(self, index: int) -> Any:
        return self._builder.gep(self._job, [WORD(index)])

    def _report(self, index: int, value: Any) -> None:
        self._builder.store(value, self._word(index))

    def _is_asked(self, task: int) -> Any:
        bit = self._builder.and_(self._words[words.TASKS], WORD(task))
        return self._builder.icmp_unsigned("!=", bit, WORD(0))

    def _if_asked(self, task: int) -> Any:
        return self._builder.if_then(self._is_asked(task))

    def _at(self, word: int, index: Any, stride: int, offset: int = 0) -> Any:
        """The address of an item of the array that a word points to."""
        builder = self._builder
        place = builder.add(builder.mul(index, WORD(stride), flags=["nsw"]), WORD(offset))
        return builder.gep(builder.inttoptr(self._words[word], _BYTES), [place], inbounds=True)

    def _addresses(self, slots: Slot | Group, word: int, game: Any) -> list[Any]:
        return [self._at(word + i, game, slot.nbytes) for i, slot in enumerate(each_slot(slots))]

    def _copy(self, target: Any, source: Any, size: int) -> None:
        ends = (self._builder.bitcast(address, _BYTES) for address in (target, source))
        cgutils.raw_memcpy(self._builder, *ends, WORD(size), 1)

    @contextlib.contextmanager
    def _lanes(self, base: Any, stop: Any, start: Any = None) -> Iterator[tuple[Any, Any]]:
        """A loop that gives each lane, with its game."""
        with cgutils.for_range(self._builder, stop, start) as loop:
            yield loop.index, self._builder.add(base, loop.index, flags=["nsw"])


def _offset(dtype: Any, key: str) -> int:
    return int(dtype.fields[key][1])


def _hint_vectorization(module: Any, latch: Any) -> None:
    """Left alone, LLVM does 4 games at a time and then waits out their latency. Told to keep 16 in
    flight, it steps CartPole a fifth faster."""
    hints = [
        module.add_metadata([f"llvm.loop.{name}", ir.IntType(32)(value)])
        for name, value in (("vectorize.width", 8), ("interleave.count", 2))
    ]
    node = ir.MDValue(module, hints, name=str(len(module.metadata)))
    node.operands = (node, *hints)
    latch.terminator.set_metadata("llvm.loop", node)
