// Shows /v1/overview/ once a second. What comes from the server is only ever set as text.
"use strict";

const cards = new Map();
const fileUrl = (path) => "files/" + path.split("/").map(encodeURIComponent).join("/");
const short = (number) => Number(number.toPrecision(4));
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function drawReturns(card, all) {
  const returns = all.filter((value) => value !== null);
  const [low, high] = [Math.min(...returns), Math.max(...returns)];
  const level = (value) => (high > low ? 48 - (46 * (value - low)) / (high - low) : 25);
  const shown = returns.length === 1 ? [returns[0], returns[0]] : returns;
  const points = shown.map((value, i) => `${(100 * i) / (shown.length - 1)},${level(value)}`);
  card.querySelector("polyline").setAttribute("points", points.join(" "));
  card.querySelector("figcaption").textContent = returns.length
    ? `Last ${count(returns.length, "return")}: ${short(low)} to ${short(high)}`
    : "No episode has ended yet";
}

function showVideos(box, paths) {
  for (const video of [...box.children]) {
    if (!paths.includes(video.title) && video.paused) video.remove();
  }
  for (const path of paths.filter((path) => ![...box.children].some((v) => v.title === path))) {
    const options = { src: fileUrl(path), title: path, controls: true, muted: true };
    box.append(Object.assign(document.createElement("video"), options));
  }
}

function showInstance(instance) {
  if (!cards.has(instance.id)) {
    cards.set(instance.id, document.getElementById("card").content.firstElementChild.cloneNode(true));
    document.getElementById("instances").append(cards.get(instance.id));
  }
  const card = cards.get(instance.id);
  const counts = [count(instance.num, "row"), count(instance.steps, "step"), count(instance.episodes, "episode")];
  card.querySelector("h2").textContent = instance.env_id;
  card.querySelector(".counts").textContent = [instance.id, ...counts].join(" · ");
  card.querySelector(".info").textContent = instance.info === "{}" ? "" : instance.info;
  // One request at a time, and none while the picture is current.
  const image = card.querySelector("img");
  const source = `v1/envs/${instance.id}/frame/?at=${instance.steps}`;
  if (image.complete && (image.getAttribute("src") !== source || !image.naturalWidth)) {
    image.src = source;
  }
  drawReturns(card, instance.returns);
  showVideos(card.querySelector(".videos"), instance.videos);
}

function showUploads(uploads) {
  const section = document.getElementById("uploads");
  section.hidden = !uploads.length;
  if (section.dataset.shown === JSON.stringify(uploads)) return;
  section.dataset.shown = JSON.stringify(uploads);
  section.querySelector("ul").replaceChildren(...uploads.map((upload) => {
    const item = document.createElement("li");
    const name = document.createElement(upload.file ? "a" : "span");
    name.textContent = upload.algorithm_id || upload.directory;
    if (upload.file) name.href = fileUrl(upload.file);
    item.append(name, upload.writeup ? `: ${upload.writeup}` : "");
    return item;
  }));
}

async function refresh() {
  const status = document.getElementById("status");
  try {
    const url = new URL("v1/overview/", location.origin + location.pathname);
    const { instances, uploads } = await (await fetch(url, { signal: AbortSignal.timeout(10000) })).json();
    for (const [id, card] of cards) {
      if (!instances.some((instance) => instance.id === id)) cards.delete(id) && card.remove();
    }
    instances.forEach(showInstance);
    showUploads(uploads);
    status.textContent = instances.length ? count(instances.length, "instance") : "No instances yet: POST /v1/envs/ makes one";
  } catch {
    status.textContent = "The server does not answer";
  }
  setTimeout(refresh, 1000);
}

refresh();
