// The Timeline panel has a lane for each device, which shows when each model held its share of it.

import { read } from "./api.js";
import { $, el, empty, show } from "./dom.js";
import { clock, deviceName, percent, phrase, seconds } from "./format.js";
import { colour, fittedName, fullName } from "./names.js";
import { panelPoller } from "./poll.js";
import { stack } from "./stacking.js";

const POLL_MS = 1000;
const TICKS = 5;
const MAX_ROWS = 5; // A lane grows until this many of its thinnest spans have room for a label.
const COLUMNS = 400; // About as many of the narrowest boxes fill a lane.
const MAX_HOLDERS = 12;
const LONGEST_PERIOD_S = Number([...$("period").options].at(-1).value);

// The spans by their ids, and the server's time when it sent the latest of them.
let history = { spans: new Map(), now: 0 };
let launchers = [];

export const timelinePoller = panelPoller(load, POLL_MS, $("timeline-problem"));

$("period").addEventListener("change", draw);

/** Name the launchers whose devices have lanes. */
export function setLaunchers(current) {
  launchers = current;
}

export function forgetSpans() {
  history = { spans: new Map(), now: 0 };
}

async function load() {
  const known = history;
  const { now, spans } = await read("timeline", { after: known.now });
  if (history !== known) return;
  // The server sends every span that is open, so one that it leaves out is from before a restart.
  const kept = [...known.spans].filter(([, { ended }]) => ended > now - LONGEST_PERIOD_S);
  history = { spans: new Map([...kept, ...spans.map((span) => [span.id, span])]), now };
  draw();
}

function draw() {
  const { now } = history;
  const period = Number($("period").value);
  const since = now - period;
  const spans = [...history.spans.values()]
    .map((span) => ({ ...span, from: span.began, to: span.ended ?? now }))
    .filter(({ to }) => to > since)
    .sort((a, b) => a.from - b.from);
  const position = (time) => Math.max(0, (time - since) / period);
  const lanes = [...laneLabels(spans)].map(([id, label]) =>
    lane(label, spans.filter((span) => span.devices.includes(id)), position),
  );
  show($("lanes"), lanes.length ? lanes : empty("Each device will have a lane here."));
  show($("axis"), lanes.length > 0 && axisLabels(period));
  show($("holders"), holders(spans, since));
}

/** Return each device's name and owners. Launchers that hold portions of a GPU share its lane. */
function laneLabels(spans) {
  const labels = new Map();
  for (const { id: launcher, devices } of launchers) {
    for (const device of devices) {
      const owners = [...(labels.get(device.id)?.owners ?? []), launcher];
      const name = deviceName(device);
      labels.set(device.id, { name, owners: launchers.length > 1 ? owners : [] });
    }
  }
  for (const { launcher, devices } of spans) {
    for (const id of devices.filter((device) => !labels.has(device))) {
      labels.set(id, { name: "Removed", owners: [launcher] });
    }
  }
  return labels;
}

/** Draw one device's spans. `position` maps a time to a fraction of the lane's width. */
function lane({ name, owners }, spans, position) {
  const thinnest = Math.min(1, ...spans.map(({ share }) => share));
  const owner = owners.join(", ");
  const boxes = thinOut(stack(spans).filter(({ to }) => position(to) > 0), position);
  return el(
    "div",
    { class: "lane", style: { "--rows": Math.min(MAX_ROWS, 1 / thinnest) } },
    el("p", {}, el("b", {}, name), owner !== "" && el("span", {}, owner)),
    el("div", { class: "track" }, boxes.map((box) => spanBox(box, position))),
  );
}

/** In a crowded lane, draw the narrow boxes of each column as one, since thousands are slow. */
function thinOut(boxes, position) {
  if (boxes.length <= COLUMNS) return boxes;
  const column = (time) => Math.floor(position(time) * COLUMNS);
  const byPlace = new Map();
  for (const box of boxes) {
    const place = `${column(box.from)} ${column(box.to)} ${box.top} ${box.span.share}`;
    byPlace.set(place, { ...box, isNarrow: column(box.to) - column(box.from) <= 1 });
  }
  return [...byPlace.values()];
}

function spanBox({ span, from, to, top, isNarrow }, position) {
  const width = position(to) - position(from);
  const loading = position(Math.min(span.awake ?? to, to)) - position(from);
  const style = {
    ...colour(span.model),
    "--loading": percent(width > 0 ? Math.max(0, loading) / width : 0),
    right: percent(1 - position(to)),
    width: percent(width),
    top: percent(top),
    height: percent(span.share),
  };
  const cssClass = span.ended_by === "fail" ? "failed" : (span.state ?? "past");
  const attributes = { class: `awake-span ${cssClass}`, style, title: tooltip(span) };
  return el("div", attributes, !isNarrow && fittedName(span.model));
}

function tooltip(span) {
  const { model, share, from, to, awake, left, ended } = span;
  const step = (time, kind, reason) => `${clock(time)} ${kind}${reason ? `: ${reason}` : ""}`;
  return [
    phrase(model, `${percent(share)} of the device`, seconds(to - from)),
    step(from, span.began_by, span.began_reason),
    awake > from && step(awake, `awake after ${seconds(awake - from)}`),
    ended && step(left ?? ended, span.ended_by, span.ended_reason),
  ].filter(Boolean).join("\n");
}

/** List the models that held a device for longest. This is the lanes' legend, and their summary. */
function holders(spans, since) {
  const held = new Map();
  for (const { model, from, to } of spans) {
    held.set(model, (held.get(model) ?? 0) + to - Math.max(from, since));
  }
  const longestFirst = [...held].sort(([, a], [, b]) => b - a);
  const item = ([model, time]) => el("li", {}, fullName(model), ` ${seconds(time)}`);
  return [
    ...longestFirst.slice(0, MAX_HOLDERS).map(item),
    held.size > MAX_HOLDERS && el("li", {}, `and ${held.size - MAX_HOLDERS} more`),
  ];
}

function axisLabels(period) {
  const [unit, size] = period >= 7200 ? ["h", 3600] : period > 60 ? ["min", 60] : ["s", 1];
  return Array.from({ length: TICKS + 1 }, (_, index) => {
    const ago = (period / TICKS) * (TICKS - index);
    return el("span", {}, ago ? `−${ago / size} ${unit}` : "now");
  });
}
