"""The HTTP service beside a minimal Flask server, and the Monitor's cost."""

from __future__ import annotations

import concurrent.futures
import contextlib
import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import psutil

import batchenv
from batchenv.tools.compare import batch_steps
from benchmarks.case import Case, Target, atari_rows, brief
from benchmarks.peers import Entry
from benchmarks.stepping import CARTPOLE, PONG, ours

FLASK = """
import logging, flask, gymnasium, werkzeug.serving
logging.getLogger("werkzeug").setLevel(logging.ERROR)
app, env = flask.Flask("peer"), gymnasium.make("CartPole-v1")
app.post("/v1/envs/", endpoint="create")(lambda: {"instance_id": "0"})
app.post("/v1/envs/0/reset/", endpoint="reset")(lambda: {"observation": env.reset()[0].tolist()})

@app.post("/v1/envs/0/step/")
def step():
    ob, reward, terminated, truncated, info = env.step(flask.request.get_json()["action"])
    return dict(observation=ob.tolist(), reward=reward, done=terminated or truncated, info=info)

server = werkzeug.serving.make_server("127.0.0.1", 0, app, threaded=True)
print("serving", f"http://127.0.0.1:{server.port}", flush=True)
server.serve_forever()
"""
OURS = ["-m", "batchenv", "serve", "--port=0"]


@contextlib.contextmanager
def server(arguments: list[str]) -> Iterator[tuple[str, int]]:
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().split()[1], process.pid
        finally:
            process.terminate()


def client(url: str) -> Callable[[], None]:
    """A function that takes one step of a CartPole of its own."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)

    def post(path: str, body: Any) -> Any:
        connection.request(
            "POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return json.loads(reply.read())

    one = "/v1/envs/" + post("/v1/envs/", {"env_id": CARTPOLE})["instance_id"]
    post(f"{one}/reset/", {})
    turns = [0]

    def step() -> None:
        turns[0] += 1
        if post(f"{one}/step/", {"action": turns[0] % 2})["done"]:
            post(f"{one}/reset/", {})

    return step


@contextlib.contextmanager
def single_steps(arguments: list[str]) -> Entry:
    with server(arguments) as (url, _):
        yield client(url), 1


@contextlib.contextmanager
def pongs() -> Entry:
    with (
        server(OURS) as (url, _),
        batch_steps(partial(batchenv.HttpEnv, url, PONG, atari_rows(), 0)) as entry,
    ):
        yield entry


@contextlib.contextmanager
def monitored() -> Entry:
    with (
        tempfile.TemporaryDirectory() as directory,
        batch_steps(
            lambda: batchenv.Monitor(batchenv.make(CARTPOLE, 64, 0, 0), directory, False)
        ) as entry,
    ):
        yield entry


def crowd() -> str:
    def work(url: str) -> int:
        step, count = client(url), 0
        while time.monotonic() < end:
            step()
            count += 1
        return count

    with server(OURS) as (url, pid), concurrent.futures.ThreadPoolExecutor(32) as threads:
        seconds = brief(60, 1)
        end, sizes = time.monotonic() + seconds, []
        counts = threads.map(work, [url] * 32)
        for pause in brief((10, 49), (0, 0)):
            time.sleep(pause)
            sizes.append(psutil.Process(pid).memory_info().rss / 1e6)
        memory = f"{sizes[0]:.1f} MB after 10 s, {sizes[1]:.1f} MB at the end"
        return f"{sum(counts):,} steps in {seconds} s with no error; {memory}"


CASES = {
    "http-single": lambda: Case(
        {"ours": partial(single_steps, OURS), "Flask": partial(single_steps, ["-c", FLASK])},
        [Target("ours", "Flask", 2)],
    ),
    "http-pong": lambda: Case(
        {"HttpEnv": pongs, "pool": ours(PONG, atari_rows(), None)},
        [Target("HttpEnv", "pool", 0.7)],
        round_seconds=0.3,
    ),
    "monitor": lambda: Case(
        {"Monitor": monitored, "bare": ours(CARTPOLE, 64, 0)}, [Target("Monitor", "bare", 0.95)]
    ),
}
MEASURES = {"http-crowd": crowd}
