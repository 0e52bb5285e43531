import base64
import concurrent.futures
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import threading

import gymnasium
import imageio.v3 as imageio
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given

import batchenv
from batchenv import BatchEnvError, EnvironmentManager
from batchenv.cli import main
from batchenv.core.gym_spaces import from_gym_space
from batchenv.service.http import json_values
from batchenv.service.http.server import LARGEST_BODY
from tests import strategies
from tests.gym_envs import Counter, Echo, Faulty, Returns, raise_error
from tests.remote.servers import TcpServer
from tests.scripts import eventually
from tests.service.conftest import Api, registered, serving


def test_the_routes_of_gym_http_api(api):
    one, peer = api.create("CartPole-v1", seed=0), gymnasium.make("CartPole-v1")
    assert api("GET", "envs/") == {"all_envs": {one[5:]: "CartPole-v1"}} and len(one[5:]) == 8
    assert api("GET", f"{one}/action_space/") == {"info": {"name": "Discrete", "n": 2}}
    box = api("GET", f"{one}/observation_space/")["info"]
    assert (box["name"], box["shape"], box["low"][1], box["high"][3]) == ("Box", [4], -1e100, 1e100)
    assert api("GET", f"{one}/action_space/sample")["action"] in (0, 1)
    assert [api("GET", f"{one}/action_space/contains/{x}")["member"] for x in (1, 2, 0.5)] == [
        True,
        False,
        False,
    ]
    assert [
        api("POST", f"{one}/observation_space/contains", q)["member"]
        for q in ({"shape": [4]}, {"n": 1})
    ] == [True, False]
    api(
        "POST",
        f"{one}/monitor/start/",
        {"directory": "/tmp/mine", "force": True, "video_callable": 2},
        204,
    )
    assert api("POST", f"{one}/reset/", data="null") == {
        "observation": peer.reset(seed=0)[0].tolist()
    }
    done = False
    while not done:
        ob, reward, done, _, _ = peer.step(0)
        expected = {
            "observation": ob.tolist(),
            "reward": reward,
            "done": done,
            "truncated": False,
            "info": {},
        }
        assert api("POST", f"{one}/step/", {"action": 0, "render": False}) == expected
    upload = {"training_dir": "/tmp/mine", "api_key": None, "algorithm_id": "left"}
    assert "still open" in api("POST", "upload/", upload, 400)["message"]
    api("POST", f"{one}/monitor/close/", status=204)
    api("POST", "upload/", upload, 204)
    results = batchenv.load_results(api.root / "tmp" / "mine")
    with tarfile.open(next((api.root / "uploads").iterdir())) as archive:
        assert json.load(archive.extractfile("upload.json"))["algorithm_id"] == "left"
        assert os.path.basename(results["videos"][0][0]) in archive.getnames()
    api("POST", f"{one}/close/", status=204)
    assert api("GET", "envs") == {"all_envs": {}}
    described = api.request("GET", "openapi.json").json()["paths"]
    assert described["/v1/envs/{instance_id}/step/"]["post"]["requestBody"]["content"][
        "application/json"
    ]["schema"]["required"] == ["action"]
    assert "/v1/shutdown/" in described and "/v1/shutdown/" in api.request("GET", "docs").text


EVERY_KIND = spaces.Dict(
    box=spaces.Box(-1, 1, (2, 2)),
    rest=spaces.Tuple(
        [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(2)]
    ),
    text=spaces.Text(5),
    sequence=spaces.Sequence(spaces.Box(0, 1, (2,))),
    stack=spaces.Sequence(spaces.Discrete(4), stack=True),
    graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    one=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
)


def test_every_kind_of_space_goes_there_and_back(api):
    with registered(lambda: Echo(EVERY_KIND)) as id:
        one, batch = api.create(id, seed=0), api.create(id, num=1, seed=0)
    api("POST", f"{one}/reset/")
    assert api("GET", f"{one}/action_space/")["info"]["spaces"]["graph"]["edge_space"] == {
        "name": "Discrete",
        "n": 3,
    }
    for _ in range(3):
        action = api("GET", f"{one}/action_space/sample")["action"]
        assert api("POST", f"{one}/step/", {"action": action})["observation"] == action
    rows = {
        key: [[part] for part in value] if key == "rest" else [value]
        for key, value in action.items()
    }
    assert api("POST", f"{batch}/act/", {"action": rows})["observation"] == rows


@given(strategies.gym_spaces)
def test_a_sample_of_any_space_is_read_back_from_its_json(space):
    space.seed(0)
    text = json.dumps(json_values.plain(space.sample()), allow_nan=False)
    if "1e+100" not in text:
        value = json_values.read_value(from_gym_space(space), json.loads(text))
        assert space.contains(value) and json.dumps(json_values.plain(value)) == text
    json.dumps(json_values.space_info(space), allow_nan=False)


