import pytest

from tests import soak


@pytest.mark.sweep
def test_a_short_soak_loses_nothing(capsys):
    soak.main(["--minutes", "0.25", "--pause", "0.2", "--pools", "6"])
    assert "whole episodes" in capsys.readouterr().out
