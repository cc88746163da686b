// This is the page's entry point. It polls the server, and passes the results to the panels.

import { HttpError, now, onKeySubmitted, read } from "./api.js";
import { showDevices } from "./devices.js";
import { $, el, show, showChoices } from "./dom.js";
import { clock, colour } from "./format.js";
import { followLog } from "./log.js";
import { handleModelButtons, showModels } from "./models.js";
import { handlePrompts, showPromptChoices } from "./prompt.js";
import { showEvents, showTimeline } from "./timeline.js";

const POLL_MS = 1000;
const MAX_EVENTS = 2000;
const main = document.querySelector("main");

let events = [];
let lastResponseAt = null;
let refreshing = Promise.resolve();

/** Load the status and redraw. Calls run one at a time, so that no event is added twice. */
function refresh() {
  refreshing = refreshing.then(load).then(showAll, showFailure).catch(reportError);
  return refreshing;
}

async function load() {
  const status = await read("status");
  const latest = await read("events", { after: events.at(-1)?.number ?? 0 });
  events = [...events, ...latest.events].slice(-MAX_EVENTS);
  return status;
}

function showAll(status) {
  // Colours are assigned in the config's order, so that a reload gives the same ones.
  for (const { name } of status.models) colour(name);
  lastResponseAt = Math.max(now(), events.at(-1)?.time ?? 0);
  main.hidden = false;
  showHealth(status.ready ? "Ready" : "Starting", status.ready ? "awake" : "starting");
  showTotals(status);
  show($("notes"), status.notes.map((note) => el("li", {}, note)));
  $("notes").hidden = !status.notes.length;
  showDevices(status);
  showTimeline(status, events, lastResponseAt);
  showModels(status);
  showEvents(events);
  showPromptChoices(status);
  showChoices($("log-model"), status.models);
}

function showFailure(error) {
  if (error.needsKey) return showHealth("Locked", "queued");
  const cause = error instanceof HttpError ? error.message : "The server does not answer.";
  const age = lastResponseAt ? ` The page shows the state at ${clock(lastResponseAt)}.` : "";
  showHealth("Unreachable", "failed", `${cause}${age} Trying again.`);
}

/** Set the status pill in the header, and show or hide the outage banner. */
function showHealth(label, cssClass, outage = null) {
  show($("health"), label);
  $("health").className = `pill ${cssClass}`;
  show($("outage"), outage);
  $("outage").hidden = !outage;
  document.body.classList.toggle("stale", !["Ready", "Starting"].includes(label));
}

function showTotals({ models, launchers }) {
  const inState = (wanted) => models.filter(({ state }) => state === wanted).length;
  const sum = (field) => models.reduce((total, model) => total + model[field], 0);
  const devices = new Set(launchers.flatMap((launcher) => launcher.devices.map(({ id }) => id)));
  const adapters = models.reduce((total, model) => total + model.adapters.length, 0);
  const totals = [
    [models.length, models.length === 1 ? "model" : "models"],
    ...(adapters > 0 ? [[adapters, adapters === 1 ? "adapter" : "adapters"]] : []),
    [devices.size, devices.size === 1 ? "device" : "devices"],
    [inState("awake"), "awake"],
    [inState("asleep"), "asleep"],
    [sum("waiting"), "waiting"],
    [sum("paused"), "paused"],
  ];
  show($("totals"), totals.map(([count, noun]) => el("span", {}, el("b", {}, count), ` ${noun}`)));
}

onKeySubmitted(refresh);
handleModelButtons(refresh);
handlePrompts();
$("period").addEventListener("change", refresh);

for (;;) {
  if (!document.hidden) {
    await refresh();
    await followLog();
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
