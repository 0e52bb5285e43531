"""Wrong addresses, broken servers, and seeded fuzzing of the parsers."""

import json
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, strategies as st

import batchenv
from batchenv import BatchEnvError, RemoteError, VNCEnv
from batchenv.cli import main
from batchenv.errors import ProtocolError
from batchenv.remote import KeyEvent, KeyTable, PointerEvent
from batchenv.remote.address import Address, parse_remotes
from batchenv.remote.rewarder.client import RewarderClient
from batchenv.remote.rfb import kernels
from batchenv.remote.rfb.client import RfbClient
from tests.remote.conftest import step_until
from tests.remote.servers import FrameBuffer, TcpServer, free_port, greeting, hang_up, raw_update


def test_addresses_are_read_with_one_password_for_all():
    found = parse_remotes("vnc://a-1.b_c:5900+15900,vnc://b:5901+15901?password=p%20w+")
    assert found == ([Address("a-1.b_c", 5900, 15900), Address("b", 5901, 15901)], "p w+")
    assert parse_remotes("vnc://h+1") == ([Address("h", None, 1)], None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("vnc://h", "either port"),
        ("vnc://h:70000?password=hunter22", "cannot read the remote 'vnc://h:70000'"),
        ("vnc://h:1&password=hunter22", "cannot read"),
        ("vnc://u:hunter22@h:1", "at the end"),
        ("vnc://h:1?pasword=hunter22", "password="),
        ("vnc://a:1+2,b:3", "same kinds of port"),
        ("vnc://[::1]:5900", "cannot read"),
        ("https://allocator/", "allocator is gone"),
    ],
)
def test_a_wrong_address_is_explained_without_its_password(text, words):
    with pytest.raises(BatchEnvError, match=words) as caught:
        parse_remotes(text)
    assert "hunter22" not in str(caught.value)


@pytest.mark.parametrize("command", ["run", "check", "bench", "play"])
@pytest.mark.parametrize("start", ["vnc://", "vnc:/", ""])
def test_no_command_shows_a_password(command, start, capsys):
    assert main([command, f"{start}127.0.0.1?password=hunter22"]) == 2
    assert "hunter22" not in "".join(capsys.readouterr())


def test_keys_have_the_numbers_of_x11():
    names = ["ArrowLeft", "rshift", "f20", "kp9", "slash", "A", "é", "€", "\n"]
    expected = [0xFF51, 0xFFE2, 0xFFD1, 0xFFB9, 0x2F, 0x41, 0xE9, 0x10020AC, 0xFF0D]
    assert [KeyEvent.by_name(name).compile() for name in names] == [
        ["KeyEvent", k, True] for k in expected
    ]
    assert [event.keysym for event in KeyEvent.build("ctrl--")] == [0xFFE3, 45, 45, 0xFFE3]


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda url: VNCEnv(url, keys=["lft"]), "did you mean 'left'"),
        (lambda url: VNCEnv(url, keys="wasd"), "a list of keys"),
        (lambda url: VNCEnv(url, vnc_kwargs={"encoding": "hextile"}), "one of"),
        (lambda url: VNCEnv(url, vnc_kwargs={"compress_level": 10}), "at most 9"),
        (lambda url: VNCEnv(url, actions_via="websocket"), "rewarder's port"),
        (lambda url: batchenv.make(url, num=3), "names 1"),
        (lambda url: batchenv.make(url, mouse=True), "'mouse'"),
        (
            lambda url: VNCEnv(url).callmethod("send_events", [[("Click", 1)]]),
            "row 0.*not an event",
        ),
        (lambda url: KeyTable(VNCEnv(url), [["q"]]), "add that to the env's keys"),
        (lambda url: PointerEvent(-1, 0), "x must be"),
    ],
)
def test_mistakes_are_named(use, words):
    with FrameBuffer() as screen, pytest.raises(BatchEnvError, match=words):
        use(screen.url)


def test_desktops_of_two_sizes_need_a_size():
    with FrameBuffer((8, 4)) as wide, FrameBuffer((4, 8)) as tall:
        with pytest.raises(BatchEnvError, match="row 1.*is 4x8.*size="):
            VNCEnv(f"{wide.url},{tall.url}")
        with VNCEnv(f"{wide.url},{tall.url}", size=(6, 6)) as env:
            step_until(env, lambda _: np.count_nonzero(env.observe()[1]) == 2 * 24 * 3)


