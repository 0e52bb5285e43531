"""Random stacks of every kind of layer, under refused actions and injected faults. An agent checks
each transition that it is shown, and then that every layer has seen the same."""

import contextlib
import functools
import os
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

import batchenv
from batchenv import ClosedError, RecordingError, SpaceError, wrappers
from batchenv.core.reset import can_restart
from batchenv.errors import BatchEnvError
from tests.needs import need
from tests.stacks import faults, layers, oracle
from tests.stacks.layers import ADAPTERS, OUTERMOST, POOLS, RECORDERS, ROW_ADAPTERS, WRAPPERS

FOREIGN = {*ADAPTERS, *ROW_ADAPTERS}
NAMES = [*WRAPPERS, *RECORDERS, *FOREIGN, *["pool"] * 4, "concat", "thread", "parts"]
NAMES = sorted([*NAMES, "pool, no copy", *["time limit", "stack", "trajectories"] * 2])
# Set STACKS to try more of them.
SEEDS = range(int(os.environ.get("STACKS", 150)))


def has_bad_stack(ob):
    return ob is not None and layers.BAD_STACK in ob[..., 2]


class Agent:
    """Acts, recovers from each fault as the docs say to, and keeps what it has been shown."""

    def __init__(self, env, source, names, rng, flag):
        self.env, self.names, self.rng, self.flag = env, names, rng, flag
        self.source = source
        self.bonus = names.count("bonus")
        # The layers from the topmost pool upwards are in this process.
        self.first_here = max((i for i, n in enumerate(names) if n in POOLS), default=-1)
        here = set(names[self.first_here + 1 :])
        counts_nothing = bool(here & {"undeclared", "gym3"})
        counts_nothing |= self.first_here < 0 and source == "user's own"
        steps_foreign_code = bool(here & FOREIGN) or (self.first_here < 0 and source != "compiled")
        # Why a fault may cost more than a moment. Another library's step cannot be taken up again
        # half way; and beneath a layer that counts nothing, it is not known whether there was one.
        self.may_need_reset = {
            KeyboardInterrupt: steps_foreign_code or counts_nothing,
            RecordingError: bool(set(names) & {*FOREIGN, "undeclared"}),
        }
        self.may_miss = counts_nothing or "undeclared" in names
        self.is_exact = True  # whether every layer must have seen just what the agent has
        self.has_lost_worker = self.has_filled_disk = False
        self.transitions, self.episodes = Counter(), Counter()
        self.returns = np.zeros(env.num)
        self.can_reset_some = can_restart(env)
        self.ob = self.look()[1]

    def look(self):
        """In any order, since each call may be the one that has to catch up."""
        calls = {"observe": None, "ending": None, "get_info": None}
        for name in self.rng.sample(list(calls), 3):
            calls[name] = batchenv.core.snapshot.snapshot(getattr(self.env, name)())
        truncated, last_ob = calls["ending"]
        last_ob = None if last_ob is None else np.array(np.asarray(last_ob))
        shown = [np.array(np.asarray(value)) for value in (*calls["observe"], truncated)]
        return *shown, last_ob, calls["get_info"]

    def attempt(self, call, strike):
        """Give what is shown after ``call``, and whether that has returned; or None after a reset
        that the fault has made necessary."""
        has_returned = False
        try:
            with faults.striking(int(2 ** self.rng.uniform(0, 10)), strike):
                call()
                has_returned = True
                return self.look(), True
        except (KeyboardInterrupt, BatchEnvError) as error:
            fault = RecordingError if self.is_full_disk(error) else type(error)
            if fault not in (KeyboardInterrupt, RecordingError):
                raise
        self.flag.unlink(missing_ok=True)
        self.is_exact &= not self.may_miss
        for _ in range(9):  # each recorder may have one error still to tell
            try:
                shown = self.look()
            except ClosedError:
                break
            except BatchEnvError as error:
                assert self.is_full_disk(error)
                fault = RecordingError
                continue
            # After a jump, `FrameStack` starts afresh in mid-episode.
            if self.may_miss and (has_bad_stack(shown[1]) or has_bad_stack(shown[4])):
                break
            return shown, has_returned
        assert self.may_need_reset.get(fault), f"it refuses to go on after a {fault.__name__}"
        self.mend()
        return None, False

    def is_full_disk(self, error):
        if isinstance(error, RecordingError):
            return True
        # Beneath another library, it cuts that library's call off, and comes as the result of that.
        is_result = "No space left" in str(error) or isinstance(error, ClosedError)
        return self.has_filled_disk and self.may_need_reset[RecordingError] and is_result

    def mend(self):
        self.is_exact = False
        for _ in range(9):
            try:
                batchenv.reset(self.env)
                break
            except BatchEnvError as error:
                assert self.is_full_disk(error)
        _, self.ob, first, *_ = self.look()
        assert first.all() and not self.ob[:, 2:].any()

    def step(self, strike):
        ac = np.array([[self.rng.choice(oracle.ACTIONS)] for _ in range(self.env.num)])
        shown, has_returned = self.attempt(lambda: self.env.act(ac.copy()), strike)
        if shown is None or (not has_returned and np.array_equal(shown[1], self.ob)):
            return
        for row, results in enumerate(zip(*self.rows_of(shown), strict=True)):
            self.check_step(row, ac[row, 0], *results)
        self.ob = shown[1]

    def rows_of(self, shown):
        rew, ob, first, truncated, last_ob, infos = shown
        return rew, ob, first, truncated, [None] * len(rew) if last_ob is None else last_ob, infos

    def check_step(self, row, ac, rew, ob, first, truncated, last_ob, info):
        before = tuple(self.ob[row])
        after = oracle.successor(before, ac)
        is_unchanged = last_ob is not None and tuple(last_ob) == before
        is_unrewarded = "dm rows" in self.names and rew <= self.bonus  # a dm_env has no infos
        if "step_lost" in info or is_unchanged or is_unrewarded:
            # Through another library, it is a step like any other, which `FrameStack` stacks.
            is_hidden = bool(set(self.names) & FOREIGN)
            is_unchanged |= is_hidden and has_bad_stack(last_ob)
            assert first and (last_ob is None or (truncated and is_unchanged))
            # A worker is also given up if a full disk has left its env in need of a reset.
            self.has_lost_worker |= self.has_filled_disk and self.may_need_reset[RecordingError]
            assert self.has_lost_worker and ("worker_error" in info or "dm rows" in self.names)
            self.is_exact &= not is_hidden
            return self.end(row, before, ob)
        assert rew == oracle.reward_of(after[3]) + self.bonus
        self.transitions[before, float(ac), after] += 1
        self.returns[row] += oracle.reward_of(after[3])
        is_over = oracle.terminates(after[3])
        is_cut = self.source != "compiled" and oracle.times_out(after[3])
        is_cut |= "time limit" in self.names and after[2] >= layers.TIME_LIMIT
        assert first == (is_over or is_cut) or (not self.is_exact and not is_over)
        if not first:
            assert tuple(ob) == after
            return None
        assert last_ob is None or (tuple(last_ob) == after and truncated != is_over)
        return self.end(row, after, ob)

    def end(self, row, last_ob, ob):
        assert not ob[2:].any()
        if last_ob[2]:
            assert tuple(ob[:2]) != last_ob[:2]
            self.episodes[last_ob[2], self.returns[row]] += 1
        self.returns[row] = 0

    def reset(self, strike):
        share = self.rng.choice([0.5, 1]) if self.can_reset_some else 1
        mask = np.array([self.rng.random() < share for _ in range(self.env.num)])
        shown, has_returned = self.attempt(lambda: batchenv.reset(self.env, mask=mask), strike)
        if shown is None or (not has_returned and np.array_equal(shown[1], self.ob)):
            return
        for row, (rew, ob, first, truncated, last_ob, _) in enumerate(
            zip(*self.rows_of(shown), strict=True)
        ):
            if not mask[row]:
                assert tuple(ob) == tuple(self.ob[row])
                continue
            assert first and (truncated or "gym3" in self.names) and (rew == 0 or not self.is_exact)
            assert last_ob is None or tuple(last_ob) == tuple(self.ob[row])
            self.end(row, tuple(self.ob[row]), ob)
        self.ob = shown[1]

    def try_refusal(self):
        """Nothing may move. Reals are refused by a compiled env, unless they are clipped first."""
        ac = np.zeros((self.env.num, 1), np.float32)
        bad = [np.zeros((self.env.num, 2), np.float32)]
        loosening = {"clip action", "undeclared", "gym3", "torch", *FOREIGN}
        if self.source == "compiled" and not loosening & set(self.names):
            ac[-1] = 1.5
            bad.append(ac)
        try:
            with pytest.raises((SpaceError, AssertionError)):
                self.env.act(self.rng.choice(bad))
            assert np.array_equal(self.look()[1], self.ob)
        except RecordingError:
            self.flag.unlink()
        # A user's env may have moved before an assertion of its own.
        self.is_exact &= not ("asserts" in self.names and self.source == "user's own")


