"""Rewards, episodes and masking, over real sockets."""

import base64

import numpy as np
import pytest
from hypothesis import given, strategies as st

import batchenv
from batchenv import BatchEnvError, RemoteError, VNCEnv
from batchenv.remote import BlockingReset, JoystickEvent, PeekReward
from batchenv.remote.rewarder import buffer as buffers, messages
from batchenv.remote.rewarder.messages import Message
from batchenv.testing import check_conformance
from batchenv.wrappers import EpisodeStatistics, Throttle, TimeLimit, Unvectorize
from tests.remote.conftest import idle, step_until
from tests.remote.servers import FrameBuffer, Rewarder, raw_update
from tests.scripts import eventually

A, NONE, PEEK = "a", "none", "peek"
# The messages, the action; then rew, first, whether there is a frame, the status, and other keys.
SCENARIOS = {
    "vnc_env": [
        ("D(resetting,1)", A, 0, False, False, (None, None), {}),
        ("A(1)", A, 0, False, False, ("resetting", "1"), {"env_status.reset.episode_id": "1"}),
        (
            "D(running,1) R(10,F,1) R(15,F,1) R(-3,F,1)",
            A,
            22,
            False,
            True,
            ("running", "1"),
            {"stats.reward.count": 3, "env.text": []},
        ),
    ],
    "peek": [
        (
            "D(resetting,1) A(1)",
            PEEK,
            0,
            False,
            False,
            ("resetting", "1"),
            {"peek.": ("resetting", "1")},
        ),
        (
            "D(resetting,2)",
            PEEK,
            0,
            False,
            False,
            ("resetting", "1"),
            {"peek.": ("resetting", "2")},
        ),
        (
            "D(running,2)",
            PEEK,
            0,
            False,
            True,
            ("resetting", "1"),
            {"peek.": ("running", "2"), "peek": True},
        ),
    ],
    "boundary_simple": [
        (
            "D(resetting,1) A(1) R(1,F,1) R(2,T,1) D(resetting,2)",
            NONE,
            3,
            True,
            False,
            ("resetting", "2"),
            {"complete.": ("resetting", "1")},
        ),
    ],
    "boundary_multiple": [
        (
            "D(resetting,2) A(2) D(running,2) R(2,T,2) D(resetting,3) D(running,3) R(3,T,3) "
            "D(resetting,4) D(running,4) R(4,F,4)",
            *(NONE, 2, True, True, ("running", "4")),
            {
                "complete.": ("running", "2"),
                "env_status.skipped": [{"episode_id": "3", "reward": 3, "done": True}],
                "stats.reward.dropped": 3,
            },
        ),
        ("", NONE, 4, False, True, ("running", "4"), {}),
    ],
    "a late message": [
        ("A(1) D(running,1) R(1,T,1) D(running,2)", NONE, 1, True, True, ("running", "2"), {}),
        ("R(5,T,1)", NONE, 0, False, True, ("running", "2"), {"stats.reward.dropped": 5}),
    ],
    "an ending with nothing after it": [
        ("A(1) D(running,1) R(1,T,1)", NONE, 1, True, False, (None, None), {}),
        (
            "R(2,T,2) D(running,3)",
            NONE,
            0,
            False,
            True,
            ("running", "3"),
            {"stats.reward.dropped": 2},
        ),
        (
            "D(resetting,4)",
            NONE,
            0,
            True,
            False,
            ("resetting", "4"),
            {"env_status.artificial.done": True},
        ),
    ],
    "text": [
        (
            "A(1) D(running,1) T(x,1) R(0,T,1) D(resetting,2) T(y,2)",
            NONE,
            0,
            True,
            False,
            ("resetting", "2"),
            {"env_status.complete.text": ["x"], "env.text": []},
        ),
        ("D(running,2) T(z,2)", NONE, 0, False, True, ("running", "2"), {"env.text": ["y", "z"]}),
    ],
}


