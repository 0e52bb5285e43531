import subprocess

import cffi
import gym3.libenv
import numpy as np
import pytest
from hypothesis import given, strategies as st

import batchenv
from batchenv import BatchEnvError, ClosedError, SpaceError
from batchenv.core.snapshot import same
from batchenv.envs.libenv import abi
from batchenv.libenv import CEnv, get_header_dir
from batchenv.testing import check_conformance
from tests import scripts

SOURCE = (scripts.ROOT / "examples" / "corridor.c").read_text()


def build(directory, source=SOURCE, header_dir=None):
    (directory / "env.c").write_text(source)
    flags = ["-Wall", "-Werror", "-shared", "-fPIC", "-I", header_dir or get_header_dir()]
    subprocess.run(
        ["cc", *flags, "env.c", "-o", "libenv.so"], cwd=directory, check=True, timeout=60
    )
    return str(directory)


@pytest.fixture(scope="module")
def corridor(tmp_path_factory):
    return build(tmp_path_factory.mktemp("corridor"))


def test_a_c_env_conforms_here_and_in_a_pool(corridor):
    check_conformance(lambda: CEnv(3, corridor, options={"length": 2}))
    check_conformance(lambda: batchenv.PoolEnv(lambda rows: CEnv(len(rows), corridor), 3, 2))


def test_either_header_works_with_either_loader(corridor, tmp_path, monkeypatch):
    other = build(tmp_path, header_dir=gym3.libenv.get_header_dir())
    # gym3 cannot allocate under NumPy 2 without this.
    monkeypatch.setattr(np, "prod", lambda shape, prod=np.prod: int(prod(shape)))
    envs = [
        CEnv(2, other, options={"length": 3}),
        gym3.libenv.CEnv(2, corridor, options={"length": 3}),
    ]
    for step in range(1, 8):
        for env in envs:
            env.act({"forward": np.int32([1, 0])})
        assert same(*((env.observe(), env.get_info()) for env in envs))
        assert envs[0].observe()[1]["position"].tolist() == [step % 3, 0]
        assert envs[0].get_info()[0] == {"arrivals": step // 3}


def test_reused_arrays_are_the_memory_that_c_writes(corridor):
    env = CEnv(1, corridor, reuse_arrays=True)
    position = env.observe()[1]["position"]
    env.act({"forward": [1]})
    assert position == 1


def test_more_functions_can_be_called_until_it_is_closed(corridor):
    env = CEnv(
        1, corridor, c_func_defs=["int corridor_length(libenv_env *);"], options={"length": 9}
    )
    assert env.call_c_func("corridor_length") == 9
    with pytest.raises(BatchEnvError, match="declared in c_func_defs"):
        env.call_c_func("other")
    observe = env.observe
    env.close()
    for use in (observe, lambda: env.call_c_func("corridor_length")):
        with pytest.raises(ClosedError):
            use()


def test_an_action_out_of_range_never_reaches_c(corridor):
    with pytest.raises(SpaceError, match=r"row 1: action\['forward'\] holds 7"):
        CEnv(2, corridor).act({"forward": [0, 7]})


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("return LIBENV_VERSION", "return 2", "has version 2 of the libenv ABI"),
        ("void libenv_close", "void other_close", "does not export libenv_close"),
        (".high.int32 = high", ".ndim = 99", "observation 'position' is wrong: ndim is 99"),
        (".high.int32 = high", ".ndim = 1, .shape = {-1}", "is wrong: shape"),
        ("= LIBENV_DTYPE_INT32, .high", "= LIBENV_DTYPE_FLOAT32, .high", "must be REAL with"),
        ("    return 1;", "    return -1;", "has -1 tensors"),
    ],
)
def test_a_library_that_breaks_the_abi_is_refused(old, new, words, tmp_path):
    assert old in SOURCE
    with pytest.raises(BatchEnvError, match=words):
        CEnv(1, build(tmp_path, SOURCE.replace(old, new)))


def test_other_mistakes_are_explained(corridor, tmp_path):
    (tmp_path / "libtext.so").write_text("not a library")
    for args, kwargs, words in [
        ((tmp_path,), {}, "no library at .*libenv.so"),
        ((tmp_path, "text"), {}, "cannot load .*libtext.so"),
        ((corridor,), {"options": {"width": 1}}, "refused .*'width'"),
        ((corridor,), {"options": {"length": 2**31}}, "option 'length' must be"),
        ((corridor,), {"c_func_defs": ["int ("]}, "is not C"),
    ]:
        with pytest.raises(BatchEnvError, match=words):
            CEnv(1, *args, **kwargs)


@given(
    st.text() | st.binary() | st.booleans() | st.integers(-(2**31), 2**31 - 1) | st.floats(width=32)
)
def test_options_arrive_whole(value):
    packed, _alive = abi.pack_options(abi.declare(()), {"k": value})
    item = packed.items[0]
    dtype = np.dtype({1: "u1", 2: "i4", 3: "f4"}[item.dtype])
    data = bytes(cffi.FFI().buffer(item.data, item.count * dtype.itemsize))
    if isinstance(value, str | bytes):
        assert data == (value.encode() if isinstance(value, str) else value)
    else:
        np.testing.assert_equal(np.frombuffer(data, dtype), [value])


def test_procgen_gives_the_frames_that_it_gives_under_gym3(tmp_path):
    scripts.run(
        """
        import numpy as np, batchenv
        options = {"distribution_mode": "easy", "num_levels": 50, "render_mode": "rgb_array"}
        envs = [batchenv.make("procgen/coinrun", 2, seed=4, workers=n, **options) for n in (0, 2)]
        assert not {"procgen", "gym3", "gym"} & set(sys.modules)
        from procgen import ProcgenGym3Env
        peers = [ProcgenGym3Env(1, "coinrun", rand_seed=seed, **options) for seed in (4, 5)]
        starts = 0
        for t, ac in enumerate(np.random.default_rng(0).choice([7, 7, 8], (120, 2))):
            for row, peer in enumerate(peers):
                rew, ob, first = peer.observe()
                starts += first[0]
                for env in envs:
                    got = env.observe()
                    assert (got[0][row], got[2][row]) == (rew[0], first[0])
                    assert (got[1]["rgb"][row] == ob["rgb"][0]).all()
                    if t % 40 == 0:
                        np.testing.assert_equal(env.get_info()[row], peer.get_info()[0])
                peer.act(ac[row : row + 1])
            for env in envs:
                env.act(ac)
        assert starts > 2
        batchenv.reset(envs[0])
        assert envs[0].observe()[2].all() and envs[0].ending().truncated.all()
        """,
        tmp_path,
    )


def test_a_rebuilt_library_is_loaded_anew(tmp_path):
    for length in (5, 9):
        with CEnv(1, build(tmp_path, SOURCE.replace("length = 5", f"length = {length}"))) as env:
            assert env.ob_space["position"].eltype.n == length
