"""Scripted agents for MiniWoB++. They read the page to find things, and then act as any agent must.

    python examples/miniwob_agents.py

It needs Chromium, Xvnc, and the extra batchenv[miniwob].
"""

import json
import re

import batchenv
from batchenv.computer import Click, Drag, Key, Scroll, Type


class Page:
    """Row 0's page."""

    def __init__(self, env):
        self.task = env.observe()[1]["task"][0]
        self.quoted = re.findall(r'"(.*?)"', self.task)
        self._env = env

    def middle(self, selector, text=None):
        """The pixel in the middle of the first element that matches, and has that text."""
        script = f"""(() => {{
            const text = {json.dumps(text)};
            const box = [...document.querySelectorAll({json.dumps(selector)})]
                .find(each => text === null || each.textContent.trim() === text)
                .getClientRects()[0];
            return [box.x + box.width / 2, box.y + box.height / 2];
        }})()"""
        return self._env.callmethod("evaluate", [script])[0]

    def click(self, selector, text=None):
        return Click(*self.middle(selector, text))


def click_button(page):
    yield page.click("#area button", page.quoted[0])


def click_link(page):
    yield page.click("#area .alink", page.quoted[0])


def click_dialog(page):
    yield page.click(".ui-dialog-titlebar-close")


def click_checkboxes(page):
    for name in set(re.match("Select (.*) and click", page.task)[1].split(", ")) - {"nothing"}:
        yield page.click("#boxes label", name)
    yield page.click("#subbtn")


def focus_text(page):
    yield page.click("#tt")


def enter_text(page):
    yield page.click("#tt")
    yield Type(page.quoted[0])
    yield page.click("#subbtn")


def login_user(page):
    yield page.click("#username")
    yield Type("\t".join(page.quoted))
    yield page.click("#subbtn")


def choose_list(page):
    yield page.click("#options")
    yield Type(re.match("Select (.*) from the list", page.task)[1] + "\n")
    yield page.click("#area button")


def drag_box(page):
    yield Drag(*page.middle("#draggableSmall"), *page.middle("#draggableLarge"))
    yield page.click("#subbtn")


def scroll_text_2(page):
    yield Scroll(*page.middle("#text-area"), dy=20 if "bottom" in page.task else -20)
    yield page.click("#subbtn")


def copy_paste(page):
    yield page.click("#to-copy")
    yield Key("ctrl+a")
    yield Key("ctrl+c")
    yield page.click("#answer-input")
    yield Key("ctrl+v")
    yield page.click("#subbtn")


AGENTS = {
    agent.__name__.replace("_", "-"): agent
    for agent in (
        *(click_button, click_link, click_dialog, click_checkboxes, focus_text, enter_text),
        *(login_user, choose_list, drag_box, scroll_text_2, copy_paste),
    )
}


def play(env, agent):
    """The return of one episode."""
    total = 0.0
    for action in agent(Page(env)):
        env.act([action])
        total += float(env.observe()[0][0])
    return total


if __name__ == "__main__":
    for name, agent in AGENTS.items():
        with batchenv.make(f"miniwob/{name}", seed=0) as env:
            print(name, [play(env, agent) for _ in range(3)])
