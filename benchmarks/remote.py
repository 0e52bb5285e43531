"""The VNC client against a real Xvnc, beside asyncvnc and vncdotool; and our own server."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import psutil

import batchenv
from batchenv import types_np
from batchenv.remote import BlockingReset, KeyTable, Synchronous
from batchenv.testing import CountingEnv
from batchenv.tools.compare import batch_steps, race
from batchenv.wrappers import Throttle
from benchmarks.case import Case, Target, brief
from benchmarks.peers import Entry
from tests.remote.servers import XServer

SIZE = (1024, 768)
ACTION_LAG = "stats.gauges.diagnostics.lag.action"
# It prints so fast that the server always has a newer frame.
SCROLL = "while :; do echo $(date +%N) is a line of a terminal that scrolls; sleep 0.002; done"
TEXT = "seq 100000 | xargs -n 25 | head -70; sleep 9999"
TICK = "while :; do printf '\\r%s' $(date +%N); sleep 0.1; done"


@contextlib.contextmanager
def desktop(script: str, size: tuple[int, int] = SIZE, rate: int = 1000) -> Iterator[XServer]:
    with XServer(size, rate=rate) as server:
        server.terminal(script, f"{size[0] // 6}x{size[1] // 13}+0+0")
        yield server


@contextlib.contextmanager
def ours(encoding: str, script: str, is_whole: bool) -> Entry:
    """A step is a new frame in an array of the caller's own, as the peers give one."""
    options = {"encoding": encoding, "continuous": not is_whole}
    with desktop(script) as server, batchenv.VNCEnv(server.url, vnc_kwargs=options) as env:
        idle, connection = types_np.zeros(env.ac_space, (1,)), env._rows[0].connection
        request = bytes(
            [3, 0, 0, 0, 0, 0, *SIZE[0].to_bytes(2, "big"), *SIZE[1].to_bytes(2, "big")]
        )

        def step() -> object:
            env.act(idle)
            if is_whole:  # the env itself only ever asks for what has changed
                connection._loop.call_soon_threadsafe(connection._vnc.write, request)
            while env.get_info()[0]["stats.vnc.updates.pixels"] < (
                SIZE[0] * SIZE[1] if is_whole else 1
            ):
                env.callmethod("extend_step", [1])
            return env.observe()

        yield step, 1


@contextlib.contextmanager
def by_asyncvnc(script: str, is_whole: bool) -> Entry:
    import asyncvnc

    async def update() -> object:
        client.video.refresh()
        while await client.read() is not asyncvnc.UpdateType.VIDEO:
            pass
        return np.array(client.video.as_rgba())

    with desktop(script) as server, contextlib.closing(asyncio.new_event_loop()) as loop:
        connecting = asyncvnc.connect("127.0.0.1", server.port)
        client = loop.run_until_complete(connecting.__aenter__())
        yield (lambda: loop.run_until_complete(client.screenshot() if is_whole else update())), 1


@contextlib.contextmanager
def by_vncdotool(script: str, is_whole: bool) -> Entry:
    from vncdotool import api

    with desktop(script) as server:
        client = api.connect(f"127.0.0.1::{server.port}", timeout=30)
        client.refreshScreen()
        try:
            yield (lambda: (client.refreshScreen(not is_whole), np.asarray(client.screen))), 1
        finally:
            api.shutdown()


def _contestants(script: str, is_whole: bool) -> dict[str, Callable[[], Entry]]:
    return {
        **{
            f"ours, {name}": partial(ours, name, script, is_whole)
            for name in ("raw", "tight", "zrle")
        },
        "asyncvnc": partial(by_asyncvnc, script, is_whole),
        "vncdotool": partial(by_vncdotool, script, is_whole),
    }


def whole_screens() -> Case:
    targets = [Target("ours, raw", peer, 2) for peer in ("asyncvnc", "vncdotool")]
    return Case(_contestants(TEXT, True), targets, round_seconds=0.3)


