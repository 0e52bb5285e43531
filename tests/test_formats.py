"""The fixtures that no other test reads, and that every format has one."""

import json
import re
import tarfile

import numpy as np

import batchenv
from batchenv.core.snapshot import same
from batchenv.interactive.key_file import load_keys
from batchenv.service.http import binary
from tests.scripts import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


def test_every_format_in_the_docs_has_a_fixture_of_each_version_that_a_test_reads():
    table = (ROOT / "docs" / "limits.md").read_text().partition("## Formats")[2]
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    listed = set()
    for version, pattern in re.findall(r"^\| \[.* \| (\d+) \| .* \| `(.*)` \|$", table, re.M):
        listed |= {pattern.replace("N", str(n)) for n in range(1, int(version) + 1)}
    assert listed == {path.name for path in FIXTURES.glob("*-v[0-9]*")}
    assert len(listed) >= table.count("\n| [")
    assert not [name for name in listed if name not in tests]


def test_the_binary_encoding_of_version_1_is_read_and_written():
    value = {
        "ob": np.arange(6, dtype=np.uint8).reshape(2, 3),
        "pair": (np.float32(0.5), b"raw"),
        3: [None, "é", True],
    }
    data = (FIXTURES / "binary-v1.bin").read_bytes()
    assert same(binary.unpack(data), value) and binary.pack(value) == data


def test_an_upload_of_version_1_unpacks_to_a_monitors_directory(tmp_path):
    with tarfile.open(FIXTURES / "upload-v1.tar.gz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    assert json.loads((tmp_path / "upload.json").read_text())["version"] == 1
    unpacked, original = map(batchenv.load_results, (tmp_path, FIXTURES / "monitor-v1"))
    assert unpacked["episode_rewards"] == original["episode_rewards"] != []


def test_a_key_file_of_version_1_is_read():
    keys = load_keys(FIXTURES / "keys-v1.txt", batchenv.types.discrete_scalar(4))
    assert [keys(held)[0] for held in (["LEFT"], ["SPACE", "LEFT"], [])] == [1, 2, 3]
