"""``RayEnv`` on a real cluster of three nodes on loopback."""

import contextlib
import json
import math
import os
import random
import signal
import socket
import tempfile
import time

import numpy as np
import psutil
import pytest
import ray
from hypothesis import given, strategies as st
from ray.cluster_utils import Cluster

import batchenv
from batchenv import BatchEnvError, ClosedError, RayEnv, SubprocError, WorkerTimeoutError, types
from batchenv.cli import main
from batchenv.core.buffers import Buffers, aligned_zeros
from batchenv.core.layout import Layout
from batchenv.core.random_actions import random_actions
from batchenv.core.snapshot import same
from batchenv.errors import name_rows
from batchenv.pool.cluster import launcher, transfer
from batchenv.pool.cluster.connection import on_loopback
from batchenv.testing import CountingEnv, check_conformance
from tests import scripts
from tests.stacks.test_under_faults import put_through_faults

pytestmark = pytest.mark.xdist_group("ray")
SMALL = {"object_store_memory": 100_000_000, "include_dashboard": False}
# Ray takes about 20 s to give a node up by default.
IMPATIENT = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


def short_directory():
    """Short enough for the paths of Ray's sockets."""
    return tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, short_directory() as directory, on_loopback():
        patch.setenv("RAY_TMPDIR", directory)  # or it replaces the address of a real `ray start`
        nodes = Cluster(enable_token_auth=False)
        try:
            nodes.add_node(num_cpus=0, _system_config=IMPATIENT, no_monitor=True, **SMALL)
            nodes.add_node(num_cpus=2, resources={"gadget": 1}, **SMALL)
            nodes.add_node(num_cpus=1, **SMALL)
            ray.init(nodes.address)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def probes(directory=None):
    """A ``make`` whose rows count to 1000, and run any function where they live."""

    class Probe(batchenv.Wrapper):
        next_step = None

        def act(self, ac):
            if self.next_step:
                self.next_step()
            self.env.act(ac)

        def callmethod(self, method, *args):
            if method != "run":
                return self.env.callmethod(method, *args)
            return [function and function(self) for function in args[0]]

        def _release(self):
            if directory:
                (directory / f"closed-{os.getpid()}").touch()

    return lambda rows: Probe(CountingEnv(len(rows), 1000))


def run(env, function):
    return env.callmethod("run", [function] * env.num)


def before_next_step(env, row, fault):
    arm = [None] * env.num
    arm[row] = lambda probe: setattr(probe, "next_step", fault)
    env.callmethod("run", arm)


def step(env, times=1):
    for _ in range(times):
        env.act([1] * env.num)
    return env.observe()


def assert_only_these_were_cut(env, rows, steps):
    lost = [row in rows for row in range(env.num)]
    rew, ob, first = step(env)
    assert first.tolist() == env.ending().truncated.tolist() == lost
    assert (ob.tolist(), rew.tolist()) == (
        [0 if x else steps + 1 for x in lost],
        [not x for x in lost],
    )
    assert env.ending().ob.tolist() == [steps if x else steps + 1 for x in lost]
    assert ["worker_error" in info for info in env.get_info()] == lost
    assert env.get_info()[rows[0]]["worker_error"].startswith(f"{name_rows(rows)}: ")
    assert step(env)[1].tolist() == [1 if x else steps + 2 for x in lost]


@pytest.mark.sweep
def test_it_conforms(cluster):
    def make(rows):
        return CountingEnv(len(rows), [2 + row for row in rows])

    check_conformance(lambda: RayEnv(make, 5, restarts=1), steps=30)


def test_results_are_those_of_this_process_even_if_the_caller_writes_to_them(cluster):
    options = {"max_episode_steps": 9, "render_mode": "rgb_array"}
    with (
        batchenv.make("ALE/Pong-v5", 3, 0, 0, **options) as here,
        batchenv.make(
            "ALE/Pong-v5", 3, 0, 1, cluster=cluster.address, copy=False, **options
        ) as there,
    ):
        actions = random_actions(here.ac_space, 3, 0)
        for _ in range(100):
            ac = next(actions)
            here.act(ac), there.act(ac)
            assert same(there.observe(), here.observe()) and same(there.ending(), here.ending())
            assert same(*([dict(info.items()) for info in env.get_info()] for env in (here, there)))
            there.observe()[1][...] = 7


def test_objects_and_held_rows_cross_to_actors_without_workers(cluster):
    def make(rows):
        from gymnasium import spaces

        from tests.gym_envs import Echo

        mixed = spaces.Dict(image=spaces.Box(0, 255, (2, 2), np.uint8), mission=spaces.Text(5))
        return batchenv.vectorize_gym(len(rows), lambda: Echo(mixed), seed=list(rows), workers=0)

    pair = [batchenv.ToEnvPool(env) for env in (make(range(3)), RayEnv(make, 3, 1, workers=0))]
    with pair[0] as here, pair[1] as there:
        assert same(here.reset(), there.reset())
        actions = random_actions(here.ac_space, 3, 0)
        for _ in range(20):
            ac = next(actions)
            assert same(here.step(ac), there.step(ac))


