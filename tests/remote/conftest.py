import pytest

from batchenv import types_np
from tests.remote.servers import FrameBuffer, Rewarder
from tests.scripts import eventually


def idle(env, **held):
    """Take a step with nothing held but this, and give row 0's info."""
    env.act({**types_np.zeros(env.ac_space, (env.num,)), **held})
    return env.get_info()[0]


def step_until(env, holds, **held):
    eventually(lambda: holds(idle(env, **held)))


@pytest.fixture
def remote():
    """A scripted screen and rewarder."""
    with FrameBuffer() as screen, Rewarder() as rewarder:
        rewarder.screen, rewarder.url = screen, f"{screen.url}+{rewarder.port}"
        yield rewarder
