"use strict";
// Sends the keyboard, the mouse, the keys on the screen and a gamepad to web_screen.py.

const ARROWS = { LEFT: "←", UP: "↑", RIGHT: "→", DOWN: "↓" };
const SIGNS = {
  APOSTROPHE: "'", COMMA: ",", MINUS: "-", PERIOD: ".", SLASH: "/", SEMICOLON: ";", EQUAL: "=",
  LEFT_BRACKET: "[", BACKSLASH: "\\", RIGHT_BRACKET: "]", GRAVE_ACCENT: "`",
};
const MOST_KEYS_TO_HOLD = 24;
// With Ctrl, these stay the browser's own even if the game uses Ctrl.
const BROWSERS_OWN = /^(Key[RLTWN]|Minus|Equal|Digit0|Numpad(Add|Subtract|0)|Tab|Page(Up|Down)|F\d+)$/;
const DEAD_ZONE = 0.12;
const TILT_FOR_AN_ARROW = 0.5;

let offered = { game: [], controls: [], has_sticks: false, others: [] };
const usesKey = (key) =>
  offered.others.includes(key) || [...offered.game, ...offered.controls].some(([name]) => name === key);
const gameUses = (ending) => offered.game.some(([name]) => name.endsWith(ending));

// The keyboard.

function isForTheBrowser(event) {
  if (socket.readyState !== WebSocket.OPEN || event.metaKey || event.code === "F11") return true;
  if (/^(F\d+|Tab)$/.test(event.code) && !usesKey(event.code.toUpperCase())) return true;
  if (event.ctrlKey && (!gameUses("_CONTROL") || BROWSERS_OWN.test(event.code))) return true;
  return event.altKey && !gameUses("_ALT");
}

function hasCapsLock(event) {
  if (!/^[a-z]$/i.test(event.key)) return event.getModifierState("CapsLock");
  return (event.key === event.key.toUpperCase()) !== event.shiftKey;
}

addEventListener("keydown", (event) => {
  if (event.metaKey) leave(); // macOS sends no release for a key held with Command
  if (isForTheBrowser(event)) return;
  event.preventDefault();
  if (!event.repeat) send("press", event.code, hasCapsLock(event));
});
addEventListener("keyup", (event) => send("release", event.code));

// A finger and a gamepad may hold the same key. It comes up when the last of them lets go.
const holders = new Map();

function setHeld(name, holder, isHeld) {
  if (!holders.has(name)) holders.set(name, new Set());
  const all = holders.get(name);
  const wasHeld = all.size > 0;
  isHeld ? all.add(holder) : all.delete(holder);
  if (wasHeld === all.size > 0) return;
  send(wasHeld ? "release" : "press", name);
  document.querySelector(`[data-key="${name}"]`)?.classList.toggle("held", !wasHeld);
}

function leave() {
  for (const [name, all] of holders) for (const holder of all) setHeld(name, holder, false);
  send("blur");
}
addEventListener("blur", leave);
document.addEventListener("visibilitychange", leave);

// The keys on the screen.

function buttonFor(name, caption, label, isInAList) {
  const button = document.createElement("button");
  button.dataset.key = name;
  button.tabIndex = -1;
  button.textContent = caption;
  if (label) button.appendChild(document.createElement("small")).textContent = label;
  button.oncontextmenu = (event) => event.preventDefault();
  if (isInAList) {
    // A finger that lands here may only mean to scroll, so the key goes down when it is lifted.
    button.onclick = () => [true, false].forEach((isHeld) => setHeld(name, "tap", isHeld));
    return button;
  }
  button.className = "holdable";
  button.onpointerdown = (event) => {
    if (event.button) return;
    button.setPointerCapture(event.pointerId);
    setHeld(name, event.pointerId, true);
  };
  button.onlostpointercapture = button.onpointerup = button.onpointercancel = (event) =>
    setHeld(name, event.pointerId, false);
  return button;
}

