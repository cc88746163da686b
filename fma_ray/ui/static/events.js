// The Events panel lists the latest things that happened to engines, and why.

import { read } from "./api.js";
import { $, el, show } from "./dom.js";
import { clock } from "./format.js";
import { fullName } from "./names.js";

const LISTED_EVENTS = 100;
let events = [];

/**
 * Load and show the new events. `isNewHistory` says that the server no longer has the last event
 * that was shown, which means that it has restarted. The list then starts again.
 */
export async function loadEvents() {
  const last = events.at(-1)?.number;
  let latest = (await read("events", { after: last ? last - 1 : 0 })).events;
  const isNewHistory = last !== undefined && latest[0]?.number !== last;
  // The new server's numbers are lower than the old one's if its clock is behind.
  if (isNewHistory) latest = (await read("events")).events;
  events = [...(isNewHistory ? [] : events.slice(0, -1)), ...latest].slice(-LISTED_EVENTS);
  const rows = events.toReversed().map(row);
  show($("events"), rows.length ? rows : el("li", { class: "empty" }, "Nothing has happened yet."));
  return { isNewHistory };
}

function row({ time, model, kind, reason }) {
  return el(
    "li",
    {},
    el("time", {}, clock(time)),
    el("span", { class: `kind ${kind}` }, kind),
    el("span", {}, fullName(model), " ", reason),
  );
}
