"""Random Gymnasium spaces."""

import copy
from collections import OrderedDict

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

shapes = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
vectors = arrays.array_shapes(min_dims=1, max_dims=2, max_side=3)


@st.composite
def boxes(draw):
    dtype = np.dtype(
        draw(st.sampled_from(["f2", "f4", "f8", "u1", "u2", "i1", "i4", "i8", "bool"]))
    )
    shape = draw(shapes)
    if dtype.kind in "fi" and draw(st.integers(0, 3)) == 0:
        return spaces.Box(draw(st.sampled_from([-np.inf, 0])), np.inf, shape, dtype)
    elements = {"min_value": -1024, "max_value": 1024} if dtype.kind == "f" else None
    if dtype == np.int64:
        elements = {"min_value": -(2**50), "max_value": 2**50}
    a, b = (draw(arrays.arrays(dtype, shape, elements=elements)) for _ in range(2))
    return spaces.Box(np.asarray(np.minimum(a, b)), np.asarray(np.maximum(a, b)), shape, dtype)


@st.composite
def multi_discretes(draw):
    shape = draw(vectors)
    sizes, starts = (
        draw(arrays.arrays(np.int64, shape, elements=st.integers(low, 30))) for low in (1, -30)
    )
    return spaces.MultiDiscrete(sizes, draw(st.sampled_from([np.int64, np.int8])), start=starts)


array_leaves = st.one_of(
    boxes(),
    multi_discretes(),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-5, 5)),
    st.builds(spaces.MultiBinary, st.integers(1, 4) | vectors),
)
object_leaves = st.sampled_from(
    [
        spaces.Text(5),
        spaces.Sequence(spaces.Discrete(4)),
        spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
        spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    ]
).map(copy.deepcopy)
gym_spaces = st.recursive(
    array_leaves | object_leaves,
    lambda children: (
        st.lists(children, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), children, min_size=1).map(
            lambda items: spaces.Dict(OrderedDict(items))
        )
    ),
    max_leaves=5,
)
