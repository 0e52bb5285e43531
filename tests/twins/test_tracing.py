"""A compiled function of arrays gives NumPy's own bytes, for values that it was not traced with."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from batchenv import BatchEnvError
from batchenv.twins.tracing import Compiled, traced

OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * 0.1 - b / 3,
    lambda a, b: np.square(a).sum(axis=1)[:, None] * b,
    lambda a, b: a.clip(-0.5, 0.25),
    lambda a, b: np.exp(-(a**2)) + np.tanh(b) + np.abs(a) ** 0.5,
    lambda a, b: np.clip(0.3, a - 1, a + np.abs(b)) + b.clip(None, 0.5),
    lambda a, b: (a > b) * a,
    lambda a, b: (a > -1).all(axis=1)[:, None] * b,
    lambda a, b: np.where(a < 0, b, np.sin(a)),
    lambda a, b: np.concatenate([a[:, 1:], b[:, :1]], axis=1),
    lambda a, b: a.astype(np.float32) * 2.5,
    lambda a, b: a[:, ::-1].copy() + b[:, [0]],
    lambda a, b: (a[:, None] @ b[:, :, None])[:, 0] + a,
    lambda a, b: a[:, ::2].sum(axis=1)[:, None] - b,
]


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(OPERATIONS), min_size=1, max_size=4),
    st.tuples(st.integers(1, 5), st.sampled_from([1, 3, 8, 17, 200])),
    st.tuples(*[st.sampled_from([np.float32, np.float64])] * 2),
)
def test_any_chain_of_operations_equals_numpy(operations, shape, dtypes):
    def chain(a, b):
        for operation in operations:
            a = operation(a, b)
        return a

    inputs = [np.zeros(shape, dtype) for dtype in dtypes]
    compiled = Compiled(lambda: chain(*map(traced, inputs)))
    rng = np.random.default_rng(0)
    for _ in range(3):
        for array in inputs:
            array[...] = rng.normal(size=shape)
        ours, expected = compiled(), chain(*inputs)
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
        assert ours.tobytes() == expected.tobytes()


def test_a_write_is_done_once_in_each_call():
    counts = np.zeros((2, 3), int)

    def count():
        traced(counts)[:, 1:] += 1
        traced(counts)[:, :-1] = traced(counts)[:, 1:]

    compiled = Compiled(count)
    for _ in range(4):
        compiled()
    assert counts.tolist() == [[4, 4, 4]] * 2


@pytest.mark.parametrize(
    "use", [bool, np.asarray, np.nonzero, np.add.accumulate, lambda x: x[x > 0]]
)
def test_what_cannot_be_repeated_is_refused(use):
    with pytest.raises(BatchEnvError, match="cannot be compiled"):
        Compiled(lambda: use(traced(np.ones(1))))()