def rectangle(width, height, encoding, data=b"", x=0):
    return struct.pack(">BxH4Hi", 0, 1, x, 0, width, height, encoding) + data


def deflated(data):
    squeeze = zlib.compressobj()
    return squeeze.compress(data) + squeeze.flush(zlib.Z_SYNC_FLUSH)


def sized(data):
    return struct.pack(">I", len(data)) + data


HELLO = greeting(80, 70)
FAULTS = {
    "silent": (b"", "has not answered in 0.5 s"),
    "not VNC": (b"SSH-2.0\r\n", "not a VNC server: it began with b'SSH-'"),
    "a refusal": (b"RFB 003.008\n\0" + sized(b"go\x1b away"), "refused the connection: go away"),
    "TLS only": (b"RFB 003.008\n\1\x13", r"only the security types \[19\]"),
    "a huge desktop": (greeting(65535, 65535), "65535x65535"),
    "a huge name": (HELLO[:-4] + b"\xff" * 4, "over the limit"),
    "dies in a rectangle": (HELLO + rectangle(8, 8, 0, bytes(99)), "closed the connection"),
    "stalls in a rectangle": (HELLO + rectangle(8, 8, 0, bytes(99)), "silent for 0.4 s"),
    "outside": (HELLO + rectangle(8, 8, 0, x=73), "outside its desktop"),
    "copied from outside": (HELLO + rectangle(8, 8, 1, b"\0\x50\0\0"), "outside its desktop"),
    "an unknown encoding": (HELLO + rectangle(8, 8, 5), "encoding 5"),
    "a bomb": (HELLO + rectangle(8, 8, 6, sized(deflated(bytes(1 << 20)))), "inflates to more"),
    "a huge length": (HELLO + rectangle(8, 8, 16, b"\xff" * 4), "over the limit"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_broken_server_is_an_error_that_names_it(name, no_leaks):
    data, words = FAULTS[name]

    def attend(connection):
        connection.sendall(data)
        while name.startswith("dies") and not connection.recv(999).endswith(b"\0\x50\0\x46"):
            pass
        if name.startswith("dies"):
            hang_up(connection)

    with (
        TcpServer(attend) as server,
        pytest.raises(RemoteError, match=f"row 0: {server.url}: .*{words}"),
        VNCEnv(server.url, start_timeout=0.5 if name == "silent" else 0.99, timeout=0.4) as env,
    ):
        step_until(env, lambda _: False)


def test_a_refused_port_and_a_port_that_is_no_rewarder_are_named(no_leaks):
    with (
        FrameBuffer() as screen,
        pytest.raises(RemoteError, match="row 1: .*port .connection refused"),
    ):
        VNCEnv(f"{screen.url},127.0.0.1:{free_port()}", start_timeout=0.9)
    other = TcpServer(lambda peer: (peer.recv(4096), peer.sendall(b"SSH-2.0\r\n"), peer.close()))
    with other, pytest.raises(RemoteError, match="rewarder port does not speak"):
        VNCEnv(f"vnc://127.0.0.1+{other.port}")


def decode(data):
    client = RfbClient("", [])
    list(client.feed(HELLO + data))
    return client.canvas.frame


@given(st.integers(0, 999))
def test_the_gradient_filter_is_undone(seed):
    frame = np.random.default_rng(seed).integers(256, size=(5, 6, 3))
    padded = np.pad(frame, [(1, 0), (1, 0), (0, 0)])
    guess = (padded[1:, :-1] + padded[:-1, 1:] - padded[:-1, :-1]).clip(0, 255)
    data = deflated((frame - guess).astype(np.uint8).tobytes())
    assert (decode(rectangle(6, 5, 7, bytes([0x40, 2, len(data)]) + data))[:5, :6] == frame).all()


RED, BLUE = b"\xff\0\0", b"\0\0\xff"
TILES = [
    b"\0" + RED * 5 + BLUE * 4,
    b"\2" + RED + BLUE + bytes([0, 0b00100000, 0b11100000]),
    b"\3" + RED + RED + BLUE + bytes([0b00010000, 0b00001000, 0b10101000]),
    b"\5" + RED * 4 + BLUE + bytes([0x01, 0x20, 0x30, 0x40, 0x44, 0x40]),
    b"\x80" + RED + b"\4" + BLUE + b"\3",
    b"\x82" + RED + BLUE + bytes([0x80, 3, 0, 0x81, 3]),
]


@pytest.mark.parametrize("tile", TILES)
def test_each_kind_of_tile_is_drawn_and_is_refused_when_cut_short(tile):
    assert (
        decode(rectangle(3, 3, 16, sized(deflated(tile))))[:3, :3].tobytes() == RED * 5 + BLUE * 4
    )
    for length in range(len(tile)):
        with pytest.raises(ProtocolError, match="damaged"):
            decode(rectangle(3, 3, 16, sized(deflated(tile[:length]))))


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 3])] = rng.choice(
            [rng.randbytes(1), b"\xff", b"\0", b"\x80"]
        )
    return bytes(data)


