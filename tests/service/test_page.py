"""The page, in Chromium."""

import json
import subprocess

from batchenv.service.http.fields import REPLY_FIELDS
from tests.browser import browser
from tests.gym_envs import Counter
from tests.scripts import eventually
from tests.service.conftest import registered, serving

MARKUP = "<img src=x onerror=\"document.title='broken'\">"


class Mischief(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"note": MARKUP}


def test_the_page_shows_frames_curves_and_a_video_that_plays_and_text_stays_text(api):
    batch = api.create("CartPole-v1", num=2, seed=0)
    api("POST", f"{batch}/monitor/start/", {"directory": "<i>#1 ?", "video_callable": 100}, 204)
    for _ in range(25):
        api("POST", f"{batch}/act/", {"action": [0, 1]})
    with registered(Mischief) as id:
        one = api.create(id)
    api("POST", f"{one}/reset/")
    api("POST", f"{one}/step/", {"action": 0})
    about = {"algorithm_id": MARKUP, "writeup": MARKUP, "ignore_open_monitors": True}
    api("POST", "upload/", {"training_dir": "<i>#1 ?", **about}, 204)
    with browser(api.url) as driver:

        def each(selector, expression):
            return driver.execute_script(
                f"return [...document.querySelectorAll('{selector}')].map(e => {expression})"
            )

        eventually(lambda: each("article img", "e.naturalWidth") == [600, 8])
        assert each("polyline", "e.points.length") == [4, 0]
        each("video", "e.play()")
        eventually(lambda: each("video", "e.ended && e.currentTime > 0.1 && e.videoWidth") == [600])
        assert (
            each("li", "e.textContent") == [f"{MARKUP}: {MARKUP}"]
            and "<img src=x" in each(".info", "e.textContent")[1]
        )
        assert driver.title == "batchenv" and len(each("img", "0")) == 2
        loaded = driver.execute_script(
            "return performance.getEntriesByType('resource').map(e => e.name)"
        )
        assert all(name.startswith(api.url) for name in loaded)
        api("POST", f"{one}/close/", status=204)
        eventually(lambda: each("article h2", "e.textContent") == ["CartPole-v1"])


def test_the_page_is_current_from_its_first_command_until_the_server_is_gone(tmp_path):
    with browser("about:blank") as driver:

        def text():
            return driver.execute_script("return document.body.innerText")

        def sources(tag):
            return [each.get_attribute("src") for each in driver.find_elements("tag name", tag)]

        def pixels():
            return driver.execute_script("""
                const image = document.querySelector("img");
                const canvas = document.createElement("canvas");
                if (!image?.naturalWidth) return false;
                canvas.getContext("2d").drawImage(image, 0, 0, 300, 150);
                return image.complete && !image.hidden && canvas.toDataURL();
            """)

        with serving(tmp_path) as api:
            driver.get(api.url)
            eventually(lambda: "curl" in text())
            driver.save_screenshot(tmp_path / "empty.png")
            command = driver.find_element("tag name", "pre").text + " --silent --noproxy '*'"
            made = json.loads(subprocess.check_output(command, shell=True, timeout=60))
            eventually(pixels)
            api("POST", f"envs/{made['instance_id']}/close/", status=204)
            one = api.create("CartPole-v1", seed=0)
            eventually(lambda: "needs a reset" in text() and sources("img") == [None])
            shown, videos = [], []
            for _ in range(2):
                monitor = {"directory": "run", "video_callable": 1, "force": True}
                api("POST", f"{one}/monitor/start/", monitor, 204)
                api("POST", f"{one}/reset/", {"seed": len(shown)})
                eventually(lambda old=shown: pixels() not in (False, *old))
                while not api("POST", f"{one}/step/", {"action": 1})["done"]:
                    pass
                api("POST", f"{one}/monitor/close/", status=204)
                eventually(
                    lambda old=videos: len(sources("video")) == 1 and sources("video") != old
                )
                assert videos or "The one episode so far had a return of 8" in text()
                eventually(pixels)
                shown, videos = [pixels()], sources("video")
            driver.save_screenshot(tmp_path / "running.png")
        eventually(lambda: "The server is gone" in text())
        driver.save_screenshot(tmp_path / "gone.png")


def test_the_docs_explain_every_field_and_find_their_style(api, tmp_path):
    batch, one = api.create("FrozenLake-v1", num=1), api.create("FrozenLake-v1")
    replies = [
        api("POST", f"{batch}/restart/", {"info": True}),
        api("GET", f"{batch}/spaces/"),
        api("POST", f"{one}/reset/"),
        api("POST", f"{one}/step/", {"action": 0, "render": True}),
        api("GET", "overview/"),
    ]
    assert {key for reply in replies for key in reply} <= REPLY_FIELDS.keys()
    with browser(f"{api.url}/docs/") as driver:
        cells = [cell.text for cell in driver.find_elements("tag name", "td")]
        assert {"video_callable", "row", "last_observation"} <= set(cells) and all(cells)
        assert driver.execute_script("return document.styleSheets[0].cssRules.length")
        driver.save_screenshot(tmp_path / "docs.png")
