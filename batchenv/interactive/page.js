"use strict";
// Shows what web_screen.py sends. Text is only ever set as text.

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
  document.body.style.setProperty("--shape", canvas.height / canvas.width);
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

function showTexts([title, body, notice, buttons]) {
  if (buttons) offer(buttons);
  document.title = title;
  panel.classList.toggle("empty", !body && !notice);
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
// The first waits for the other script, which lays out the keys.
let drawing = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
socket.onmessage = (event) => (drawing = drawing.then(() => draw(event.data)));
socket.onclose = () =>
  drawing.then(() => {
    panel.classList.remove("empty");
    document.body.classList.add("ended");
    banner.textContent = "The program has ended, or the connection is lost. Reload to try again.";
  });
