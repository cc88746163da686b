// This module divides a request's time into its parts, and draws them as a bar.

import { el } from "./dom.js";
import { milliseconds, percent } from "./format.js";

const MIN_DRAWN = 0.005; // A smaller fraction of a bar would be less than a pixel wide.

// The parts are drawn in the colour of their phase.
export const PHASES = {
  queue: "Queued",
  load: "Loading",
  prompt: "Reading the prompt",
  answer: "Answering",
  paused: "Paused",
};

// The phase and the words for each cause in a record's `waits_ms`, in their usual order.
const WAITS = {
  upload: ["load", "Receiving the request"],
  controller: ["queue", "Waiting for the controller"],
  download: ["load", "Finding or downloading its files"],
  device: ["queue", "Waiting for a device"],
  room: ["queue", "Waiting for another model"],
  start: ["load", "Starting an engine"],
  wake: ["load", "Waking the engine"],
  retry: ["queue", "Trying again"],
  adapter: ["load", "Downloading or loading its adapter"],
  engine: ["queue", "Queued in the engine"],
};

/** Return the parts of a record's `total_ms`, each with its `phase`, its `label` and its `ms`. */
export function breakdown(record) {
  const { waits_ms: waits, waited_for: rival } = record;
  const parts = [];
  let left = record.total_ms;
  const add = (phase, label, ms) => {
    const counted = Math.min(left, ms);
    if (!(counted > 0)) return;
    parts.push({ phase, label, ms: counted });
    left -= counted;
  };
  for (const [cause, [phase, label]] of Object.entries(WAITS)) {
    add(phase, cause === "room" && rival ? `Waiting for ${rival}` : label, waits[cause]);
  }
  add("queue", "Waiting", record.wait_ms - (record.total_ms - left));
  const paused = Math.min(left, record.paused_ms ?? 0);
  // A pause may have come before or after the first token, so it leaves the two parts unknown.
  const isDivided = record.stream && record.first_token_ms !== null && paused === 0;
  if (isDivided) add("prompt", PHASES.prompt, record.first_token_ms - record.wait_ms);
  if (record.start === null) add("queue", "Before it reached an engine", left);
  add("answer", isDivided ? PHASES.answer : "In the engine", left - paused);
  add("paused", PHASES.paused, paused);
  return parts;
}

/** Draw `parts` as a bar, whose full width stands for `scaleMs`. */
export function timeBar(parts, scaleMs) {
  const text = parts.map(({ label, ms }) => `${label}: ${milliseconds(ms)}`).join("\n");
  const segment = ({ phase, ms }) =>
    el("span", { class: `phase-${phase}`, style: { width: percent(ms / scaleMs) } });
  const longest = Math.max(...parts.map(({ ms }) => ms));
  const visible = parts.filter(({ ms }) => ms === longest || ms >= scaleMs * MIN_DRAWN);
  const attributes = { class: "time-bar", role: "img", title: text || "No time" };
  return el("div", attributes, visible.map(segment));
}

/** Draw `label` after the colour of `phase`. */
export const phaseLabel = (phase, label) => el("span", { class: `phase phase-${phase}` }, label);
