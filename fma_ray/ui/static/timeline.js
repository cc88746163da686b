// A lane for each device, with who held it when; and the events behind that.

import { $, el, empty, show } from "./dom.js";
import { clock, colour, deviceName, percent, phrase, seconds } from "./format.js";
import { stack, turnsOf } from "./turns.js";

const LISTED_EVENTS = 100;
const TICKS = 5;
const shares = new Map(); // By model. Events do not have them, and engines come and go.

export function showTimeline({ launchers }, events, now) {
  const engines = launchers.flatMap((launcher) => launcher.engines);
  for (const { model, share } of engines) if (share) shares.set(model, share);
  const period = Number($("period").value);
  const since = now - period;
  const turns = turnsOf(events, engines, now).filter((turn) => turn.to > since);
  const position = (time) => Math.max(0, (time - since) / period);
  // Launchers that hold parts of one GPU have one lane.
  const devices = new Map(
    launchers.flatMap(({ id, devices }) =>
      devices.map((device) => [device.id, [deviceName(device), launchers.length > 1 && id]]),
    ),
  );
  const lanes = [...devices].map(([id, label]) =>
    lane(label, turns.filter((turn) => turn.devices.includes(id)), position),
  );
  show($("lanes"), lanes.length ? lanes : empty("Each device will have a lane here."));
  show($("axis"), lanes.length > 0 && ticks(period));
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

function lane([name, launcher], turns, position) {
  const placed = stack(turns, (turn) => shares.get(turn.model) ?? 1);
  const whole = Math.max(1, ...placed.map((turn) => turn.top + turn.height));
  const thinnest = Math.min(whole, ...placed.map((turn) => turn.height));
  return el(
    "div",
    { class: "lane", style: { "--rows": Math.min(8, whole / thinnest) } },
    el("p", { title: launcher }, el("b", {}, name), launcher && el("span", {}, launcher)),
    el("div", { class: "track" }, placed.map((turn) => block(turn, whole, position))),
  );
}

function block({ model, from, to, top, height, began, ended, state }, whole, position) {
  const style = {
    ...colour(model),
    right: percent(1 - position(to)),
    width: percent(position(to) - position(from)),
    top: percent(top / whole),
    height: percent(height / whole),
  };
  const cause = ({ time, kind, reason }) => `${clock(time)} ${kind}: ${reason}`;
  const causes = [began, ended].filter(Boolean).map(cause);
  const title = [phrase(model, seconds(to - from)), ...causes].join("\n");
  const look = ended?.kind === "fail" ? "failed" : (state ?? "past");
  return el("div", { class: `turn ${look}`, style, title }, el("span", {}, model));
}

function ticks(period) {
  return Array.from({ length: TICKS + 1 }, (_, index) => {
    const ago = (period / TICKS) * (TICKS - index);
    return el("span", {}, ago ? `−${period > 60 ? `${ago / 60} min` : `${ago} s`}` : "now");
  });
}