def recorded_transitions(directory, name):
    if name == "lines":
        for path in directory.glob("*.jsonl"):
            before = None
            for line in wrappers.read_recording(path):
                if line["type"] == "step":
                    yield before, float(line["action"][0]), tuple(line["observation"])
                before = tuple(line.get("observation", ()))
        return
    for episode in batchenv.load_trajectories(directory, unfinished=True):
        obs = list(map(tuple, [*episode["ob"], episode["last_ob"]]))
        assert not episode["complete"] or obs[0][2] == 0
        assert episode["complete"] or not episode["truncated"] or obs[0][2] > 0
        yield from zip(obs, episode["act"][:, 0].tolist(), obs[1:], strict=False)


def check_recorder(agent, level, name, directory):
    is_exact = agent.is_exact and (level > agent.first_here or not agent.has_lost_worker)
    bonus = agent.names[:level].count("bonus")
    if name == "monitor" and is_exact:
        results = batchenv.load_results(directory)
        found = zip(results["episode_lengths"], results["episode_rewards"], strict=True)
        assert Counter((n, total - bonus * n) for n, total in found) == agent.episodes
    elif name not in ("monitor", "video"):
        found = Counter(recorded_transitions(directory, name))
        # Another library shows a lost step as one that leads nowhere, and so do Universe's lines.
        wrong = [t for t in found if t[2] != oracle.successor(t[0], t[1]) and t[2] != t[0]]
        assert not wrong and max(found.values(), default=1) == 1
        if name != "lines" and "dm rows" not in agent.names:
            assert all(before != after for before, _, after in found)
        assert found == agent.transitions or not is_exact