def test_replies_are_strict_json_whatever_an_info_holds(api):
    def info():
        return {1: np.float32("nan"), "big": np.array([np.inf]), "odd": threading.Lock}

    with registered(lambda: Returns(spaces.Box(0, 1), np.zeros(1), 0.1, info)) as id:
        one = api.create(id, seed=1)
    api("POST", f"{one}/reset/")
    result = api("POST", f"{one}/step/", {"action": 0})
    assert (result["reward"], result["info"]["1"], result["info"]["big"]) == (0.1, None, [1e100])


def test_a_mistake_is_a_4xx_that_names_it_and_the_instance_goes_on(api):
    one, batch, peer = (
        api.create("Pendulum-v1", seed=0),
        api.create("CartPole-v1", num=2),
        gymnasium.make("Pendulum-v1"),
    )
    assert "call reset first" in api("POST", f"{one}/step/", {"action": [0]}, 400)["message"]
    api("POST", f"{one}/reset/")
    for path, options, status, words in [
        ("envs/nope/step/", {"body": {"action": 0}}, 400, "Instance_id nope unknown"),
        ("envs/", {"body": {}}, 400, "'env_id' was not provided"),
        ("envs/", {"body": {"env_id": "CartPol-v1"}}, 400, "Did you mean CartPole"),
        ("envs/", {"body": {"env_id": "this:Env-v0"}}, 400, "--allow-imports"),
        ("envs/", {"body": {"env_id": "CartPole-v1", "kwargs": {"x": 1}}}, 400, "--allow-arg"),
        ("envs/", {"body": {"env_id": "CartPole-v1", "num": 10**9}}, 400, "at most 4,096"),
        ("envs/", {"body": {"env_id": "CartPole-v1", "seed": "x"}}, 400, "seed must be"),
        (f"{one}/step/", {"data": "{"}, 400, "not valid JSON"),
        (f"{one}/step/", {"data": '{"action": [NaN]}'}, 400, "NaN is no JSON"),
        (f"{one}/step/", {"data": '{"action": [1e300]}'}, 400, "not finite"),
        (f"{one}/step/", {"data": "[1]"}, 400, "a JSON object"),
        (f"{one}/step/", {"data": "[" * 40 + "]" * 40}, 400, "nested more than 32"),
        (f"{one}/step/", {"data": "[" * 10**5}, 400, "nested more than 32"),
        (f"{one}/step/", {"data": " " * (LARGEST_BODY + 1)}, 413, "over the limit"),
        (f"{one}/step/", {"body": {}}, 400, "'action' was not provided"),
        (f"{one}/step/", {"body": {"action": [0, 0]}}, 400, "shape (1,)"),
        (f"{one}/step/", {"body": {"action": "left"}}, 400, "must be numbers"),
        (f"{one}/step/", {"body": {"action": [0], "render": []}}, 400, "true or false"),
        (f"{one}/act/", {"body": {"action": [[0]]}}, 400, "made with num"),
        (f"{batch}/act/", {"body": {"action": [0, 2]}}, 400, "row 1: action holds 2"),
        (f"{batch}/restart/", {"body": {"mask": [1, [2]]}}, 400, "2 booleans"),
        (
            f"{one}/monitor/start/",
            {"body": {"directory": "d", "video_callable": -1}},
            400,
            "video_callable",
        ),
        ("upload/", {"body": {"training_dir": "none"}}, 400, "no results"),
        ("upload/", {"body": {"training_dir": "none", "api_key": ""}}, 400, "api_key"),
        ("nowhere/", {}, 404, "/docs"),
    ]:
        assert words in api("POST", path, status=status, **options)["message"]
    peer.reset(seed=0)
    assert (
        api("POST", f"{one}/step/", {"action": [0.5]})["observation"]
        == peer.step(np.float32([0.5]))[0].tolist()
    )
    assert len(api.manager.list_all()) == 2


