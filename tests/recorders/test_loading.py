import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given, strategies as st

from batchenv import RecordingError, load_trajectories
from batchenv.recorders.replay import replay
from tests import scripts

FIXTURE = scripts.ROOT / "tests" / "fixtures" / "episodes-v1"
GOOD = (FIXTURE / "000000000.pickle").read_bytes()


def test_format_version_1_opens_whole_and_replays():
    fell, timed_out, unfinished = load_trajectories(FIXTURE, unfinished=True)
    assert (fell["ob"].tolist(), fell["act"].tolist(), fell["last_ob"]) == ([0, 4], [1, 2], 5)
    assert (fell["truncated"], timed_out["truncated"], unfinished["complete"]) == (
        False,
        True,
        False,
    )
    assert fell["info"] == [{"prob": 1}, {"prob": 1.0}] and fell["origin"]["id"] == "FrozenLake-v1"
    assert replay(FIXTURE).steps == 7


def test_a_damaged_file_is_named_and_the_rest_are_read_lazily(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    episodes = load_trajectories(tmp_path)
    (tmp_path / "000000000.pickle").write_bytes(GOOD[:-20])
    with pytest.raises(RecordingError, match="000000000.pickle is damaged"):
        episodes[0]
    with pytest.warns(UserWarning, match="000000000.pickle"):
        assert [len(episode["reward"]) for episode in episodes] == [4]
    assert list(episodes.damaged) == episodes.paths[:1] and len(episodes[1:]) == 1


@given(st.integers(0, len(GOOD) - 1))
def test_a_file_cut_at_any_byte_is_an_error_of_ours(tmp_path_factory, size):
    path = tmp_path_factory.mktemp("cut") / "0.pickle"
    path.write_bytes(GOOD[:size])
    with pytest.raises(RecordingError, match="damaged"):
        load_trajectories(path)[0]


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_file_runs_only_when_it_is_trusted(tmp_path):
    path, proof = tmp_path / "0.pickle", tmp_path / "ran"
    path.write_bytes(
        pickle.dumps({**pickle.loads(GOOD), "extra": np.array([MakesDirectory(proof)])})
    )
    with pytest.raises(RecordingError, match="mkdir.*trusted=True"):
        list(load_trajectories(tmp_path))
    assert not proof.exists()
    assert len(list(load_trajectories(tmp_path, trusted=True))) == 1 and proof.exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([1, 2], "not an episode"),
        ({**pickle.loads(GOOD), "act": np.zeros(9)}, "of one length"),
        ({"version": 2}, "upgrade batchenv"),
    ],
)
def test_other_files_are_explained(content, words, tmp_path):
    (tmp_path / "0.pickle").write_bytes(pickle.dumps(content))
    with pytest.raises(RecordingError, match=words):
        load_trajectories(tmp_path)[0]
    with pytest.raises(RecordingError, match="no recording at"):
        load_trajectories(tmp_path / "elsewhere")