def status(info, part=""):
    return info[f"env_status.{part}env_state"], info[f"env_status.{part}episode_id"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, remote):
    with VNCEnv(remote.url, "Test-v0", keys=["a"]) as env:
        rew, ob, first = env.observe()
        assert (rew[0], ob.any(), first[0]) == (0, False, True) and env.get_info()[0][
            "mask.masked.action"
        ]
        for script, action, reward, is_first, has_frame, expected, also in SCENARIOS[name]:
            remote.say(script)
            assert not remote.screen.events
            env.callmethod("send_events", [[PeekReward] * (action == PEEK)])
            info = idle(env, keys=[[int(action == A)]])
            rew, ob, first = env.observe()
            assert (rew[0], first[0], status(info)) == (reward, is_first, expected)
            assert (ob == 7 * has_frame).all() and ob.shape == (1, 24, 32, 3)
            assert {info.get(f"mask.masked.{what}") for what in ("action", "observation")} == {
                None if has_frame else True
            }
            assert {key: status(info, key) if key[-1] == "." else info[key] for key in also} == also
            assert env.ending().truncated[0] == ("env_status.artificial.done" in also)
    eventually(lambda: remote.screen.events == [(97, True), (97, False)] * (name == "vnc_env"))


def test_the_handshake_and_the_reset_are_as_universe_sends_them(remote):
    with VNCEnv(f"{remote.url}?password=p%26w", "Test-v0", seed=4, fps=30):
        remote.say("A(1)")
        headers = remote.connection.request.headers
    assert headers["authorization"] == "Basic " + base64.b64encode(b"p&w:").decode()
    assert headers["openai-observer"] == "false" and remote.reset["method"] == "v0.env.reset"
    assert remote.reset["body"] == {"env_id": "Test-v0", "seed": 4, "fps": 30}
    assert remote.reset["headers"]["episode_id"] == "0"


def test_without_an_env_id_the_described_one_is_reset(remote):
    with batchenv.make(remote.url) as env:
        remote.say("D(running,7) A(8) D(running,8)")
        assert remote.reset["body"]["env_id"] == "Test-v0" and status(idle(env)) == ("running", "8")


def test_an_observer_adopts_the_episode_and_sends_nothing(remote):
    with VNCEnv(remote.url, "Test-v0", keys=["a"], observer=True) as env:
        remote.say("D(running,7) R(2,F,7)")
        assert status(idle(env, keys=[[1]])) == ("running", "7") and env.observe()[0] == 2
    assert remote.heard.empty() and not remote.screen.events


def test_a_reset_delivers_the_reward_that_was_waiting(remote):
    with VNCEnv(remote.url, "Test-v0") as env:
        remote.say("A(1) D(running,1)")
        idle(env)
        remote.say("R(5,F,1)")
        batchenv.reset(env, seed=9)
        remote.say("R(2,F,1) D(running,2) R(1,F,2) A(2)")
        assert idle(env)["stats.reward.dropped"] == 2 and remote.reset["body"]["seed"] == 9
        assert (env.observe()[0], env.observe()[2], env.ending().truncated) == (5, True, True)
        idle(env)
        assert (env.observe()[0], env.observe()[2]) == (1, False)


def test_held_keys_and_buttons_are_released_on_masking_and_pressed_again(remote):
    with VNCEnv(remote.url, "Test-v0", ["a", "shift"], pointer=True) as env:
        held = {"keys": [[1, 1]], "pointer": [[3, 4]], "buttons": [[0, 0, 1]]}
        for script in ("A(1) D(running,1)", "", "R(0,T,1) D(resetting,2)", "D(running,2)"):
            remote.say(script)
            idle(env, **held)
    press, release = (
        [(0xFFE1, True), (97, True), (4, 3, 4)],
        [(97, False), (0xFFE1, False), (0, 3, 4)],
    )
    eventually(lambda: remote.screen.events == (press + release) * 2)


@pytest.mark.parametrize("has_screen", [True, False])
def test_actions_can_go_by_websocket(has_screen, remote):
    url = remote.url if has_screen else f"vnc://127.0.0.1+{remote.port}"
    with VNCEnv(url, "Test-v0", ["a"], actions_via="websocket") as env:
        remote.say("A(1) D(running,1)")
        remote.send("v0.env.observation", {"observation": [1.5]}, episode_id="1")
        remote.send("v9.from.the.future", [])
        remote.settle()
        assert idle(env)["rewarder.observation"] == ([1.5], "1")
        env.callmethod("send_events", [[JoystickEvent("Rx", 0.5)]])
        idle(env, keys=[[1]])
    action = [["KeyEvent", 97, True], ["JoystickAxisRxEvent", 0.5]]
    assert remote.heard.get(timeout=20)["body"] == {"env_id": "Test-v0", "action": action}
    assert remote.heard.get(timeout=20)["body"]["action"] == [["KeyEvent", 97, False]]
    assert not remote.screen.events