def test_no_path_leaves_the_root(api, tmp_path):
    one, outside = api.create("CartPole-v1"), tmp_path / "outside"
    batchenv.Monitor(batchenv.testing.CountingEnv(), outside, False).close()
    before = sorted(outside.iterdir())
    api.root.mkdir()
    (api.root / "link").symlink_to(outside)
    (api.root / "secret.json").symlink_to(before[0])
    for directory in ("../outside", "a/../../outside", "link", "link/deeper", "..\\outside"):
        assert (
            "leads out"
            in api("POST", f"{one}/monitor/start/", {"directory": directory, "force": True}, 400)[
                "message"
            ]
        )
        api("POST", "upload/", {"training_dir": directory}, 400)
    for path in (
        "secret.json",
        f"link/{before[0].name}",
        f"%2e%2e/outside/{before[0].name}",
        f"/{before[0]}",
        "%00.png",
    ):
        assert api.request("GET", f"files/{path}").status_code == 404
    assert sorted(outside.iterdir()) == before


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.invalid"},
        {"Origin": "null"},
        {"Host": "elsewhere.invalid"},
        {"Host": "127.0.0.1.elsewhere.invalid"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_page_from_elsewhere_cannot_shut_it_down(api, headers):
    api("POST", "shutdown/", status=403, headers=headers)
    assert api("GET", "envs/", headers={"Origin": api.url}) == {"all_envs": {}}


def test_another_address_needs_a_token_which_every_request_must_give(tmp_path, capsys):
    assert main(["serve", "--host", "0.0.0.0"]) == 2 and "BATCHENV_TOKEN" in capsys.readouterr().err
    with serving(tmp_path, "sesame") as api:
        for headers in ({}, {"Authorization": "Bearer open"}, {"Authorization": "Basic ="}):
            assert api.request("GET", "", headers=headers).status_code == 401
        api(
            "GET",
            "envs/",
            headers={"Authorization": "Basic " + base64.b64encode(b"me:sesame").decode()},
        )
        with pytest.raises(batchenv.RemoteError, match="token"):
            batchenv.HttpEnv(api.url, "CartPole-v1")
        batchenv.HttpEnv(api.url, "CartPole-v1", token="sesame").close()


def test_a_slow_env_holds_up_only_its_own_requests_which_take_turns(tmp_path):
    entered, released = threading.Event(), threading.Event()
    with serving(tmp_path, timeout=3) as api, concurrent.futures.ThreadPoolExecutor(9) as threads:
        with registered(lambda: Faulty(lambda: entered.set() or released.wait(60), None, 1)) as id:
            slow, quick = api.create(id), api.create("CartPole-v1")

        def step(status=200):
            return Api(api, api.manager)("POST", f"{slow}/step/", {"action": 0}, status)

        api("POST", f"{slow}/reset/")
        stuck = threads.submit(step, 504)
        assert entered.wait(20) and "observation" in api("POST", f"{quick}/reset/")
        assert len(api("GET", "overview/")["instances"]) == 2 and not released.is_set()
        assert "not answered in 3 s" in stuck.result()["message"]
        waiting = [threads.submit(step) for _ in range(8)]
        released.set()
        assert sorted(each.result()["info"]["t"] for each in waiting) == list(range(2, 10))


@pytest.mark.parametrize("fault", [raise_error, sys.exit])
def test_an_env_that_raises_needs_only_a_reset(api, fault):
    with registered(lambda: Faulty(fault, None, 1)) as id:
        one = api.create(id)
    api("POST", f"{one}/reset/")
    assert "the env raised" in api("POST", f"{one}/step/", {"action": 0}, 500)["message"]
    api("POST", f"{one}/reset/")
    assert api("POST", f"{one}/step/", {"action": 0})["observation"] == [1]


def test_instances_are_limited_and_idle_ones_closed(tmp_path):
    with serving(tmp_path, max_instances=1, idle_timeout=2) as api:
        one = api.create("FrozenLake-v1")
        api("POST", f"{one}/reset/")
        assert (
            "close one first" in api("POST", "envs/", {"env_id": "FrozenLake-v1"}, 429)["message"]
        )
        eventually(
            lambda: api.request("GET", f"v1/{one}/frame/").status_code == 400
        )  # looking is no use
        api.create("FrozenLake-v1")


@pytest.mark.parametrize("how", ["route", signal.SIGTERM])
def test_stopping_the_command_flushes_its_monitors(how, tmp_path):
    command = [sys.executable, "-m", "batchenv", "serve", "--port=0", "--root", str(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        server.url = server.stdout.readline().split()[1]
        api = Api(server, EnvironmentManager())
        batch = api.create("CartPole-v1", num=2)
        api("POST", f"{batch}/monitor/start/", {"directory": "run", "video_callable": 5}, 204)
        api("POST", f"{batch}/act/", {"action": [0, 1]})
        api("POST", "shutdown/", status=204) if how == "route" else server.send_signal(how)
        assert server.wait(60) == (0 if how == "route" else 143)
    assert len(imageio.imread(batchenv.load_results(tmp_path / "run")["videos"][0][0])) == 2


def test_the_manager_renders_describes_monitors_and_uploads_by_itself(tmp_path):
    class Spoken(Counter):
        metadata = {"render_modes": ["ansi"]}

        def render(self):
            return f"step {self.t}"

    with EnvironmentManager(tmp_path) as manager, registered(Spoken) as env_id:
        id, mute = manager.create(env_id), manager.create("native/CartPole-v1")
        assert (
            manager.info(id)["observation_space"]["high"] == [1e6]
            and manager.info(id)["action_space"] == "Discrete(3)"
        )
        manager.monitor_start(id)
        assert manager.reset(id, render=True)["render"] == "successfully rendered: 0.png"
        results = [manager.step(id, np.int64(1), render=True) for _ in range(3)]
        assert (results[-1]["observation"], results[-1]["truncated"]) == ([3], True)
        pictures = tmp_path / "monitor" / id / "rendered"
        assert (
            (pictures / "latest.png").read_bytes()
            == (pictures / "3.png").read_bytes()
            != (pictures / "2.png").read_bytes()
        )
        with pytest.raises(BatchEnvError, match="ignore_open_monitors"):
            manager.upload(id)
        with tarfile.open(
            manager.upload(id, "a", "it works", "key", ignore_open_monitors=True)
        ) as archive:
            assert json.load(archive.extractfile("upload.json")) == {
                "version": 1,
                "algorithm_id": "a",
                "writeup": "it works",
            }
        (tmp_path / "monitor" / mute).write_text("in the way")
        assert manager.reset(mute, render=True)["render"].startswith("Error: ")
    assert batchenv.load_results(tmp_path / "monitor" / id / "simulation")["episode_rewards"] == [3]


def test_an_upload_goes_where_the_operator_says_with_the_key(tmp_path):
    got = []

    def attend(connection):
        file = connection.makefile("rb")
        head = b"".join(iter(file.readline, b"\r\n"))
        got.extend([head, file.read(int(head.split(b"Content-Length: ")[1].split()[0]))])
        connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    with (
        TcpServer(attend) as board,
        EnvironmentManager(tmp_path, upload_url=f"http://127.0.0.1:{board.port}/in") as manager,
    ):
        manager.monitor_start(id := manager.create("FrozenLake-v1"), video_callable=False)
        manager.monitor_close(id)
        assert manager.upload(id, api_key="key") is None
    assert got[0].startswith(b"POST /in ") and b"Bearer key" in got[0]
    with tarfile.open(fileobj=io.BytesIO(got[1])) as archive:
        assert len(archive.getnames()) == 3


def test_a_monitor_started_in_mid_episode_counts_whole_episodes(api):
    batch = api.create("CartPole-v1", num=2, seed=0)
    for step in range(14):
        if step == 6:
            api("POST", f"{batch}/monitor/start/", {"directory": "late"}, 204)
        api("POST", f"{batch}/act/", {"action": [0, 0]})
    assert batchenv.load_results(api.root / "late")["episode_lengths"] == [10, 11]


def test_a_reset_takes_a_seed_and_unusable_arguments_and_paths_are_mistakes(api):
    one = api.create("CartPole-v1")
    assert api("POST", f"{one}/reset/", {"seed": 3}) == api("POST", f"{one}/reset/", {"seed": 3})
    for kwargs in ({"max_episode_steps": 0}, {"atari": True}):
        api("POST", "envs/", {"env_id": "CartPole-v1", "kwargs": kwargs}, 400)
    api.root.mkdir(exist_ok=True)
    (api.root / "file").touch()
    for directory in ("file", "file/in", "x" * 300):
        api("POST", f"{one}/monitor/start/", {"directory": directory}, 400)
        api("POST", "upload/", {"training_dir": directory}, 400)


def test_mujoco_is_not_asked_to_draw_without_a_display(api, monkeypatch, caplog):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    one = api.create("Hopper-v5")
    api("POST", f"{one}/reset/")
    api("GET", f"{one}/frame/", status=400)
    assert "MUJOCO_GL" in caplog.text


def test_ids_may_name_only_the_modules_that_the_operator_has(tmp_path):
    allowed = ["gymnasium.envs", "batchenv.envs.games.cartpole"]
    with batchenv.EnvironmentManager(tmp_path, allow_imports=allowed) as manager:
        manager.create("gymnasium.envs:CartPole-v1")
        manager.create("native/batchenv.envs.games.cartpole:CartPole")
        for id in ("gymnasium:CartPole-v1", "native/batchenv:VNCEnv"):
            with pytest.raises(ValueError, match="--import"):
                manager.create(id)


def test_a_single_env_has_no_second_row(api):
    id = api.request("POST", "v1/envs/", body={"env_id": "CartPole-v1"}).json()["instance_id"]
    api.request("POST", f"v1/envs/{id}/reset/")
    assert api.request("GET", f"v1/envs/{id}/frame/?row=1").status_code == 400
