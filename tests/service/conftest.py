import contextlib
import threading

import gymnasium
import pytest
import requests

from batchenv import EnvironmentManager
from batchenv.service.http.server import Server


class Api:
    def __init__(self, server, manager):
        self.url, self.manager, self.root = server.url, manager, manager.root
        self.session = requests.Session()
        self.session.trust_env = False

    def request(self, method, path, body=None, **options):
        return self.session.request(method, f"{self.url}/{path}", json=body, timeout=60, **options)

    def __call__(self, method, path, body=None, status=200, **options):
        reply = self.request(method, f"v1/{path}", body, **options)
        assert reply.status_code == status, reply.text
        return reply.json(parse_constant=pytest.fail) if reply.content else None

    def create(self, env_id, **fields):
        return "envs/" + self("POST", "envs/", {"env_id": env_id, **fields})["instance_id"]


@contextlib.contextmanager
def serving(root, token=None, **options):
    manager = EnvironmentManager(root, **options)
    server = Server(manager, "127.0.0.1", 0, token)
    (thread := threading.Thread(target=server.run)).start()
    api = Api(server, manager)
    try:
        yield api
    finally:
        api.session.close()
        server.stop()
        thread.join()


@pytest.fixture
def api(tmp_path):
    with serving(tmp_path / "root") as api:
        yield api


@contextlib.contextmanager
def registered(make):
    gymnasium.register("Served-v0", make, disable_env_checker=True)
    try:
        yield "Served-v0"
    finally:
        del gymnasium.registry["Served-v0"]
