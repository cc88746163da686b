// The Models panel shows each model's state, which requests are held up and why, and its buttons.

import { post } from "./api.js";
import { $, el, empty, show } from "./dom.js";
import { bytes, colour, firstLines, phrase, plural, seconds } from "./format.js";
import { openLog } from "./log.js";

// A command holds a connection until it is done, and a browser opens only six to a server.
const MAX_COMMANDS = 3;
const pendingCommands = new Set(); // The wake, sleep and stop commands that are under way.
// For each model, this holds why its last command failed. It is shown until the state changes.
const commandErrors = new Map();
let latestStatus;

const isAwake = (engine) => engine.state === "awake";

export function showModels(status = latestStatus) {
  latestStatus = status;
  const query = $("filter").value.trim().toLowerCase();
  const keepers = new Map(
    status.launchers
      .flatMap(({ engines }) => engines)
      .flatMap((engine) => engine.kept.map(({ model }) => [model, engine.model])),
  );
  const rows = status.models
    .filter((model) => keywords(model).includes(query))
    .map((model) => row(model, status.launchers, keepers.get(model.name)));
  const emptyText = query ? "No model matches." : "There are no models. Add some with fma apply.";
  show($("models"), rows.length ? rows : el("tr", {}, el("td", {}, empty(emptyText))));
}

/** Listen to the filter and the buttons. `refresh` reloads the status after a command. */
export function handleModelButtons(refresh) {
  $("filter").addEventListener("input", () => showModels());
  $("models").addEventListener("click", async ({ target }) => {
    const { verb, model } = target.dataset;
    if (!verb || target.getAttribute("aria-disabled")) return;
    if (verb === "log") return openLog(model);
    const command = { verb, model };
    pendingCommands.add(command);
    commandErrors.delete(model);
    showModels();
    try {
      await post(`fma/v1/${verb}`, { model });
    } catch (error) {
      const { state } = latestStatus.models.find(({ name }) => name === model) ?? {};
      commandErrors.set(model, { state, message: `It did not ${verb}: ${error.message}` });
    }
    await refresh();
    pendingCommands.delete(command);
    showModels();
  });
}

/** Return the text that the filter searches for a model. */
function keywords({ name, aliases, adapters, presets, kind, state, waiting, paused }) {
  const heldUp = [waiting ? "waiting" : "", paused ? "paused" : ""];
  const names = [name, ...aliases, ...adapters, ...presets];
  return [...names, kind, state, ...heldUp].join("\n").toLowerCase();
}

/** Draw a model's row. `keeper` is the model whose engine keeps its image, if there is one. */
function row(model, launchers, keeper) {
  const { name, aliases, state, waiting, paused, why_waiting: why } = model;
  const ofModel = (field) =>
    launchers.flatMap((launcher) => launcher[field]).filter((item) => item.model === name);
  const engines = ofModel("engines");
  if (commandErrors.get(name)?.state !== state) commandErrors.delete(name);
  const problem = commandErrors.get(name)?.message ?? model.error;
  const cause = problem?.split("\n")[0]; // The rest is the end of a log, for the tooltip.
  const summary = activity(engines, state) || (keeper && `shares the engine of ${keeper}`);
  const queue = phrase(
    waiting > 0 && `${plural(waiting, "request")} waiting ${seconds(model.waited_s)}`,
    paused > 0 && `${plural(paused, "request")} paused ${seconds(model.paused_s)}`,
  );
  return el(
    "tr",
    { "data-model": name },
    el(
      "th",
      { scope: "row", title: [name, ...aliases].join("\n") },
      el("b", { class: "name", style: colour(name) }, name),
      aliases.length > 0 && el("small", {}, aliases.join(", ")),
    ),
    el("td", { class: "state" }, el("span", { class: `pill ${state}` }, state)),
    el(
      "td",
      { class: "about" },
      queue && el("p", { class: "queue", title: why }, el("b", {}, queue), " ", why),
      problem && el("p", { class: "problem", title: problem }, cause),
      !queue && !problem && el("p", { title: summary }, summary),
      !queue && !problem && traits(model),
      !queue && !problem && adaptersAndPresets(model, engines),
      ofModel("downloads").map(downloadBar),
    ),
    el(
      "td",
      { class: "buttons" },
      button("Wake", name, state !== "awake"),
      button(model.can_sleep ? "Sleep" : "Stop", name, engines.some(isAwake)),
      button("Log", name, true),
    ),
  );
}

/** Describe what the engines of a model in `state` are doing. */
function activity(engines, state) {
  const engine = engines.find((candidate) => candidate.state === state);
  if (!engine) return "";
  if (state === "starting") return phrase(seconds(engine.state_s), engine.message);
  const inFlight = engines.reduce((sum, { in_flight }) => sum + (in_flight ?? 0), 0);
  return phrase(
    inFlight > 0 && `${inFlight} in flight`,
    engines.length > 1 && plural(engines.length, "engine"),
    engines.some(({ pinned }) => pinned) && "pinned",
    engine.start_s !== null && `last start ${engine.start}, ${seconds(engine.start_s)}`,
  );
}

/** Say what a model is, what it takes of a device, and how long its context is. */
function traits({ kind, engine, share, max_model_len: context, lowered_from: own }) {
  const lowered = own ? `, lowered from ${own}` : "";
  const text = phrase(kind, share, context && `context ${context}${lowered}`);
  const title = phrase(text, engine && `served by ${engine}`);
  return text !== "" && el("p", { class: "names traits", title }, text);
}

/** Count a model's adapters and presets. The tooltip names them, with loaded adapters first. */
function adaptersAndPresets({ adapters, presets }, engines) {
  const loaded = new Set(engines.flatMap((engine) => engine.loaded_adapters));
  const inAll = plural(adapters.length, "adapter");
  const text = phrase(
    adapters.length > 0 && (loaded.size > 0 ? `${loaded.size} of ${inAll} loaded` : inAll),
    presets.length > 0 && plural(presets.length, "preset"),
  );
  const title = firstLines([
    ...presets.map((name) => `${name} (preset)`),
    ...[...loaded].map((name) => `${name} (loaded)`),
    ...adapters.filter((name) => !loaded.has(name)),
  ]);
  return text !== "" && el("p", { class: "names", title }, text);
}

function downloadBar({ done_bytes: done, total_bytes: total }) {
  const bar = el("progress", { value: total > 0 && done, max: total, "aria-label": "Download" });
  return el("p", {}, bar, total > 0 && ` ${bytes(done)} of ${bytes(total)}`);
}

function button(label, model, isApplicable) {
  const verb = label.toLowerCase();
  const busy = [...pendingCommands].some((other) => other.verb === verb && other.model === model);
  const hasRoom = pendingCommands.size < MAX_COMMANDS;
  const isEnabled = verb === "log" || (isApplicable && !busy && hasRoom);
  // A button that is `disabled` would lose the keyboard's focus.
  const states = { "aria-disabled": !isEnabled && "true", "aria-busy": busy && "true" };
  const identity = { "data-verb": verb, "data-model": model, "aria-label": `${label} ${model}` };
  return el("button", { ...identity, ...states }, label);
}
