"""The page, in Chromium."""

from tests.browser import browser
from tests.gym_envs import Counter
from tests.scripts import eventually
from tests.service.conftest import registered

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