function offer(buttons) {
  offered = buttons;
  const isKeyboard = buttons.game.length > MOST_KEYS_TO_HOLD;
  for (const [name, label] of buttons.game) {
    const caption = ARROWS[name] ?? SIGNS[name] ?? (name.length > 2 ? name.toLowerCase() : name);
    const isInAList = isKeyboard && !ARROWS[name] && !/_(SHIFT|CONTROL|ALT)$/.test(name);
    const button = buttonFor(name, caption.replace("_", " "), label, isInAList);
    if (ARROWS[name]) button.style.gridArea = name;
    document.getElementById(ARROWS[name] ? "arrows" : "others").append(button);
  }
  for (const [name, label] of buttons.controls) {
    document.getElementById("controls").append(buttonFor(name, label, "", name !== "TAB"));
  }
}

// A gamepad, by the standard layout.

// Buttons 0 to 7 get the game's keys, with the usual ones first. WASD only repeats the arrows.
function keysOfButtons() {
  const labelsOfArrows = offered.game.filter(([name]) => ARROWS[name]).map(([, label]) => label);
  const rank = (name) => ["ENTER", "SPACE"].indexOf(name);
  const names = offered.game
    .filter(([name, label]) => !ARROWS[name] && !(label && labelsOfArrows.includes(label)))
    .map(([name]) => name)
    .sort((a, b) => rank(b) - rank(a));
  // Any key starts an episode, so the first button always has one.
  return offered.has_sticks || !names.length ? ["ENTER"] : names.slice(0, 8);
}

const pastDeadZone = (x) => (Math.sign(x) * Math.max(Math.abs(x) - DEAD_ZONE, 0)) / (1 - DEAD_ZONE);
let sentSticks = "0,0,0,0,0,0";

function readGamepad() {
  requestAnimationFrame(readGamepad);
  const pads = document.hasFocus() ? [...(navigator.getGamepads?.() ?? [])] : [];
  // In any other layout, a trigger at rest may read as a stick at its limit.
  const pad = pads.find((each) => each?.connected && each.mapping === "standard");
  const value = (index) => pad?.buttons[index]?.value ?? 0;
  const isDown = (index) => Boolean(pad?.buttons[index]?.pressed);
  const axis = (index) => pad?.axes[index] ?? 0;
  const sticks = [axis(0), -axis(1), axis(2), -axis(3), value(6), value(7)].map(pastDeadZone);
  const tilts = (x) => !offered.has_sticks && x > TILT_FOR_AN_ARROW;
  const held = {
    UP: isDown(12) || tilts(-axis(1)),
    DOWN: isDown(13) || tilts(axis(1)),
    LEFT: isDown(14) || tilts(-axis(0)),
    RIGHT: isDown(15) || tilts(axis(0)),
  };
  for (const [index, name] of [[9, "P"], [8, "BACKSPACE"]]) {
    if (offered.controls.some(([control]) => control === name)) held[name] = isDown(index);
  }
  keysOfButtons().forEach((name, index) => (held[name] = isDown(index)));
  for (const [name, isHeld] of Object.entries(held)) setHeld(name, "gamepad", isHeld);
  if (offered.has_sticks && String(sticks) !== sentSticks) send("sticks", ...sticks);
  sentSticks = String(sticks);
}
readGamepad();

// The mouse, or a finger on the picture.

// The buttons go as VNC numbers them, which swaps a browser's middle and right.
function point(event, wheel = 0) {
  const box = canvas.getBoundingClientRect();
  const buttons = (event.buttons & 1) | ((event.buttons & 4) >> 1) | ((event.buttons & 2) << 1);
  const across = (event.clientX - box.left) / box.width;
  send("pointer", across, (event.clientY - box.top) / box.height, buttons | wheel);
}
canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  point(event);
};
canvas.onpointermove = canvas.onpointerup = (event) => point(event);
canvas.oncontextmenu = (event) => event.preventDefault();
canvas.onwheel = (event) => {
  event.preventDefault();
  if (event.deltaY) point(event, event.deltaY < 0 ? 8 : 16);
  point(event);
};
