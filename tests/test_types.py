import pickle

import gym3
import numpy as np
import pytest
from hypothesis import given

from batchenv import BatchEnvError, types, types_np
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.layout import ActionCheck, Layout
from batchenv.core.snapshot import same
from batchenv.types import DictType, Discrete, Real, TensorType, TupleType, multimap
from tests.strategies import gym_spaces


def nested(t):
    return t.DictType(
        b=t.TensorType(t.Real(), (2, 3)),
        a=t.DictType(x=t.discrete_scalar(5), y=t.TensorType(t.Discrete(256, "uint8"), (4,))),
    )


def test_spaces_print_as_in_gym3():
    assert repr(nested(types)) == repr(nested(gym3.types))
    assert repr(nested(types)["b"]) == repr(nested(gym3.types)["b"])


def test_samples_and_zeros_equal_those_of_gym3():
    ours = types_np.sample(nested(types), (3, 2), np.random.RandomState(1))
    assert same(ours, gym3.types_np.sample(nested(gym3.types), (3, 2), np.random.RandomState(1)))
    assert same(types_np.zeros(nested(types), (3,)), gym3.types_np.zeros(nested(gym3.types), (3,)))
    for name, args in [
        ("concat", ([ours] * 2, 1)),
        ("stack", ([ours] * 2,)),
        ("split", (ours, [1, 3])),
    ]:
        assert same(getattr(types_np, name)(*args), getattr(gym3.types_np, name)(*args))


@given(gym_spaces)
def test_samples_lie_in_the_gymnasium_space(gym_space):
    space = from_gym_space(gym_space)
    batch = types_np.sample(space, (4,), np.random.default_rng(0))
    ActionCheck(space, 4)(batch)
    for row in range(4):
        value = Layout(space, "ob").row(batch, row)
        assert gym_space.contains(value)


@given(gym_spaces)
def test_split_undoes_concat(gym_space):
    space, rng = from_gym_space(gym_space), np.random.default_rng(0)
    pieces = [types_np.sample(space, (n,), rng) for n in (1, 3)]
    assert same(types_np.split(types_np.concat(pieces), [1, 4]), pieces)
    assert pickle.loads(pickle.dumps(space)) == space


def test_a_tuple_of_numbers_is_a_leaf_and_a_tuple_of_arrays_is_not():
    assert multimap(len, {"shape": (3, 4)}) == {"shape": 2}
    assert multimap(len, (np.zeros(3), np.zeros(4))) == (3, 4)
    assert multimap(lambda t: t.ndim, TupleType(TensorType(Real(), (1, 1)))) == (2,)


def test_extensions_take_part_in_equality():
    assert Discrete(3) != Discrete(3, start=-1)
    assert Discrete([3, 3]) == Discrete(3) != Discrete([3, 4])
    assert DictType(a=nested(types), b=nested(types)) == DictType(b=nested(types), a=nested(types))
    assert Real("float64") != Real()


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Discrete(257, "uint8"), "do not fit uint8"),
        (lambda: Discrete(2, "uint8", start=-1), "do not fit uint8"),
        (lambda: Discrete(0), "n >= 1"),
        (lambda: Discrete(2, "float32"), "use Real"),
        (lambda: Real("int32"), "use Discrete"),
        (lambda: Real(low=1, high=0), "low <= high"),
        (lambda: TensorType(Real(), 3), "tuple"),
        (lambda: TensorType(Discrete([2, 3]), (3,)), "does not fit shape"),
        (lambda: multimap(max, {"a": 1}, {"b": 1}), r"keys \['a'\]"),
    ],
)
def test_bad_spaces_are_explained(build, words):
    with pytest.raises(BatchEnvError, match=words):
        build()
