// Polls the server, and hands what it says to the panels.

import { Refusal, now, read, whenKeyIsGiven } from "./api.js";
import { showDevices } from "./devices.js";
import { $, el, show, showChoices } from "./dom.js";
import { clock, colour } from "./format.js";
import { followLog } from "./log.js";
import { showModels, takeOrders } from "./models.js";
import { takePrompts } from "./prompt.js";
import { showEvents, showTimeline } from "./timeline.js";

const POLL_MS = 1000;
const KEPT_EVENTS = 2000;
const main = document.querySelector("main");

let events = [];
let heardAt = null;
let refreshing = Promise.resolve();

/** One at a time, so that no event is added twice. */
function refresh() {
  refreshing = refreshing.then(load).then(showAll, showFailure).catch(reportError);
  return refreshing;
}

async function load() {
  const status = await read("status");
  const news = await read("events", { after: events.at(-1)?.number ?? 0 });
  events = [...events, ...news.events].slice(-KEPT_EVENTS);
  return status;
}

function showAll(status) {
  const names = status.models.map(({ name }) => name);
  names.forEach(colour); // In the config's order, so that a reload keeps the colours.
  heardAt = Math.max(now(), events.at(-1)?.time ?? 0);
  main.hidden = false;
  showHealth(status.ready ? "Ready" : "Starting", status.ready ? "awake" : "starting");
  showTotals(status);
  show($("notes"), status.notes.map((note) => el("li", {}, note)));
  $("notes").hidden = !status.notes.length;
  showDevices(status);
  showTimeline(status, events, heardAt);
  showModels(status);
  showEvents(events);
  showChoices($("prompt-model"), names);
  showChoices($("log-model"), names);
}

function showFailure(error) {
  if (error.wantsKey) return showHealth("Locked", "queued");
  const cause = error instanceof Refusal ? error.message : "The server does not answer.";
  const age = heardAt ? ` What is shown is from ${clock(heardAt)}.` : "";
  showHealth("Unreachable", "failed", `${cause}${age} Trying again.`);
}

function showHealth(word, look, outage = null) {
  show($("health"), word);
  $("health").className = `pill ${look}`;
  show($("outage"), outage);
  $("outage").hidden = !outage;
  document.body.classList.toggle("stale", !["Ready", "Starting"].includes(word));
}

function showTotals({ models, launchers }) {
  const inState = (wanted) => models.filter(({ state }) => state === wanted).length;
  const devices = new Set(launchers.flatMap((launcher) => launcher.devices.map(({ id }) => id)));
  const totals = [
    [models.length, models.length === 1 ? "model" : "models"],
    [devices.size, devices.size === 1 ? "device" : "devices"],
    [inState("awake"), "awake"],
    [inState("asleep"), "asleep"],
    [models.reduce((sum, { waiting }) => sum + waiting, 0), "waiting"],
  ];
  show($("totals"), totals.map(([count, what]) => el("span", {}, el("b", {}, count), ` ${what}`)));
}

whenKeyIsGiven(refresh);
takeOrders(refresh);
takePrompts();
$("period").addEventListener("change", refresh);

for (;;) {
  if (!document.hidden) {
    await refresh();
    await followLog();
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
