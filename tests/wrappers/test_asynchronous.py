import threading

import pytest

from batchenv import AsynchronousWrapper, WorkerTimeoutError, Wrapper
from batchenv.testing import CountingEnv


class Gated(Wrapper):
    def __init__(self, error=None):
        super().__init__(CountingEnv())
        self.gate, self.error = threading.Event(), error

    def act(self, ac):
        assert self.gate.wait(60)
        if self.error:
            raise self.error
        self.env.act(ac)


def test_act_returns_before_the_step_and_a_stuck_step_times_out():
    inner = Gated()
    with AsynchronousWrapper(inner, timeout=0.2) as env:
        env.act([1])
        with pytest.raises(WorkerTimeoutError, match="row 0: act did not return"):
            env.observe()
        inner.gate.set()
    assert inner.closed


def test_the_next_call_raises_what_the_step_raised():
    inner = Gated(KeyError("lost"))
    with AsynchronousWrapper(inner) as env:
        env.act([1])
        inner.gate.set()
        with pytest.raises(KeyError, match="lost"):
            env.get_info()
