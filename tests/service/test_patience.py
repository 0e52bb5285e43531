"""Clients that say little or nothing, and envs that never start."""

import json
import socket
import threading

import pytest

from batchenv import EnvironmentManager
from batchenv.service.http import server
from tests.gym_envs import Counter
from tests.service.conftest import registered, serving


def connect(api):
    return socket.create_connection(("127.0.0.1", int(api.url.rpartition(":")[2])), timeout=20)


@pytest.mark.parametrize("nothing", ["", []])
def test_an_empty_text_or_list_is_taken_for_nothing(api, nothing):
    one = api.create("CartPole-v1", seed=nothing)
    assert len(api("POST", f"{one}/reset/", data=json.dumps(nothing))["observation"]) == 4


def test_a_silent_connection_is_closed_and_a_stalled_body_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "_FIRST_REQUEST_SECONDS", 0.5)
    monkeypatch.setattr(server, "_BODY_SECONDS", 1)
    with serving(tmp_path) as api, connect(api) as silent, connect(api) as stalled:
        stalled.sendall(b"POST /v1/envs/ HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert silent.recv(1) == b""
        reply = stalled.recv(4096)
        assert reply.startswith(b"HTTP/1.1 408") and b"application/json" in reply


def test_an_env_that_hangs_while_it_is_made_gives_up_its_slot(tmp_path):
    release = threading.Event()
    with (
        registered(lambda: release.wait(60) and Counter()) as id,
        serving(tmp_path, max_instances=1, timeout=2) as api,
    ):
        api("POST", "envs/", {"env_id": id}, status=504)
        api.create("FrozenLake-v1")
        release.set()
        assert list(api("GET", "envs/")["all_envs"].values()) == ["FrozenLake-v1"]


def test_the_host_may_be_the_loopback_of_ipv6(tmp_path, monkeypatch):
    # Many containers have no IPv6, so only the request for it can be seen everywhere.
    asked = []
    create = socket.create_server
    monkeypatch.setattr(
        socket, "create_server", lambda _, family: asked.append(family) or create(("127.0.0.1", 0))
    )
    served = server.Server(EnvironmentManager(tmp_path), "::1", 0, None)
    served._listener.close()
    assert asked == [socket.AF_INET6] and served.url.startswith("http://[::1]:")


def test_the_manager_takes_the_spelling_of_its_original(tmp_path):
    with EnvironmentManager(tmp_path) as manager:
        id = manager.create(env_id="FrozenLake-v1")
        manager.reset(instance_id=id)
        assert manager.step(instance_id=id, action=0, render=False)["reward"] == 0
