// The header says whether the page is connected, sums up the server, and asks for a key.

import { currentKey, HttpError, setKey } from "./api.js";
import { $, el, show, showText } from "./dom.js";
import { clock } from "./format.js";

const ADMIN_KEYS = "a key made with --admin, FMA_ADMIN_KEY, or the local admin token";

let connectedAt = null; // When the server last answered, in Unix time.
let acceptedKey = null; // The key that the server accepted last.

/** Take each key from the form, and then call `onChange`. */
export function handleKeys(onChange) {
  $("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    setKey($("key").value.trim());
    $("key-form").reset();
    show($("key-reason"), "Checking the key…");
    onChange();
  });
  $("forget-key").addEventListener("click", () => {
    setKey("");
    location.reload(); // This also drops all that the key has loaded.
  });
}

/** Show the state of a server that the user may administer. */
export function showConnected(status) {
  showAccess("admin", null);
  showHealth(status.ready ? "Ready" : "Starting", status.ready ? "awake" : "starting");
  showTotals(status);
  const notes = [...status.notes, ...status.rollout];
  show($("notes"), notes.map((note) => el("li", {}, note)));
  $("notes").hidden = !notes.length;
}

/** Say that the key opens the prompt box, and nothing else. */
export function showInferenceOnly() {
  const reason = `This key is for inference only. The rest of the page needs ${ADMIN_KEYS}.`;
  showAccess("inference", reason);
  showHealth("Inference only", "asleep");
}

/** Hide the panels, and ask for a key. `error` is the server's refusal. */
export function showLocked(error) {
  const wasLocked = document.body.dataset.access === "none" && !$("key-form").hidden;
  showAccess("none", whyLocked(error));
  showHealth("Locked", "queued");
  if (!wasLocked) $("key").focus();
}

/** Grey the panels out, and say since when they are out of date. */
export function showUnreachable(error) {
  const age = connectedAt ? ` The page shows the state at ${clock(connectedAt)}.` : "";
  const label = error instanceof HttpError ? "Unavailable" : "Unreachable";
  showHealth(label, "failed", `${error.message}${age} Trying again.`);
}

function whyLocked({ status, message }) {
  if (status !== 401) return message;
  const advice = `This page needs ${ADMIN_KEYS}.`;
  if (!currentKey()) return advice;
  if (currentKey() !== acceptedKey) return `The server refused this key. ${advice}`;
  return `The server no longer accepts this key, which may have been revoked. ${advice}`;
}

/** Show the panels that `access` opens, and the key form if there is a `reason` to ask for one. */
function showAccess(access, reason) {
  document.body.dataset.access = access;
  show($("key-reason"), reason);
  $("key-form").hidden = !reason;
  $("forget-key").hidden = !currentKey();
  if (access === "none") return;
  acceptedKey = currentKey();
  connectedAt = Date.now() / 1000;
}

function showHealth(label, cssClass, outage = null) {
  show($("health"), label);
  $("health").className = `pill ${cssClass}`;
  showText($("outage"), outage);
  document.body.classList.toggle("stale", outage !== null);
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