def scrolling() -> str:
    """One at a time, since each has a terminal that never rests."""
    lines = []
    for name, contestant in _contestants(SCROLL, False).items():
        (result,) = race({name: contestant}, brief(5, 1), brief(0.5, 0)).values()
        assert not result.error, f"{name}: {result.error}"
        lines.append(f"{name}: {result.rate:.0f} frames a second")
    return "\n".join([*lines, "target 60"])


def eight_remotes() -> str:
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(desktop(TICK, (640, 480), 60)).url for _ in range(8)]
        env = stack.enter_context(Throttle(batchenv.VNCEnv(",".join(urls)), 60))
        idle, observing = types_np.zeros(env.ac_space, (8,)), []
        start, used = time.perf_counter(), time.process_time()
        for _ in range(brief(600, 5)):
            env.act(idle)
            before = time.perf_counter()
            env.observe()
            observing.append(time.perf_counter() - before)
        seconds = time.perf_counter() - start
        return (
            f"{len(observing) / seconds:.2f} steps a second (target 60) on "
            f"{(time.process_time() - used) / seconds:.0%} of a core; observe takes a median of "
            f"{np.median(observing) * 1e3:.1f} ms"
        )


def throttle() -> str:
    env, start = Throttle(CountingEnv(), 60), time.perf_counter()
    steps = brief(300, 5)
    for _ in range(steps):
        env.act([0])
    rate, figures = steps / (time.perf_counter() - start), batchenv.profile
    start = time.perf_counter()
    for _ in range(100_000):
        with figures.push("off"):
            pass
    cost = (time.perf_counter() - start) * 1e4
    return (
        f"{rate:.3f} steps a second; target 60 within 1%. A timer that is off takes {cost:.0f} ns"
    )


PONG = "ALE/Pong-v5"


def synchronous() -> Case:
    def remote() -> batchenv.Env:
        pong = batchenv.VNCEnv(1, PONG, seed=0, server_kwargs={"synchronous": True})
        return KeyTable(Synchronous(pong), ["", "z", "right", "left", "right z", "left z"])

    contestants = {
        "over VNC": partial(batch_steps, remote),
        "local": partial(batch_steps, partial(batchenv.make, PONG, 1, 0, 0)),
    }
    return Case(contestants, [Target("over VNC", "local", None)], round_seconds=0.4)


def served_pong(seconds: float) -> str:
    """From sending a probe to having the frame that shows it, in stretches of 10 s."""
    lines, me = [], psutil.Process()
    with BlockingReset(batchenv.VNCEnv(1, PONG)) as env:
        idle, rng = types_np.zeros(env.ac_space, (1,)), np.random.default_rng(0)
        for _ in range(brief(round(seconds / 10), 1)):
            start, frames, lags = time.perf_counter(), 0, []
            while time.perf_counter() < start + brief(10, 0.2):
                time.sleep(rng.uniform(0, 1 / 60))  # so that actions fall anywhere within a frame
                sent = time.perf_counter()
                env.act(idle)
                while (
                    not (info := env.get_info()[0]).get(ACTION_LAG)
                    and time.perf_counter() < sent + 0.1
                ):
                    env.callmethod("extend_step", [0.1])
                frames += info["stats.vnc.updates.n"]
                lags.append(time.perf_counter() - sent)
            rate = frames / (time.perf_counter() - start)
            memory = sum(process.memory_info().rss for process in [me, *me.children()])
            lines.append(
                f"{rate:.1f} frames a second, median {np.median(lags) * 1e3:.1f} ms, "
                f"{memory / 1e6:.1f} MB"
            )
    return f"first 10 s: {lines[0]}\nlast 10 s: {lines[-1]}\ntargets 60, 20 ms, and no growth"


CASES = {"vnc-whole": whole_screens, "served-synchronous": synchronous}
MEASURES = {
    "vnc-scrolling": scrolling,
    "vnc-eight": eight_remotes,
    "throttle": throttle,
    "served-pong": partial(served_pong, 20),
    "soak-served-pong": partial(served_pong, 600),
}
