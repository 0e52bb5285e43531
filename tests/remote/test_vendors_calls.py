"""The calls that the packages of Anthropic and OpenAI define, built from their own types."""

import typing

import anthropic.types
import anthropic.types.beta
import pytest
from openai.types.responses import ComputerAction, ResponseComputerToolCall

from batchenv import BatchEnvError
from batchenv.computer import Click, Drag, Key, Move, PageEnv, Scroll, Several, Type, Wait, parse
from batchenv.remote.keysyms import chord
from tests.needs import need

AT = {"coordinate": [3, 4], "text": "shift"}
# By name, an input with every one of its fields, and what that means.
ANTHROPIC = {
    "left_click": (AT, Click(3, 4, keys="shift")),
    "middle_click": (AT, Click(3, 4, "middle", keys="shift")),
    "right_click": (AT, Click(3, 4, "right", keys="shift")),
    "double_click": (AT, Click(3, 4, double=True, keys="shift")),
    "triple_click": (AT, Click(3, 4, triple=True, keys="shift")),
    "left_click_drag": ({**AT, "start_coordinate": [1, 2]}, Drag(1, 2, 3, 4, keys="shift")),
    "left_mouse_down": ({}, Move(left_button=True)),
    "left_mouse_up": ({}, Move(left_button=False)),
    "mouse_move": ({"coordinate": [3, 4]}, Move(3, 4)),
    "scroll": (
        {**AT, "scroll_direction": "up", "scroll_amount": 2},
        Scroll(3, 4, 0, -2, keys="shift"),
    ),
    "key": ({"text": "Down", "repeat": 2}, Several([Key("Down")] * 2)),
    "hold_key": ({"text": "a", "duration": 2}, Key("a", 2)),
    "type": ({"text": "é"}, Type("é")),
    "wait": ({"duration": 3}, Wait(3)),
    "screenshot": ({}, Wait(0)),
    "cursor_position": ({}, Wait(0)),
    "zoom": ({"region": [0, 0, 9, 9]}, Wait(0)),
}
HERE = {"x": 3, "y": 4, "keys": ["SHIFT"]}
OPENAI = {
    "click": ({**HERE, "button": "back"}, Several([Move(3, 4), Key("SHIFT+alt+left")])),
    "double_click": (HERE, Click(3, 4, double=True, keys="SHIFT")),
    "drag": (
        {"path": [{"x": 1, "y": 2}, {"x": 3, "y": 4}], "keys": ["SHIFT"]},
        Drag(1, 2, 3, 4, keys="SHIFT"),
    ),
    "keypress": ({"keys": ["META", "K"]}, Key("META+K")),
    "move": (HERE, Move(3, 4, keys="SHIFT")),
    "screenshot": ({}, Wait(0)),
    "scroll": ({**HERE, "scroll_x": 0, "scroll_y": 240}, Scroll(3, 4, 0, 2, keys="SHIFT")),
    "type": ({"text": "é"}, Type("é")),
    "wait": ({}, Wait(1)),
}


def members_of(union):
    if typing.get_origin(union) is typing.Annotated:
        union = typing.get_args(union)[0]
    return typing.get_args(union)


def literal_of(kind, field):
    return typing.get_args(kind.model_fields[field].annotation)[0]


def expect_parsed(call, expected):
    for form in (call, call.model_dump(), call.to_dict(), expected.as_plain_data()):
        assert parse(form) == expected


@pytest.mark.parametrize(
    "union", [anthropic.types.ComputerToolUseBlock, anthropic.types.beta.BetaComputerToolUseBlock]
)
def test_every_call_of_anthropics_is_read_with_all_its_fields(union):
    assert {literal_of(kind, "name") for kind in members_of(union)} == ANTHROPIC.keys()
    for kind in members_of(union):
        given, expected = ANTHROPIC[name := literal_of(kind, "name")]
        about = {"id": "1", "type": "tool_use", "name": name, "toolset_name": "computer"}
        call = kind(input=given, caller={"type": "direct"}, **about)
        assert type(call.input).model_fields.keys() == given.keys()
        expect_parsed(call, expected)
        expect_parsed(anthropic.types.ToolUseBlock(input=given, **about), expected)


