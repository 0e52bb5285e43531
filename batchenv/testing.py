"""Test envs, and the conformance suite."""

from batchenv.envs.conformance import check_conformance
from batchenv.envs.testing import CountingEnv, FixedSequenceEnv, IdentityEnv, TimingEnv
from batchenv.wrappers.assert_spaces import AssertSpacesWrapper

__all__ = [
    "AssertSpacesWrapper",
    "CountingEnv",
    "FixedSequenceEnv",
    "IdentityEnv",
    "TimingEnv",
    "check_conformance",
]