def test_a_row_is_masked_until_a_whole_frame_has_come_and_sees_only_whole_updates():
    with FrameBuffer(shows=False) as screen, VNCEnv(screen.url) as env:
        screen.send(raw_update(screen.frame[:12]))
        step_until(env, lambda info: info["stats.vnc.updates.pixels"] == 12 * 32)
        assert not env.observe()[1].any()
        later = raw_update(screen.frame + 1)
        screen.send(raw_update(screen.frame[12:], 0, 12) + b"\0\0\0\2" + later[4:] + later[4:-1])
        step_until(env, lambda info: "mask.masked.observation" not in info)
        assert (env.observe()[1] == 7).all()
        screen.send(b"\0")
        step_until(env, lambda info: (env.observe()[1] == 8).all())


def test_a_throttled_step_gathers_rewards_but_never_those_of_two_episodes(remote):
    now, scripts = [0.0], ["R(1,F,1) T(x,1)", "R(2,T,1) D(resetting,2)", "D(running,2) R(4,F,2)"]

    def sleep(seconds):
        assert seconds <= 0.016
        now[0] += seconds
        remote.say(scripts.pop(0) if scripts else "")

    with Throttle(VNCEnv(remote.url, "Test-v0"), 10, clock=lambda: now[0], sleep=sleep) as env:
        remote.say("A(1) D(running,1)")
        info, (rew, ob, first) = idle(env), env.observe()
        assert (rew, first, ob.all(), info["env.text"], info["stats.reward.count"]) == (
            3,
            True,
            True,
            ["x"],
            2,
        )
        assert info["stats.throttle.sleep"] == pytest.approx(0.1) and not {
            "mask.masked.action",
            "peek",
        } & set(info)
        idle(env)
        assert env.observe()[0] == 4
        with pytest.raises(BatchEnvError, match="put Throttle beneath it"):
            Throttle(EpisodeStatistics(env))


def test_a_blocking_reset_gives_real_first_frames_and_keeps_early_rewards(remote):
    inner = VNCEnv(remote.url, "Test-v0")
    remote.say("A(1) R(2,F,1) D(running,1)")
    with BlockingReset(inner, timeout=0.5) as env:
        assert (env.observe()[0], env.observe()[1].all(), env.observe()[2]) == (0, True, True)
        idle(env)
        assert env.observe()[0] == 2
        remote.say("R(1,T,1) D(resetting,2)")
        with pytest.raises(RemoteError, match="row 0: no episode has started in 0.5 s"):
            idle(env)


def test_a_time_limit_and_an_adapter_see_one_boundary_for_a_reset_and_lose_nothing(remote):
    with EpisodeStatistics(TimeLimit(VNCEnv(remote.url, "Test-v0"), 2)) as env:
        for episode in (1, 2):
            remote.say(f"A({episode}) D(running,{episode})")
            idle(env)
            remote.say(f"R(7,F,{episode}) T(bye,{episode})")
            assert idle(env)["env.text"] == ["bye"]
        assert (env.lengths.tolist(), env.returns.tolist()) == ([2, 2], [7, 7])
        single = Unvectorize(env.env.env)
        single.reset(seed=1)
        assert single.step({"keys": np.zeros(6, int)})[2:4] == (False, False)


def test_raw_keys_do_not_stay_down_into_an_episode_that_began_unseen(remote):
    with VNCEnv(remote.url, "Test-v0") as env:
        remote.say("A(1) D(running,1)")
        env.callmethod("send_events", [[("KeyEvent", "q")]])
        idle(env)
        remote.say("R(1,T,1) D(running,2)")
        idle(env)
        eventually(lambda: remote.screen.events == [(113, True), (113, False)])


def test_a_last_reward_is_delivered_before_the_loss_of_its_remote_is_raised(remote):
    with VNCEnv(remote.url, "Test-v0") as env:
        remote.say("A(1) D(running,1) R(5,T,1)")
        remote.connection.close()
        eventually(lambda: env._rows[0].connection.failure)
        assert "error" in idle(env) and (env.observe()[0], env.ending().truncated) == (5, False)
        with pytest.raises(RemoteError, match="connection ended"):
            idle(env)