def check_layers(agent, made):
    """Those in this process, whose state can be read."""
    steps = sum(agent.transitions.values())
    by_kind = {}
    for level, layer in made:
        if level > agent.first_here:
            by_kind.setdefault((level, type(layer)), []).append(layer)
    for (level, kind), same in by_kind.items():
        bonus = agent.names[:level].count("bonus")
        if kind is wrappers.EpisodeStatistics:
            found = [pair for e in same for pair in zip(e.lengths, e.returns, strict=True)]
            assert Counter((n, total - bonus * n) for n, total in found) == agent.episodes
        elif kind is wrappers.NormalizeReward:
            counts = [m["count"] for e in same for m in e.state_dict()["moments"].values()]
            assert round(sum(counts)) == steps
        elif kind is wrappers.NormalizeObservation:
            counts = [m["count"] for e in same for m in e.state_dict()["moments"].values()]
            assert round(sum(counts)) == steps + agent.env.num
        elif kind is wrappers.EpisodeID:
            ended = sum(int((e._next // e.num).sum()) for e in same)
            assert ended == sum(agent.episodes.values())
        elif kind is layers.Visits:
            total = sum(oracle.reward_of(after[3]) + bonus for _, _, after in agent.transitions)
            assert (sum(e.steps for e in same), sum(e.total for e in same)) == (steps, total)


def put_through_faults(source, names, num, rng, directory):
    flag, made, others = directory / "full", [], psutil.Process().children()
    try:
        env = layers.build(source, names, directory, made, num)
    except BatchEnvError as error:
        assert layers.is_listed_refusal(error, names), error
        return
    with env, contextlib.ExitStack() as before_closing:
        before_closing.callback(flag.unlink, missing_ok=True)
        agent = Agent(env, source, names, rng, flag)

        def kill():
            agent.has_lost_worker = True
            faults.kill_a_worker(others, rng.randrange(9))

        def fill_disk():
            agent.has_filled_disk = True
            flag.touch()

        strikes = [faults.press_ctrl_c] * 2 + [fill_disk]
        if "ray" in names:
            strikes = [faults.press_ctrl_c]  # the others cannot reach into its actors
        elif set(names) & set(POOLS):
            strikes.append(kill)
        strikes = rng.sample(strikes, rng.randint(1, len(strikes))) + [int] * 3
        for _ in range(40):
            rng.choice([agent.step] * 6 + [agent.reset])(rng.choice(strikes))
            if rng.random() < 0.1 and not flag.exists():
                agent.try_refusal()
        flag.unlink(missing_ok=True)
        for _ in range(4):  # in which any error that is left is told
            agent.step(int)
    for level, name in enumerate(names):
        if name in RECORDERS:
            check_recorder(agent, level, name, directory / str(level))
    if agent.is_exact:
        check_layers(agent, made)


def random_stack(rng):
    names = rng.choices(NAMES, k=rng.randint(2, 7))
    pools = [name for name in names if name in POOLS]
    for name in pools[2:]:  # each doubles the number of processes
        names.remove(name)
    names += rng.choice([[], [], [], [], *([name] for name in OUTERMOST)])
    return rng.choice([*sorted(oracle.SOURCES), "compiled", "compiled"]), names, rng.randint(1, 4)


@pytest.mark.sweep(keep=25)
@pytest.mark.filterwarnings("ignore:a dm_env takes no seed", "ignore:reset is ignored")
@pytest.mark.parametrize("seed", SEEDS)
def test_no_fault_costs_any_stack_a_step(seed):
    rng = random.Random(seed)
    source, names, num = random_stack(rng)
    print(source, names, num)
    need(*layers.packages_for(names))
    with tempfile.TemporaryDirectory() as name, faults.disk_that_fills(Path(name, "full")):
        put_through_faults(source, names, num, rng, Path(name))


def test_the_stacks_take_in_every_wrapper(tmp_path):
    made = []
    build = functools.partial(layers.build, "gym", directory=tmp_path, made=made, num=1)
    for name in [*WRAPPERS, *RECORDERS, *OUTERMOST]:
        build([name]).close()
    used = {type(layer) for _, layer in made} | {batchenv.AsynchronousWrapper}
    public = [getattr(wrappers, name) for name in wrappers.__all__]
    every = {k for k in public if isinstance(k, type) and issubclass(k, batchenv.Wrapper)}
    # The oracle expects one step for each action. This one has tests/twins/test_action_repeat.py.
    every.remove(wrappers.ActionRepeat)
    assert all(any(issubclass(kind, wanted) for kind in used) for wanted in every)
    drawn = {name for seed in range(150) for name in random_stack(random.Random(seed))[1]}
    assert drawn >= {*WRAPPERS, *RECORDERS, *FOREIGN, *layers.PLACEMENTS, *OUTERMOST} - {"ray"}