def computer_call(**fields):
    about = {"id": "1", "call_id": "2", "pending_safety_checks": [], "status": "completed"}
    return ResponseComputerToolCall(type="computer_call", **{**about, **fields})


def test_every_call_of_openais_is_read_with_all_its_fields():
    actions = []
    for kind in members_of(ComputerAction):
        given, expected = OPENAI[name := literal_of(kind, "type")]
        assert kind.model_fields.keys() == {*given, "type"}
        actions.append((kind(type=name, **given), expected))
        expect_parsed(*actions[-1])
        expect_parsed(computer_call(action={"type": name, **given}), expected)
    given, expected = zip(*actions, strict=True)
    expect_parsed(computer_call(actions=list(given)), Several(expected))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"action": "left_click", "coordinate": [1, 2], "repeat": 2}, "cannot carry out 'repeat'"),
        ({"action": "type", "text": "a", "coordinate": [1, 2]}, "cannot carry out 'coordinate'"),
        ({"type": "type", "text": "a", "x": 1}, "cannot carry out 'x'"),
        ({"type": "wait", "until": "idle"}, "cannot carry out 'until'"),
        ({"name": "browser", "input": {"action": "wait"}}, "tool 'browser'"),
        ({"name": "left_click", "toolset_name": "browser", "input": {}}, "toolset 'browser'"),
        (computer_call(actions=[{"type": "wait"}], status="incomplete"), "incomplete"),
        (
            computer_call(actions=[{"type": "wait"}], pending_safety_checks=[{"id": "1"}]),
            "pending_safety_checks",
        ),
    ],
)
def test_a_field_that_is_not_followed_is_refused(given, words):
    with pytest.raises(BatchEnvError, match=words):
        parse(given)


def test_a_move_as_version_1_recorded_it_is_read():
    assert parse({"type": "move", "x": 1, "y": 2, "left_button": None}) == Move(1, 2)


def test_a_page_gets_the_calls_and_its_values_keep_javascripts_meaning(tmp_path):
    need("Xvnc", "chromium")
    (tmp_path / "page.html").write_text("""<body style="height: 100vh"><script>
        seen = []
        onkeydown = (e) => {
            e.preventDefault()
            const held = (e.metaKey ? "meta " : "") + (e.altKey ? "alt " : "")
            const key = e.key == "Tab" && e.shiftKey ? "back" : e.key
            if (!["Meta", "Shift"].includes(key)) seen.push(held + key)
            if (key == "z") document.body.id = "ok"
        }
        onclick = (e) => seen.push(e.detail)
    </script>""")
    assert chord("eacute") == chord("é")
    found = "document.querySelector('#ok')"
    with PageEnv(tmp_path / "page.html", size=(320, 200), check=found, done=found) as env:
        clicks = [{"type": "click", "x": 50, "y": 50, "button": "left"}] * 2
        for call, expected in [
            ({"type": "keypress", "keys": ["META", "K"]}, ["meta k"]),
            ({"action": "key", "text": "Down", "repeat": 5}, ["ArrowDown"] * 5),
            (Key("Down Down u p"), ["ArrowDown", "ArrowDown", "u", "p"]),
            (Key("u p"), ["u", "p"]),
            (Key("ISO_Left_Tab KP_Multiply parenleft"), ["back", "*", "("]),
            (computer_call(actions=[*clicks, {"type": "type", "text": "a"}]), [1, 1, "a"]),
        ]:
            env.act([call])
            assert env.callmethod("evaluate", ["seen.splice(0)"]) == [expected]
        values = env.callmethod("evaluate", ["-1 / 0"]) + env.callmethod("evaluate", ["2n ** 70n"])
        assert values == [float("-inf"), 2**70]
        assert env.callmethod("evaluate", ["document.body"]) == ["body"]
        assert not env.observe()[2][0]
        env.act([Type("z")])
        assert env.observe()[0][0] == 1 and env.observe()[2][0]
