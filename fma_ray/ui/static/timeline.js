// The Switches panel has a lane for each device, which shows when each model was awake on it.
// The Events panel lists the events from which the lanes are drawn.

import { $, el, empty, show } from "./dom.js";
import { clock, colour, deviceName, percent, phrase, seconds } from "./format.js";
import { awakeSpans, stack } from "./spans.js";

const LISTED_EVENTS = 100;
const TICKS = 5;
// Each model's share is remembered here, because events lack it and engines come and go.
const shares = new Map();

export function showTimeline({ launchers }, events, now) {
  const engines = launchers.flatMap((launcher) => launcher.engines);
  for (const engine of engines.filter(({ share }) => share)) {
    for (const { model } of [engine, ...engine.kept]) shares.set(model, engine.share);
  }
  const period = Number($("period").value);
  const since = now - period;
  const spans = awakeSpans(events, engines, now).filter((span) => span.to > since);
  const position = (time) => Math.max(0, (time - since) / period);
  // Launchers that hold portions of the same GPU have one lane together.
  const devices = new Map(
    launchers.flatMap(({ id, devices }) =>
      devices.map((device) => [device.id, [deviceName(device), launchers.length > 1 && id]]),
    ),
  );
  const lanes = [...devices].map(([id, label]) =>
    lane(label, spans.filter((span) => span.devices.includes(id)), position),
  );
  show($("lanes"), lanes.length ? lanes : empty("Each device will have a lane here."));
  show($("axis"), lanes.length > 0 && axisLabels(period));
}

export function showEvents(events) {
  const rows = events.slice(-LISTED_EVENTS).reverse().map(({ time, model, kind, reason }) =>
    el(
      "li",
      {},
      el("time", {}, clock(time)),
      el("span", { class: `kind ${kind}` }, kind),
      el("span", {}, el("b", { class: "name", style: colour(model) }, model), " ", reason),
    ),
  );
  show($("events"), rows.length ? rows : el("li", { class: "empty" }, "Nothing has happened yet."));
}

/** Draw one device's spans. `position` maps a time to a fraction of the lane's width. */
function lane([name, launcher], spans, position) {
  const placed = stack(spans, (span) => shares.get(span.model) ?? 1);
  const laneHeight = Math.max(1, ...placed.map((span) => span.top + span.height));
  const thinnest = Math.min(laneHeight, ...placed.map((span) => span.height));
  return el(
    "div",
    { class: "lane", style: { "--rows": Math.min(8, laneHeight / thinnest) } },
    el("p", { title: launcher }, el("b", {}, name), launcher && el("span", {}, launcher)),
    el("div", { class: "track" }, placed.map((span) => spanBox(span, laneHeight, position))),
  );
}

function spanBox({ model, from, to, top, height, began, ended, state }, laneHeight, position) {
  const style = {
    ...colour(model),
    right: percent(1 - position(to)),
    width: percent(position(to) - position(from)),
    top: percent(top / laneHeight),
    height: percent(height / laneHeight),
  };
  const cause = ({ time, kind, reason }) => `${clock(time)} ${kind}: ${reason}`;
  const causes = [began, ended].filter(Boolean).map(cause);
  const title = [phrase(model, seconds(to - from)), ...causes].join("\n");
  const cssClass = ended?.kind === "fail" ? "failed" : (state ?? "past");
  return el("div", { class: `awake-span ${cssClass}`, style, title }, el("span", {}, model));
}

function axisLabels(period) {
  return Array.from({ length: TICKS + 1 }, (_, index) => {
    const ago = (period / TICKS) * (TICKS - index);
    const label = period > 60 ? `−${ago / 60} min` : `−${ago} s`;
    return el("span", {}, ago ? label : "now");
  });
}
