"use strict";
// Shows what web_screen.py sends, and sends back keys and the mouse. Text is only ever set as text.

const canvas = document.querySelector("canvas");
const room = document.querySelector("main");
const panel = document.querySelector("aside");
const banner = document.getElementById("banner");
const text = document.getElementById("text");
const pen = canvas.getContext("2d", { alpha: false });
const LONGEST_LABEL = 15;

const socket = new WebSocket(`${location.protocol.replace("http", "ws")}//${location.host}/socket`);
socket.binaryType = "arraybuffer";

function send(...message) {
  if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify(message));
}

function fit() {
  const scale = Math.min(room.clientWidth / canvas.width, room.clientHeight / canvas.height);
  canvas.style.width = `${canvas.width * scale}px`;
  canvas.style.height = `${canvas.height * scale}px`;
}
new ResizeObserver(fit).observe(room);

// A line like "key: meaning" is set in two columns.
function rowOf(line) {
  const row = document.createElement("div");
  const colon = line.indexOf(": ");
  if (colon < 0 || colon > LONGEST_LABEL) {
    row.textContent = line;
  } else {
    row.appendChild(document.createElement("b")).textContent = line.slice(0, colon);
    row.append(line.slice(colon + 2));
  }
  return row;
}

let shownLines = [];

function showTexts([title, body, notice]) {
  document.title = title;
  panel.hidden = !body && !notice;
  if (banner.textContent !== notice) banner.textContent = notice;
  const lines = body.split("\n");
  if (lines.length !== shownLines.length) {
    text.replaceChildren(...lines.map(rowOf));
  } else {
    lines.forEach((line, i) => line === shownLines[i] || text.children[i].replaceWith(rowOf(line)));
  }
  shownLines = lines;
}

async function draw(data) {
  const end = 4 + new DataView(data).getUint32(0);
  const texts = JSON.parse(new TextDecoder().decode(data.slice(4, end)));
  if (data.byteLength > end) {
    const picture = await createImageBitmap(new Blob([data.slice(end)]));
    if (canvas.width !== picture.width || canvas.height !== picture.height) {
      canvas.width = picture.width;
      canvas.height = picture.height;
      fit();
    }
    pen.drawImage(picture, 0, 0);
    picture.close();
  }
  if (texts) showTexts(texts);
  send("drawn");
}

// Frames are drawn one after another, although each is decoded apart.
let drawing = Promise.resolve();
socket.onmessage = (event) => (drawing = drawing.then(() => draw(event.data)));
socket.onclose = () =>
  drawing.then(() => {
    panel.hidden = false;
    banner.textContent = "The program has ended, or the connection is lost. Reload to try again.";
  });

function onKey(kind) {
  return (event) => {
    if (event.metaKey) return send("blur"); // macOS sends no release for a key held with Command
    event.preventDefault();
    if (!event.repeat) send(kind, event.code);
  };
}
addEventListener("keydown", onKey("press"));
addEventListener("keyup", onKey("release"));
addEventListener("blur", () => send("blur"));
document.addEventListener("visibilitychange", () => send("blur"));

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
