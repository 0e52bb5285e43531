"""Lags through proxies with known delays, from a remote whose clock is wrong."""

import math
import time

import numpy as np
import pytest
import segno

from batchenv import VNCEnv
from batchenv.wrappers import Logger, Throttle
from tests.remote.conftest import idle, step_until
from tests.remote.servers import Delay, FrameBuffer, Rewarder, raw_update

SKEW, UP, DOWN = -3600.25, 0.05, 0.02
GAUGES = "stats.gauges.diagnostics."
QR_BOX = {"type": "qrcode", "x": 10, "y": 0, "width": 111, "height": 111}


def pixels(now, probe):
    line = bytes.fromhex(f"1234567890ab{now:012x}{probe:012x}234567890abc") + bytes(12)
    return raw_update(np.frombuffer(line, np.uint8).reshape(2, 6, 3), 9, 5)


def qr_code(now, probe):
    dark = np.array(list(segno.make_qr(f"v1:{now:012x}{probe:012x}", version=3).matrix_iter(3, 4)))
    return raw_update(np.repeat(255 * (dark[..., None] == 0), 3, 2).astype(np.uint8), 10, 0)


@pytest.mark.parametrize(("draw", "encoding"), [(pixels, "pixels"), (qr_code, QR_BOX)])
def test_each_true_lag_lies_within_its_bounds(draw, encoding):
    def remote_ms():
        return math.floor((time.time() + SKEW) * 1000)

    with (
        FrameBuffer((128, 128)) as screen,
        Rewarder(SKEW) as rewarder,
        Delay(screen.port, UP, DOWN) as vnc,
        Delay(rewarder.port, UP, DOWN) as websocket,
    ):
        screen.frame[0, :4] = [0x12, 0x34, 0x56]  # the anchor's colour may be elsewhere too
        probed, lines = [], []
        screen.on_event = lambda event: event == (0xBEEF1, True) and probed.append(time.time())
        env = VNCEnv(f"{vnc.url}+{websocket.port}", "Test-v0", metadata_encoding=encoding)
        env = Logger(Throttle(env, None), 0, log=lines.append)

        def holds(name, earliest, latest):
            """The truth is known to lie between two readings of our own clock."""
            low, high = info[GAUGES + name]
            return (
                low - 0.002 <= latest and earliest <= high + 0.002 and high - low < UP + DOWN + 0.25
            )

        def wait_for(name):
            nonlocal info
            step_until(env, lambda info: info.get(GAUGES + name))
            info = env.get_info()[0]
            return time.time()

        with env:
            info = idle(env)
            assert not any(key.startswith(GAUGES) for key in info)
            rewarder.say("A(1) D(running,1)")
            wait_for("clock_skew")
            assert holds("clock_skew", -SKEW, -SKEW) and not probed
            assert np.diff(info[GAUGES + "clock_skew"]) >= UP + DOWN
            time.sleep(1)  # between two searches for the anchor

            drawn, now = time.time(), remote_ms()
            screen.send(draw(now, 0))
            assert holds("lag.observation", DOWN, wait_for("lag.observation") - drawn)
            assert info["diagnostics.image_remote_time"] == now / 1000

            sent = time.time()
            step_until(env, lambda _: probed)
            screen.send(draw(remote_ms(), math.floor((probed[0] + SKEW) * 1000)))
            wait_for("lag.action")
            assert holds("lag.action", UP, probed[0] - sent) and len(probed) == 1

            told = time.time()
            body = {
                "reward": 1,
                "done": False,
                "info": {"rewarder.lag.observation.timestamp": now / 1000},
            }
            rewarder.send("v0.env.reward", body, episode_id="1")
            seen = wait_for("lag.reward")
            assert holds("lag.rewarder_message", DOWN, seen - told)
            assert holds("lag.reward", told + DOWN - drawn - 0.01, seen - drawn)
    assert "reward_lag=" in lines[-1] and "reward_total=1" in lines[-1]
    assert any("reaction_time=" in line and "vnc_bytes_ps=" in line for line in lines)


def test_without_a_rewarder_lags_need_the_skew_to_be_ignored():
    with (
        FrameBuffer(shows=False) as screen,
        VNCEnv(screen.url, ignore_clock_skew=True, disable_action_probes=True) as env,
    ):
        screen.send(
            b"\0\0\0\2"
            + raw_update(screen.frame)[4:]
            + pixels(int(time.time() * 1000) - 5000, 0)[4:]
        )
        step_until(env, lambda info: GAUGES + "lag.observation" in info)
        low, high = env.get_info()[0][GAUGES + "lag.observation"]
        idle(env)
    assert 5 <= low == high < 25 and not screen.events
