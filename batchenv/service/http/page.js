// Shows /v1/overview/ once a second. What comes from the server is only ever set as text.
"use strict";

const cards = new Map();
const fileUrl = (path) => "files/" + path.split("/").map(encodeURIComponent).join("/");
const short = (number) => Number(number.toPrecision(4));
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function describeReturns(episodes, low, high) {
  if (!episodes) return "No episode has ended yet";
  if (episodes === 1) return `The one episode so far had a return of ${short(low)}`;
  const range = low === high ? `a return of ${short(low)}` : `returns from ${short(low)} to ${short(high)}`;
  return `The last ${episodes} episodes had ${range}`;
}

function drawReturns(card, all) {
  const returns = all.filter((value) => value !== null);
  const [low, high] = [Math.min(...returns), Math.max(...returns)];
  const level = (value) => (high > low ? 48 - (46 * (value - low)) / (high - low) : 25);
  const shown = returns.length === 1 ? [returns[0], returns[0]] : returns;
  const points = shown.map((value, i) => `${(100 * i) / (shown.length - 1)},${level(value)}`);
  card.querySelector("polyline").setAttribute("points", points.join(" "));
  card.querySelector("figcaption").textContent = describeReturns(returns.length, low, high);
}

function showVideos(box, { videos: paths, monitors }) {
  // A monitor that is started again may give a new video the name of one that it has deleted.
  if (box.dataset.monitors !== String(monitors)) box.replaceChildren();
  box.dataset.monitors = monitors;
  for (const video of [...box.children]) {
    if (!paths.includes(video.title) && video.paused) video.remove();
  }
  for (const path of paths.filter((path) => ![...box.children].some((v) => v.title === path))) {
    const options = { src: `${fileUrl(path)}?monitor=${monitors}`, title: path, controls: true, muted: true };
    box.append(Object.assign(document.createElement("video"), options));
  }
}

// It makes one request at a time, and none while the picture is current.
function showFrame(box, instance) {
  const image = box.querySelector("img");
  const say = (words) => {
    box.querySelector("span").textContent = words;
    box.querySelector("span").hidden = !words;
    image.hidden = Boolean(words);
  };
  if (instance.needs_reset) return say("It needs a reset");
  const source = `v1/envs/${instance.id}/frame/?steps=${instance.steps}&resets=${instance.resets}`;
  if (!image.complete || image.getAttribute("src") === source) return;
  image.onload = () => say("");
  image.onerror = () => say("No frame to show");
  image.src = source;
}

function showFirstCommand(isEmpty, hasToken) {
  const section = document.getElementById("empty");
  const token = hasToken ? ' -H "Authorization: Bearer $BATCHENV_TOKEN"' : "";
  const body = JSON.stringify(JSON.stringify({ env_id: "CartPole-v1", num: 1 }));
  const command = `curl${token} -d ${body} ${new URL("v1/envs/", location.origin + location.pathname)}`;
  section.hidden = !isEmpty;
  // Setting the same text again would undo a selection that is about to be copied.
  if (section.querySelector("pre").textContent !== command) section.querySelector("pre").textContent = command;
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
  showFrame(card.querySelector(".frame"), instance);
  drawReturns(card, instance.returns);
  showVideos(card.querySelector(".videos"), instance);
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
  const gone = document.getElementById("gone");
  try {
    const url = new URL("v1/overview/", location.origin + location.pathname);
    const { instances, uploads, has_token } = await (await fetch(url, { signal: AbortSignal.timeout(5000) })).json();
    for (const [id, card] of cards) {
      if (!instances.some((instance) => instance.id === id)) cards.delete(id) && card.remove();
    }
    instances.forEach(showInstance);
    showUploads(uploads);
    showFirstCommand(!instances.length, has_token);
    status.textContent = count(instances.length, "instance");
    gone.hidden = true;
  } catch {
    status.textContent = "";
    gone.hidden = false;
    // A picture that failed to come meanwhile is asked for again.
    for (const image of document.querySelectorAll("img[hidden]")) image.removeAttribute("src");
  }
  setTimeout(refresh, 1000);
}

refresh();
