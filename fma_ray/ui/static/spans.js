// This module converts events to spans, the periods for which a model held its share of a device.

import { holdsShare } from "./format.js";

const OPENING_KINDS = ["start", "wake", "swap"];
const CLOSING_KINDS = ["sleep", "swap", "evict", "stop", "fail"];

/**
 * Return the spans up to `now`, oldest first. Each has `model`, `devices`, `from` and `to`, and the
 * events that `began` and `ended` it. A span that is still open has its engine's `state`.
 */
export function awakeSpans(events, engines, now) {
  const spans = [];
  const open = new Map();
  const seenEngines = new Set();
  for (const event of events) {
    const { engine, model, devices, time, kind } = event;
    if (kind === "drop") continue; // It is about a kept image, whatever the engine is doing.
    // An engine whose first event is one of these woke before the oldest event that is kept.
    if (!seenEngines.has(engine) && ["drain", "pause", "sleep"].includes(kind)) {
      open.set(engine, { model, devices, from: events[0].time });
    }
    seenEngines.add(engine);
    if (CLOSING_KINDS.includes(kind) && open.has(engine)) {
      spans.push({ ...open.get(engine), to: time, ended: event });
      open.delete(engine);
    }
    if (OPENING_KINDS.includes(kind)) {
      open.set(engine, { model, devices, from: time, began: event });
    }
  }
  for (const { id, model, devices, state, state_s: age } of engines.filter(holdsShare)) {
    const span = seenEngines.has(id) ? open.get(id) : { model, devices, from: now - age };
    if (span) spans.push({ ...span, to: now, state });
  }
  return spans.sort((a, b) => a.from - b.from);
}

/** Give each of one device's spans a `top`, so that those that overlap lie one above another. */
export function stack(spans, heightOf) {
  let overlapping = [];
  return spans.map((span) => {
    const height = heightOf(span);
    overlapping = overlapping.filter((other) => other.to > span.from).sort((a, b) => a.top - b.top);
    let top = 0;
    for (const other of overlapping) {
      if (top + height > other.top + 1e-3) top = Math.max(top, other.top + other.height);
    }
    overlapping.push({ ...span, top, height });
    return overlapping.at(-1);
  });
}