def test_hosts_fill_the_nodes_and_step_apart_and_close_their_envs(cluster, tmp_path):
    with RayEnv(probes(tmp_path), 8) as env, batchenv.SubprocEnv(CountingEnv) as local:
        nodes = run(env, lambda _: psutil.Process().parent().ppid())
        pids = run(env, lambda _: os.getpid())
        assert len(set(nodes[:4])) == len(set(nodes[4:])) == 1 and nodes[0] != nodes[4]
        assert len(set(pids)) == 3  # a worker for each CPU

        def wait_for_the_gate():
            while not (tmp_path / "gate").exists():
                time.sleep(0.01)

        before_next_step(env, 0, wait_for_the_gate)
        slow, quick = (batchenv.wrappers.EpisodeStatistics(part) for part in env.parts)
        slow.act([0] * 4)
        for _ in range(20):
            quick.act([0] * 4), local.act([0])
            assert batchenv.ready([slow, quick, local], 2) == [quick, local]
        assert batchenv.ready([slow], timeout=0.1) == []
        (tmp_path / "gate").touch()
        assert batchenv.ready([quick, slow], 2) == [slow, quick]
        assert env.observe()[1].tolist() == [1] * 4 + [20] * 4
        before_next_step(env, 0, lambda: time.sleep(3600))
        env.act([0] * 8)
    assert len(list(tmp_path.glob("closed-*"))) == 3
    assert not any(map(psutil.pid_exists, pids)) and ray.is_initialized()
    scripts.eventually(lambda: ray.available_resources()["CPU"] == 3)


def test_a_killed_actor_is_an_error_that_names_its_rows(cluster):
    with RayEnv(probes(), 4, workers=1, timeout=None) as env:
        workers = [psutil.Process(pid) for pid in run(env, lambda _: os.getpid())]
        workers[2].parent().kill()
        with pytest.raises(SubprocError, match="rows 2, 3: the worker on Ray was lost .* act"):
            step(env)
        with pytest.raises(ClosedError, match="rows 2, 3"):
            env.observe()
        scripts.eventually(lambda: all(map(scripts.is_gone, workers)))


def test_a_lost_worker_or_actor_cuts_only_its_own_rows_until_restarts_run_out(cluster):
    with RayEnv(probes(), 4, 2, 2, restarts=1) as env:
        step(env, 5)
        before_next_step(env, 3, lambda: os.kill(os.getpid(), signal.SIGKILL))
        assert_only_these_were_cut(env, [3], 5)
        batchenv.reset(env), step(env, 2)
        os.kill(run(env, lambda _: os.getppid())[0], signal.SIGKILL)
        assert_only_these_were_cut(env, [0, 1], 2)
        before_next_step(env, 3, lambda: 1 / 0)
        with pytest.raises(SubprocError, match="row 3: act raised ZeroDivisionError") as caught:
            step(env)
        assert str(caught.value).count("In the worker") == 1


def test_a_stuck_step_and_a_frozen_actor_time_out(cluster, monkeypatch):
    with RayEnv(probes(), 2, 1, 2, timeout=3) as env:
        before_next_step(env, 1, lambda: time.sleep(3600))
        with pytest.raises(WorkerTimeoutError, match="row 1: act did not return .* 3 s"):
            step(env)
    monkeypatch.setattr(launcher, "GRACE_SECONDS", 0.5)
    with RayEnv(probes(), 2, 1, 1, timeout=2) as env:
        actor = psutil.Process(run(env, lambda _: os.getppid())[0])
        actor.suspend()
        try:
            with pytest.raises(WorkerTimeoutError, match="rows 0, 1: act did not return"):
                step(env)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                actor.kill()


@pytest.mark.sweep
def test_a_killed_node_is_an_error_or_a_restart_wherever_there_is_room(cluster):
    node = cluster.add_node(num_cpus=1, resources={"rare": 1}, **SMALL)
    with (
        RayEnv(probes(), 3, workers=0, timeout=math.inf) as fragile,
        RayEnv(probes(), 3, workers=0, restarts=1) as env,
        RayEnv(probes(), 1, workers=0, restarts=1, timeout=3, resources={"rare": 1}) as choosy,
    ):
        rows = [
            run(each, lambda _: ray.get_runtime_context().get_node_id()).index(node.node_id)
            for each in (fragile, env, choosy)
        ]
        pids = [run(each, lambda _: os.getpid()) for each in (fragile, env, choosy)]
        actors = [psutil.Process(each[row]) for each, row in zip(pids, rows, strict=True)]
        step(env, 3)
        cluster.remove_node(node, allow_graceful=False)
        scripts.eventually(lambda: all(map(scripts.is_gone, actors)))
        with pytest.raises(SubprocError, match=f"row {rows[0]}: the worker on Ray was lost"):
            step(fragile)
        assert_only_these_were_cut(env, [rows[1]], 3)
        with pytest.raises(WorkerTimeoutError, match="row 0: .* needs 1 rare"):
            step(choosy)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resources": {"GPU": 1}}, "each host needs 1 GPU, and no node has more than 0"),
        ({"resources": {"gadget": 1}, "hosts": 2}, "2 gadget is needed, and 1 is free"),
        ({"resources": {"CPU": -1}}, r"resources\['CPU'\] must be a number"),
        ({"resources": ["CPU"]}, "must be a dict"),
        ({"resources": {"object_store_memory": 1e8}}, "leave it out"),
        ({"hosts": 0}, "hosts must be"),
        ({"address": "127.0.0.1:1"}, "can join only one"),
        ({"address": "nonsense"}, "'host:port'"),
    ],
)
def test_a_request_that_cannot_be_met_says_what_is_missing(cluster, options, words):
    with pytest.raises(BatchEnvError, match=words):
        RayEnv(probes(), 2, timeout=1, **options)