def test_it_conforms_with_a_rewarder_too(remote):
    check_conformance(lambda: VNCEnv(remote.url, "Test-v0"), steps=5, deterministic=False)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda r: r.send("v0.connection.close", {"message": "not hunter22"}), r"'not \*\*\*'"),
        (lambda r: r.connection.send("{"), "not JSON"),
        (lambda r: r.connection.send("x" * (2 << 20)), "too big"),
        (lambda r: r.say("R(nan,F,1)"), "reward is nan"),
        (lambda r: r.connection.close(), "connection ended"),
    ],
)
def test_a_failing_rewarder_is_named(fault, words):
    with Rewarder(on_connect=fault) as rewarder, pytest.raises(RemoteError, match=words) as caught:
        VNCEnv(f"vnc://127.0.0.1+{rewarder.port}", password="hunter22", start_timeout=1)
    assert f"vnc://127.0.0.1+{rewarder.port}" in str(caught.value)


def test_a_refused_reset_is_an_error_with_the_reason(remote):
    with VNCEnv(remote.url, "Nope-v0") as env, pytest.raises(RemoteError, match="no such env"):
        parent = remote.heard.get(timeout=20)["headers"]["message_id"]
        remote.send("v0.reply.error", {"message": "no such env"}, parent_message_id=parent)
        step_until(env, lambda _: False)


def test_a_lost_screen_ends_the_episode_with_its_reward_and_the_seed_is_used_once(remote):
    with VNCEnv(remote.url, "Test-v0", seed=3, replace_on_crash=True) as env:
        remote.say("A(1) D(running,1) R(6,F,1)")
        remote.screen.drop_clients()
        reset = remote.heard.get(timeout=20)
        idle(env)
        assert (env.observe()[0], env.observe()[2], env.ending().truncated) == (6, True, True)
        remote.heard.put(reset)
        remote.say("A(2) D(running,2)")
        step_until(env, lambda _: env.observe()[1].all())
        assert reset["body"]["seed"] is None and not env.observe()[2]


OPERATIONS = st.one_of(
    st.tuples(st.just("reward"), st.integers(0, 9), st.integers(1, 99), st.booleans()),
    st.tuples(st.sampled_from(["describe", "accept"]), st.integers(0, 9)),
    st.tuples(st.sampled_from(["pop", "pop", "peek", "request_reset"])),
)


@given(st.lists(OPERATIONS, max_size=80), st.booleans())
def test_rewards_delivered_and_dropped_are_those_sent_and_no_step_mixes_episodes(script, adopts):
    buffer, sent, popped = buffers.RewardBuffer(adopts), 0, []
    for kind, *fields in [*script, ("pop",), ("abandon",), ("pop",)]:
        if kind == "reward":
            reward = fields[1] * 10_000 ** (fields[0] % 3)  # its size tells of its episode
            sent += reward
            body = {"reward": reward, "done": fields[2], "info": {"stats.reward.dropped": 1}}
            buffer.push(Message(messages.REWARD, body, episode=fields[0]), 0)
        elif kind == "describe":
            buffer.push(Message(messages.DESCRIBE, {"env_state": "running"}, episode=fields[0]), 0)
        elif kind == "accept":
            buffer.accept_reset(fields[0])
        elif result := getattr(buffer, kind)():
            popped.append(result)
    assert sum(p.reward + p.info.get("stats.reward.dropped", 0) for p in popped) == sent
    for step in (p for p in popped if p.reward):
        unit = 10_000 ** (int(step.info.get("env_status.complete.episode_id", step.id)) % 3)
        assert step.reward % unit == 0 and step.reward < 10_000 * unit


def test_an_agent_that_never_steps_holds_bounded_memory_and_loses_no_count():
    buffer = buffers.RewardBuffer()
    buffer.accept_reset(0)
    for episode in range(3000):
        buffer.push(Message(messages.TEXT, {"text": "x"}, episode=0, size=1 << 20), 0)
        buffer.push(
            Message(messages.REWARD, {"reward": 1, "done": True, "info": {}}, episode=episode), 0
        )
    assert len(buffer._episodes) <= buffers.MAX_EPISODES
    info = buffer.pop().info
    assert len(info["env_status.complete.text"]) == 16 and info["stats.messages.dropped"] == 2984
    assert np.isclose(info["stats.reward.dropped"], 2998)
