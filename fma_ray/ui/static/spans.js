// From events to turns: the stretches of time for which an engine held its share. No DOM here.

import { holdsShare } from "./format.js";

const BEGINNINGS = ["start", "wake"];
const ENDINGS = ["sleep", "evict", "stop", "fail"];

/** Each turn has `model`, `devices`, `from` and `to`, and the events that `began` and `ended` it. */
export function turnsOf(events, engines, now) {
  const turns = [];
  const open = new Map();
  const known = new Set();
  for (const event of events) {
    const { engine, model, devices, time, kind } = event;
    // The oldest turns began before the events that are kept.
    if (!known.has(engine) && ["drain", "sleep"].includes(kind)) {
      open.set(engine, { model, devices, from: events[0].time });
    }
    known.add(engine);
    if (BEGINNINGS.includes(kind)) {
      open.set(engine, { model, devices, from: time, began: event });
    } else if (ENDINGS.includes(kind) && open.has(engine)) {
      turns.push({ ...open.get(engine), to: time, ended: event });
      open.delete(engine);
    }
  }
  for (const { id, model, devices, state, state_s: age } of engines.filter(holdsShare)) {
    const turn = known.has(id) ? open.get(id) : { model, devices, from: now - age };
    if (turn) turns.push({ ...turn, to: now, state });
  }
  return turns.sort((a, b) => a.from - b.from);
}

/** Give each of one device's turns a `top`, so that those that overlap lie one above another. */
export function stack(turns, heightOf) {
  let current = [];
  return turns.map((turn) => {
    const height = heightOf(turn);
    current = current.filter((other) => other.to > turn.from).sort((a, b) => a.top - b.top);
    let top = 0;
    for (const other of current) {
      if (top + height > other.top + 1e-3) top = Math.max(top, other.top + other.height);
    }
    current.push({ ...turn, top, height });
    return current.at(-1);
  });
}
