import pytest

from tests.desktop import Desktop


@pytest.fixture
def desktop(monkeypatch):
    desktop = Desktop()
    monkeypatch.setenv("DISPLAY", desktop.display)
    yield desktop
    desktop.stop()
