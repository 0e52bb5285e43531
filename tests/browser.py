"""A real Chromium, for tests and benchmarks."""

import contextlib
import os
import shutil

from selenium import webdriver

from tests.needs import need

MARKUP = "<img src=x onerror=\"document.title='broken'\">"


@contextlib.contextmanager
def browser(url, headless=True):
    need("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in [*flags.split(), "disable-component-update", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    if headless:
        options.add_argument("--headless")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.set_window_size(1100, 800)
        driver.get(url)
        yield driver
