"""A virtual screen, for tests and benchmarks."""

import os
import subprocess

import numpy as np
from PIL import ImageGrab

from tests.needs import need


class Desktop:
    """An X server of the test's own, with a keyboard and a camera."""

    def __init__(self):
        need("Xvfb", "xdotool")
        read, write = os.pipe()
        options = ["-displayfd", str(write), "-screen", "0", "1024x800x24"]
        self.server = subprocess.Popen(
            ["Xvfb", *options, "-nolisten", "tcp", "-noreset"],
            pass_fds=[write],
            stderr=subprocess.DEVNULL,
        )
        os.close(write)
        with open(read) as pipe:
            self.display = f":{pipe.readline().strip()}"

    def do(self, *args):
        command = ["xdotool", *map(str, args)]
        variables = {**os.environ, "DISPLAY": self.display}
        return subprocess.check_output(command, env=variables, text=True, timeout=90)

    def focus(self, name="batchenv"):
        self.window = self.do("search", "--sync", "--onlyvisible", "--name", name).split()[0]
        self.do("windowfocus", "--sync", self.window)

    def grab(self):
        lines = self.do("getwindowgeometry", "--shell", self.window).split()
        at = {name: int(value) for name, value in (line.split("=") for line in lines)}
        screen = np.array(ImageGrab.grab(xdisplay=self.display))
        return screen[at["Y"] : at["Y"] + at["HEIGHT"], at["X"] : at["X"] + at["WIDTH"]]

    def stop(self):
        self.server.terminate()
        self.server.wait(20)