def test_fuzzed_tiles_stay_within_their_input_and_their_rectangle():
    import numba

    checked, rng = numba.njit(boundscheck=True)(kernels.zrle.py_func), random.Random(0)
    for _ in range(20_000):
        data = np.frombuffer(mutate(rng, rng.choice(TILES) * 2 + rng.randbytes(9)), np.uint8)
        width, height, size = rng.choice([(3, 3, 3), (67, 2, 1), (1, 65, 4), (0, 3, 3)])
        out = np.zeros((height + 2, width + 2, size), np.uint8)
        checked(data, out.reshape(-1), (width + 3) * size, (width + 2) * size, width, height, size)
        out[1:-1, 1:-1] = 0
        assert not out.any()


def test_a_fuzzed_stream_is_refused_or_taken_in_bounded_memory():
    palette = deflated(bytes(range(3)) * 12)
    valid = [
        raw_update(np.ones((3, 3, 3), np.uint8)),
        rectangle(9, 9, 1, b"\0\1\0\1"),
        rectangle(2, 2, 6, sized(deflated(bytes(16)))),
        rectangle(3, 3, 16, sized(deflated(TILES[4]))),
        rectangle(5, 5, 7, b"\x80" + RED),
        rectangle(6, 6, 7, b"\x40\1\2" + RED * 3 + bytes([len(palette)]) + palette),
        rectangle(9, 2, 7, b"\x40\1\1" + RED + BLUE + bytes(4)),
        rectangle(1, 3, 7, b"\x40\2" + RED * 3),
        rectangle(2, 2, -239, bytes(18)),
        b"\x96\2\xf8\0\0\0\x80\0\0\0\1x\3\0\0\0" + sized(b"clip") + b"\1\0\0\0\0\1rrggbb",
    ]
    assert decode(b"".join(valid)).any()
    rng, refused = random.Random(0), 0
    tracemalloc.start()
    for _ in range(3000):
        client, data = RfbClient("", []), b"".join(rng.sample(valid, 3))
        data = mutate(rng, HELLO) + data if rng.random() < 0.1 else HELLO + mutate(rng, data)
        try:
            for start in range(0, len(data), 50):
                list(client.feed(data[start : start + 50]))
        except RemoteError:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 500 < refused < 2900 and peak < 20e6


def test_fuzzed_rewarder_messages_are_refused_or_taken():
    bodies = {
        "v0.env.reward": {
            "reward": 1.5,
            "done": False,
            "info": {"stats.x": 1, "stats.gauges.y": 2},
        },
        "v0.env.describe": {"env_id": "a", "env_state": "running", "fps": 60},
        "v0.env.text": {"text": "t"},
        "v0.reply.env.reset": {},
        "v0.reply.control.ping": {},
    }
    odd = [
        None,
        True,
        -1,
        1e308,
        10**400,
        "1.2",
        "",
        [],
        {},
        float("inf"),
        {"stats.x": "s"},
        "9" * 99,
    ]
    rng, refused = random.Random(0), 0
    client = RewarderClient(lambda text: None, lambda: 0.0, "a", 60, False)
    client.start(None)
    for count in range(6000):
        method = rng.choice(list(bodies))
        headers = {
            "message_id": 0,
            "sent_at": 1.0,
            "episode_id": str(count // 99),
            "parent_message_id": count % 3,
        }
        envelope = {"method": method, "headers": headers, "body": dict(bodies[method])}
        part = rng.choice([envelope, headers, envelope["body"] or headers, {"": 0}])
        part[rng.choice(list(part))] = rng.choice(odd)
        text = json.dumps(envelope).encode()
        try:
            client.receive(mutate(rng, text) if count % 4 == 0 else text)
        except RemoteError:
            refused += 1
        assert np.isfinite(np.float32(client.buffer.pop().reward))
    assert 1000 < refused < 5000
    with pytest.raises(ProtocolError):
        client.receive("[" * 100_000)
