// The Devices panel draws each device as a bar of its awake engines, with its sleepers and its
// engines' kept images below.

import { $, el, empty, show } from "./dom.js";
import {
  bytes,
  deviceName,
  firstLines,
  percent,
  phrase,
  plural,
  seconds,
  tierName,
} from "./format.js";
import { colour, fittedName } from "./names.js";

const MAX_KEPT_CHIPS = 6; // For each engine.

const holdsShare = (engine) => !["asleep", "failed"].includes(engine.state);

export function showDevices({ launchers, ready }) {
  const emptyText = ready ? "No launcher has a device." : "Waiting for the launchers to report.";
  show($("devices"), launchers.length ? launchers.map(launcherGroup) : empty(emptyText));
}

function launcherGroup(launcher) {
  const { id, devices, draining, host_bytes: used, host_budget_bytes: budget } = launcher;
  const memory = budget > 0 && `${bytes(used)} of ${bytes(budget)} host memory for sleepers`;
  const title = `On the whole node: ${memory}`;
  const name = [el("b", {}, id), draining && el("span", { class: "kind node" }, "draining")];
  return el(
    "div",
    { class: "launcher", style: { "--devices": Math.min(devices.length, 4) } },
    el("p", { class: "caption" }, name, memory && el("span", { title }, memory)),
    el("div", { class: "cards" }, devices.map((device) => deviceCard(device, launcher.engines))),
  );
}

function deviceCard(device, allEngines) {
  const engines = allEngines.filter((engine) => engine.devices.includes(device.id));
  const awake = engines.filter(holdsShare);
  const sleepers = engines.filter((engine) => !holdsShare(engine));
  const free = 1 - awake.reduce((sum, engine) => sum + engine.share / device.portion, 0);
  const description = phrase(
    device.portion < 1 && `${percent(device.portion)} held`,
    device.kind === "gpu" && device.name,
    device.memory_bytes > 0 && bytes(device.memory_bytes),
  );
  return el(
    "div",
    { class: "device", role: "group", "aria-label": deviceName(device) },
    el("p", { title: device.id }, el("b", {}, deviceName(device)), el("span", {}, description)),
    el(
      "div",
      { class: "bar" },
      awake.map((engine) => barSegment(engine, engine.share / device.portion)),
      free > 0.01 && el("div", { class: "free", style: { flex: free * 100 } }, "free"),
    ),
    el("div", { class: "sleepers" }, sleepers.map(sleeperChip), engines.flatMap(keptChips)),
  );
}

/** Draw an engine as `fraction` of its device's bar. */
function barSegment(engine, fraction) {
  const style = { ...colour(engine.model), flex: fraction * 100 };
  return el(
    "div",
    { class: `engine ${engine.state}`, style, title: tooltip(engine) },
    fittedName(engine.model),
    el("span", {}, phrase(engine.state, requests(engine))),
  );
}

function sleeperChip(engine) {
  const state = engine.tier === "disk" ? "asleep on disk" : engine.state;
  return el(
    "div",
    { class: `engine ${engine.state}`, style: colour(engine.model), title: tooltip(engine) },
    fittedName(engine.model),
    el("span", {}, phrase(state, requests(engine))),
  );
}

/** Draw the first few of an engine's kept images, and one chip for the rest. */
function keptChips({ model: keeper, kept }) {
  const place = ({ tier, image_bytes: size }) => `${bytes(size)} ${tierName(tier)}`;
  const chip = (image) => {
    const title = `${image.model} shares the engine of ${keeper}\nIts weights: ${place(image)}`;
    return el(
      "div",
      { class: "engine kept", style: colour(image.model), title },
      fittedName(image.model),
      el("span", {}, image.tier === "disk" ? "kept on disk" : "kept"),
    );
  };
  const rest = kept.slice(MAX_KEPT_CHIPS);
  const title = firstLines(rest.map((image) => `${image.model}: ${place(image)}`));
  return [
    ...kept.slice(0, MAX_KEPT_CHIPS).map(chip),
    rest.length > 0 && el("div", { class: "more", title }, `${rest.length} more kept`),
  ];
}

function requests({ in_flight: inFlight, paused }) {
  return phrase(inFlight > 0 && `${inFlight} in flight`, paused > 0 && `${paused} paused`);
}

function tooltip(engine) {
  const { residue_bytes: residue, host_bytes: host, start_s: start, kept } = engine;
  const isStored = ["host", "disk"].includes(engine.tier);
  return [
    phrase(engine.model, `engine ${engine.id}`, engine.pid && `process ${engine.pid}`),
    `${percent(engine.share)} of the device while awake${engine.pinned ? "; pinned" : ""}`,
    start !== null && `Last start: ${engine.start}, ${seconds(start)}`,
    residue && `Asleep, it keeps ${engine.residue_is_estimate ? "about " : ""}${bytes(residue)}`,
    isStored && `Its weights are ${tierName(engine.tier)}: ${bytes(engine.image_bytes)}`,
    kept.length > 0 && `It keeps the weights of ${plural(kept.length, "other model")}`,
    host && `Host memory: ${bytes(host)}`,
    engine.message,
  ].filter(Boolean).join("\n");
}
