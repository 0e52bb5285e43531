import random

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays

import batchenv
from batchenv import BatchEnvError, ClosedError, EnvError, HttpEnv, RemoteError, SpaceError
from batchenv.core.random_actions import random_actions
from batchenv.core.snapshot import same
from batchenv.service.http import binary
from batchenv.testing import check_conformance
from tests.gym_envs import Echo, Faulty, raise_error
from tests.remote.servers import TcpServer, free_port
from tests.remote.test_faults import mutate
from tests.service.conftest import registered
from tests.service.test_routes import EVERY_KIND


def expect_identical(api, id, **options):
    with (
        HttpEnv(api.url, id, 3, 0, **options) as env,
        batchenv.make(id, 3, 0, 0, **options) as local,
    ):
        assert (env.ob_space, env.ac_space) == (local.ob_space, local.ac_space)
        actions = random_actions(local.ac_space, 3, 0)
        for step in range(20):
            assert same(env.observe(), local.observe()) and same(env.ending(), local.ending())
            assert step % 3 or same(
                *([dict(info) for info in each.get_info()] for each in (env, local))
            )
            ac = next(actions)
            for each in (env, local):
                batchenv.reset(each, 5, [False, True, False]) if step == 9 else each.act(ac)
    assert not api.manager.list_all()


@pytest.mark.parametrize("id", ["Pendulum-v1", "Blackjack-v1", "ALE/Pong-v5", "native/CartPole-v1"])
def test_it_gives_the_bits_of_the_local_env(api, id):
    expect_identical(
        api, id, max_episode_steps=7, render_mode="rgb_array" if id[0] in "An" else None
    )


def test_objects_travel_whole_and_an_unknown_ending_stays_so(api):
    with registered(lambda: Echo(EVERY_KIND)) as id:
        expect_identical(api, id)
    expect_identical(api, "procgen/maze")


def test_it_conforms(api):
    check_conformance(lambda: HttpEnv(api.url, "CartPole-v1", 3, 0, max_episode_steps=9), steps=30)


def test_a_refusal_moves_nothing_and_a_failure_is_mended_by_a_reset(api):
    with (
        HttpEnv(api.url, "native/Pendulum-v1", 2) as env,
        pytest.raises(SpaceError, match="^row 1: action holds 9"),
    ):
        env.act([[0], [9]])
    with registered(lambda: Faulty(raise_error, 1, 1)) as id, HttpEnv(api.url, id, 2, 0) as env:
        with pytest.raises(EnvError, match="row 1.*too hot"):
            env.act([0, 0])
        with pytest.raises(ClosedError, match="batchenv.reset"):
            env.observe()
        batchenv.reset(env)
        env.act([0, 0])
        assert env.observe()[1].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (b"", "not answered in 0.3 s"),
        (b"SSH-2.0\r\n", "failed"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi", "not a batchenv server"),
    ],
)
def test_a_wrong_server_is_named(reply, words):
    with (
        TcpServer(lambda peer: peer.sendall(reply)) as server,
        pytest.raises(RemoteError, match=f"{server.port}.*{words}"),
    ):
        HttpEnv(f"http://127.0.0.1:{server.port}", "CartPole-v1", timeout=0.3)
    with pytest.raises(RemoteError, match="refused"):
        HttpEnv(f"http://127.0.0.1:{free_port()}", "CartPole-v1")


NUMBERS = arrays.arrays(
    st.sampled_from(["?", "u1", "<i8", "<f2", "<f8"]), arrays.array_shapes(min_dims=0, min_side=0)
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | NUMBERS
    | NUMBERS.map(lambda a: a.T[()]),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@given(VALUES)
def test_the_binary_encoding_gives_back_what_it_was_given(value):
    back = binary.unpack(binary.pack(value))
    assert same(back, value) and type(back) is type(value)


def test_a_fuzzed_body_is_refused_or_read_and_never_makes_an_object_array_of_bytes():
    data = binary.pack({"action": (np.arange(3), [np.float32(1), b"x"], np.array([None, "a"]))})
    rng, refused = random.Random(0), 0
    for _ in range(5000):
        try:
            binary.unpack(mutate(rng, data))
        except BatchEnvError:
            refused += 1
    assert 1000 < refused < 5000
    with pytest.raises(BatchEnvError, match="no array of"):
        binary.unpack(data.replace(b"<i8", b"|O8"))
