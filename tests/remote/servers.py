"""Real VNC servers, and scripted stand-ins for faults and for a rewarder. All on loopback."""

import contextlib
import json
import os
import queue
import socket
import struct
import subprocess
import tempfile
import threading
import time

import numpy as np
from Crypto.Cipher import DES
from PIL import ImageGrab
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.scripts import eventually

PASSWORD = "s3cret pw"
QUOTED = "s3cret%20pw"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with open("/proc/net/tcp") as table:
        return any(f"0100007F:{port:04X} 00000000:0000 0A" in line for line in table)


class XServer:
    """TigerVNC's Xvnc, or with ``x11vnc`` options, that in front of Xvfb."""

    def __init__(self, size=(320, 240), password=None, x11vnc=None, port=None, rate=60):
        self.port, self.processes, self.size = port or free_port(), [], size
        self.url = f"vnc://127.0.0.1:{self.port}" + (f"?password={QUOTED}" if password else "")
        self.directory = tempfile.TemporaryDirectory()
        secret = os.path.join(self.directory.name, "password")
        with open(secret, "wb") as file:  # VNC's fixed key, with each byte's bits reversed
            cipher = DES.new(bytes.fromhex("e84ad660c4721ae0"), DES.MODE_ECB)
            file.write(cipher.encrypt((password or "").encode()[:8].ljust(8, b"\0")))
        geometry = "{}x{}".format(*size)
        if x11vnc is None:
            security = ["VncAuth", "-PasswordFile", secret] if password else ["None"]
            command = ["Xvnc", "-geometry", geometry, "-depth", "24", "-rfbport", str(self.port)]
            command += [
                "-interface",
                "127.0.0.1",
                "-FrameRate",
                str(rate),
                "-SecurityTypes",
                *security,
            ]
        else:
            command = ["Xvfb", "-screen", "0", f"{geometry}x24"]
        read, write = os.pipe()
        self.display = ""
        self.server = self.start(
            *command, "-nolisten", "tcp", "-noreset", "-displayfd", str(write), pass_fds=[write]
        )
        os.close(write)
        with open(read) as pipe:
            self.display = f":{pipe.readline().strip()}"
        if x11vnc is not None:
            security = ["-rfbauth", secret] if password else ["-nopw"]
            quick = ["-wait", "5", "-defer", "5", "-nowf", "-noscr", "-nonap", "-noshm"]
            place = [
                "-rfbport",
                str(self.port),
                "-listen",
                "127.0.0.1",
                "-no6",
                "-noipv6",
                "-rfbportv6",
                "-1",
            ]
            self.start("x11vnc", *place, "-forever", "-shared", *quick, *security, *x11vnc)
        eventually(lambda: is_listening(self.port))

    def start(self, *command, **options):
        variables = {**os.environ, "DISPLAY": self.display, "LC_ALL": "C.UTF-8"}
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
        self.processes.append(subprocess.Popen(command, env=variables, **options))
        return self.processes[-1]

    def do(self, *command):
        variables = {**os.environ, "DISPLAY": self.display}
        return subprocess.check_output(
            list(map(str, command)), env=variables, text=True, timeout=60
        )

    def terminal(self, script, geometry="40x12+0+0", *options):
        title = f"terminal{len(self.processes)}"
        process = self.start(
            "xterm", "-T", title, "-geometry", geometry, *options, "-e", "sh", "-c", script
        )
        return process, self.do(
            "xdotool", "search", "--sync", "--onlyvisible", "--name", title
        ).split()[0]

    def screenshot(self):
        return np.array(ImageGrab.grab(xdisplay=self.display))

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in reversed(self.processes):
            process.terminate()
        for process in self.processes:
            try:
                process.wait(3)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self.directory.cleanup()


class TcpServer:
    """Runs ``serve(connection)`` on a thread for each client."""

    def __init__(self, serve):
        self.listener, self.connections = socket.create_server(("127.0.0.1", 0)), []
        self.port = self.listener.getsockname()[1]
        self.url = f"vnc://127.0.0.1:{self.port}"

        def attend(connection):
            with contextlib.suppress(OSError, struct.error, ValueError):
                serve(connection)

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    self.connections.append(connection := self.listener.accept()[0])
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=attend, args=[connection], daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()

    def drop_clients(self):
        while self.connections:
            hang_up(self.connections.pop())

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        hang_up(self.listener)
        self.drop_clients()


def hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def greeting(width, height):
    """All that a server without a password says before its first update."""
    return b"RFB 003.008\n\1\1\0\0\0\0" + struct.pack(">HH16xI", width, height, 0)


def raw_update(frame, x=0, y=0):
    header = struct.pack(">BxH4Hi", 0, 1, x, y, frame.shape[1], frame.shape[0], 0)
    return header + np.pad(frame, [(0, 0), (0, 0), (0, 1)]).tobytes()


class FrameBuffer(TcpServer):
    """Shows ``frame``, sends what it is told to, and lists the input that it gets."""

    def __init__(self, size=(32, 24), shows=True):
        self.frame, self.events = np.full((size[1], size[0], 3), 7, np.uint8), []
        self.shows, self.on_event, self.lock = shows, lambda event: None, threading.Lock()
        super().__init__(self.attend)

    def send(self, data):
        with self.lock:
            self.connections[-1].sendall(data)

    def attend(self, connection):
        def read(layout):
            size = struct.calcsize(layout)
            return struct.unpack(layout, connection.recv(size, socket.MSG_WAITALL))

        connection.sendall(greeting(*self.frame.shape[1::-1]))
        read("14x")
        while True:
            (kind,) = read("B")
            if kind == 0:
                read("19x")
            elif kind == 2:
                read(f"{4 * read('>xH')[0]}x")
            elif kind == 3:
                if not read("?8x")[0] and self.shows:
                    self.send(raw_update(self.frame))
            else:
                self.events.append(read(">?2xI")[::-1] if kind == 4 else read(">BHH"))
                self.on_event(self.events[-1])


class Rewarder:
    """Answers pings by a clock that is ``skew`` ahead; all else is up to the test."""

    def __init__(self, skew=0.0, on_connect=None):
        self.skew, self.on_connect, self.heard = skew, on_connect, queue.Queue()
        self.server = serve(self.attend, "127.0.0.1", 0)
        self.port, self.reset = self.server.socket.getsockname()[1], None
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def attend(self, connection):
        self.connection = connection
        with contextlib.suppress(Exception):
            if self.on_connect:
                self.on_connect(self)
            for text in connection:
                message = json.loads(text)
                if message["method"] == "v0.control.ping":
                    with contextlib.suppress(ConnectionClosed):  # its last words may still wait
                        parent = message["headers"]["message_id"]
                        self.send("v0.reply.control.ping", {}, parent_message_id=parent)
                else:
                    self.heard.put(message)

    def send(self, method, body, **headers):
        headers = {"message_id": 0, "sent_at": time.time() + self.skew, **headers}
        self.connection.send(json.dumps({"method": method, "headers": headers, "body": body}))

    def say(self, script):
        """As the specification writes it: ``D(running,1) A(1) R(2,T,1) T(text,1)``."""
        for word in script.split():
            *fields, id = word[2:-1].split(",")
            if word[0] == "D":
                body = {"env_id": "Test-v0", "env_state": fields[0], "fps": 60}
                self.send("v0.env.describe", body, episode_id=id)
            elif word[0] == "A":
                self.reset = self.heard.get(timeout=20)
                parent = self.reset["headers"]["message_id"]
                self.send("v0.reply.env.reset", {}, episode_id=id, parent_message_id=parent)
            elif word[0] == "T":
                self.send("v0.env.text", {"text": fields[0]}, episode_id=id)
            else:
                body = {"reward": float(fields[0]), "done": fields[1] == "T", "info": {}}
                self.send("v0.env.reward", body, episode_id=id)
        self.settle()

    def settle(self):
        """Returns when the client has dealt with everything sent so far."""
        for _ in range(
            2
        ):  # its pong may leave before the messages that came with the ping are read
            assert self.connection.ping().wait(20)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.server.shutdown()


class Delay(TcpServer):
    """A proxy that holds bytes back for ``up`` seconds towards ``port``, and ``down`` from it."""

    def __init__(self, port, up, down):
        def relay(source, target, seconds):
            pending = queue.Queue()

            def deliver():
                with contextlib.suppress(OSError):
                    while (item := pending.get())[1]:
                        time.sleep(max(item[0] - time.monotonic(), 0))
                        target.sendall(item[1])
                hang_up(target)

            threading.Thread(target=deliver, daemon=True).start()
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    pending.put((time.monotonic() + seconds, data))
            pending.put((0, b""))

        def attend(client):
            server = socket.create_connection(("127.0.0.1", port))
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=relay, args=[server, client, down], daemon=True).start()
            relay(client, server, up)

        super().__init__(attend)
