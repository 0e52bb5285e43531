"""States that earlier releases have stored go on as they did there."""

import json

import pytest

import batchenv
from tests.experiments import stored
from tests.scripts import ROOT

FUTURES = {
    (directory, name): digest
    for directory in ["states-v1", "states-v2"]
    for name, digest in json.loads(
        (ROOT / "tests/fixtures" / directory / "futures.json").read_text()
    ).items()
}


@pytest.mark.parametrize(("directory", "name"), FUTURES)
def test_a_stored_state_resumes_exactly(directory, name):
    path = ROOT / "tests/fixtures" / directory / f"{name}.state"
    with stored.STACKS[name](77) as env:
        stored.future(env, 5, seed=9)
        needs_trust = directory == "states-v1" and name in stored.NEED_TRUST
        batchenv.set_state(env, batchenv.load_state(path, trusted=needs_trust))
        assert stored.digest_of_future(env) == FUTURES[directory, name]