def test_resources_choose_the_node_and_the_workers(cluster):
    with RayEnv(probes(), 4, resources={"gadget": 1, "CPU": 2}) as env:
        assert len(env.parts) == 1 and len(set(run(env, lambda _: os.getpid()))) == 2
        scripts.eventually(lambda: "gadget" not in ray.available_resources())


def test_run_takes_a_cluster(cluster, capsys):
    results = []
    for where in (["--cluster", cluster.address], []):
        assert (
            main(
                [
                    "run",
                    "CartPole-v1",
                    "--num",
                    "4",
                    "--seed",
                    "0",
                    "--steps",
                    "60",
                    "--workers",
                    "0",
                    "--json",
                    *where,
                ]
            )
            == 0
        )
        results.append(json.loads(capsys.readouterr().out))
    assert results[0]["hosts"] == 2 and results[0]["mean_return"] == results[1]["mean_return"]


def test_a_local_ray_stays_on_loopback_survives_ctrl_c_and_ends_with_its_last_env(tmp_path):
    with socket.socket() as unused, short_directory() as directory:
        unused.bind(("127.0.0.1", 0))
        source = f"""
            import os, random, signal, psutil, ray, batchenv
            from tests.scripts import eventually, is_gone
            make = lambda rows: batchenv.testing.CountingEnv(len(rows), 10**9)
            try:
                batchenv.RayEnv(make, 2, address="127.0.0.1:{unused.getsockname()[1]}")
            except batchenv.RemoteError as error:
                print(error)
            env = batchenv.RayEnv(make, 2, 2, 0, address="local")
            batchenv.RayEnv(make, 1, workers=0).close()
            if not os.fork():
                try:
                    batchenv.RayEnv(make, 1, address="local")
                except ValueError:
                    os._exit(7)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
            family = psutil.Process().children(recursive=True)
            assert not any("dashboard.py" in str(p.cmdline()) for p in family if not is_gone(p))
            ends = [c.laddr for c in psutil.net_connections() if c.pid in [p.pid for p in family]]
            assert ends and all(end.ip.endswith("127.0.0.1") for end in ends), ends

            signal.signal(signal.SIGALRM, signal.default_int_handler)
            random.seed(0)
            for _ in range(200):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 5e-3))
                    for _ in range(1000):
                        env.act([0, 0]), env.observe(), env.get_info()
                except KeyboardInterrupt:
                    pass
                assert len(set(env.observe()[1])) == 1
            env.close()
            assert not ray.is_initialized()
            eventually(lambda: all(map(is_gone, family)))
        """
        assert "cannot join the Ray at 127.0.0.1" in scripts.run(
            source, tmp_path, env={**os.environ, "RAY_TMPDIR": directory}
        )


@given(st.lists(st.sampled_from([0, 1, 50, 20_000]), max_size=80), st.booleans(), st.randoms())
def test_whatever_changes_arrives_exactly(changes, is_private, random):
    odd = types.TensorType(types.Discrete(256, "uint8"), (11_111,))
    layout = Layout(types.DictType(big=odd, small=types.TensorType(types.Real(), ())), "ob")
    theirs, ours = (Buffers.allocate(layout, 3, aligned_zeros) for _ in range(2))
    sender, receiver = transfer.Results(theirs), transfer.Results(ours, is_private)
    rng = np.random.default_rng(random.randrange(1000))
    for count in changes:
        for array in (*theirs.ob, *theirs.last_ob, theirs.first):
            array.flat[-rng.geometric(0.2) % array.size] = rng.integers(2)
            array.flat[rng.integers(array.size, size=count)] = rng.integers(2, size=count)
        packed = sender.pack()
        for _ in range(2):
            receiver.unpack(packed)
        assert same([ours.first, *ours.ob], [theirs.first, *theirs.ob])
        assert same(*([leaf[ours.first] for leaf in end.last_ob] for end in (ours, theirs)))


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize(
    "names",
    [
        ["time limit", "trajectories", "ray", "stack", "statistics"],
        ["clip reward", "ray", "time limit", "in the background", "normalize reward"],
        ["episode ids", "ray", "visits", "as vector, NextStep", "monitor"],
    ],
    ids=" < ".join,
)
def test_ctrl_c_costs_a_stack_on_ray_no_step(cluster, names, tmp_path):
    put_through_faults("gym", names, 3, random.Random(0), tmp_path)
